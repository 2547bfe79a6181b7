//! Local copies of a bucket's packs. They are never trusted: each blob is checked as it is read.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::{Context, Result};

use crate::backend::read_range;
use crate::format::pack::PackName;

pub const CACHE_BYTES: u64 = 2 << 30;

pub struct PackCache {
    folder: PathBuf,
    limit: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The size of each pack, and when it was last used.
    packs: HashMap<PackName, (u64, u64)>,
    clock: u64,
    /// Makes all who want a pack wait for one download.
    downloads: HashMap<PackName, Arc<Mutex<()>>>,
}

impl PackCache {
    pub fn open(parent: &Path, limit: u64) -> Result<Self> {
        let cache = Self { folder: parent.join("packs"), limit, state: Mutex::default() };
        let scan = || {
            cache.make_folder()?;
            for entry in fs::read_dir(&cache.folder)? {
                let entry = entry?;
                if let Some(pack) = entry.file_name().to_str().and_then(PackName::parse) {
                    cache.admit(pack, entry.metadata()?.len());
                }
            }
            std::io::Result::Ok(())
        };
        scan().during(format_args!("the store's cache {:?}", cache.folder))?;
        Ok(cache)
    }

    fn make_folder(&self) -> std::io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)
    }

    fn path(&self, pack: PackName) -> PathBuf {
        self.folder.join(pack.to_string())
    }

    fn admit(&self, pack: PackName, size: u64) {
        let state = &mut *self.state.lock();
        state.clock += 1;
        state.packs.insert(pack, (size, state.clock));
        let mut total: u64 = state.packs.values().map(|(size, _)| size).sum();
        while total > self.limit
            && let Some((&oldest, &(size, _))) = state.packs.iter().min_by_key(|(_, use_)| use_.1)
        {
            state.packs.remove(&oldest);
            let _ = fs::remove_file(self.path(oldest));
            total -= size;
        }
    }

    /// Whether the pack is here. Asking counts as a use.
    fn touch(&self, pack: PackName) -> bool {
        let state = &mut *self.state.lock();
        state.clock += 1;
        state.packs.get_mut(&pack).map(|(_, used)| *used = state.clock).is_some()
    }

    pub fn read(&self, pack: PackName, range: Range<u64>) -> Option<Vec<u8>> {
        self.touch(pack).then(|| read_range(&self.path(pack), range).ok())?
    }

    /// It stays readable when the cache drops it.
    pub fn open_file(&self, name: PackName) -> Option<fs::File> {
        fs::File::open(self.path(name)).ok()
    }

    /// Keeps what `download` gives, unless the pack is here. On a full disk it keeps nothing.
    pub fn fill(
        &self,
        pack: PackName,
        download: impl FnOnce() -> Result<Option<Vec<u8>>>,
    ) -> Result<()> {
        let turn = self.state.lock().downloads.entry(pack).or_default().clone();
        let _turn = turn.lock();
        let downloaded = if self.touch(pack) { Ok(None) } else { download() };
        if let Ok(Some(bytes)) = &downloaded {
            match self.make_folder().and_then(|()| fs::write(self.path(pack), bytes)) {
                Ok(()) => self.admit(pack, bytes.len() as u64),
                Err(_) => self.forget(pack),
            }
        }
        self.state.lock().downloads.remove(&pack);
        downloaded.map(drop)
    }

    pub fn retain(&self, is_kept: impl Fn(&PackName) -> bool) {
        let all: Vec<_> = self.state.lock().packs.keys().copied().collect();
        all.into_iter().filter(|pack| !is_kept(pack)).for_each(|pack| self.forget(pack));
    }

    pub fn forget(&self, pack: PackName) {
        self.state.lock().packs.remove(&pack);
        let _ = fs::remove_file(self.path(pack));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_pack_makes_room_even_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let cache = PackCache::open(folder.path(), 25).unwrap();
        let [a, b, c] = [(); 3].map(|()| PackName::random());
        for pack in [a, b, a, c] {
            cache.fill(pack, || Ok(Some(vec![7; 10]))).unwrap();
        }
        assert_eq!([a, b, c].map(|pack| cache.read(pack, 0..1).is_some()), [true, false, true]);
        PackCache::open(folder.path(), 15).unwrap();
        assert_eq!(fs::read_dir(folder.path().join("packs")).unwrap().count(), 1);
    }
}
