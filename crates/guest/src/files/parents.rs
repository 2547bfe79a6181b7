//! Makes the missing folders above a new entry, and takes them back if the entry is not made.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, mkdirat, unlinkat};
use rustix::io::Errno;

use super::walk::{Found, Place};

pub struct Parents<'a> {
    place: &'a Place,
    /// A handle on each of `place.missing`, and whether this call made it.
    opened: Vec<(OwnedFd, bool)>,
}

impl<'a> Parents<'a> {
    /// `None` if something else took one of the names meanwhile: walk the path again.
    pub fn make(place: &'a Place) -> Result<Option<Self>, Errno> {
        let mut parents = Self { place, opened: Vec::new() };
        for name in &place.missing {
            let made = match mkdirat(parents.deepest(), &**name, Mode::from_raw_mode(0o777)) {
                Ok(()) => true,
                Err(Errno::EXIST) => false,
                Err(Errno::NOENT) => return Ok(None),
                Err(errno) => return Err(errno),
            };
            match Found::at(parents.deepest(), name) {
                Ok(found) if found.kind().is_dir() => parents.opened.push((found.handle, made)),
                Ok(_) | Err(Errno::NOENT) => return Ok(None),
                Err(errno) => return Err(errno),
            }
        }
        Ok(Some(parents))
    }

    pub fn deepest(&self) -> BorrowedFd<'_> {
        self.opened.last().map_or(&self.place.folder, |(handle, _)| handle).as_fd()
    }

    /// The folders that were missing and that this call made.
    pub fn made(&self) -> impl Iterator<Item = &OwnedFd> {
        self.opened.iter().filter(|(_, made)| *made).map(|(handle, _)| handle)
    }

    pub fn keep(mut self) {
        self.opened.clear();
    }
}

impl Drop for Parents<'_> {
    fn drop(&mut self) {
        while let Some((_, made)) = self.opened.pop() {
            if made {
                // This fails only if someone else has begun to use the folder, and then it stays.
                let name = &*self.place.missing[self.opened.len()];
                let _ = unlinkat(self.deepest(), name, AtFlags::REMOVEDIR);
            }
        }
    }
}
