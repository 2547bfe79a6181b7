//! Reading, writing, editing and listing.

use std::io::Read as _;

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{Error, ErrorCode, FileKind, ListFolder, RawPath, ReadFile, Result, WriteFile};
use sandbank_client::Control;
use serde::Deserialize;

use super::bounded::{Lines, MAX_BYTES};
use super::{Action, Bench};
use crate::stdio::counted;

const DEFAULT_LINES: u64 = 1000;
const MAX_EDITED_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: usize = 500;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    /// The first line to show, counted from 1.
    start_line: Option<u64>,
    /// The last line to show. The default is 1,000 lines in all.
    end_line: Option<u64>,
}

impl Action for Read {
    const NAME: &str = "read";
    const DESCRIPTION: &str = "Read a range of lines of a text file, each with its number.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let start = self.start_line.unwrap_or(1);
        let end = self.end_line.unwrap_or(start.saturating_add(DEFAULT_LINES - 1));
        if start == 0 || end < start {
            return Err(Error::invalid(
                "lines count from 1, and end_line cannot be before start_line",
            ));
        }
        let mut lines = Lines::new(start - 1, end - start + 1, true);
        let read = bench.sandbox.read_into(&ReadFile::new(self.path), &mut lines, control);
        lines.finish(read)?;
        let Lines { text, seen, .. } = &lines;
        if lines.has_nul {
            Err(Error::invalid(
                "the file is not text; look at it with run, such as with od or file",
            ))
        } else if lines.is_cut && self.end_line != Some(*seen) {
            Ok(format!("{text}[cut: the file goes on; read it from start_line {}]", seen + 1))
        } else if text.is_empty() {
            Ok(format!("[the file has {}]", counted(*seen, "line")))
        } else {
            Ok(lines.text)
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    /// All that the file is to hold.
    content: String,
}

impl Action for Write {
    const NAME: &str = "write";
    const DESCRIPTION: &str = "Write a whole file, making the folders above it. An existing file keeps its mode and links.";
    const CHANGES_FILES: bool = true;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let info =
            bench.sandbox.write(&WriteFile::new(self.path), self.content.as_bytes(), control)?;
        Ok(format!("wrote {} to {}", counted(info.size, "byte"), info.path))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: String,
    /// The exact text to replace, with its spaces and line ends. It must occur once.
    old_text: String,
    new_text: String,
    /// Replace it wherever it occurs.
    #[serde(default)]
    replace_all: bool,
}

impl Action for Edit {
    const NAME: &str = "edit";
    const DESCRIPTION: &str = "Replace exact text in a file. Nothing changes unless it is found.";
    const CHANGES_FILES: bool = true;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        if self.old_text.is_empty() {
            return Err(Error::invalid("old_text is empty; to make a file, use write"));
        }
        let mut reader = bench.sandbox.open_reader(&ReadFile::new(&*self.path), control)?;
        let (mut request, mut bytes) = (WriteFile::new(&*self.path), Vec::new());
        request.if_version = Some(reader.version().into());
        if reader.by_ref().take(MAX_EDITED_BYTES + 1).read_to_end(&mut bytes)? as u64
            > MAX_EDITED_BYTES
        {
            return Err(Error::new(
                ErrorCode::LimitExceeded,
                "edit takes files of up to 64 MiB; use run",
            ));
        }
        let (edited, count) = self.applied(&bytes);
        if count == 0 {
            let has_returns = bytes.windows(2).any(|pair| pair == b"\r\n");
            let hint = if has_returns { ", whose lines end in \\r\\n" } else { "" };
            return Err(Error::invalid(format!("old_text is not in the file{hint}")));
        } else if count > 1 && !self.replace_all {
            return Err(Error::invalid(format!(
                "old_text occurs {count} times; add the text around it, or set replace_all"
            )));
        }
        let info = bench.sandbox.write(&request, &edited, control)?;
        Ok(format!("made {} in {}", counted(count, "replacement"), info.path))
    }
}

impl Edit {
    /// Bytes that are not UTF-8 stay as they are.
    fn applied(&self, bytes: &[u8]) -> (Vec<u8>, u64) {
        let (mut edited, mut count) = (Vec::new(), 0);
        for chunk in bytes.utf8_chunks() {
            count += chunk.valid().matches(&self.old_text).count() as u64;
            if count <= 1 || self.replace_all {
                edited.extend(chunk.valid().replace(&self.old_text, &self.new_text).bytes());
                edited.extend(chunk.invalid());
            }
        }
        (edited, count)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// The default is the working folder.
    path: Option<String>,
    /// How many levels of folders to list. The default is 1.
    depth: Option<u32>,
}

impl Action for List {
    const NAME: &str = "list";
    const DESCRIPTION: &str = "List a folder, with the sizes of its files.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let mut request = ListFolder::new(self.path.as_deref().unwrap_or("."));
        request.depth = self.depth;
        let entries = bench.sandbox.list_first(&request, MAX_ENTRIES + 1, control)?;
        let (top, mut text) = (crate::commands::ls::listed_folder(&entries), String::new());
        for (index, entry) in entries.iter().enumerate() {
            if index == MAX_ENTRIES || text.len() >= MAX_BYTES {
                return Ok(format!("{text}[cut: there are more than {index} entries]"));
            }
            let below = entry.path.as_bytes().strip_prefix(top.as_bytes());
            let name = below.map_or_else(|| entry.path.clone(), RawPath::from);
            text += &match (entry.kind, &entry.symlink_target) {
                (FileKind::Directory, _) => format!("{name}/\n"),
                (_, Some(target)) => format!("{name} -> {target}\n"),
                _ => format!("{name}  ({})\n", counted(entry.size, "byte")),
            };
        }
        Ok(if text.is_empty() { "[the folder is empty]".into() } else { text })
    }
}
