//! Names each change that is not made.

use sandbank_api::{Error, ErrorCode, RawPath, Result};

use super::host::Origin;
use crate::stdio::{note, printable};

#[derive(Default)]
pub struct Tally {
    /// A change that fails, or that the host has got in the way of, then ends the whole call.
    pub is_all_or_nothing: bool,
    pub refused: u64,
    pub held: u64,
}

pub fn meets_every_path(error: &Error) -> bool {
    use ErrorCode::*;
    matches!(error.code, Cancelled | Unavailable | Timeout | Unauthorized)
}

impl Tally {
    pub fn hold(&mut self, origin: &Origin, path: &RawPath, why: &str) {
        self.held += 1;
        note(format_args!("held back {}: {why}", origin.shown(path)));
    }

    /// For a change that no second try would make.
    pub fn refuse(&mut self, origin: &Origin, path: &RawPath, why: &str) {
        self.refused += 1;
        note(format_args!("refused {}: {why}", origin.shown(path)));
    }

    pub fn fail(&mut self, origin: &Origin, path: &RawPath, why: Error) -> Result<()> {
        if self.is_all_or_nothing || meets_every_path(&why) {
            return Err(why.during(origin.shown(path)));
        }
        self.refuse(origin, path, &printable(&why.message));
        Ok(())
    }
}
