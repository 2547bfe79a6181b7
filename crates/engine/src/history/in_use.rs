//! Keeps a restore from pulling a file from under a process. The sandbox is held still throughout.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use sandbank_api::{Error, ErrorCode, ProcessInfo, RawPath, Result};
use sandbank_history::{Displaced, Draft, Files, Remedy, Restore};

use crate::machine::{Hold, Machine, Use};

const MAX_NAMED_PROCESSES: usize = 10;
const MAX_NAMED_FILES: usize = 5;

/// What a restore does about the processes that hold its files.
#[derive(Default)]
pub struct InUse {
    machine: Option<Arc<Machine>>,
    pub stopped: Vec<ProcessInfo>,
    /// The files that stay as they are.
    pub left: Vec<RawPath>,
}

impl InUse {
    /// Readies a restore around the files that are in use, or is `Busy`. It changes nothing.
    pub fn prepare<'a>(
        draft: Draft<'a>,
        machine: Option<Arc<Machine>>,
        stop_processes: bool,
    ) -> Result<(Restore<'a>, Self)> {
        let mut holds = HashMap::<_, Vec<Hold>>::new();
        for hold in machine.as_ref().map(|it| it.holds()).transpose()?.into_iter().flatten() {
            holds.entry(hold.file).or_default().push(hold);
        }
        let Some(machine) = machine.filter(|_| !holds.is_empty()) else {
            return Ok((draft.stage(&[], Vec::new())?, Self::default()));
        };
        let displaced = draft.displaced(&|file| holds.contains_key(file))?;
        let holds_on = |file: &Displaced| holds.get(&file.file).into_iter().flatten();

        let mut in_the_way = BTreeMap::<u32, BTreeSet<_>>::new();
        for file in &displaced {
            for hold in holds_on(file).filter(|hold| !can_go_on(hold.purpose, file)) {
                in_the_way.entry(hold.pid).or_default().insert((&file.path, hold.purpose));
            }
        }
        if !in_the_way.is_empty() && !stop_processes {
            return Err(busy(&machine, &in_the_way));
        }

        let (mut left, mut rewritten) = (Vec::new(), Vec::new());
        for file in &displaced {
            let staying = holds_on(file).filter(|hold| !in_the_way.contains_key(&hold.pid));
            let uses: Vec<_> = staying.map(|hold| hold.purpose).collect();
            // One that writes at its own offset would leave a gap in a shorter file.
            if file.remedy == Some(Remedy::Rewrite) && !uses.contains(&Use::Writing) {
                rewritten.extend(uses.first().map(|_| file.path.clone()));
            } else {
                left.extend(uses.first().map(|_| file.path.clone()));
            }
        }
        left.sort();
        let stopped = in_the_way.keys().map(|pid| machine.describe_process(*pid)).collect();
        Ok((draft.stage(&left, rewritten)?, Self { machine: Some(machine), stopped, left }))
    }

    /// Returns how many paths changed.
    pub fn commit(&self, ready: Restore) -> Result<u64> {
        let changed = ready.commit();
        // No process can tell that this comes last. Without a freezer it must: the death of a
        // shell makes the kernel continue its stopped jobs.
        if let Some(machine) = &self.machine {
            self.stopped.iter().try_for_each(|process| machine.kill_process(process.pid))?;
        }
        changed
    }
}

/// Tells whether a process has a file open only to write to it, which makes that a log.
pub fn open_logs(
    files: &Files,
    machine: Option<Arc<Machine>>,
) -> impl Fn(&RawPath) -> Result<bool> {
    let logs = LazyCell::new(move || -> Result<HashSet<_>> {
        let holds = machine.map(|it| it.holds()).transpose()?.into_iter().flatten();
        let writes = holds.filter(|hold| matches!(hold.purpose, Use::Appending | Use::Writing));
        Ok(writes.map(|hold| hold.file).collect())
    });
    move |path| {
        let logs = (*logs).as_ref().map_err(Error::clone)?;
        Ok(!logs.is_empty() && files.identity_of(path).is_some_and(|file| logs.contains(&file)))
    }
}

fn can_go_on(purpose: Use, file: &Displaced) -> bool {
    file.remedy.is_some()
        && match purpose {
            Use::Appending | Use::Writing => true,
            // Many loggers open their file so, but so do stores that remember offsets into it.
            Use::ReadingAndAppending => file.path.as_bytes().ends_with(b".log"),
            _ => false,
        }
}

fn busy(machine: &Machine, in_the_way: &BTreeMap<u32, BTreeSet<(&RawPath, Use)>>) -> Error {
    let processes = in_the_way.iter().map(|(pid, files)| {
        let files = files.iter().map(|(path, purpose)| format!("{path} {}", phrase(*purpose)));
        let command = machine.describe_process(*pid).command;
        format!("process {pid} ({command}) has {}", first_of(files, MAX_NAMED_FILES, ", "))
    });
    let processes = first_of(processes, MAX_NAMED_PROCESSES, "; ");
    let advice = "nothing was changed; end such processes first, or pass stop_processes";
    Error::new(ErrorCode::Busy, format!("{processes}; {advice}"))
}

fn first_of(items: impl ExactSizeIterator<Item = String>, most: usize, separator: &str) -> String {
    let more = items.len().saturating_sub(most);
    let more = (more > 0).then(|| format!("and {more} more"));
    items.take(most).chain(more).collect::<Vec<_>>().join(separator)
}

fn phrase(purpose: Use) -> &'static str {
    match purpose {
        Use::Appending | Use::Writing => "open for writing",
        Use::ReadingAndAppending | Use::ReadingAndWriting => "open for reading and writing",
        Use::Mapped => "mapped for writing",
        Use::Locked => "locked",
        Use::WorkingFolder => "as its working folder",
        Use::RootFolder => "as its root folder",
    }
}
