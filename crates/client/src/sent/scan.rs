//! Stats all that is in a folder, and reads no file.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use rustix::fs::{AtFlags, FileType, Stat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{STAGING_PREFIX, names, open_folder};

use crate::call::Call;

const MAX_THREADS: usize = 8;

/// What changes with a file. No program can set the ctime back, as it can the mtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// With the kind.
    pub mode: u64,
    pub size: u64,
    pub inode: u64,
    pub links: u64,
    pub modified_ns: u64,
    pub changed_ns: u64,
}

impl Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the types differ between platforms")]
    pub fn of(status: &Stat) -> Self {
        let time = |seconds: u64, nanos| seconds.wrapping_mul(1_000_000_000).wrapping_add(nanos);
        Self {
            mode: status.st_mode as u64,
            size: status.st_size as u64,
            inode: status.st_ino as u64,
            links: status.st_nlink as u64,
            modified_ns: time(status.st_mtime as u64, status.st_mtime_nsec as u64),
            changed_ns: time(status.st_ctime as u64, status.st_ctime_nsec as u64),
        }
    }

    pub fn is_folder(&self) -> bool {
        FileType::from_raw_mode(self.mode as _).is_dir()
    }
}

/// Paths start at the folder.
#[derive(Default)]
pub struct Scan {
    pub stamps: HashMap<Vec<u8>, Stamp>,
    pub excluded: Vec<RawPath>,
}

/// A folder to list: its parent, and its path.
type Job = (Arc<OwnedFd>, RawPath);

struct Shared {
    /// The last is taken first, which keeps few parents open.
    jobs: Vec<Job>,
    active: usize,
    scan: Result<Scan>,
}

/// Takes a path, and whether it is a folder.
pub type Filter<'a> = &'a (dyn Fn(&[u8], bool) -> bool + Sync);

pub(crate) fn scan(top: BorrowedFd, is_excluded: Filter, call: &Call) -> Result<Scan> {
    let jobs = vec![(Arc::new(top.try_clone_to_owned()?), RawPath::default())];
    let shared = Mutex::new(Shared { jobs, active: 0, scan: Ok(Scan::default()) });
    let (lock, changed) =
        (|| shared.lock().unwrap_or_else(PoisonError::into_inner), Condvar::new());
    let work = || {
        let mut state = lock();
        while state.scan.is_ok() && (state.active > 0 || !state.jobs.is_empty()) {
            let Some((parent, path)) = state.jobs.pop() else {
                state = changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.active += 1;
            drop(state);
            let listed = call
                .check()
                .and_then(|()| list(parent, &path, is_excluded))
                .during(format_args!("cannot read ./{path}"));
            state = lock();
            let Shared { jobs, active, scan } = &mut *state;
            *active -= 1;
            match (listed, scan.as_mut()) {
                (Ok(listed), Ok(scan)) => {
                    jobs.extend(listed.folders);
                    scan.stamps.extend(listed.stamps);
                    scan.excluded.extend(listed.excluded);
                }
                (Err(error), Ok(_)) => *scan = Err(error),
                (_, Err(_)) => {}
            }
            changed.notify_all();
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
            // With fewer threads the work still gets done.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    let mut scan = shared.into_inner().unwrap_or_else(PoisonError::into_inner).scan?;
    scan.excluded.sort();
    Ok(scan)
}

#[derive(Default)]
struct Listed {
    stamps: Vec<(Vec<u8>, Stamp)>,
    folders: Vec<Job>,
    excluded: Vec<RawPath>,
}

fn list(parent: Arc<OwnedFd>, path: &RawPath, is_excluded: Filter) -> Result<Listed> {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    let mut listed = Listed::default();
    let opened = open_folder(parent.as_fd(), path.names().next_back().unwrap_or(b"."));
    let (names, folder) = match opened.and_then(|folder| Ok((names(folder.as_fd())?, folder))) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(listed),
        opened => opened.map(|(names, folder)| (names, Arc::new(folder)))?,
    };
    for name in names.iter().filter(|name| !name.starts_with(STAGING_PREFIX.as_bytes())) {
        let stamp = match statat(&*folder, &name[..], AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => continue,
            status => Stamp::of(&status.typed()?),
        };
        let path = path.join(name);
        if is_excluded(path.as_bytes(), stamp.is_folder()) {
            listed.excluded.push(path);
            continue;
        } else if stamp.is_folder() {
            listed.folders.push((Arc::clone(&folder), path.clone()));
        }
        listed.stamps.push((path.into_bytes(), stamp));
    }
    Ok(listed)
}
