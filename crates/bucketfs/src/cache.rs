//! Files' content on the server's disk, within a bound.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub const BLOCK: u64 = 4096;
/// A sandbox may hold any number of files open, and the server must not run out of descriptors.
const MAX_OPEN: usize = 32;

pub struct Cache {
    pub folder: PathBuf,
    pub limit: u64,
    used: AtomicU64,
    next_id: AtomicU64,
    open: Mutex<HashMap<u64, Arc<File>>>,
    /// Set while the journal may name blobs that nothing in memory holds.
    keeps_files: AtomicBool,
}

/// One file in the cache, removed when the last reference goes.
pub struct Blob {
    pub id: u64,
    cache: Arc<Cache>,
    charged: AtomicU64,
    frozen: Mutex<Vec<Weak<Frozen>>>,
}

/// While it lives, the first `size` bytes of the blob stay as they are. Appending is still free.
pub struct Frozen {
    pub blob: Arc<Blob>,
    pub size: u64,
}

pub fn on_disk(size: u64) -> u64 {
    size.div_ceil(BLOCK).saturating_mul(BLOCK)
}

impl Cache {
    pub fn new(folder: PathBuf, limit: u64) -> Arc<Self> {
        Arc::new(Self {
            folder,
            limit,
            used: AtomicU64::new(0),
            next_id: AtomicU64::new(0),
            open: Mutex::default(),
            keeps_files: AtomicBool::new(true),
        })
    }

    pub fn free(&self) -> u64 {
        self.limit.saturating_sub(self.used.load(SeqCst))
    }

    pub fn keep_files(&self, keep: bool) {
        self.keeps_files.store(keep, SeqCst);
    }

    pub fn path(&self, id: u64) -> PathBuf {
        self.folder.join(id.to_string())
    }

    pub fn create(self: &Arc<Self>) -> io::Result<Arc<Blob>> {
        let id = self.next_id.fetch_add(1, SeqCst);
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        self.remember(id, options.open(self.path(id))?);
        Ok(self.adopt(id, 0))
    }

    /// Takes over a file that is there already, even beyond the limit.
    pub fn adopt(self: &Arc<Self>, id: u64, size: u64) -> Arc<Blob> {
        self.next_id.fetch_max(id.saturating_add(1), SeqCst);
        self.used.fetch_add(on_disk(size), SeqCst);
        let charged = AtomicU64::new(on_disk(size));
        Arc::new(Blob { id, cache: self.clone(), charged, frozen: Mutex::default() })
    }

    fn remember(&self, id: u64, file: File) -> Arc<File> {
        let file = Arc::new(file);
        let mut open = self.open.lock();
        if open.len() >= MAX_OPEN {
            open.clear();
        }
        open.insert(id, file.clone());
        file
    }
}

impl Blob {
    pub fn file(&self) -> io::Result<Arc<File>> {
        if let Some(file) = self.cache.open.lock().get(&self.id) {
            return Ok(file.clone());
        }
        let file = File::options().read(true).write(true).open(self.cache.path(self.id))?;
        Ok(self.cache.remember(self.id, file))
    }

    /// Sets room aside for `size` bytes, or says how many more must be free.
    pub fn reserve(&self, size: u64) -> Result<(), u64> {
        let (before, after) = (self.charged.load(SeqCst), on_disk(size));
        if after > before && after - before > self.cache.free() {
            return Err(after - before);
        }
        self.cache.used.fetch_add(after, SeqCst);
        self.cache.used.fetch_sub(self.charged.swap(after, SeqCst), SeqCst);
        Ok(())
    }

    pub fn freeze(self: &Arc<Self>, size: u64) -> Arc<Frozen> {
        let frozen = Arc::new(Frozen { blob: self.clone(), size });
        let mut all = self.frozen.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&frozen));
        frozen
    }

    pub fn is_frozen_at(&self, offset: u64) -> bool {
        self.frozen.lock().iter().filter_map(Weak::upgrade).any(|frozen| offset < frozen.size)
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.cache.open.lock().remove(&self.id);
        if !self.cache.keeps_files.load(SeqCst) {
            // One that stays is cleared away at the next start.
            let _ = fs::remove_file(self.cache.path(self.id));
        }
        self.cache.used.fetch_sub(*self.charged.get_mut(), SeqCst);
    }
}
