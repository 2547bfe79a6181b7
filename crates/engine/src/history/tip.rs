//! Keeps the log's tip at the newest automatic snapshot, and knows when that is still the present.

use std::sync::{Arc, Weak};
use std::time::Duration;

use sandbank_api::{LogEntry, LogEvent, RawPath, Result, TakeSnapshot, now_ms};
use sandbank_history::{Exclusions, Scope, Stop, View, browse};
use sandbank_store::Snapshot;

use super::session::Session;
use super::{History, Occasion};
use crate::log::{ChangeList, Found, Role};
use crate::machine::Machine;
use crate::record::Span;

/// An automatic snapshot serves again while nothing changes, but not so long that it might expire.
pub const REUSE_WITHIN: Duration = Duration::from_secs(600);

/// A moment at which the sandbox had no process. From then on, only a call that passes the gate,
/// or a new guest, can change its files.
pub struct Idle {
    gate_changes: u64,
    machine: Option<Weak<Machine>>,
}

impl History {
    /// Whether nothing can have changed the files since this snapshot, and no process runs.
    pub(crate) fn is_unmoved_since(&self, snapshot: &Snapshot) -> bool {
        self.unmoved().is_some_and(|now| now.root == snapshot.root)
    }

    /// The last automatic snapshot, if nothing can have changed the files since.
    pub(super) fn unmoved(&self) -> Option<Snapshot> {
        let (last, machine) = (self.last_idle.lock(), self.slot.current());
        let (snapshot, idle) = last.as_ref()?;
        (idle.gate_changes == self.slot.gate.changes()
            && idle.machine.as_ref().map(Weak::as_ptr) == machine.as_ref().map(Arc::as_ptr))
        .then(|| snapshot.clone())
    }
}

pub fn list_changes(old: &View, new: &View, scope: &Scope, stop: Stop) -> Result<ChangeList> {
    let mut changes = ChangeList::default();
    for change in sandbank_history::changes(old, new, scope, stop) {
        changes.push(change?);
    }
    Ok(changes)
}

/// Where a call on these paths can have acted, whether or not it followed a last link.
fn with_links_followed(views: [&View; 2], paths: Vec<RawPath>) -> Vec<RawPath> {
    let real = |path: RawPath| browse::real_paths(views, &path).unwrap_or_else(|_| vec![path]);
    paths.into_iter().flat_map(real).collect()
}

impl Session {
    /// Call it while the gate is closed. Through a mount, another sandbox's process may have
    /// been handed one of its open files.
    pub(super) fn idle(&self, has_processes: bool) -> Option<Idle> {
        let slot = &self.history.slot;
        let machine = slot.current().as_ref().map(Arc::downgrade);
        (self.record.mounted_paths().is_empty() && !has_processes)
            .then(|| Idle { gate_changes: slot.gate.changes(), machine })
    }

    pub(super) fn note_idle(&self, taken: &Snapshot, idle: Option<Idle>) {
        if taken.info.automatic {
            *self.history.last_idle.lock() = idle.map(|idle| (taken.clone(), idle));
        }
    }

    /// A snapshot of the files as they are now, which the log then adds up to.
    pub(super) fn present(&mut self) -> Result<Snapshot> {
        let rules = self.record.network.rules.as_ref().filter(|rules| rules.closes_anything());
        let serves = |Snapshot { info, .. }: &Snapshot| {
            info.network.as_ref() == rules
                && info.lineage == self.record.lineage()
                && self.record.mounted_paths().is_empty()
                && now_ms().abs_diff(info.created_at_ms) < REUSE_WITHIN.as_millis() as u64
                && self.image.bare.store.snapshot(&info.id).is_ok()
        };
        let present = match self.history.unmoved().filter(serves) {
            Some(last) => last,
            None => self.take(TakeSnapshot::default(), Occasion::Tracking)?,
        };
        self.advance_log(&present);
        self.history.log.advance(&present, None);
        Ok(present)
    }

    /// Logs what differs between the tip and `snapshot`, if any step is to have it.
    pub(super) fn advance_log(&self, snapshot: &Snapshot) {
        let (log, closing) = (&self.history.log, &self.history.slot.closing);
        if !self.owner.is_tracked() && !log.is_recording() {
            return;
        }
        let compare = |tip: Snapshot| {
            let (old, new) = (self.image.under(&tip), self.image.under(snapshot));
            let uncovered = self.record.mounted_paths();
            let changes = Exclusions::new(&[], uncovered.clone()).and_then(|mounts| {
                list_changes(&old, &new, &Scope::new(None, mounts), &|| closing.is_cancelled())
            });
            Found {
                span: Span {
                    before: tip.info.id,
                    after: snapshot.info.id.clone(),
                    ..Span::default()
                },
                changes: changes.map_err(|error| error.during("cannot list the changes")),
                call_paths: log.contested_paths().map(|it| with_links_followed([&old, &new], it)),
                uncovered,
            }
        };
        match log.tip() {
            Ok(tip) => {
                log.advance(snapshot, tip.filter(|it| it.root != snapshot.root).map(compare))
            }
            Err(error) => log.note_gap(error),
        }
    }

    /// Logs a step that changed the files since `before`, while the sandbox is still held still.
    /// The snapshot after it is taken here, unless `after` gives it or says why there is none.
    pub fn note_step(
        &mut self,
        event: LogEvent,
        before: &Snapshot,
        after: Option<Result<Snapshot>>,
    ) -> LogEntry {
        let log = Arc::clone(&self.history.log);
        // The files have changed, so it is too late for the caller to cancel.
        self.cancel = self.history.services.stopping.clone();
        self.record = self.owner.current_record();
        log.advance(before, None);
        let at_ms = log.open(event.clone(), Role::Exclusive, |entry| {
            entry.before = Some(before.info.id.clone());
            entry.uncovered = self.record.mounted_paths();
        });
        let after = match after {
            Some(known) => known.inspect(|after| self.advance_log(after)),
            None => self.take_while_still(),
        };
        log.show(at_ms, |entry| match after {
            Ok(after) => entry.after = Some(after.info.id),
            Err(error) => entry.gap = Some(error),
        });
        let entry = log.close(at_ms);
        log.save();
        entry.unwrap_or_else(|| LogEntry::new(String::new(), at_ms, event))
    }
}
