//! Which inodes of a sandbox's upper folder have been touched since it was last asked.
//!
//! A journal never says what happened, only where to look, so the order and the merging of events do
//! not matter. It hears of the inodes that it was told to watch; a new one shows as a name in its
//! folder. All the journals of a server share one queue, which covers whole filesystems.

mod fanotify;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FsWord, Mode, OFlags, fstatfs, fstatvfs, openat, unlinkat};
use sandbank_api::{Context, Error, ErrorCode, Result};

use crate::Overlay;
use fanotify::{Event, Queue};

/// Lets events gather and merge, so that a busy sandbox does not wake the reader for each.
const READING_PAUSE: Duration = Duration::from_millis(4);
const BUFFER_BYTES: usize = 64 * 1024;
/// Past this many names, a journal only notes which folders are to be listed.
const MAX_NAMES: usize = 4096;
/// Beside the sandbox's `/`, where it cannot see it.
const PROBE_NAME: &[u8] = b"probing";

/// A hash of an inode's handle. Should two inodes share one, a touch of either counts for both.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

#[derive(Default)]
pub struct Touched {
    pub inodes: HashSet<Key>,
    /// The names that came, went or were replaced, each with its folder.
    pub names: HashSet<(Key, Vec<u8>)>,
    /// The folders in which other names did too.
    pub crowded: HashSet<Key>,
}

impl Touched {
    fn add(&mut self, key: Key, name: Option<&[u8]>) {
        match name {
            None => self.inodes.insert(key),
            Some(name) if self.names.len() < MAX_NAMES => self.names.insert((key, name.into())),
            Some(_) => self.crowded.insert(key),
        };
    }
}

/// A server's journals. It costs nothing while there is none.
pub struct Journals {
    data_dir: PathBuf,
    listener: Mutex<Option<Arc<Listener>>>,
}

struct Listener {
    queue: Queue,
    hasher: RandomState,
    /// Held while events are read, so that none is ever between the queue and its journal.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of the journal that watches each.
    watched: HashMap<Key, u64>,
    /// By journal. One that may have missed something is not here.
    touched: HashMap<u64, Touched>,
    /// How many journals are on each.
    filesystems: HashMap<u64, usize>,
    last_number: u64,
    buffer: Vec<u8>,
}

pub struct Journal {
    listener: Arc<Listener>,
    number: u64,
    filesystem: u64,
    upper: OwnedFd,
}

/// tmpfs moves no time for a store to a mapped page that was read first.
pub(crate) fn is_in_memory(folder: BorrowedFd) -> Result<bool> {
    Ok(fstatfs(folder).typed()?.f_type == libc::TMPFS_MAGIC as FsWord)
}

impl Journals {
    pub fn new(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.to_owned(), listener: Mutex::default() }
    }

    /// Says why `overlay` can have no journal, if it cannot.
    pub fn check(&self, overlay: &Overlay) -> Result<()> {
        self.open(overlay).map(drop)
    }

    pub(crate) fn open(&self, overlay: &Overlay) -> Result<Journal> {
        if is_in_memory(overlay.upper.as_fd())? {
            return Err(Error::new(ErrorCode::Unsupported, "the data folder is on tmpfs"));
        }
        let (listener, upper) = (self.listener()?, overlay.upper.try_clone()?);
        let filesystem = fstatvfs(&upper).typed()?.f_fsid;
        let mut state = listener.state.lock();
        let followed = listener.queue.follow_filesystem(upper.as_fd());
        followed.during("fanotify cannot follow the data folder's filesystem")?;
        *state.filesystems.entry(filesystem).or_default() += 1;
        state.last_number += 1;
        let number = state.last_number;
        state.touched.insert(number, Touched::default());
        drop(state);
        // This keeps a capture's own reads out. Without it, the next one only has more to look at.
        let _ = listener.queue.ignore_mount(upper.as_fd());
        let journal = Journal { listener, number, filesystem, upper };
        let heard = journal.hears_through(overlay.merged.as_fd());
        let _ = unlinkat(&overlay.merged, PROBE_NAME, AtFlags::empty());
        let deaf = "the kernel does not tell of files that are opened through an overlay";
        heard?.then_some(journal).ok_or_else(|| Error::new(ErrorCode::Unsupported, deaf))
    }

    fn listener(&self) -> Result<Arc<Listener>> {
        let mut started = self.listener.lock();
        if let Some(listener) = &*started {
            return Ok(Arc::clone(listener));
        }
        let queue = Queue::new().during("cannot use fanotify")?;
        // Spares the host's own programs, and the store, most of the cost.
        let _ = File::open(&self.data_dir).and_then(|folder| queue.ignore_mount(folder.as_fd()));
        let state = Mutex::new(State { buffer: vec![0; BUFFER_BYTES], ..State::default() });
        let listener = Arc::new(Listener { queue, hasher: RandomState::new(), state });
        let reader = Arc::clone(&listener);
        thread::Builder::new().name("journal".into()).spawn(move || {
            loop {
                reader.queue.wait();
                reader.catch_up(&mut reader.state.lock());
                thread::sleep(READING_PAUSE);
            }
        })?;
        Ok(Arc::clone(started.insert(listener)))
    }
}

