//! Opening a store, and reading its trees.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use sandbank_api::{Context, Error, Result};
use sandbank_bucket::Objects;

use crate::backend::{Backend, Bucket, Fence, Folder, Ledger, Listed, MARKER, PACKS, key};
use crate::blobs::Blobs;
use crate::cache::{CACHE_BYTES, PackCache};
use crate::format::STORE_VERSION;
use crate::format::record::{decode_marker, encode_marker};
use crate::format::table::decode_links;
use crate::memo::Memo;
use crate::{Content, Id, Links, Snapshot, Stop, Tree, check_stop};

const MAX_MARKER_BYTES: u64 = 4096;
/// Roughly how much more room something takes once it is decoded.
pub(crate) const DECODED_GROWTH: usize = 3;

#[derive(Clone)]
pub struct Store {
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) trees: Arc<Memo<Id, Arc<Tree>>>,
    links: Arc<Memo<Id, Arc<Links>>>,
    /// Records by key, for listings. A record never changes.
    pub(crate) records: Arc<Memo<String, Arc<Snapshot>>>,
    /// For a removed snapshot, the key of the hold in which it was last found.
    pub(crate) held_by: Arc<Memo<String, String>>,
    /// Roots that had all their blobs, with the index's count of losses at the time.
    pub(crate) whole: Arc<Memo<(Id, Id), u64>>,
    upgrade: Arc<Upgrade>,
}

struct Upgrade {
    is_done: AtomicBool,
    turn: Mutex<()>,
}

impl Store {
    /// Opens the store at a path or a `file://`, `s3://`, `gs://` or `az://` URL, and makes one if
    /// nothing is there. `options` override the environment. Only a bucket uses `cache_dir`.
    pub fn open(url: &str, options: &BTreeMap<String, String>, cache_dir: &Path) -> Result<Self> {
        let path = match url.split_once("://") {
            None if url.is_empty() => return Err(Error::invalid("the store's URL is empty")),
            None => url,
            Some(("file", path)) if path.starts_with('/') => path,
            Some((scheme, place)) => {
                let objects =
                    Objects::connect(scheme, place, options).during("the store's settings")?;
                let bucket = Box::new(Bucket::connect(objects, url)?);
                return Self::over(bucket, Some(PackCache::open(cache_dir, CACHE_BYTES)?), url);
            }
        };
        match options.keys().next() {
            Some(name) => {
                Err(Error::invalid(format!("a store in a folder has no option {name:?}")))
            }
            None => Self::open_folder(Path::new(path)),
        }
    }

    pub fn open_folder(path: &Path) -> Result<Self> {
        Self::over(Box::new(Folder::new(path)?), None, &path.to_string_lossy())
    }

    fn over(backend: Box<dyn Backend>, cache: Option<PackCache>, url: &str) -> Result<Self> {
        let mut marker = backend.get(MARKER, MAX_MARKER_BYTES)?;
        if marker.is_none() {
            // Another server may be doing the same, so the marker has the last word.
            backend.create(encode_marker().into())?;
            marker = backend.get(MARKER, MAX_MARKER_BYTES)?;
        }
        let marker = marker.ok_or_else(|| {
            Error::invalid(format!("{url:?} is neither empty nor a Sandbank store"))
        })?;
        let version = decode_marker(&marker)
            .map_err(|error| error.during(format_args!("{MARKER} in {url:?}")))?;
        let is_done = AtomicBool::new(version == STORE_VERSION);
        Ok(Self {
            blobs: Arc::new(Blobs::new(backend, cache)),
            trees: Arc::new(Memo::new(64 << 20)),
            links: Arc::new(Memo::new(16 << 20)),
            records: Arc::new(Memo::new(64 << 20)),
            held_by: Arc::new(Memo::new(16_384)),
            whole: Arc::new(Memo::new(16_384)),
            upgrade: Arc::new(Upgrade { is_done, turn: Mutex::default() }),
        })
    }

    /// Until it is, a look-up by name reads every record.
    pub(crate) fn is_upgraded(&self) -> bool {
        self.upgrade.is_done.load(SeqCst)
    }

    /// Gives a store of version 1 its hints and labels. It changes no pack or record.
    pub(crate) fn upgrade(&self, stop: Stop) -> Result<()> {
        let _turn = loop {
            if self.is_upgraded() {
                return Ok(());
            } else if let Some(turn) = self.upgrade.turn.try_lock_for(Duration::from_millis(50)) {
                break turn;
            }
            check_stop(stop)?;
        };
        let backend = self.backend();
        let marker = backend.get(MARKER, MAX_MARKER_BYTES)?.unwrap_or_default();
        if decode_marker(&marker)? != STORE_VERSION {
            self.reindex(stop)?;
            self.relabel(stop)?;
            // If a power cut undoes this, the work is only done again.
            backend.put(MARKER, encode_marker().into())?;
        }
        self.upgrade.is_done.store(true, SeqCst);
        Ok(())
    }

    /// For a node of a cluster. From now on, every write to the store asks `fence` first.
    pub fn share(&self, fence: Fence) -> Result<Ledger> {
        let refusal =
            || Error::invalid("a cluster's store must be a bucket: s3://, gs:// or az://");
        Ledger::open(self.backend().as_bucket().ok_or_else(refusal)?, fence)
    }

    /// The size of all packs, which hold all but the snapshots' own records.
    pub fn pack_bytes(&self) -> Result<u64> {
        let size = |Listed { name, size }: Listed| match size {
            Some(size) => Ok(size),
            None => Ok(self.backend().size(&key(PACKS, name))?.unwrap_or(0)),
        };
        self.backend().list(PACKS)?.into_iter().map(size).sum()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.blobs.backend
    }

    /// Gives back the memory of what `gc` found no use for.
    pub(crate) fn remember_only(&self, is_needed: impl Fn(&Id) -> bool) {
        self.trees.retain(&is_needed);
        self.links.retain(&is_needed);
        self.whole.retain(|(tree, _)| is_needed(tree));
    }

    fn table<T>(
        &self,
        memo: &Memo<Id, Arc<T>>,
        id: &Id,
        decode: fn(&[u8], Vec<Content>) -> Result<T>,
    ) -> Result<Arc<T>> {
        if let Some(table) = memo.get(id) {
            return Ok(table);
        }
        let measured = |bytes: &[u8], chunks| Ok((Arc::new(decode(bytes, chunks)?), bytes.len()));
        let (table, size) = self.blobs.table_with_chunks(id, measured, &mut |_| Ok(()))?;
        memo.insert(*id, table.clone(), size * DECODED_GROWTH);
        Ok(table)
    }

    /// The entries of a folder, sorted by name.
    pub fn tree(&self, id: &Id) -> Result<Arc<Tree>> {
        self.table(&self.trees, id, Tree::decode)
    }

    pub fn links(&self, id: &Id) -> Result<Arc<Links>> {
        self.table(&self.links, id, |table, _| decode_links(table))
    }
}
