//! The steps that are open or not yet stored, and which of them a change belongs to.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandbank_api::{Error, LogEntry, LogEvent, RawPath, Result, now_ms, random_hex};
use sandbank_network::Mark;

use super::changes::ChangeList;
use super::{Found, LISTED_WHILE_RUNNING};
use crate::network::Network;
use crate::record::{Span, Step};

const MAX_OVERLAPS: usize = 100;
/// How many steps wait in memory while the database takes none.
const MAX_UNSAVED: usize = 10_000;

/// Which changes are an open step's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// None.
    Untracked,
    /// All that no file call or restore explains. Commands cannot be told apart, so they share.
    Command,
    /// Those at the paths that it names, or all if it `is_alone`. One is open at a time.
    Call { is_alone: bool },
    /// All, since nothing else runs.
    Exclusive,
}

struct Held {
    step: Arc<Step>,
    role: Role,
    began: Mark,
    is_shown: bool,
    is_saved: bool,
}

pub struct Recent {
    network: Arc<Network>,
    /// When a step last ended. An unexplained one has the hosts since then.
    last_end: Mark,
    /// By their times.
    steps: BTreeMap<u64, Held>,
    latest_time: u64,
    /// The log has told of a failure, and nothing has been recorded since.
    is_in_gap: bool,
}

impl Held {
    fn edit(&mut self) -> &mut Step {
        self.is_saved = false;
        Arc::make_mut(&mut self.step)
    }

    fn note_hosts(&mut self, network: &Network) {
        let (hosts, entry) = (network.gateway.hosts_since(self.began), &self.step.entry);
        if hosts.0 != entry.contacted || hosts.1 != entry.refused {
            let entry = &mut self.edit().entry;
            (entry.contacted, entry.refused) = hosts;
        }
    }

    fn gain(&mut self, span: Span, changes: Result<ChangeList>) {
        if changes.as_ref().is_ok_and(ChangeList::is_empty) {
            return;
        }
        self.is_shown = true;
        let Step { entry, spans } = self.edit();
        match changes {
            Ok(changes) => changes.add_to(entry),
            Err(error) => entry.gap = Some(error),
        }
        let is_whole = |span: &Span| span.only.is_none() && span.except.is_empty();
        match spans.last_mut() {
            Some(last)
                if last.after == span.before
                    && last.youngest_ms == span.youngest_ms
                    && is_whole(last)
                    && is_whole(&span) =>
            {
                last.after = span.after;
            }
            _ => spans.push(span),
        }
    }
}

impl Recent {
    pub fn new(network: Arc<Network>) -> Self {
        let last_end = network.gateway.mark();
        Self { network, last_end, steps: BTreeMap::new(), latest_time: 0, is_in_gap: false }
    }

    pub fn time(&mut self) -> u64 {
        self.latest_time = now_ms().max(self.latest_time + 1);
        self.latest_time
    }

    pub fn skip_to(&mut self, time: u64) {
        self.latest_time = self.latest_time.max(time);
    }

    fn hold(&mut self, id: Option<String>, event: LogEvent, role: Role) -> &mut Held {
        let id = id.unwrap_or_else(|| format!("st{}", random_hex(8)));
        let mut entry = LogEntry::new(id, self.time(), event);
        // A snapshot changes nothing, so nothing can be mistaken for its work.
        if !matches!(entry.event, LogEvent::Snapshot { .. }) {
            for other in self.steps.values_mut().filter(|other| other.step.entry.running) {
                if entry.overlaps.len() < MAX_OVERLAPS {
                    entry.overlaps.push(other.step.entry.id.clone());
                }
                if other.step.entry.overlaps.len() < MAX_OVERLAPS {
                    other.edit().entry.overlaps.push(entry.id.clone());
                }
            }
        }
        if self.steps.len() >= MAX_UNSAVED {
            let ended = self.steps.iter().find(|(_, held)| !held.step.entry.running);
            if let Some(oldest) = ended.map(|(at_ms, _)| *at_ms) {
                self.steps.remove(&oldest);
            }
        }
        let (at_ms, step) = (entry.at_ms, Arc::new(Step { entry, spans: Vec::new() }));
        let began = self.network.gateway.mark();
        self.steps.entry(at_ms).or_insert(Held {
            step,
            role,
            began,
            is_shown: true,
            is_saved: false,
        })
    }

    pub fn add(&mut self, id: Option<String>, event: LogEvent) {
        self.hold(id, event, Role::Untracked);
    }

    pub fn add_gap(&mut self, error: Error) {
        if !std::mem::replace(&mut self.is_in_gap, true) {
            self.hold(None, LogEvent::Unexplained, Role::Untracked).edit().entry.gap = Some(error);
        }
    }

    pub fn open(&mut self, event: LogEvent, role: Role, fill: impl FnOnce(&mut LogEntry)) -> u64 {
        let id = match &event {
            LogEvent::Command { command } => Some(command.id.clone()),
            _ => None,
        };
        let held = self.hold(id, event, role);
        held.is_shown = false;
        let entry = &mut held.edit().entry;
        entry.running = true;
        fill(entry);
        entry.at_ms
    }

    pub fn show(&mut self, at_ms: u64, change: impl FnOnce(&mut LogEntry)) {
        if let Some(held) = self.steps.get_mut(&at_ms) {
            held.is_shown = true;
            change(&mut held.edit().entry);
        }
    }

