//! Turns the server's merge into steps for the host. Nothing is written here.

use std::collections::HashSet;
use std::os::fd::AsFd;

use sandbank_api::{ApplyPlan, Change, ChangeKind, Compare, Context, FileKind, RawPath, Result};
use sandbank_client::Client;

use super::host::Origin;
use super::side::Side;
use super::state::{State, Step, parent, set_aside};
use super::tally::Tally;
use crate::copies::{Sent, Stamp};
use crate::signals;

const KEPT_OUT: &str = "the host's was kept out of the sandbox";

/// A sandbox's changes, merged into an origin as it was sent.
pub struct Merge<'a> {
    pub origin: &'a Origin,
    pub sent: Sent,
    pub plan: ApplyPlan,
}

impl Merge<'_> {
    /// The path in the origin of one in the sandbox.
    pub fn local(&self, remote: &RawPath) -> RawPath {
        let below = remote.names().skip(self.plan.top.names().count());
        below.fold(self.origin.start.clone(), |path, name| path.join(name))
    }

    pub fn comparison(&self) -> Compare {
        let (mut request, snapshots) = (Compare::default(), &self.plan.snapshots);
        (request.from, request.to) = (snapshots.ours.clone(), Some(snapshots.merged.clone()));
        request
    }

    /// Each folder is before its content. The folder that was given is never itself changed.
    pub fn changes(&self, client: &Client) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        let mut keep = |change: Change| {
            let is_inside = change.path.is_within(&self.plan.top);
            changes.extend((is_inside && !self.local(&change.path).is_empty()).then_some(change));
            Ok(())
        };
        client.diff(&self.comparison(), &mut keep, &signals::control())?;
        Ok(changes)
    }

    /// Gives the steps that can be taken, and those that were refused.
    pub fn steps(
        &self,
        client: &Client,
        changes: &[Change],
        tally: &mut Tally,
    ) -> Result<[Vec<Step>; 2]> {
        let side = Side::new(client.snapshot(&self.plan.snapshots.merged), changes)?;
        let mut steps: Vec<_> = changes.iter().map(|change| self.outline(change)).collect();
        let leaving = steps.iter().filter(|step| step.new == State::Absent);
        let leaving = leaving.filter_map(|step| self.stamp(step)).map(|it| it.inode).collect();
        let mut planner = Planner { merge: self, side, leaving, to_be_made: HashSet::new() };
        let refused = set_aside(&mut steps, |step| {
            signals::check()?;
            match planner.admit(step) {
                Ok(None) => return Ok(false),
                Ok(Some(reason)) => tally.refuse(self.origin, &step.path, reason),
                Err(why) => tally.fail(self.origin, &step.path, why)?,
            }
            Ok(true)
        })?;
        steps.retain(|step| !(step.is_only_a_mode() && step.old == step.new));
        Ok([steps, refused])
    }

    pub fn stamp(&self, step: &Step) -> Option<&Stamp> {
        self.sent.stamps.get(step.path.as_bytes())
    }

    /// Its states say only what is absent, and what is a folder.
    fn outline(&self, change: &Change) -> Step {
        let state = |is_absent, is_folder| match (is_absent, is_folder) {
            (true, _) => State::Absent,
            (_, true) => State::Folder { mode: 0 },
            _ => State::Special,
        };
        let path = self.local(&change.path);
        let was_folder = self.sent.stamps.get(path.as_bytes()).is_some_and(Stamp::is_folder);
        let old = state(change.kind == ChangeKind::Added, was_folder);
        let new =
            state(change.kind == ChangeKind::Removed, change.file_kind == FileKind::Directory);
        Step { path, remote: change.path.clone(), old, new, modified_ns: 0 }
    }

    /// Takes out the removals of folders in which something stays, and gives them.
    pub fn spare_folders(&self, steps: &mut Vec<Step>, tally: &mut Tally) -> Result<Vec<Step>> {
        let (mut cleared, mut spared) = (HashSet::new(), Vec::new());
        for step in std::mem::take(steps).into_iter().rev() {
            let mut staying = Vec::new();
            // If it cannot be listed, its removal says why.
            if step.clears() && step.old.is_folder() {
                let folder = self.origin.place(&step.path).and_then(|place| place.open_folder());
                let names = folder.and_then(|it| sandbank_folder::names(it.as_fd()).typed());
                staying.extend(names.unwrap_or_default().iter().map(|name| step.path.join(name)));
                staying.retain(|path| !cleared.contains(path));
            }
            let Sent { excluded, withheld, .. } = &self.sent;
            for path in staying.iter().filter(|it| excluded.contains(it) || withheld.contains(it)) {
                tally.refuse(self.origin, path, "its folder was removed, but it was kept out");
            }
            if staying.is_empty() {
                cleared.extend(step.clears().then(|| step.path.clone()));
                steps.push(step);
                continue;
            } else if step.new != State::Absent {
                tally.refuse(self.origin, &step.path, "something stays in the host's folder");
            }
            spared.push(step);
        }
        steps.reverse();
        Ok(spared)
    }
}

struct Planner<'a> {
    merge: &'a Merge<'a>,
    side: Side,
    /// The inodes that are to be removed.
    leaving: HashSet<u64>,
    /// Folders that the host lacks so far.
    to_be_made: HashSet<Vec<u8>>,
}

impl Planner<'_> {
    /// Fills in the step's states. Gives the reason, if it must not be taken.
    fn admit(&mut self, step: &mut Step) -> Result<Option<&'static str>> {
        let Merge { origin, sent, .. } = self.merge;
        if sent.withheld.contains(&step.path) {
            return Ok(Some("the host's has credentials that were kept out of the sandbox"));
        } else if sent.excluded.contains(&step.path)
            || (step.old != State::Absent && self.merge.stamp(step).is_none())
        {
            return Ok(Some(KEPT_OUT));
        } else if step.new != State::Absent {
            let info = self.side.stat(&step.remote)?;
            (step.modified_ns, step.new) = (info.modified_ns, State::of(info));
        }
        if step.new == State::Special {
            return Ok(Some("only files, folders and links are copied back"));
        } else if !self.to_be_made.contains(parent(&step.path)) {
            let found = origin.place(&step.path)?.look()?;
            // Where case is ignored, a name that is new may stand for one that is removed.
            let is_leaving = |it| self.leaving.contains(&Stamp::of(&it).inode);
            if step.old != State::Absent {
                found.require(self.merge.stamp(step), false)?;
                step.old = found.state;
            } else if found.status.is_some_and(|status| !is_leaving(status)) {
                return Ok(Some("the host has one, which the sandbox did not"));
            }
        }
        if step.new.is_folder() && !step.old.is_folder() {
            self.to_be_made.insert(step.path.as_bytes().into());
        }
        Ok(None)
    }
}
