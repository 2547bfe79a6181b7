//! Lists a folder, one entry a line.

use std::os::fd::{AsFd, BorrowedFd};
use std::vec;

use rustix::fs::{AtFlags, FileType, OFlags, statat};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, FileInfo, ListFolder, RawPath, Result};
use sandbank_folder::{Descent, STAGING_PREFIX, names, open_folder};

use super::info::link_target;
use super::scope::scoped;
use super::walk::{Follow, Found, is_own_proc, own_proc_refusal};
use crate::stream::Stream;

pub fn list(request: &ListFolder, stream: Stream) -> Result<()> {
    scoped("list", request, |scope| {
        let depth = request.depth.unwrap_or(1) as usize;
        if depth == 0 {
            return Err(Error::invalid("the depth must be at least 1"));
        }
        let place = scope.to_read(&request.path, Follow::Yes)?;
        if is_own_proc(&place.real) {
            return Err(own_proc_refusal());
        }
        let top = place.existing_folder()?.open(OFlags::RDONLY | OFlags::DIRECTORY)?;
        let shown_as = request.path.absolute();
        let mut descent = Descent::new(top.as_fd(), visible_names(top.as_fd())?);
        let mut lines = stream.lines();
        loop {
            let Some(name) = descent.state().next() else {
                match descent.leave()? {
                    Some(_) => continue,
                    None => return lines.flush(),
                }
            };
            let below = RawPath::from(descent.path_of(&name));
            let stat = match statat(descent.folder(), &*name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => stat.during(&below)?,
            };
            let symlink_target = link_target(descent.folder(), &name, &stat);
            let found = request.resolve.then(|| Found::at(descent.folder(), &name).ok()).flatten();
            lines.push(&FileInfo {
                symlink_target,
                resolved: found.and_then(|found| scope.resolve(place.real.join(&below), found)),
                ..scope.describe(shown_as.join(&below), &stat)
            })?;
            if FileType::from_raw_mode(stat.st_mode).is_dir()
                && descent.depth() + 1 < depth
                && !is_own_proc(&place.real.join(&below))
            {
                match open_folder(descent.folder(), &name).during(&below) {
                    Ok(folder) => {
                        let names = visible_names(folder.as_fd()).during(&below)?;
                        descent.enter(&name, folder, names)?;
                    }
                    Err(error) if is_gone(&error) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    })
}

fn visible_names(folder: BorrowedFd) -> Result<vec::IntoIter<Vec<u8>>> {
    let mut names = names(folder)?;
    names.retain(|name| !name.starts_with(STAGING_PREFIX.as_bytes()));
    Ok(names.into_iter())
}

/// Whether the folder was removed or replaced after it was listed.
fn is_gone(error: &Error) -> bool {
    matches!(error.code, ErrorCode::NotFound | ErrorCode::NotADirectory)
}
