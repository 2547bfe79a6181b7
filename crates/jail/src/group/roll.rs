//! Stops and kills a sandbox's processes where there is no cgroup to do it.
//!
//! Each command has a cgroup namespace of its own. Its children inherit that and lack the privilege
//! to leave it, so it tells them apart as surely as a cgroup would. In a nested sandbox they can
//! leave it, as bubblewrap does, so there each command also has a tag: a number of its own as its
//! limit on file locks, which is inherited too, and which Linux does not enforce.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use rustix::process::Signal;
use sandbank_api::{Context, Result};
use sandbank_folder::Identity;
use sandbank_guest::channel;
use sandbank_guest::protocol::Placement;

use super::census::{GUEST, Process, State, ids};
use super::footprint::{Footprint, times};
use crate::cgroup::{FREEZE_WAIT, KILL_WAIT, stuck_in_the_kernel, would_not_hold_still};

/// How long children may run on while their parent is slow to stop.
const PARENTS_FIRST: Duration = Duration::from_secs(1);
/// How often a kill looks again only because processes ended before it could tell whose they were.
const MAX_DOUBTS: usize = 100;
const FIRST_TAG: u64 = 1 << 40;

pub struct Roll {
    proc: OwnedFd,
    next_tag: Option<AtomicU64>,
    /// Those that a freeze has stopped, parents first.
    stopped: Mutex<Vec<u32>>,
}

pub struct CommandRoll {
    roll: Arc<Roll>,
    mark: Mutex<Mark>,
    tag: Option<u64>,
}

enum Mark {
    /// The guest sends the namespace on this socket before it starts the command.
    Awaited(OwnedFd),
    /// While it is held, its number goes to no other namespace.
    Namespace(Arc<OwnedFd>),
    Released,
}

impl Roll {
    pub(crate) fn new(proc: OwnedFd, is_nested: bool) -> Arc<Self> {
        let next_tag = is_nested.then(|| AtomicU64::new(FIRST_TAG));
        Arc::new(Self { proc, next_tag, stopped: Mutex::default() })
    }

    pub(super) fn for_command(self: &Arc<Self>) -> Result<(CommandRoll, Placement, OwnedFd)> {
        let (socket, guest_end) = channel::pair()?;
        rustix::io::ioctl_fionbio(&socket, true).typed()?;
        let mark = Mutex::new(Mark::Awaited(socket));
        let tag = self.next_tag.as_ref().map(|next| next.fetch_add(1, Ordering::Relaxed));
        Ok((
            CommandRoll { roll: Arc::clone(self), mark, tag },
            Placement::Namespace { tag },
            guest_end,
        ))
    }

    pub(super) fn has_processes(&self) -> bool {
        ids(self.proc.as_fd()).is_ok_and(|ids| !ids.is_empty())
    }

    pub(super) fn footprint(&self) -> Footprint {
        let proc = self.proc.as_fd();
        let mut footprint = Footprint::of(proc, ids(proc).unwrap_or_default().into_iter());
        let [_, of_ended_commands] = times(proc, GUEST);
        footprint.processor_time += of_ended_commands;
        footprint
    }

    fn open(&self, id: u32) -> io::Result<Option<Process>> {
        Process::open(self.proc.as_fd(), id)
    }

