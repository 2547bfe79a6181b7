//! Keeps a fork's hard links where the overlay has no index, as in a container.
//!
//! Without one, a write through one name of an inherited file would part it from the others. So
//! such files are put in the upper folder, linked, before the sandbox first runs.

use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, Mode, mkdirat, statat};
use sandbank_api::{Context, Result};

use super::{Draft, remove_if_there};
use crate::capture::ROOT_NAME;
use crate::{Files, Overlay, Scope, Stop, View};

/// Beside the sandbox's `/` while the work is unfinished, so that the next start repeats it.
const UNFINISHED_NAME: &[u8] = b"linking";

fn has(folder: BorrowedFd, name: &[u8]) -> bool {
    statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

impl Overlay {
    /// Whether [`relink`] has anything to do.
    pub fn needs_relinking(&self) -> bool {
        let [upper, work] = [&self.upper, &self.work].map(std::os::fd::AsFd::as_fd);
        has(upper, UNFINISHED_NAME) || !(has(work, b"index") || has(upper, ROOT_NAME))
    }
}

/// `base` is what the overlay's lower layers show.
pub fn relink(files: &Files, base: &View, stop: Stop) -> Result<()> {
    if base.links()?.is_empty() {
        return Ok(());
    }
    let top = files.as_shown();
    if !has(top, UNFINISHED_NAME) {
        mkdirat(top, UNFINISHED_NAME, Mode::RWXU).typed()?;
    }
    let unlinked = base.unlinked();
    Draft::new(files, &unlinked, base, Scope::default(), stop)?.stage(&[], Vec::new())?.commit()?;
    Ok(remove_if_there(top, UNFINISHED_NAME)?)
}
