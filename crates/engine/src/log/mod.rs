//! What was done in a sandbox: its steps, and what each one changed.
//!
//! The log adds up to one snapshot, its *tip*. Each new automatic snapshot becomes the tip, and
//! what differs from the last one goes to the steps that are open, or else to a step of its own.
//! Steps stay in memory until they have ended and are stored, and readers see both.

mod changes;
mod open;
mod read;

use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::{Error, LogEntry, LogEvent, RawPath, Result};
use sandbank_store::Snapshot;

use crate::network::Network;
use crate::record::{Span, Step};
use crate::services::Services;
pub use changes::{ChangeList, cut};
use open::Recent;
pub use open::Role;

/// A running step is stored again with each other step, so only this much of its list is. After a
/// crash, its spans give the rest.
pub const LISTED_WHILE_RUNNING: usize = 256;

pub struct EventLog {
    id: String,
    services: Arc<Services>,
    recent: Mutex<Recent>,
    /// Locked before `recent`, and held while the database is used.
    tip: Mutex<Tip>,
}

#[derive(Default)]
struct Tip {
    snapshot: Option<Snapshot>,
    is_loaded: bool,
    is_unsaved: bool,
}

/// What differs between the tip and a newer snapshot.
pub struct Found {
    pub span: Span,
    pub changes: Result<ChangeList>,
    /// Where the open file call acts, if something else may have changed files meanwhile.
    pub call_paths: Option<Vec<RawPath>>,
    pub uncovered: Vec<RawPath>,
}

fn abridged(Step { entry, spans }: &Step) -> Step {
    let entry = LogEntry {
        id: entry.id.clone(),
        event: entry.event.clone(),
        before: entry.before.clone(),
        after: entry.after.clone(),
        changes: entry.changes.iter().take(LISTED_WHILE_RUNNING).cloned().collect(),
        overlaps: entry.overlaps.clone(),
        uncovered: entry.uncovered.clone(),
        contacted: entry.contacted.clone(),
        refused: entry.refused.clone(),
        gap: entry.gap.clone(),
        ..*entry
    };
    Step { entry, spans: spans.clone() }
}

impl EventLog {
    pub fn new(id: &str, services: Arc<Services>, network: Arc<Network>) -> Arc<Self> {
        let (recent, tip) = (Mutex::new(Recent::new(network)), Mutex::default());
        Arc::new(Self { id: id.to_owned(), services, recent, tip })
    }

    /// The time now, but later than any that the log has, so that its order is never in doubt.
    pub fn time(&self) -> u64 {
        self.recent.lock().time()
    }

    /// Adds a step that takes no time and changes nothing. It blocks.
    pub fn note(&self, id: &str, event: LogEvent) {
        self.recent.lock().add(Some(id.to_owned()), event);
        self.save();
    }

    /// Says that recording fails, unless the log says so already. It blocks.
    pub fn note_gap(&self, error: Error) {
        self.recent.lock().add_gap(error);
        self.save();
    }

    /// Begins a step, and gives its time, by which the next calls know it. Readers do not see it
    /// until it is shown or has changed something.
    pub fn open(&self, event: LogEvent, role: Role, fill: impl FnOnce(&mut LogEntry)) -> u64 {
        self.recent.lock().open(event, role, fill)
    }

    pub fn show(&self, at_ms: u64, change: impl FnOnce(&mut LogEntry)) {
        self.recent.lock().show(at_ms, change);
    }

    /// No later change is this step's.
    pub fn seal(&self, at_ms: u64) {
        self.recent.lock().seal(at_ms);
    }

    /// Ends a step. One that readers have not seen is dropped. Gives it without its changes.
    pub fn close(&self, at_ms: u64) -> Option<LogEntry> {
        self.recent.lock().close(at_ms)
    }

    /// Whether some open step is waiting to learn its changes.
    pub fn is_recording(&self) -> bool {
        self.recent.lock().is_recording()
    }

    /// The paths that the open file call names, if something else may have changed files too.
    pub fn contested_paths(&self) -> Option<Vec<RawPath>> {
        self.recent.lock().contested_paths()
    }

    /// `None` until the first step is recorded. It blocks, as do the next three.
    pub fn tip(&self) -> Result<Option<Snapshot>> {
        let mut tip = self.tip.lock();
        if !tip.is_loaded {
            (tip.snapshot, tip.is_loaded) = (self.services.state.log_tip(&self.id)?, true);
        }
        Ok(tip.snapshot.clone())
    }

    /// Makes `snapshot` the tip. The two are stored together, so a crash loses no change.
    pub fn advance(&self, snapshot: &Snapshot, found: Option<Found>) {
        let mut tip = self.tip.lock();
        self.recent.lock().assign(found);
        if tip.snapshot.as_ref().is_none_or(|old| old.info.id != snapshot.info.id) {
            *tip = Tip { snapshot: Some(snapshot.clone()), is_loaded: true, is_unsaved: true };
        }
    }

    /// Stores what is new. A failure is no reason to fail any work: the next call tries again.
    pub fn save(&self) {
        if let Err(error) = self.try_to_save(false) {
            tracing::warn!(sandbox = self.id, %error, "cannot add to a sandbox's log");
        }
    }

    fn try_to_save(&self, with_whole_lists: bool) -> Result<()> {
        let mut tip = self.tip.lock();
        let unsaved = self.recent.lock().unsaved(with_whole_lists);
        if unsaved.is_empty() && !tip.is_unsaved {
            return Ok(());
        }
        let to_store = |step: &Arc<Step>| match step.entry.running && !with_whole_lists {
            true => abridged(step),
            false => Step::clone(step),
        };
        let steps = unsaved.iter().map(to_store).collect();
        let new_tip = tip.snapshot.clone().filter(|_| tip.is_unsaved);
        self.services.state.save_steps(&self.id, steps, new_tip)?;
        tip.is_unsaved = false;
        self.recent.lock().note_saved(&unsaved);
        Ok(())
    }

    /// Begins this log with the steps that `parent` had begun by that time. It blocks.
    pub fn inherit(&self, parent: &Self, until_ms: u64) -> Result<()> {
        parent.try_to_save(true)?;
        self.recent.lock().skip_to(until_ms);
        self.services.state.share_steps(&parent.id, &self.id, until_ms)
    }
}
