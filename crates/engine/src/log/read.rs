//! Reads a log from its newest step back, so that a page costs only its own steps. It all blocks.

use std::sync::Arc;
use std::vec;

use sandbank_api::{Error, ErrorCode, Result};

use super::EventLog;
use crate::record::{Position, Step};

/// How many are read from the database at once, while all other sandboxes wait for it.
const BATCH: u32 = 32;

struct Steps<'a> {
    log: &'a EventLog,
    with_changes: bool,
    /// Oldest first. Each takes the place of its stored copy.
    in_memory: Vec<Arc<Step>>,
    batch: std::iter::Peekable<vec::IntoIter<Step>>,
    /// Where the next batch ends, if there may be one.
    rest: Option<Position>,
}

impl Steps<'_> {
    fn advance(&mut self) -> Result<Option<Step>> {
        let EventLog { id, services, recent, .. } = self.log;
        while self.batch.peek().is_none()
            && let Some(end) = self.rest.take()
        {
            let rows = services.state.steps_before(id, &end, BATCH, self.with_changes)?;
            self.rest = rows.get(BATCH as usize - 1).map(|(position, _)| position.clone());
            let steps: Vec<_> = rows.into_iter().filter_map(|(_, step)| step).collect();
            self.batch = steps.into_iter().peekable();
        }
        let stored = self.batch.peek().map(Step::position);
        if let Some(step) = self.in_memory.pop_if(|step| Some(step.position()) >= stored) {
            self.batch.next_if(|copy| copy.entry.id == step.entry.id);
            return Ok(Some(Arc::unwrap_or_clone(step)));
        }
        let Some(mut step) = self.batch.next() else { return Ok(None) };
        // It may have been running when a server was killed, or when this fork was made.
        step.entry.running = step.entry.running && recent.lock().is_open(&step.entry);
        Ok(Some(step))
    }
}

impl EventLog {
    /// The steps before `end`, newest first.
    pub fn before(
        &self,
        end: Option<Position>,
        with_changes: bool,
    ) -> impl Iterator<Item = Result<Step>> {
        let (end, mut in_memory) =
            (end.unwrap_or((u64::MAX, String::new())), self.recent.lock().shown());
        in_memory.retain(|step| step.position() < end);
        let batch = Vec::new().into_iter().peekable();
        let mut steps = Steps { log: self, with_changes, in_memory, batch, rest: Some(end) };
        std::iter::from_fn(move || steps.advance().transpose())
    }

    /// Their changes are counted, but need not be listed.
    pub fn newest_first(&self) -> impl Iterator<Item = Result<Step>> {
        self.before(None, false)
    }

    /// Its changes are counted, but need not be listed.
    pub fn step(&self, id: &str) -> Result<Step> {
        let in_memory = self.recent.lock().shown();
        if let Some(step) = in_memory.into_iter().find(|step| step.entry.id == id) {
            return Ok(Arc::unwrap_or_clone(step));
        }
        // The place just after its own.
        let end = self.services.state.time_of_step(&self.id, id)?.map(|at| (at, format!("{id} ")));
        let found = end.and_then(|end| self.before(Some(end), false).next()).transpose()?;
        found.filter(|step| step.entry.id == id).ok_or_else(|| {
            Error::new(ErrorCode::NotFound, format!("the sandbox's log has no step {id:?}"))
        })
    }
}
