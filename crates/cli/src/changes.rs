//! What changed, as people see it: a short summary, or a patch.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use sandbank_api::{ChangeKind, Compare, Context, RawPath, Result};
use sandbank_client::{Changes, Client, Command, Sandbox};

use crate::output::write_whole;
use crate::stdio::{Outlet, counted, note, printable};
use crate::{failure, signals, steps, summary};

const MAX_SUMMARY_LINES: usize = 20;

/// Fetches and summarizes what a tracked command changed. A failure is reported here, because it
/// must not hide the command's own status.
pub fn tell(command: &Command, focus: &RawPath) -> Result<Option<Changes>> {
    report(command.changes(&signals::control()), focus)
}

pub fn report(done: Result<Changes>, focus: &RawPath) -> Result<Option<Changes>> {
    signals::check()?;
    match &done {
        Ok(done) => {
            summarize(done, focus);
            steps::uncovered(&done.uncovered).into_iter().for_each(note);
        }
        Err(error) => {
            failure::report(&error.clone().during("cannot tell what the command changed"))
        }
    }
    Ok(done.ok())
}

/// A tracked command's snapshots outlive its sandbox, with every file that it had.
pub fn tell_retention(sandbox: &Sandbox) {
    let Ok(status) = sandbox.client().status(&signals::control()) else { return };
    let span = match status.automatic_max_age {
        seconds if seconds % 86_400 == 0 => counted(seconds / 86_400, "day"),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    };
    let id = printable(sandbox.id());
    note(format_args!(
        "its snapshots are kept for {span}; to remove them now: sandbank rm --purge {id}"
    ));
}

/// Says nothing if nothing changed.
fn summarize(done: &Changes, focus: &RawPath) {
    if done.changes.is_empty() {
        return;
    }
    let count = |kind| done.changes.iter().filter(|change| change.kind == kind).count();
    let [added, changed, removed] =
        [ChangeKind::Added, ChangeKind::Modified, ChangeKind::Removed].map(count);
    let mut lines = vec![format!("{added} added, {changed} changed, {removed} removed")];
    let cut = |count| format!("and {count} more");
    lines.extend(summary::lines(&done.changes, focus, MAX_SUMMARY_LINES, cut));
    let (before, after) = (printable(&done.before.id), printable(&done.after.id));
    lines.push(format!("in full: sandbank diff --all {before} {after}"));
    note(lines.join("\n  "));
}

pub fn save_patch(client: &Client, request: &Compare, file: &Path) -> Result<()> {
    write_whole(file, |into| client.patch(request, into, &signals::control()).map(drop))
}

/// Byte for byte, except to a terminal.
pub fn print_patch(client: &Client, request: &Compare, mut outlet: Outlet) -> Result<()> {
    if !outlet.is_terminal() {
        return client.patch(request, &mut outlet, &signals::control()).map(drop);
    }
    let mut escaping = Escaping { into: outlet, pending: Vec::new() };
    client.patch(request, &mut escaping, &signals::control())?;
    escaping.flush().typed()
}

/// Shows control characters as escapes, but for tabs and line ends.
struct Escaping<W> {
    into: W,
    /// The start of a character that the next write may finish.
    pending: Vec<u8>,
}

impl<W: Write> Write for Escaping<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend_from_slice(bytes);
        let unfinished = self.pending.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let rest = self.pending.split_off(self.pending.len() - unfinished);
        self.flush()?;
        self.pending = rest;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut text = String::new();
        for piece in self.pending.split_inclusive(|byte| b"\n\t".contains(byte)) {
            let spacing = piece.last().filter(|byte| b"\n\t".contains(byte));
            text += &RawPath::from(&piece[..piece.len() - spacing.iter().len()]).to_string();
            text.extend(spacing.map(|byte| char::from(*byte)));
        }
        self.pending.clear();
        self.into.write_all(text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn escaped(bytes: &[u8], piece: usize) -> String {
        let mut escaping = Escaping { into: Vec::new(), pending: Vec::new() };
        bytes.chunks(piece).for_each(|piece| escaping.write_all(piece).expect("memory"));
        escaping.flush().expect("memory");
        String::from_utf8(escaping.into).expect("text")
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn escaping_is_safe_however_the_bytes_arrive(text: String, noise: Vec<u8>, piece in 1..9usize) {
            let bytes = [text.as_bytes(), &noise].concat();
            let shown = escaped(&bytes, piece);
            prop_assert!(!shown.replace(['\n', '\t'], "").contains(char::is_control));
            prop_assert_eq!(shown, escaped(&bytes, usize::MAX));
        }
    }
}
