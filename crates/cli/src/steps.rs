//! The steps of a log, in words.

use sandbank_api::{CommandInfo, LogEntry, LogEvent, RawPath};

use crate::stdio::{printable, quoted};

/// The most names in one line.
const MAX_NAMES: usize = 5;

fn some_of<T: ToString>(names: &[T]) -> String {
    let (shown, cut) = names.split_at(names.len().min(MAX_NAMES));
    let shown = shown.iter().map(T::to_string).collect::<Vec<_>>().join(" ");
    if cut.is_empty() { shown } else { format!("{shown} and {} more", cut.len()) }
}

pub fn state(command: &CommandInfo) -> String {
    match command.exit {
        None => "running".into(),
        Some(exit) if exit.interrupted => "interrupted".into(),
        Some(exit) => format!("exited {}", exit.code),
    }
}

pub fn command_line(command: &CommandInfo) -> String {
    let argv = command.argv.iter().map(|word| match str::from_utf8(word.as_bytes()) {
        Ok(text) => printable(&quoted(text)),
        Err(_) => format!("'{word}'"),
    });
    let script = command.script.iter().map(ToString::to_string);
    script.chain(argv).collect::<Vec<_>>().join(" ")
}

/// One word for what it was, and the details.
pub fn describe(entry: &LogEntry) -> (&'static str, String) {
    let part = |paths: &Option<Vec<RawPath>>, source: &str| {
        let what = paths.as_deref().map_or("everything".into(), some_of);
        format!("{what} from {}", printable(source))
    };
    match &entry.event {
        LogEvent::Command { command } => {
            let is_known = entry.running || command.exit.is_some();
            let state = if is_known { state(command) } else { "its end was not seen".into() };
            let event = match command.language {
                Some(_) => "code",
                None if command.pty => "terminal",
                None => "command",
            };
            (event, format!("{} ({state})", command_line(command)))
        }
        LogEvent::File { call, paths } => (call.name(), some_of(paths)),
        LogEvent::Snapshot { snapshot } => {
            ("snapshot", printable(snapshot.name.as_deref().unwrap_or("-")))
        }
        LogEvent::Restore { snapshot, paths } => ("restore", part(paths, snapshot)),
        LogEvent::Undo { step, paths } => ("undo", part(paths, step)),
        LogEvent::Merge { sandbox, snapshot, paths } => {
            ("merge", part(paths, sandbox.as_ref().unwrap_or(snapshot)))
        }
        LogEvent::Unexplained => ("unexplained", "changes that no other step explains".into()),
    }
}

/// Names the mounts, if there are any.
pub fn uncovered(mounts: &[RawPath]) -> Option<String> {
    let names: Vec<_> = mounts.iter().map(RawPath::to_string).collect();
    (!names.is_empty()).then(|| format!("mounts not covered: {}", names.join(" ")))
}

/// What else a reader should know of a step, a line for each thing.
pub fn remarks(entry: &LogEntry) -> Vec<String> {
    let named = |label: &str, names: &[String]| {
        (!names.is_empty()).then(|| format!("{label}: {}", printable(&some_of(names))))
    };
    let remarks = [
        entry.gap.as_ref().map(|gap| format!("gap, not recorded: {}", printable(&gap.message))),
        named("overlaps", &entry.overlaps),
        uncovered(&entry.uncovered),
        named("contacted", &entry.contacted),
        named("refused", &entry.refused),
    ];
    remarks.into_iter().flatten().collect()
}