    pub fn seal(&mut self, at_ms: u64) {
        let Some(held) = self.steps.get_mut(&at_ms) else { return };
        if std::mem::replace(&mut held.role, Role::Untracked) != Role::Command {
            return;
        }
        // A server or a terminal that ran all around this command still lists what changed
        // meanwhile. But that is most likely this one's work, which their undo must leave.
        let is_shared = |span: &Span| span.youngest_ms >= at_ms;
        for (_, outer) in self.steps.range_mut(..at_ms) {
            if outer.role == Role::Command && outer.step.spans.last().is_some_and(is_shared) {
                outer.edit().spans.retain(|span| !is_shared(span));
            }
        }
    }

    pub fn close(&mut self, at_ms: u64) -> Option<LogEntry> {
        let held = self.steps.get_mut(&at_ms)?;
        if !held.is_shown {
            let id = held.step.entry.id.clone();
            self.steps.remove(&at_ms);
            for other in self.steps.values_mut().filter(|it| it.step.entry.overlaps.contains(&id)) {
                other.edit().entry.overlaps.retain(|one| *one != id);
            }
            return None;
        }
        held.role = Role::Untracked;
        held.note_hosts(&self.network);
        self.last_end = self.network.gateway.mark();
        let entry = &mut held.edit().entry;
        entry.running = false;
        self.is_in_gap |= entry.gap.is_some();
        let changes = std::mem::take(&mut entry.changes);
        let brief = entry.clone();
        entry.changes = changes;
        Some(brief)
    }

    pub fn is_recording(&self) -> bool {
        self.steps.values().any(|held| held.role != Role::Untracked)
    }

    pub fn contested_paths(&self) -> Option<Vec<RawPath>> {
        self.steps.values().find_map(|Held { step, role, .. }| match (&step.entry.event, role) {
            (LogEvent::File { paths, .. }, Role::Call { is_alone }) if !paths.is_empty() => {
                (!is_alone || !step.entry.overlaps.is_empty()).then(|| paths.clone())
            }
            _ => None,
        })
    }

    fn with_role(&mut self, is_wanted: fn(Role) -> bool) -> impl Iterator<Item = &mut Held> {
        self.steps.values_mut().filter(move |held| is_wanted(held.role))
    }

    /// Gives each change to the steps that can have made it.
    pub fn assign(&mut self, found: Option<Found>) {
        self.is_in_gap = false;
        let Some(Found { mut span, mut changes, call_paths, uncovered }) = found else { return };
        if let Some(exclusive) = self.with_role(|role| role == Role::Exclusive).next() {
            return exclusive.gain(span, changes);
        }
        if let Some(call) = self.with_role(|role| matches!(role, Role::Call { .. })).next() {
            let parts = changes.as_mut().ok().zip(call_paths);
            match parts.and_then(|(changes, paths)| changes.split_off(&paths)) {
                Some((own, tops)) if changes.as_ref().is_ok_and(|rest| !rest.is_empty()) => {
                    call.gain(Span { only: Some(tops.clone()), ..span.clone() }, Ok(own));
                    span.except = tops;
                }
                Some((own, _)) => return call.gain(span, Ok(own)),
                None => return call.gain(span, changes),
            }
        }
        if changes.as_ref().is_ok_and(ChangeList::is_empty) {
            return;
        }
        let mut commands: Vec<_> = self.with_role(|role| role == Role::Command).collect();
        if let Some(last) = commands.pop() {
            span.youngest_ms = last.step.entry.at_ms;
            commands.into_iter().for_each(|one| one.gain(span.clone(), changes.clone()));
            return last.gain(span, changes);
        }
        let since = std::mem::replace(&mut self.last_end, self.network.gateway.mark());
        let hosts = self.network.gateway.hosts_since(since);
        let held = self.hold(None, LogEvent::Unexplained, Role::Untracked);
        let entry = &mut held.edit().entry;
        (entry.contacted, entry.refused) = hosts;
        (entry.before, entry.after) = (Some(span.before.clone()), Some(span.after.clone()));
        entry.uncovered = uncovered;
        held.gain(span, changes);
    }

    /// Oldest first.
    pub fn shown(&mut self) -> Vec<Arc<Step>> {
        for held in self.steps.values_mut().filter(|held| held.step.entry.running) {
            held.note_hosts(&self.network);
        }
        self.steps
            .values()
            .filter(|held| held.is_shown)
            .map(|held| Arc::clone(&held.step))
            .collect()
    }

    pub fn is_open(&self, entry: &LogEntry) -> bool {
        self.steps.get(&entry.at_ms).is_some_and(|held| held.step.entry.id == entry.id)
    }

    /// `with_abridged` adds those that were stored with only the start of their lists.
    pub fn unsaved(&self, with_abridged: bool) -> Vec<Arc<Step>> {
        let is_due = |Held { step, is_saved, .. }: &Held| {
            !is_saved || with_abridged && step.entry.changes.len() > LISTED_WHILE_RUNNING
        };
        let unsaved = self.steps.values().filter(|held| held.is_shown && is_due(held));
        unsaved.map(|held| Arc::clone(&held.step)).collect()
    }

    /// A step that was edited meanwhile is a copy by now, and stays unsaved.
    pub fn note_saved(&mut self, saved: &[Arc<Step>]) {
        for step in saved {
            let held = self.steps.entry(step.entry.at_ms);
            held.and_modify(|held| held.is_saved = Arc::ptr_eq(&held.step, step));
        }
        self.steps.retain(|_, held| held.step.entry.running || !held.is_saved);
    }
}
