//! A store in a local folder. Files are opened by path for each operation, so that one which is
//! repaired, or a disk that is mounted again, is seen at once.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use sandbank_api::{Context, Error, ErrorCode, Result, random_hex};

use super::{
    Backend, DAMAGED, HINTS, HOLDS, LABELS, LEASES, Lease, Listed, MARKER, PACKS, SNAPSHOTS,
    too_large,
};
use crate::courtesy::give_way;

const TEMPORARY: &str = "tmp";
const TEMPORARY_PREFIX: &str = ".sandbank-tmp-";
/// A temporary file lives for one write and one sync.
const LEFTOVER_AGE: Duration = Duration::from_secs(3600);
const GROUP_TRIES: usize = 8;
/// One write of a whole pack would keep its core for milliseconds.
const WRITE_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub struct Folder {
    root: PathBuf,
}

/// Follows no link and waits on no FIFO that another user of the folder left.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Fewer bytes if the file ends sooner.
pub fn read_range(path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
    read_open_range(&open(path)?, range)
}

pub fn read_open_range(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    let mut filled = 0;
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], range.start + filled as u64) {
            Ok(0) => bytes.truncate(filled),
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}

fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = create(path)?;
    for piece in bytes.chunks(WRITE_BYTES) {
        give_way();
        file.write_all(piece)?;
    }
    file.sync_data()
}

/// Has `make` make a file in `scratch`, and moves that to `target`.
fn publish<T>(
    scratch: &Path,
    target: &Path,
    make: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let temporary = scratch.join(format!("{TEMPORARY_PREFIX}{}", random_hex(16)));
    let made = make(&temporary).and_then(|made| fs::rename(&temporary, target).map(|()| made));
    // It also stays after a rename between two links of one file.
    let _ = fs::remove_file(&temporary);
    made
}

impl Folder {
    pub fn new(root: &Path) -> Result<Self> {
        Ok(Self { root: std::path::absolute(root).during("the store's folder")? })
    }

    fn failure(&self, error: io::Error) -> Error {
        let is_lost = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
            || matches!(error.raw_os_error(), Some(libc::ESTALE | libc::ENOTCONN | libc::EIO));
        let mut error = Error::from(error).during(format_args!("the store {:?}", self.root));
        if is_lost {
            error.code = ErrorCode::Unavailable;
        }
        error
    }