    /// Parents stop first and go on last, so a shell never sees its job stopped, and no parent is
    /// left waiting for a stopped child of `vfork`.
    pub(super) fn freeze(&self) -> Result<()> {
        let (began, mut pause) = (Instant::now(), Duration::from_micros(50));
        let mut still_before = None;
        let mut wait = || loop {
            let listed = ids(self.proc.as_fd())?;
            let mut running = HashMap::new();
            for id in &listed {
                if let Some(process) = self.open(*id)?
                    && let (State::Running, parent) = process.state()?
                {
                    running.insert(*id, parent);
                }
            }
            // One look can miss a child that was born during it.
            if running.is_empty() && still_before.as_ref() == Some(&listed) {
                return Ok(());
            } else if began.elapsed() > FREEZE_WAIT {
                return Err(would_not_hold_still());
            }
            still_before = running.is_empty().then_some(listed);
            let is_due = |parent| !running.contains_key(parent) || began.elapsed() > PARENTS_FIRST;
            for (id, _) in running.iter().filter(|(_, parent)| is_due(parent)) {
                self.open(*id)?.inspect(|process| process.signal(Signal::STOP));
                let mut stopped = self.stopped.lock();
                if !stopped.contains(id) {
                    stopped.push(*id);
                }
            }
            if !running.is_empty() {
                thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(5));
            }
        };
        wait().inspect_err(|_| self.thaw())
    }

    pub(super) fn thaw(&self) {
        for id in std::mem::take(&mut *self.stopped.lock()).into_iter().rev() {
            if let Ok(Some(process)) = self.open(id) {
                process.signal(Signal::CONT);
            }
        }
    }
}

/// What one look through the sandbox's processes found.
#[derive(Default)]
struct Tally {
    members: usize,
    ended: HashSet<u32>,
}

impl CommandRoll {
    fn namespace(&self) -> Option<Arc<OwnedFd>> {
        let mut mark = self.mark.lock();
        if let Mark::Awaited(socket) = &*mark {
            let namespace = channel::receive::<()>(socket.as_fd()).ok()??.descriptors.pop()?;
            *mark = Mark::Namespace(Arc::new(namespace));
        }
        if let Mark::Namespace(namespace) = &*mark { Some(Arc::clone(namespace)) } else { None }
    }

    fn for_each(&self, visit: impl Fn(&Process)) -> io::Result<Tally> {
        let mut tally = Tally::default();
        let Some(namespace) = self.namespace() else { return Ok(tally) };
        let wanted = Identity::of(namespace.as_fd())?;
        // The newest first, since those are the likeliest to fork and end.
        let mut listed = ids(self.roll.proc.as_fd())?;
        listed.sort_unstable_by(|one, other| other.cmp(one));
        for id in listed {
            let process = self.roll.open(id)?;
            let has_tag =
                || self.tag.is_some() && process.as_ref().and_then(Process::tag) == self.tag;
            match process.as_ref().map(Process::cgroup_namespace).transpose()?.flatten() {
                Some(found) if found == wanted || has_tag() => {
                    process.iter().for_each(&visit);
                    tally.members += 1;
                }
                Some(_) => {}
                None => tally.ended.extend([id]),
            }
        }
        Ok(tally)
    }

    pub(super) fn signal(&self, signal: Signal) {
        if let Err(error) = self.for_each(|process| process.signal(signal)) {
            tracing::warn!(%error, "cannot signal a command");
        }
    }

    pub(super) fn kill(&self) -> Result<()> {
        let (deadline, mut doubts) = (Instant::now() + KILL_WAIT, 0..MAX_DOUBTS);
        let mut ended_before = HashSet::new();
        loop {
            let Tally { members, ended } = self.for_each(|process| process.signal(Signal::KILL))?;
            // One that has just ended may have left a child that is not listed yet.
            if members == 0 && (ended.is_subset(&ended_before) || doubts.next().is_none()) {
                return Ok(());
            } else if Instant::now() > deadline {
                return Err(stuck_in_the_kernel());
            } else if members > 0 {
                thread::sleep(Duration::from_millis(1));
            }
            ended_before = ended;
        }
    }

    pub(super) fn has_processes(&self) -> bool {
        self.for_each(|_| {}).is_ok_and(|tally| tally.members > 0)
    }

    pub(super) fn release(&self) {
        if self.for_each(|_| {}).is_ok_and(|tally| tally.members == 0 && tally.ended.is_empty()) {
            *self.mark.lock() = Mark::Released;
        }
    }
}
