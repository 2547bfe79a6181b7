//! A folder's entries in memory, and edits that cost little however large the folder is.
//!
//! An edit encodes, cuts and hashes only the part of the table that is near it. The result is the
//! same, blob for blob, as if the whole table had been stored anew.

use std::ops::{Deref, Range};
use std::sync::Arc;

use sandbank_api::{Error, Result};

use crate::chunker::{Chunker, MAX_TABLE_CHUNK_BYTES};
use crate::format::table::{check_entry, decode_tree, put_entry};
use crate::{Content, Entry};

/// A name, and its new entry unless it is to have none.
pub type Edit<'a> = (&'a [u8], Option<Entry>);

/// Sorted by name. A tree shares its unchanged entries with the one that it was edited from.
#[derive(Debug, Default)]
pub struct Tree {
    entries: Vec<Arc<Entry>>,
    /// Where each entry ends in the table.
    ends: Vec<usize>,
    /// The table's chunks with their starts, if it is cut.
    chunks: Vec<(usize, Content)>,
}

/// Bytes of an edited table that the old one has too.
struct Kept {
    range: Range<usize>,
    old_start: usize,
}

/// An edited tree whose table has yet to be stored.
pub(crate) struct Edited<'a> {
    old: &'a Tree,
    pub new: Tree,
    kept: Vec<Kept>,
    pub has_changed: bool,
}

impl Deref for Tree {
    type Target = [Arc<Entry>];

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl Tree {
    pub(crate) fn decode(table: &[u8], chunks: Vec<Content>) -> Result<Self> {
        let (mut tree, mut scratch) = (Self::default(), Vec::new());
        decode_tree(table)?.into_iter().for_each(|entry| tree.push(entry, &mut scratch));
        let mut start = 0;
        for chunk in chunks {
            let size = chunk.size as usize;
            tree.chunks.push((start, chunk));
            start += size;
        }
        Ok(tree)
    }

    pub fn find(&self, name: &[u8]) -> Option<&Entry> {
        Some(&self[self.binary_search_by(|entry| (*entry.name).cmp(name)).ok()?])
    }

    /// The names whose entries are not the same in both, in order.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a [u8]> {
        let (mut left, mut right, mut names) = (&self[..], &other[..], Vec::new());
        while let ([one, left_rest @ ..], [two, right_rest @ ..]) = (left, right) {
            if Arc::ptr_eq(one, two) || one == two {
                (left, right) = (left_rest, right_rest);
                continue;
            }
            let name = (&one.name[..]).min(&two.name[..]);
            names.push(name);
            left = if one.name == name { left_rest } else { left };
            right = if two.name == name { right_rest } else { right };
        }
        names.extend(left.iter().chain(right).map(|entry| &entry.name[..]));
        names
    }

    /// Of its table.
    pub(crate) fn size(&self) -> usize {
        self.start_of(self.len())
    }

    fn start_of(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.ends[before])
    }

    fn push(&mut self, entry: Entry, scratch: &mut Vec<u8>) {
        scratch.clear();
        put_entry(scratch, &entry);
        self.ends.push(self.size() + scratch.len());
        self.entries.push(Arc::new(entry));
    }

    /// Those bytes of its table.
    pub(crate) fn encode(&self, range: Range<usize>) -> Vec<u8> {
        let first = self.ends.partition_point(|end| *end <= range.start);
        let last = self.ends.partition_point(|end| *end < range.end);
        let mut bytes = Vec::new();
        self[first..self.len().min(last + 1)].iter().for_each(|it| put_entry(&mut bytes, it));
        bytes.drain(..range.start - self.start_of(first));
        bytes.truncate(range.len());
        bytes
    }

    /// The edits must be sorted by name, with no name twice.
    pub(crate) fn edit(&self, edits: Vec<Edit>) -> Result<Edited<'_>> {
        if !edits.is_sorted_by(|one, other| one.0 < other.0) {
            return Err(Error::internal("the edits of a tree are out of order"));
        }
        let mut edited =
            Edited { old: self, new: Self::default(), kept: Vec::new(), has_changed: false };
        let (mut next, mut scratch) = (0, Vec::new());
        for (name, entry) in edits {
            let index = next + self[next..].partition_point(|entry| *entry.name < *name);
            let old = self.get(index).filter(|entry| entry.name == name);
            if old.map(|old| &**old) == entry.as_ref() {
                continue;
            }
            edited.keep(next..index);
            (next, edited.has_changed) = (index + usize::from(old.is_some()), true);
            if let Some(entry) = entry {
                check_entry(&entry, edited.new.last().map(|last| &**last))
                    .map_err(Error::invalid)?;
                edited.new.push(entry, &mut scratch);
            }
        }
        if edited.has_changed {
            edited.keep(next..self.len());
        }
        Ok(edited)
    }
}

impl Edited<'_> {
    fn keep(&mut self, indices: Range<usize>) {
        let Self { old, new, kept, .. } = self;
        let (start, old_start) = (new.size(), old.start_of(indices.start));
        new.entries.extend_from_slice(&old.entries[indices.clone()]);
        new.ends.extend(old.ends[indices].iter().map(|end| end - old_start + start));
        kept.push(Kept { range: start..new.size(), old_start });
    }

    /// The old chunk that starts here, if all the bytes that decided its end are as they were.
    fn kept_chunk(&self, start: usize) -> Option<&Content> {
        let kept = self.kept.get(self.kept.partition_point(|kept| kept.range.end <= start))?;
        let old_start = start.checked_sub(kept.range.start)? + kept.old_start;
        let index = self.old.chunks.binary_search_by_key(&old_start, |chunk| chunk.0).ok()?;
        (start + MAX_TABLE_CHUNK_BYTES <= kept.range.end).then(|| &self.old.chunks[index].1)
    }

    /// Gives `chunker` the whole table.
    pub fn feed(&mut self, chunker: &mut Chunker) -> Result<()> {
        let (mut start, size) = (0, self.new.size());
        while start < size {
            let chunk = match self.kept_chunk(start) {
                Some(kept) => kept.clone(),
                None => {
                    let in_view = start..size.min(start + MAX_TABLE_CHUNK_BYTES);
                    chunker.put_first_chunk(&self.new.encode(in_view))?
                }
            };
            let next = start + chunk.size as usize;
            self.new.chunks.push((start, chunk.clone()));
            chunker.stored(chunk)?;
            start = next;
        }
        Ok(())
    }
}
