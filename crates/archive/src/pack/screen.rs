//! A caller's say on each file of a pack.

use std::fmt::Debug;
use std::fs::File;

use sandbank_api::Result;

pub enum Screened {
    Keep,
    /// It is not in the pack's report: the screen names what it leaves out.
    LeaveOut,
    /// Pack these bytes as its content.
    Replace(Vec<u8>),
}

pub trait Screen: Debug + Send + Sync {
    /// Gets each regular file that is not excluded, with its path in the folder and its size.
    fn judge(&self, path: &[u8], file: &File, size: u64) -> Result<Screened>;

    /// Asked of each path before it is looked at. One that is not wanted is not reported.
    fn wants(&self, _path: &[u8]) -> bool {
        true
    }

    /// Whether its verdict on this file could change although the file does not.
    fn may_reconsider(&self, _path: &[u8]) -> bool {
        false
    }

    /// Told of each path that is in the pack.
    fn packed(&self, _path: &[u8], _is_folder: bool) {}
}
