//! What an unpack that replaces the target's content must leave there.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use sandbank_api::{Context, Result};
use sandbank_folder::{Descent, STAGING_PREFIX, mount_id, names, open_folder};

use crate::exclude::Exclude;
use crate::pace::Pace;

/// Paths from the top of the target.
pub type Kept = BTreeSet<Vec<u8>>;

/// Finds the mounts below `target`, and what `exclude` matches. It enters neither.
pub fn find_kept(target: BorrowedFd, exclude: &Exclude, pace: &Pace) -> Result<Kept> {
    const STEP: &str = "cannot look through the target folder";
    let (mount, mut kept) = (mount_id(target).during(STEP)?, Kept::new());
    let mut descent = Descent::new(target, names(target).during(STEP)?);
    loop {
        let Some(name) = descent.state().pop() else {
            match descent.leave().during(STEP)? {
                Some(_) => continue,
                None => return Ok(kept),
            }
        };
        if name.starts_with(STAGING_PREFIX.as_bytes()) {
            continue;
        }
        pace.count_member()?;
        let path = descent.path_of(&name);
        let folder = match open_folder(descent.folder(), &name) {
            Ok(folder) => Some(folder),
            Err(error) if is_no_folder(&error) => None,
            Err(error) => return Err(super::failed(&path)(error)),
        };
        match folder {
            _ if exclude.matches(&path, folder.is_some()) => drop(kept.insert(path)),
            Some(folder) if mount_id(folder.as_fd()).during(STEP)? != mount => {
                kept.insert(path);
            }
            Some(folder) => {
                let names = names(folder.as_fd()).during(STEP)?;
                descent.enter(&name, folder, names).during(STEP)?;
            }
            None => {}
        }
    }
}

fn is_no_folder(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotADirectory | io::ErrorKind::NotFound)
}
