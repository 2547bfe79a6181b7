//! A patch as git shows one: coloured and paged, or as a count of lines for each file.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use sandbank_api::{Compare, Context, RawPath, Result};
use sandbank_client::Client;
use sandbank_manifest::ask_git;

use crate::signals;
use crate::stdio::{STDOUT, counted};

const FILE_START: &[u8] = b"diff --git ";
const BINARY_START: &[u8] = b"GIT binary patch";
const MAX_BAR_WIDTH: u64 = 40;
const BOLD: &str = "\x1b[1m";
const RED: &str = "\x1b[31m";
const GREEN: &str = "\x1b[32m";
const CYAN: &str = "\x1b[36m";
const PLAIN: &str = "\x1b[m";

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Colour {
    /// On a terminal, unless git's settings or NO_COLOR say otherwise
    #[default]
    Auto,
    Always,
    Never,
}

impl Colour {
    fn is_on(self) -> bool {
        let git_says =
            || ask_git(Path::new("."), ["config", "--get-colorbool", "color.diff", "true"]);
        self == Self::Always
            || (self == Self::Auto
                && STDOUT.is_terminal()
                && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
                && git_says().trim_ascii() != b"false")
    }
}

/// What a line of a patch is.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Header,
    Hunk,
    Binary,
}

/// Hands `take` each line with its end, and the part that it is in.
struct Lines<F> {
    take: F,
    part: Part,
    pending: Vec<u8>,
}

