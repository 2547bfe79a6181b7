//! Reading blobs. No byte leaves here unchecked, and a failed check is noted in the store, so that
//! no server's writer relies on that copy again.

mod locate;

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use sandbank_api::{Error, Result};

use crate::backend::{Backend, DAMAGED, PACKS, key};
use crate::cache::{CACHE_BYTES, PackCache};
use crate::format::pack::{self, MAX_PACK_BYTES, PackName, Slots};
use crate::format::table::Head;
use crate::hints::Hints;
use crate::index::{Damage, Index, Place};
use crate::packer::PACK_BYTES;
use crate::{Content, Id, Stop, check_stop, corrupt, format, parallel, unless_corrupt};
pub use locate::IsThere;

/// Holds the list of most packs, so that one read is enough.
const TAIL_GUESS: u64 = 32 << 10;

pub struct Blobs {
    pub backend: Box<dyn Backend>,
    pub index: RwLock<Index>,
    pub is_indexing: AtomicBool,
    hints: Hints,
    /// When the lists of all flagged packs were last read.
    caught_up_at: Mutex<Option<Instant>>,
    cache: Option<PackCache>,
    /// Damage that the store could not be told of. Locked while the index is brought up to date, so
    /// that an older listing never wins.
    unsaved: Mutex<HashSet<Damage>>,
    /// A pack whose list of blobs could not be read, as the likely cause of a missing blob.
    unreadable: Mutex<Option<Error>>,
}

/// A pack, with its size if the listing gave that.
pub type ListedPack = (PackName, Option<u64>);

pub fn in_pack(pack: PackName) -> impl Fn(Error) -> Error {
    move |error| error.during(format_args!("pack {pack}"))
}

pub fn damaged_blob(pack: PackName, id: &Id) -> Error {
    corrupt(format!("pack {pack}: blob {id} is damaged"))
}

impl Blobs {
    pub fn new(backend: Box<dyn Backend>, cache: Option<PackCache>) -> Self {
        Self {
            backend,
            index: RwLock::default(),
            is_indexing: AtomicBool::default(),
            hints: Hints::default(),
            caught_up_at: Mutex::default(),
            cache,
            unsaved: Mutex::default(),
            unreadable: Mutex::default(),
        }
    }

    /// How many small requests to make at once.
    pub fn readers(&self) -> usize {
        if self.is_cached() { parallel::SMALL_REQUESTS } else { 1 }
    }

    pub fn list_packs(&self) -> Result<Vec<ListedPack>> {
        let listed = self.backend.list(PACKS)?.into_iter();
        Ok(listed.filter_map(|pack| Some((PackName::parse(&pack.name)?, pack.size))).collect())
    }

    /// The size and the blobs of a pack, if it is still there.
    pub fn read_slots(&self, (pack, size): ListedPack) -> Result<Option<(u64, Result<Slots>)>> {
        let key = key(PACKS, pack);
        let size = if size.is_some() { size } else { self.backend.size(&key)? };
        let Some(size) = size else { return Ok(None) };
        let read_tail = |length: u64| {
            self.backend.get_range(&key, size.saturating_sub(length.min(MAX_PACK_BYTES))..size)
        };
        let read = || {
            let mut tail = read_tail(TAIL_GUESS)?;
            if let Some(length) = tail.as_deref().map(pack::tail_length).transpose()?
                && length as u64 > TAIL_GUESS
            {
                tail = read_tail(length as u64)?;
            }
            tail.map(|tail| pack::decode_slots(&tail, size)).transpose()
        };
        Ok(unless_corrupt(read().map_err(in_pack(pack)))?.transpose().map(|slots| (size, slots)))
    }

    /// A whole pack, from the backend itself.
    pub fn download(&self, pack: PackName) -> Result<Option<Vec<u8>>> {
        self.backend.get(&key(PACKS, pack), MAX_PACK_BYTES).map_err(in_pack(pack))
    }

    pub fn note(&self, damage: Damage) {
        let mut unsaved = self.unsaved.lock();
        let is_new = self.index.write().add_damage(damage);
        if is_new && self.backend.put(&key(DAMAGED, damage), Bytes::new()).is_err() {
            unsaved.insert(damage);
        }
    }

    /// Withdraws a note. If that fails, the cost is only that a blob is stored once more.
    pub fn withdraw(&self, damage: Damage) {
        self.unsaved.lock().remove(&damage);
        let _ = self.backend.delete(&key(DAMAGED, damage));
    }

    /// Reads one copy of a blob from the backend itself.
    pub fn read_directly(&self, id: &Id, Place { pack, slot }: Place) -> Result<Vec<u8>> {
        let stored = match unless_corrupt(self.backend.get_range(&key(PACKS, pack), slot.range()))?
        {
            Ok(Some(stored)) => stored,
            Ok(None) => {
                self.index.write().forget(pack);
                return Err(corrupt(format!("pack {pack} is missing")));
            }
            Err(_) => Vec::new(),
        };
        if (stored.len() as u64) < slot.range().end - slot.range().start {
            self.note(Damage { pack, blob: None });
            return Err(corrupt(format!("pack {pack} is cut short")));
        }
        slot.unpack(id, stored).ok_or_else(|| {
            self.note(Damage { pack, blob: Some(*id) });
            damaged_blob(pack, id)
        })
    }