impl Listener {
    fn key(&self, filesystem: u64, handle: &[u8]) -> Key {
        Key(self.hasher.hash_one((filesystem, handle)))
    }

    fn catch_up(&self, State { watched, touched, buffer, .. }: &mut State) {
        let drained = self.queue.drain(buffer, |event| match event {
            Event::Touched { filesystem, handle, name } => {
                let key = self.key(filesystem, handle);
                if let Some(keys) = watched.get(&key).and_then(|journal| touched.get_mut(journal)) {
                    keys.add(key, name);
                }
            }
            Event::Harmless => {}
            Event::Lost => touched.clear(),
        });
        if drained.is_err() {
            touched.clear();
        }
    }
}

impl Journal {
    /// Watches the inode at `name` from now on. If it cannot, the journal counts as overflowed.
    pub(crate) fn watch(&self, folder: BorrowedFd, name: &[u8]) -> Option<Key> {
        let key = |handle: &[u8]| self.listener.key(self.filesystem, handle);
        let key = fanotify::with_handle(folder, name, key).ok();
        let mut state = self.listener.state.lock();
        let deprived = match key {
            Some(key) => state.watched.insert(key, self.number).filter(|was| *was != self.number),
            None => Some(self.number),
        };
        if let Some(journal) = deprived {
            state.touched.remove(&journal);
        }
        key
    }

    pub(crate) fn unwatch(&self, key: Key) {
        let watched = &mut self.listener.state.lock().watched;
        if watched.get(&key) == Some(&self.number) {
            watched.remove(&key);
        }
    }

    /// What was touched since the last call. `None`, from then on, if anything may have been missed.
    pub(crate) fn take(&self) -> Option<Touched> {
        let mut state = self.listener.state.lock();
        self.listener.catch_up(&mut state);
        state.touched.get_mut(&self.number).map(std::mem::take)
    }

    /// What [`Self::take`] would give, if that is no name and at most this many inodes.
    pub(crate) fn peek(&self, max_inodes: usize) -> Option<Touched> {
        let mut state = self.listener.state.lock();
        self.listener.catch_up(&mut state);
        let Touched { inodes, names, .. } = state.touched.get(&self.number)?;
        (names.is_empty() && inodes.len() <= max_inodes)
            .then(|| Touched { inodes: inodes.clone(), ..Touched::default() })
    }

    /// Before Linux 6.5, an overlay opens the files below it in silence.
    fn hears_through(&self, merged: BorrowedFd) -> Result<bool> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || openat(merged, PROBE_NAME, flags, Mode::RUSR).typed();
        // Both stay open, so that no closing is taken for an opening.
        let _made = open()?;
        let Some(key) = self.watch(self.upper.as_fd(), PROBE_NAME) else { return Ok(false) };
        self.take();
        let _opened = open()?;
        let touched = self.take();
        self.unwatch(key);
        Ok(touched.is_some_and(|touched| touched.inodes.contains(&key)))
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let State { watched, touched, filesystems, .. } = &mut *self.listener.state.lock();
        touched.remove(&self.number);
        watched.retain(|_, journal| *journal != self.number);
        watched.shrink_to(watched.len() * 2);
        let journals = filesystems.entry(self.filesystem).or_insert(1);
        *journals -= 1;
        if *journals == 0 {
            filesystems.remove(&self.filesystem);
            // A mark that stays only brings events that nobody wants.
            let _ = self.listener.queue.leave_filesystem(self.upper.as_fd());
        }
    }
}
