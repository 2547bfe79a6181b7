//! Puts what the builder says in a build's log, a line at a time.

use std::sync::Arc;

use sandbank_api::BuildEvent;
use tokio::sync::mpsc::Receiver;

use super::progress::Build;

/// A longer line is broken.
const LINE_BYTES: usize = 16 << 10;

pub struct Output {
    build: Arc<Build>,
    events: Receiver<BuildEvent>,
    line: String,
}

impl Output {
    pub fn new(build: Arc<Build>, events: Receiver<BuildEvent>) -> Self {
        Self { build, events, line: String::new() }
    }

    /// All that `work` says is in the log when this returns.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = Box::pin(work);
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break outcome,
                Some(event) = self.events.recv() => self.take(&event),
            }
        };
        while let Ok(event) = self.events.try_recv() {
            self.take(&event);
        }
        self.end_line();
        outcome
    }

    fn take(&mut self, event: &BuildEvent) {
        for piece in event.log_text().unwrap_or_default().split_inclusive(['\n', '\r']) {
            self.line += piece;
            if piece.ends_with(['\n', '\r']) || self.line.len() > LINE_BYTES {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        if !self.line.trim_end().is_empty() {
            self.build.say(self.line.trim_end());
        }
        self.line.clear();
    }
}
