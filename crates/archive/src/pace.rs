//! Asks whether to stop often enough to be prompt, and seldom enough to cost nothing.

use std::cell::Cell;

use sandbank_api::{Error, Result};

const BYTES_BETWEEN_CHECKS: usize = 2 << 20;
const MEMBERS_BETWEEN_CHECKS: usize = 48;

pub struct Pace<'a> {
    cancelled: &'a (dyn Fn() -> bool + Sync),
    work_since_check: Cell<usize>,
}

impl<'a> Pace<'a> {
    pub fn new(cancelled: &'a (dyn Fn() -> bool + Sync)) -> Self {
        Self { cancelled, work_since_check: Cell::new(0) }
    }

    pub fn check(&self) -> Result<()> {
        self.work_since_check.set(0);
        if (self.cancelled)() { Err(Error::cancelled()) } else { Ok(()) }
    }

    pub fn count_bytes(&self, bytes: usize) -> Result<()> {
        self.work_since_check.update(|work| work + bytes);
        if self.work_since_check.get() < BYTES_BETWEEN_CHECKS { Ok(()) } else { self.check() }
    }

    pub fn count_member(&self) -> Result<()> {
        self.count_bytes(BYTES_BETWEEN_CHECKS / MEMBERS_BETWEEN_CHECKS)
    }
}