impl<F: FnMut(&[u8], Part) -> io::Result<()>> Write for Lines<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend_from_slice(piece);
            if let line @ [.., b'\n'] = &self.pending[..] {
                self.part = match self.part {
                    _ if line.starts_with(FILE_START) => Part::Header,
                    Part::Header if line.starts_with(b"@@") => Part::Hunk,
                    Part::Header if line.starts_with(BINARY_START) => Part::Binary,
                    part => part,
                };
                (self.take)(line, self.part)?;
                self.pending.clear();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn read_lines(
    client: &Client,
    request: &Compare,
    take: impl FnMut(&[u8], Part) -> io::Result<()>,
) -> Result<()> {
    let mut lines = Lines { take, part: Part::Header, pending: Vec::new() };
    client.patch(request, &mut lines, &signals::control()).map(drop)
}

/// The pager that git would use, with git's defaults for it.
fn start_pager() -> Option<Child> {
    let of_git =
        String::from_utf8_lossy(&ask_git(Path::new("."), ["var", "GIT_PAGER"])).into_owned();
    let pager = Some(of_git).filter(|it| !it.is_empty()).or_else(|| std::env::var("PAGER").ok());
    let mut command = Command::new("sh");
    command.stdin(Stdio::piped()).arg("-c").arg(match pager.as_deref().map(str::trim) {
        Some("" | "cat") => return None,
        // Git's defaults, which not every machine has.
        None | Some("less") => "$(command -v less || echo cat)",
        Some("pager") => "$(command -v pager || echo cat)",
        Some(pager) => pager,
    });
    for (name, value) in [("LESS", "FRX"), ("LV", "-c")] {
        command.env(name, std::env::var_os(name).unwrap_or(value.into()));
    }
    command.spawn().ok()
}

fn paged(may_page: bool, show: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let whole = |into: &mut dyn Write| {
        let mut into = BufWriter::new(into);
        show(&mut into).and_then(|()| into.flush().typed())
    };
    let mut pager = (may_page && STDOUT.is_terminal()).then(start_pager).flatten();
    let Some((mut input, pager)) = pager.as_mut().and_then(|it| Some((it.stdin.take()?, it)))
    else {
        return whole(&mut { STDOUT });
    };
    let shown = whole(&mut input);
    // The user may leave the pager before the end.
    let has_left = shown.is_err() && input.write(b"\n").is_err();
    drop(input);
    pager.wait()?;
    if has_left { Ok(()) } else { shown }
}

/// Byte for byte into a pipe or a file, unless colour is asked for.
pub fn show_patch(
    client: &Client,
    request: &Compare,
    colour: Colour,
    may_page: bool,
) -> Result<()> {
    let is_coloured = colour.is_on();
    if !is_coloured && !STDOUT.is_terminal() {
        return client.patch(request, &mut { STDOUT }, &signals::control()).map(drop);
    }
    paged(may_page, |into| {
        read_lines(client, request, |line, part| {
            let (style, line) = match (part, &line[..line.len() - 1]) {
                (Part::Binary, BINARY_START) => ("", &b"Binary files differ"[..]),
                (Part::Binary, _) => return Ok(()),
                (Part::Header, line) => (BOLD, line),
                (_, line @ [b'@', ..]) => (CYAN, line),
                (_, line @ [b'-', ..]) => (RED, line),
                (_, line @ [b'+', ..]) => (GREEN, line),
                (_, line) => ("", line),
            };
            let pieces = line.split(|byte| *byte == b'\t').map(|it| RawPath::from(it).to_string());
            writeln!(into, "{}", paint(&pieces.collect::<Vec<_>>().join("\t"), style, is_coloured))
        })
    })
}

fn paint(text: &str, style: &str, is_coloured: bool) -> String {
    match is_coloured && !style.is_empty() && !text.is_empty() {
        true => format!("{style}{text}{PLAIN}"),
        false => text.into(),
    }
}

#[derive(Default)]
struct Count {
    name: String,
    added: u64,
    removed: u64,
    is_binary: bool,
}

/// Takes `a/NAME b/NAME`, either of which may be in quotes.
fn name_in(header: &[u8]) -> String {
    let name = &header[header.len().div_ceil(2)..];
    let quoted = name.strip_prefix(b"\"b/").map(|rest| [b"\"", rest].concat());
    RawPath::from(quoted.unwrap_or(name.strip_prefix(b"b/").unwrap_or(header).into())).to_string()
}

pub fn show_stat(client: &Client, request: &Compare, colour: Colour, may_page: bool) -> Result<()> {
    let mut files = Vec::<Count>::new();
    read_lines(client, request, |line, part| {
        match (line.strip_prefix(FILE_START), files.last_mut()) {
            (Some(header), last) => {
                // A file that became a link has two entries.
                let name = name_in(&header[..header.len() - 1]);
                if last.is_none_or(|last| last.name != name) {
                    files.push(Count { name, ..Count::default() });
                }
            }
            (None, Some(file)) if part == Part::Hunk => {
                file.added += u64::from(line.starts_with(b"+"));
                file.removed += u64::from(line.starts_with(b"-"));
            }
            (None, Some(file)) => {
                file.is_binary |= part == Part::Binary || line.starts_with(b"Binary")
            }
            (None, None) => {}
        }
        Ok(())
    })?;
    let Some(most) = files.iter().map(|file| file.added + file.removed).max() else {
        return Ok(());
    };
    let width = files.iter().map(|file| file.name.chars().count()).max().unwrap_or(0);
    let (digits, is_coloured) = (most.to_string().len(), colour.is_on());
    let bar = |count: u64, sign: &str, style| {
        let length = (count * MAX_BAR_WIDTH).div_ceil(most.max(MAX_BAR_WIDTH));
        paint(&sign.repeat(length as usize), style, is_coloured)
    };
    paged(may_page, |into| {
        for Count { name, added, removed, is_binary } in &files {
            let count = if *is_binary { "Bin".into() } else { (added + removed).to_string() };
            let bars = bar(*added, "+", GREEN) + &bar(*removed, "-", RED);
            writeln!(into, "{}", format!(" {name:width$} | {count:>digits$} {bars}").trim_end())?;
        }
        let mut total = format!(" {} changed", counted(files.len() as u64, "file"));
        let (added, removed) =
            files.iter().fold((0, 0), |sum, it| (sum.0 + it.added, sum.1 + it.removed));
        for (count, noun, sign) in [(added, "insertion", '+'), (removed, "deletion", '-')] {
            total.extend((count > 0).then(|| format!(", {}({sign})", counted(count, noun))));
        }
        writeln!(into, "{total}").typed()
    })
}
