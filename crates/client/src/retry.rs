//! How often, and after what pauses, a safe request is sent again.

use std::time::{Duration, Instant};

use sandbank_api::Result;

use crate::call::{Call, Fault};

pub(crate) struct Retry {
    allowed: u32,
    failures: u32,
    first_failure: Option<Instant>,
    /// The server has been reached, so a refused connection may be a passing outage.
    under_way: bool,
}

impl Retry {
    /// For a single request: five tries in under a second.
    pub fn brief() -> Self {
        Self { allowed: 4, failures: 0, first_failure: None, under_way: false }
    }

    /// For a transfer or a stream that has begun: about ten seconds of tries without progress.
    pub fn lasting() -> Self {
        Self { allowed: 10, under_way: true, ..Self::brief() }
    }

    /// Records progress, which restores the whole budget.
    pub fn renew(&mut self) {
        self.failures = 0;
        self.first_failure = None;
    }

    /// Returns after a pause if `fault` is worth another try; else gives its error.
    pub fn after(&mut self, call: &Call, fault: Fault) -> Result<()> {
        let error = match fault {
            Fault::Broken(error) => error,
            Fault::Unreachable(error) if self.under_way => error,
            fault => return Err(fault.into_error()),
        };
        let stalled = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let timed_out = call.control.timeout.is_some_and(|timeout| stalled > timeout);
        if self.failures == self.allowed || timed_out {
            return Err(error);
        }
        let pause_ms = if self.failures == 0 { 0 } else { (25 << self.failures).min(2000) };
        self.failures += 1;
        self.under_way = true;
        call.pause(Duration::from_millis(pause_ms))
    }
}