    /// Tells a missing object from a missing store.
    fn found<T>(&self, result: io::Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::metadata(self.root.join(MARKER)).map(|_| None)
            }
            other => other.map(Some),
        }
        .map_err(|error| self.failure(error))
    }

    fn make_groups(&self) -> io::Result<()> {
        for group in [PACKS, HINTS, SNAPSHOTS, LABELS, HOLDS, DAMAGED, LEASES, TEMPORARY] {
            match DirBuilder::new().mode(0o700).create(self.root.join(group)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        File::open(&self.root)?.sync_all()
    }

    fn place<T>(&self, key: &str, make: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
        let attempt = || publish(&self.root.join(TEMPORARY), &self.root.join(key), &make);
        match self.found(attempt())? {
            Some(made) => Ok(made),
            // A copy of a store may lack its empty folders.
            None => {
                self.make_groups().and_then(|()| attempt()).map_err(|error| self.failure(error))
            }
        }
    }
}

impl Backend for Folder {
    fn create(&self, marker: Bytes) -> Result<()> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.root)?;
            for entry in fs::read_dir(&self.root)? {
                let name = entry?.file_name();
                if name != "lost+found" && !name.to_string_lossy().starts_with(TEMPORARY_PREFIX) {
                    return Ok(());
                }
            }
            publish(&self.root, &self.root.join(MARKER), |path| write_synced(path, &marker))?;
            self.make_groups()?;
            File::open(self.root.join(".."))?.sync_all()
        };
        create().during(format_args!("making a store in {:?}", self.root))
    }

    fn list(&self, group: &str) -> Result<Vec<Listed>> {
        let listed = fs::read_dir(self.root.join(group)).and_then(|entries| {
            let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
            entries.map(|entry| Ok(Listed { name: name(entry?), size: None })).collect()
        });
        Ok(self.found(listed)?.unwrap_or_default())
    }

    fn size(&self, key: &str) -> Result<Option<u64>> {
        self.found(fs::symlink_metadata(self.root.join(key)).map(|metadata| metadata.len()))
    }

    fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let read = open(&self.root.join(key)).and_then(|file| {
            let size = file.metadata()?.len();
            if size > limit {
                return Err(too_large().into());
            }
            let mut bytes = Vec::with_capacity(size as usize);
            file.take(size).read_to_end(&mut bytes)?;
            Ok(bytes)
        });
        match read {
            Err(error) if key == MARKER && error.kind() == ErrorKind::NotFound => Ok(None),
            other => self.found(other),
        }
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.found(read_range(&self.root.join(key), range))
    }

    fn open(&self, key: &str) -> Option<File> {
        open(&self.root.join(key)).ok()
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.place(key, |path| write_synced(path, &bytes))
    }

    /// Having no bytes, it is whole as soon as it has a name.
    fn touch(&self, key: &str) -> Result<()> {
        let path = self.root.join(key);
        let unless_there = |made: io::Result<()>| match made {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other,
        };
        let make = || unless_there(create(&path).map(drop));
        // While a group is empty, a delete may take it away again.
        for _ in 0..GROUP_TRIES {
            if self.found(make())?.is_some() {
                return Ok(());
            }
            let group = DirBuilder::new().mode(0o700).create(path.with_file_name(""));
            if self.found(unless_there(group))?.is_none() {
                self.make_groups().map_err(|error| self.failure(error))?;
            }
        }
        make().map_err(|error| self.failure(error))
    }

    /// A hard link shares bytes that are already on disk, so it needs no sync.
    fn put_copy(&self, key: &str, bytes: Bytes, original: &str) -> Result<()> {
        self.place(key, |path| fs::hard_link(self.root.join(original), path))
            .or_else(|_| self.put(key, bytes))
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.found(fs::remove_file(self.root.join(key)))?;
        // As in a bucket, a group within another goes with its last object.
        if let Some((group, _)) = key.rsplit_once('/').filter(|(group, _)| group.contains('/')) {
            let _ = fs::remove_dir(self.root.join(group));
        }
        Ok(())
    }

    fn sync(&self, group: &str) -> Result<()> {
        self.found(File::open(self.root.join(group)).and_then(|group| group.sync_all())).map(drop)
    }

    fn remove_leftovers(&self) -> Result<u64> {
        let mut freed = 0;
        for Listed { name, .. } in self.list(TEMPORARY)? {
            let key = super::key(TEMPORARY, &name);
            let Some(file) = self.found(fs::symlink_metadata(self.root.join(&key)))? else {
                continue;
            };
            let age = file.modified().ok().and_then(|time| time.elapsed().ok());
            if name.starts_with(TEMPORARY_PREFIX) && age > Some(LEFTOVER_AGE) {
                self.delete(&key)?;
                freed += file.len();
            }
        }
        Ok(freed)
    }

    fn announce(&self, name: &str) -> Result<Box<dyn Lease>> {
        // Locked before it has its name, so that nobody takes it for dead.
        let lock = self.place(&super::key(LEASES, name), |path| {
            let file = create(path)?;
            file.lock()?;
            Ok(file)
        })?;
        Ok(Box::new(LockedFile { folder: self.clone(), name: name.to_owned(), _lock: lock }))
    }
}

/// A lease that the kernel ends with its holder.
struct LockedFile {
    folder: Folder,
    name: String,
    _lock: File,
}

impl Lease for LockedFile {
    fn others(&self) -> Result<Vec<String>> {
        let folder = &self.folder;
        let mut live = Vec::new();
        for Listed { name, .. } in folder.list(LEASES)? {
            if name == self.name {
                continue;
            }
            let key = super::key(LEASES, &name);
            let file = folder.found(open(&folder.root.join(&key)))?;
            match file.map(|file| file.try_lock_shared()) {
                None => {}
                Some(Ok(())) => folder.delete(&key)?,
                Some(Err(TryLockError::WouldBlock)) => live.push(name),
                Some(Err(TryLockError::Error(error))) => return Err(folder.failure(error)),
            }
        }
        Ok(live)
    }

    fn check(&self) -> Result<()> {
        let size = self.folder.size(&super::key(LEASES, &self.name))?;
        size.map(drop).ok_or_else(crate::lease::lapsed)
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        let _ = self.folder.delete(&super::key(LEASES, &self.name));
    }
}
