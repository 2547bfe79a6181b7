//! Adding a snapshot. A writer holds a lease until its record is stored, so a pack that it has seen
//! in the store stays there. It relies on no other, except through a record that keeps them.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, Result};

use crate::backend::{Lease, PACKS, SNAPSHOTS, key};
use crate::chunker::{Chunker, MIN_DATA_CHUNK_BYTES, PutBlob};
use crate::courtesy::give_way;
use crate::format::pack::PackName;
use crate::format::table::{Head, MAX_TABLE_BYTES, encode_links, encode_tree};
use crate::format::{MAX_FILE_BYTES, record};
use crate::indexer::MAX_FLAGS;
use crate::packer::{Class, Packer};
use crate::store::DECODED_GROWTH;
use crate::sweep::Uncommitted;
use crate::walk::Walk;
use crate::{
    Content, Edit, Entry, Id, Links, Snapshot, Stop, Store, check_stop, lease, unless_corrupt,
};

/// A larger table is cut into chunks.
const MAX_WHOLE_TABLE_BYTES: usize = 8 << 10;
const SECTOR_BYTES: usize = 512;

/// Several threads may put at once. What is put can be read once it is committed; dropping the
/// writer instead deletes what it stored in a folder, and leaves garbage in a bucket.
pub struct Writer {
    store: Store,
    added: Mutex<HashSet<Id>>,
    seen_packs: Mutex<HashSet<PackName>>,
    is_indexing_due: bool,
    /// The index's count of losses at the start.
    losses: u64,
    // The three are dropped in this order.
    packer: Packer,
    lease: Box<dyn Lease>,
    uncommitted: Uncommitted,
}

impl Store {
    pub fn writer(&self, stop: Stop) -> Result<Writer> {
        self.upgrade(stop)?;
        let lease = lease::to_write(self.backend(), stop)?;
        let is_indexing_due = self.blobs.refresh_to_write(stop)?.len() >= MAX_FLAGS;
        let losses = self.blobs.index.read().losses();
        let packer = Packer::new(self.blobs.clone());
        let uncommitted = Uncommitted { store: self.clone(), packs: packer.stored.clone() };
        Ok(Writer {
            store: self.clone(),
            added: Mutex::default(),
            seen_packs: Mutex::default(),
            is_indexing_due,
            losses,
            packer,
            lease,
            uncommitted,
        })
    }
}

fn ended_early() -> Error {
    Error::new(ErrorCode::SizeMismatch, "the file ended before its stated size")
}

fn read_failure(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { ended_early() } else { error.into() }
}

/// The first stretch of data at or after `offset`. It is empty if only a hole is left.
fn next_data(file: &File, offset: u64, size: u64) -> Result<Range<u64>> {
    let find = || {
        let hole = seek(file, SeekFrom::Hole(offset))?;
        if hole > offset {
            return Ok(offset..hole);
        }
        let start = seek(file, SeekFrom::Data(offset))?;
        // At least a byte, so that a file that is changing cannot stall the caller.
        Ok(start..seek(file, SeekFrom::Hole(start))?.max(start + 1))
    };
    match find() {
        Ok(data) => Ok(data.start.min(size)..data.end.min(size)),
        Err(Errno::NXIO) if file.metadata()?.len() < size => Err(ended_early()),
        Err(Errno::NXIO) => Ok(size..size),
        // This file system cannot tell holes from data.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(offset..size),
        Err(error) => Err(error).typed(),
    }
}

/// Joins ranges that touch, so that equal files are cut alike.
fn stretches(ranges: &[Range<u64>], size: u64) -> Result<Vec<Range<u64>>> {
    if size > MAX_FILE_BYTES {
        return Err(Error::invalid(format!("no file can have {size} bytes")));
    }
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges.iter().filter(|range| range.start != range.end) {
        let floor = joined.last().map_or(0, |last| last.end);
        if ![floor, range.start, range.end, size].is_sorted() {
            return Err(Error::invalid("a file's ranges overlap, are unsorted or pass its end"));
        }
        extend_ranges(&mut joined, range.clone());
    }
    Ok(joined)
}

