//! The folders that one inotify instance watches, by their paths below the top one.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, statat};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};
use sandbank_folder::{STAGING_PREFIX, proc_path};

use crate::files::{is_generated, own_path};

/// `EXCL_UNLINK` hides the writes to staged files, which have no name yet.
const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK);

pub enum Discovery {
    /// Something in a folder that was not watched until now.
    Entry { path: RawPath, is_directory: bool },
    /// A folder that the user may not read, or whose path is too long.
    Unwatchable(RawPath),
}

pub struct Folders {
    inotify: OwnedFd,
    top: RawPath,
    recursive: bool,
    paths: HashMap<i32, RawPath>,
    /// The watches on the folders above the top one.
    above: Vec<i32>,
}

impl Folders {
    /// `top` must be free of links.
    pub fn new(top: RawPath, recursive: bool) -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .during("fs.inotify.max_user_instances")?;
        let top = own_path(&top);
        let above = watch_above(inotify.as_fd(), &top);
        Ok(Self { inotify, top, recursive, paths: HashMap::new(), above })
    }

    pub fn inotify(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }

    pub fn path(&self, watch: i32) -> Option<&RawPath> {
        self.paths.get(&watch)
    }

    /// Whether this event means that the top folder is no longer at its path.
    pub fn top_is_gone(&self, watch: i32, flags: ReadFlags, name: &[u8]) -> bool {
        if flags.contains(ReadFlags::DELETE) {
            return self.above.contains(&watch) && self.top.names().next_back() == Some(name);
        }
        flags.intersects(ReadFlags::DELETE_SELF | ReadFlags::MOVE_SELF | ReadFlags::UNMOUNT)
            && (self.path(watch).is_some_and(RawPath::is_empty) || self.above.contains(&watch))
    }

    pub fn holds(&self, path: &RawPath) -> bool {
        statat(CWD, self.top.join(path).as_bytes(), AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    /// Watches `start` and the folders below it. Each is watched before it is listed, so an entry
    /// is seen by the listing, by the kernel, or by both.
    pub fn cover(&mut self, start: RawPath, mut found: impl FnMut(Discovery)) -> Result<()> {
        let mut pending = vec![start];
        while let Some(path) = pending.pop() {
            if !self.recursive && !path.is_empty() {
                continue;
            }
            match self.cover_one(&path, &mut pending, &mut found) {
                Err(Errno::NOSPC) => {
                    let message = "it has more folders than fs.inotify.max_user_watches allows";
                    return Err(Error::new(ErrorCode::LimitExceeded, message));
                }
                Err(errno) if path.is_empty() => return Err(errno).typed(),
                // Gone or replaced since; the event that says so is on its way.
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(_) => found(Discovery::Unwatchable(path)),
            }
        }
        Ok(())
    }

    fn cover_one(
        &mut self,
        path: &RawPath,
        pending: &mut Vec<RawPath>,
        found: &mut impl FnMut(Discovery),
    ) -> Result<(), Errno> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let full = self.top.join(path);
        let folder =
            openat2(CWD, full.as_bytes(), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        if is_generated(folder.as_fd()) {
            return Err(Errno::OPNOTSUPP);
        }
        let watch = inotify::add_watch(&self.inotify, proc_path(folder.as_fd()), EVENTS)?;
        let is_new = self.paths.insert(watch, path.clone()).is_none();
        if !self.recursive {
            return Ok(());
        }
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name == b"." || name == b".." || name.starts_with(STAGING_PREFIX.as_bytes()) {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Unknown => statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
                    .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
                kind => kind,
            };
            if is_new {
                found(Discovery::Entry { path: path.join(name), is_directory: kind.is_dir() });
            }
            if kind.is_dir() {
                pending.push(path.join(name));
            }
        }
        Ok(())
    }

    pub fn moved(&mut self, old: &RawPath, new: &RawPath) {
        for path in self.paths.values_mut().filter(|path| path.is_within(old)) {
            *path = [new.as_bytes(), &path.as_bytes()[old.as_bytes().len()..]].concat().into();
        }
    }

    /// Stops watching a folder that has left the tree.
    pub fn uncover(&mut self, folder: &RawPath) {
        for (watch, _) in self.paths.extract_if(|_, path| path.is_within(folder)) {
            // It is gone already if the folder has been deleted since.
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
    }

    pub fn forget(&mut self, watch: i32) {
        self.paths.remove(&watch);
    }
}

/// The kernel tells a folder nothing when one above it moves, and of its own removal only once no
/// process is in it any more. A folder that the user may not read is passed over.
fn watch_above(inotify: BorrowedFd, top: &RawPath) -> Vec<i32> {
    let (mut folder, mut watches) = (RawPath::from("/"), Vec::new());
    let mut names = top.names().peekable();
    while let Some(name) = names.next() {
        let mut events = WatchFlags::MOVE_SELF;
        events.set(WatchFlags::DELETE, names.peek().is_none());
        watches.extend(inotify::add_watch(inotify, folder.as_bytes(), events).ok());
        folder = folder.join(name);
    }
    watches
}