    fn read_place(&self, id: &Id, place: Place) -> Result<Vec<u8>> {
        let Some(cache) = &self.cache else { return self.read_directly(id, place) };
        let Place { pack, slot } = place;
        let mut stored = cache.read(pack, slot.range());
        if stored.is_none() {
            cache.fill(pack, || self.download(pack))?;
            stored = cache.read(pack, slot.range());
        }
        stored.and_then(|stored| slot.unpack(id, stored)).map(Ok).unwrap_or_else(|| {
            cache.forget(pack);
            self.read_directly(id, place)
        })
    }

    pub fn read(&self, id: &Id) -> Result<Vec<u8>> {
        let (mut tried, mut fault) = (Vec::new(), None);
        let untried = |tried: &[Place]| {
            let index = self.index.read();
            // A damaged copy comes last, in case someone has repaired it.
            let untried = index.places(id).filter(|place| !tried.contains(place));
            untried.min_by_key(|place| index.is_damaged(place.pack, id))
        };
        let found = self.search(id, || {
            while let Some(place) = untried(&tried) {
                match unless_corrupt(self.read_place(id, place))? {
                    Ok(blob) => return Ok(Some(blob)),
                    Err(error) => fault = Some(error),
                }
                tried.push(place);
            }
            Ok(None)
        })?;
        found.ok_or_else(|| fault.unwrap_or_else(|| self.lost(id)))
    }

    /// Also drops the packs that were deleted while this server was not running.
    pub fn cache_only(&self, is_kept: impl Fn(&PackName) -> bool) {
        self.cache.iter().for_each(|cache| cache.retain(&is_kept));
    }

    pub fn is_cached(&self) -> bool {
        self.cache.is_some()
    }

    /// Downloads the packs of these blobs, or of as many of the first as the cache has room for.
    pub fn prefetch(&self, ids: &[Id], stop: Stop) -> Result<()> {
        let Some(cache) = &self.cache else { return Ok(()) };
        let place = |id| self.index.read().sound_place(id);
        let unknown = Vec::from_iter(ids.iter().filter(|id| place(id).is_none()).copied());
        if !unknown.is_empty() {
            self.refresh(stop)?;
            self.follow_hints(&unknown, stop)?;
        }
        let mut seen = HashSet::new();
        let mut room = CACHE_BYTES as usize / PACK_BYTES * 3 / 4;
        let mut packs = Vec::new();
        for Place { pack, .. } in ids.iter().filter_map(place) {
            if room > 0 && seen.insert(pack) {
                packs.push(pack);
                room -= 1;
            }
        }
        let fetch = |pack: &PackName| {
            check_stop(stop)?;
            cache.fill(*pack, || self.download(*pack))
        };
        parallel::map(&packs, parallel::WHOLE_PACKS, fetch).map(drop)
    }

    pub fn chunk(&self, chunk: &Content) -> Result<Vec<u8>> {
        let bytes = self.read(&chunk.id)?;
        if bytes.len() as u64 != chunk.size {
            return Err(corrupt(format!(
                "chunk {} is not of the size that its file gives",
                chunk.id
            )));
        }
        Ok(bytes)
    }

    pub fn parts(&self, list: &Content) -> Result<Vec<Content>> {
        format::decode_list(list, &self.read(&list.id)?)
            .map_err(|error| error.during(format_args!("list {}", list.id)))
    }

    /// Shows `visit` all of `content` in order, each list before its parts.
    pub fn visit(
        &self,
        content: &Content,
        visit: &mut dyn FnMut(&Content) -> Result<()>,
    ) -> Result<()> {
        visit(content)?;
        if content.level > Content::CHUNK {
            self.parts(content)?.iter().try_for_each(|part| self.visit(part, visit))?;
        }
        Ok(())
    }

    /// Reads a tree or a link table, and tells `uses` of each blob in it.
    pub fn table<T>(
        &self,
        id: &Id,
        decode: impl FnOnce(&[u8]) -> Result<T>,
        uses: &mut dyn FnMut(&Id) -> Result<()>,
    ) -> Result<T> {
        self.table_with_chunks(id, |table, _| decode(table), uses)
    }

    /// As [`Self::table`], and also gives `decode` the chunks that the table is cut into, if any.
    pub fn table_with_chunks<T>(
        &self,
        id: &Id,
        decode: impl FnOnce(&[u8], Vec<Content>) -> Result<T>,
        uses: &mut dyn FnMut(&Id) -> Result<()>,
    ) -> Result<T> {
        let named = |error: Error| error.during(format_args!("table {id}"));
        let head = self.read(id)?;
        uses(id)?;
        let content = match Head::decode(&head).map_err(named)? {
            Head::Whole(table) => return decode(table, Vec::new()).map_err(named),
            Head::Split(content) => content,
        };
        let (mut table, mut chunks) = (Vec::new(), Vec::new());
        self.visit(&content, &mut |part| {
            match part.level {
                Content::HOLE => return Err(named(corrupt("it has a hole"))),
                Content::CHUNK => {
                    table.extend(self.chunk(part)?);
                    chunks.push(part.clone());
                }
                _ => {}
            }
            uses(&part.id)
        })?;
        decode(&table, chunks).map_err(named)
    }
}
