//! Spells one file's change in git's format.
//!
//! `similar` finds the edits. Its own formatter is not used: it ends lines at a lone CR, which git
//! does not, and knows neither git's headers nor its quoting.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::binary::write_binary;

const CONTEXT_LINES: usize = 3;
/// After this long, the rest of a file's edits are still right, but no longer small.
const SEARCH_TIME: Duration = Duration::from_secs(2);

pub const PLAIN: u32 = 0o100_644;
pub const EXECUTABLE: u32 = 0o100_755;
pub const SYMLINK: u32 = 0o120_000;

/// A file or a link, as git sees it.
pub struct Blob {
    pub mode: u32,
    pub bytes: Vec<u8>,
}

/// Writes what turns `old` into `new`, which is nothing if they are the same.
pub fn write_change(
    out: &mut dyn Write,
    path: &[u8],
    old: Option<&Blob>,
    new: Option<&Blob>,
) -> io::Result<()> {
    let [before, after] = [old, new].map(|blob| blob.map_or(&[][..], |blob| &blob.bytes));
    let modes = match (old.map(|blob| blob.mode), new.map(|blob| blob.mode)) {
        (old, new) if old == new && before == after => return Ok(()),
        // Only a header that adds or removes says that the path is a link.
        (Some(SYMLINK), Some(_)) | (Some(_), Some(SYMLINK)) => {
            write_change(out, path, old, None)?;
            return write_change(out, path, None, new);
        }
        (None, Some(mode)) => format!("new file mode {mode:o}\n"),
        (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
        _ => String::new(),
    };
    let [a, b] = [b"a/", b"b/"].map(|side| quote(&[side, path].concat()));
    write!(out, "diff --git {a} {b}\n{modes}")?;
    if before == after {
        return Ok(());
    } else if before.contains(&0) || after.contains(&0) {
        return write_binary(out, old.map(|_| before), new.map(|_| after));
    }
    // The tab says where a name with spaces ends.
    let end = if path.contains(&b' ') { "\t" } else { "" };
    for (mark, name, blob) in [("---", a, old), ("+++", b, new)] {
        match blob {
            Some(_) => writeln!(out, "{mark} {name}{end}")?,
            None => writeln!(out, "{mark} /dev/null")?,
        }
    }
    let [before, after] = [before, after].map(lines);
    let deadline = Some(Instant::now() + SEARCH_TIME);
    let edits = capture_diff_slices_deadline(Algorithm::Myers, &before, &after, deadline);
    let hunks = group_diff_ops(edits, CONTEXT_LINES);
    hunks.iter().try_for_each(|hunk| write_hunk(out, hunk, &before, &after))
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

fn write_hunk(
    out: &mut dyn Write,
    hunk: &[DiffOp],
    old: &[&[u8]],
    new: &[&[u8]],
) -> io::Result<()> {
    // Only at the top of the file does a hunk start with no context.
    let (old_start, new_start) = match hunk.first() {
        Some(DiffOp::Equal { old_index, new_index, .. }) => (*old_index, *new_index),
        _ => (0, 0),
    };
    let old_span = span(old_start, hunk.iter().map(|edit| edit.old_range().len()).sum());
    let new_span = span(new_start, hunk.iter().map(|edit| edit.new_range().len()).sum());
    writeln!(out, "@@ -{old_span} +{new_span} @@")?;
    for edit in hunk {
        if edit.tag() == DiffTag::Equal {
            write_lines(out, b" ", &old[edit.old_range()])?;
        } else {
            write_lines(out, b"-", old.get(edit.old_range()).unwrap_or_default())?;
            write_lines(out, b"+", new.get(edit.new_range()).unwrap_or_default())?;
        }
    }
    Ok(())
}

fn span(start: usize, count: usize) -> String {
    match count {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{count}", start + 1),
    }
}

fn write_lines(out: &mut dyn Write, mark: &[u8], lines: &[&[u8]]) -> io::Result<()> {
    for line in lines {
        out.write_all(mark)?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

/// The name in printable ASCII: as it is, or else as a C string.
pub fn quote(name: &[u8]) -> String {
    let mut text = String::new();
    for &byte in name {
        match byte {
            b'\t' | b'\n' | b'\r' | b'"' | b'\\' => {
                text.extend(byte.escape_ascii().map(char::from))
            }
            b' '..=b'~' => text.push(byte.into()),
            _ => text.push_str(&format!("\\{byte:03o}")),
        }
    }
    if text.len() == name.len() { text } else { format!("\"{text}\"") }
}