pub(crate) fn extend_ranges(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

impl Writer {
    fn is_there(&self, pack: PackName) -> Result<bool> {
        if self.seen_packs.lock().contains(&pack) {
            return Ok(true);
        }
        let size = self.store.backend().size(&key(PACKS, pack))?;
        Ok(size.inspect(|_| _ = self.seen_packs.lock().insert(pack)).is_some())
    }

    fn has(&self, id: &Id) -> Result<bool> {
        self.store.blobs.has(id, &|pack| self.is_there(pack))
    }

    fn put_blob(&self, blob: &[u8], class: Class) -> Result<Id> {
        give_way();
        let id = Id::of(blob);
        if !self.has(&id)? && self.added.lock().insert(id) {
            self.packer.add(id, blob, class)?;
        }
        Ok(id)
    }

    fn chunked(
        &self,
        class: Class,
        feed: impl FnOnce(&mut Chunker) -> Result<()>,
    ) -> Result<Content> {
        let put = |blob: &[u8], class| self.put_blob(blob, class);
        let mut chunker = Chunker::new(&put, class);
        feed(&mut chunker)?;
        chunker.finish()
    }

    /// Stores the first `size` bytes of a file, with its holes as holes. May move its position.
    pub fn put_file(&self, file: &File, size: u64, stop: Stop) -> Result<Content> {
        Self::read_file(file, size, &|blob, class| self.put_blob(blob, class), stop)
    }

    /// As [`Self::put_file`], but only if the store has all of it already.
    pub fn find_file(&self, file: &File, size: u64, stop: Stop) -> Result<Option<Content>> {
        let absent = Error::new(ErrorCode::NotFound, "a chunk is not in the store");
        let find = |blob: &[u8], _| {
            let id = Id::of(blob);
            self.has(&id)?.then_some(id).ok_or_else(|| absent.clone())
        };
        match Self::read_file(file, size, &find, stop) {
            Err(error) if error == absent => Ok(None),
            found => found.map(Some),
        }
    }

    fn read_file(file: &File, size: u64, put: PutBlob, stop: Stop) -> Result<Content> {
        if (1..=MIN_DATA_CHUNK_BYTES as u64).contains(&size) {
            check_stop(stop)?;
            let mut bytes = vec![0; size as usize];
            file.read_exact_at(&mut bytes, 0).map_err(read_failure)?;
            // A hole starts with a zero at the start of a sector, so most files need no search.
            if bytes.iter().step_by(SECTOR_BYTES).all(|byte| *byte != 0) {
                let id = put(&bytes, Class::Data)?;
                return Ok(Content { size, level: Content::CHUNK, id });
            }
        }
        let mut chunker = Chunker::new(put, Class::Data);
        let mut offset = 0;
        while offset < size {
            let data = next_data(file, offset, size)?;
            chunker.hole(data.start - offset)?;
            offset = data.start;
            let mut fill = |piece: &mut [u8]| {
                file.read_exact_at(piece, offset).map_err(read_failure)?;
                offset += piece.len() as u64;
                Ok(())
            };
            chunker.data(data.end - data.start, &mut fill, stop)?;
        }
        chunker.finish()
    }

    /// Stores a file of `size` bytes. `stream` holds just its `ranges`; the rest is holes.
    pub fn put_stream(
        &self,
        stream: &mut dyn Read,
        size: u64,
        ranges: &[Range<u64>],
        stop: Stop,
    ) -> Result<Content> {
        let mut fill = |piece: &mut [u8]| stream.read_exact(piece).map_err(read_failure);
        self.chunked(Class::Data, |chunker| {
            let mut offset = 0;
            for data in stretches(ranges, size)? {
                chunker.hole(data.start - offset)?;
                chunker.data(data.end - data.start, &mut fill, stop)?;
                offset = data.end;
            }
            chunker.hole(size - offset)
        })
    }

    fn put_table(&self, mut table: &[u8]) -> Result<Id> {
        let size = table.len();
        if size <= MAX_WHOLE_TABLE_BYTES {
            return self.put_blob(&Head::Whole(table).encode(), Class::Structure);
        }
        let mut fill = |piece: &mut [u8]| table.read_exact(piece).typed();
        self.put_split_table(size, |chunker| chunker.data(size as u64, &mut fill, &|| false))
    }

    fn put_split_table(
        &self,
        size: usize,
        feed: impl FnOnce(&mut Chunker) -> Result<()>,
    ) -> Result<Id> {
        if size as u64 > MAX_TABLE_BYTES {
            let message = "the entries of one folder, or the hard links, take more than 512 MiB";
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let head = Head::Split(self.chunked(Class::Structure, feed)?);
        self.put_blob(&head.encode(), Class::Structure)
    }

    /// Stores `old`, or an empty tree, with some names changed. The edits are sorted by name, and
    /// `old` is part of a snapshot that this writer has all of.
    pub fn edit_tree(&self, old: Option<Id>, edits: Vec<Edit>) -> Result<Id> {
        let tree = old.map_or(Ok(Arc::default()), |old| self.store.tree(&old))?;
        let mut edited = tree.edit(edits)?;
        let size = edited.new.size();
        if let Some(same) = old.filter(|_| !edited.has_changed) {
            return Ok(same);
        } else if size <= MAX_WHOLE_TABLE_BYTES {
            return self.put_table(&edited.new.encode(0..size));
        }
        let id = self.put_split_table(size, |chunker| edited.feed(chunker))?;
        // A diff or the next edit is likely to follow.
        self.store.trees.insert(id, Arc::new(edited.new), size * DECODED_GROWTH);
        Ok(id)
    }

    /// The entries may come in any order.
    pub fn put_tree(&self, entries: &[Entry]) -> Result<Id> {
        self.put_table(&encode_tree(entries)?)
    }

    pub fn put_links(&self, links: &Links) -> Result<Id> {
        self.put_table(&encode_links(links)?)
    }

    /// Whether this writer may refer to that snapshot's trees and content without storing them.
    pub fn vouches_for(&self, snapshot: &Snapshot) -> Result<bool> {
        Ok(self.store.find_record(snapshot)?.is_some() && self.is_whole(snapshot, true)?)
    }

    /// As [`Self::vouches_for`], but also for a deleted snapshot whose data has not been collected.
    /// The writer's lease keeps that data from going.
    pub fn has_all_of(&self, snapshot: &Snapshot) -> Result<bool> {
        // One that was taken only to compare, and deleted, often has its parent's files.
        let mut ids = [&snapshot.info.id].into_iter().chain(&snapshot.info.parent);
        let keeps = |id: &String| self.store.snapshot(id).is_ok_and(|it| it.root == snapshot.root);
        self.is_whole(snapshot, ids.any(keeps))
    }

    fn is_whole(&self, snapshot: &Snapshot, has_record: bool) -> Result<bool> {
        let Store { blobs, whole, .. } = &self.store;
        let root = (snapshot.root.tree, snapshot.root.links);
        let losses = blobs.index.read().losses();
        // No collection takes what a record needs. One blob shows that the packs are still there.
        if has_record && whole.get(&root) == Some(losses) && self.has(&root.0)? {
            return Ok(true);
        }
        let is_there = |pack| self.is_there(pack);
        let checked = unless_corrupt(Walk::new(blobs).check(&snapshot.root, &is_there, &|| false))?;
        Ok(checked.inspect(|()| whole.insert(root, losses, 1)).is_ok())
    }

    /// Stores the snapshot durably, and returns it with its `stored_bytes`.
    pub fn commit(self, snapshot: Snapshot) -> Result<Snapshot> {
        self.commit_unless(snapshot, &|| false)
    }

    /// As [`Self::commit`], but asks `stop` once the last packs are stored, which can take long.
    pub fn commit_unless(self, mut snapshot: Snapshot, stop: Stop) -> Result<Snapshot> {
        // Bound first, so that it is dropped last.
        let uncommitted = self.uncommitted;
        let Self { store, losses, lease, packer, is_indexing_due, .. } = self;
        let backend = store.backend();
        let pack_bytes = packer.finish()?;
        // The record counts its own size, which depends on the digits of that count.
        let mut bytes = Vec::new();
        while bytes.is_empty() || snapshot.info.stored_bytes != pack_bytes + bytes.len() as u64 {
            snapshot.info.stored_bytes = pack_bytes + bytes.len() as u64;
            bytes = record::encode(&snapshot)?;
        }
        let key = key(SNAPSHOTS, &snapshot.info.id);
        if backend.size(&key)?.is_some() {
            let message = format!("there is a snapshot {} already", snapshot.info.id);
            return Err(Error::new(ErrorCode::AlreadyExists, message));
        }
        check_stop(stop)?;
        lease.check()?;
        let publish = || {
            store.label(&snapshot.info)?;
            backend.put(&key, bytes.into())?;
            backend.sync(SNAPSHOTS).and_then(|()| lease.check()).inspect_err(|_| {
                let _ = backend.delete(&key);
            })
        };
        publish().inspect_err(|_| store.unlabel_if_gone(&snapshot.info))?;
        if is_indexing_due {
            store.index_flagged_soon();
        }
        uncommitted.packs.lock().clear();
        store.whole.insert((snapshot.root.tree, snapshot.root.links), losses, 1);
        Ok(snapshot)
    }
}
