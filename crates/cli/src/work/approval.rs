//! A checkout's manifest acts with the user's rights, so nothing reads it until they have.

use std::fs::{self, DirBuilder};
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Error, RawPath, Result, local};
use sandbank_manifest::Manifest;

use super::checkout::digest;
use crate::stdio::{STDERR, Stdin, note, printable};

/// In the data folder: for each manifest's path, the digest of the text that was last approved.
const APPROVALS: &str = "approved-manifests";

fn record_of(file: &Path) -> Result<PathBuf> {
    Ok(local::default_data_dir()?.join(APPROVALS).join(digest(file.as_os_str().as_bytes(), 32)))
}

/// An agent may have removed it, and its limits with it.
pub fn warn_if_gone(file: &Path) {
    if !file.exists() && record_of(file).is_ok_and(|record| record.exists()) {
        let name = RawPath::from(file);
        note(format_args!("warning: {name} is gone, so this sandbox has none of its settings"));
    }
}

/// The text of `file`, once the user has agreed to exactly that.
pub fn approved_text(file: &Path) -> Result<String> {
    let name = RawPath::from(file);
    if !file.is_file() {
        return Err(Error::invalid(format!("{name} is not a regular file")));
    }
    let text = Manifest::text(file)?;
    let (record, wanted) = (record_of(file)?, digest(&text, 64));
    match fs::read_to_string(&record) {
        Ok(approved) if approved == wanted => return Ok(text),
        Ok(_) => note(format_args!("{name} has changed since you approved it:")),
        Err(_) => note(format_args!("{name} gives this checkout's settings:")),
    }
    let lines = text.lines().map(|line| format!("  | {}\n", printable(&line.replace('\t', "  "))));
    STDERR.send(lines.collect::<String>().as_bytes())?;
    note("it acts with your rights: it can send your files and variables to the sandbox or a host");
    if !(io::stdin().is_terminal() && STDERR.is_terminal()) {
        return Err(Error::invalid(format!(
            "{name} is not approved, and there is no terminal to ask on; approve it in one, or \
             pass --manifest {name} to use it as it is, or --no-manifest"
        )));
    }
    if !is_agreed("Approve it? [y/N] ")? {
        return Err(Error::invalid(format!("{name} is not approved; --no-manifest does without")));
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(record.with_file_name(""));
    made.and_then(|()| fs::write(&record, wanted)).during(record.display())?;
    Ok(text)
}

/// Byte by byte, since what follows the line is for the command.
fn is_agreed(question: &str) -> Result<bool> {
    STDERR.send(question.as_bytes())?;
    let (mut answer, mut byte) = (Vec::new(), [0]);
    while Stdin.read(&mut byte)? == 1 && byte != *b"\n" {
        answer.push(byte[0].to_ascii_lowercase());
    }
    Ok(matches!(answer.trim_ascii(), b"y" | b"yes"))
}
