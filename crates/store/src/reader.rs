//! Reading the content of files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::seek;
use sandbank_api::{Context, Error, ErrorCode, Result};

use crate::backend::{PACKS, key, read_open_range};
use crate::blobs::Blobs;
use crate::format::pack::PackName;
use crate::index::Place;
use crate::writer::extend_ranges;
use crate::{Content, Id, Stop, Store, check_stop};

/// Lists can repeat each other, so a few blobs can describe any number of pieces. This is room for
/// a file of several TiB.
const MAX_PIECES: u64 = 1 << 26;
const MAX_OPEN_PACKS: usize = 4;

impl Store {
    pub fn reader(&self, content: &Content) -> ContentReader {
        let top = Part { start: 0, content: content.clone() };
        let (blobs, size) = (self.blobs.clone(), content.size);
        ContentReader { blobs, size, position: 0, lists: vec![vec![top]], chunk: (0, Vec::new()) }
    }

    /// Shows `visit` each chunk and its offset, in order.
    fn chunks(
        &self,
        content: &Content,
        mut visit: impl FnMut(u64, &Content) -> Result<()>,
    ) -> Result<()> {
        let (mut offset, mut pieces) = (0, 0);
        self.blobs.visit(content, &mut |part| {
            pieces += 1;
            if pieces > MAX_PIECES {
                let message = format!("the file has more than {MAX_PIECES} chunks and holes");
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
            if part.level == Content::CHUNK {
                visit(offset, part)?;
            }
            if part.level <= Content::CHUNK {
                offset += part.size;
            }
            Ok(())
        })
    }

    /// What is not a hole, in order, with no two ranges touching.
    pub fn data_ranges(&self, content: &Content) -> Result<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        self.chunks(content, |offset, chunk| {
            extend_ranges(&mut ranges, offset..offset + chunk.size);
            Ok(())
        })?;
        Ok(ranges)
    }

    pub fn extractor(&self) -> Extractor<'_> {
        Extractor { store: self, packs: Vec::new() }
    }

    /// [`Extractor::write_out`], for one file.
    pub fn write_out(&self, content: &Content, file: &File, stop: Stop) -> Result<()> {
        self.extractor().write_out(content, file, stop)
    }

    /// Makes reading these quick, by downloading side by side. It checks no file's data.
    pub fn prefetch(&self, contents: &[&Content], stop: Stop) -> Result<()> {
        if !self.blobs.is_cached() {
            return Ok(());
        }
        let mut ids = Vec::new();
        for content in contents {
            self.chunks(content, |_, chunk| check_stop(stop).map(|()| ids.push(chunk.id)))?;
        }
        self.blobs.prefetch(&ids, stop)
    }
}

/// Writes files out one after another, and keeps the local packs that it last read open meanwhile.
pub struct Extractor<'a> {
    store: &'a Store,
    /// The oldest first.
    packs: Vec<(PackName, File)>,
}

impl Extractor<'_> {
    /// Fills a new, empty file, and leaves its holes as holes.
    pub fn write_out(&mut self, content: &Content, file: &File, stop: Stop) -> Result<()> {
        // First, since XFS sets blocks aside past the end of a growing file, and would fill holes.
        if content.level != Content::CHUNK && content.size > 0 {
            file.set_len(content.size)?;
        }
        let store = self.store;
        store.chunks(content, |offset, chunk| {
            check_stop(stop)?;
            self.write_chunk(chunk, file, offset)
        })
    }

    /// As [`Self::write_out`], but first lets `clone` fill the file, which must be readable, with
    /// anything. Chunks that are then in their right places are not written, and so stay shared.
    pub fn write_over(
        &mut self,
        content: &Content,
        file: &File,
        clone: impl FnOnce(),
        stop: Stop,
    ) -> Result<()> {
        let (store, mut next_hole) = (self.store, 0);
        // After a write to shared blocks, XFS shows the holes around it as data.
        if store.data_ranges(content)?.first() == Some(&(0..content.size)) {
            clone();
        }
        if file.metadata()?.len() == 0 {
            return self.write_out(content, file, stop);
        }
        file.set_len(content.size)?;
        store.chunks(content, |offset, chunk| {
            check_stop(stop)?;
            let end = offset + chunk.size;
            if next_hole < end {
                next_hole = seek(file, rustix::fs::SeekFrom::Hole(offset)).typed()?;
            }
            if next_hole >= end && Id::of(&read_open_range(file, offset..end)?) == chunk.id {
                return Ok(());
            }
            self.write_chunk(chunk, file, offset)
        })
    }

    fn write_chunk(&mut self, chunk: &Content, file: &File, offset: u64) -> Result<()> {
        // The usual way looks for other copies, and names and notes what is wrong.
        let bytes = self.sound_chunk(chunk).map_or_else(|| self.store.blobs.chunk(chunk), Ok)?;
        Ok(file.write_all_at(&bytes, offset)?)
    }

    fn sound_chunk(&mut self, chunk: &Content) -> Option<Vec<u8>> {
        let Place { pack, slot } = self.store.blobs.index.read().sound_place(&chunk.id)?;
        if !self.packs.iter().any(|(name, _)| *name == pack) {
            let file = self.store.backend().open(&key(PACKS, pack))?;
            if self.packs.len() == MAX_OPEN_PACKS {
                self.packs.remove(0);
            }
            self.packs.push((pack, file));
        }
        let (_, file) = self.packs.iter().find(|(name, _)| *name == pack)?;
        let bytes = slot.unpack(&chunk.id, read_open_range(file, slot.range()).ok()?)?;
        (bytes.len() as u64 == chunk.size).then_some(bytes)
    }
}

#[derive(Clone)]
struct Part {
    start: u64,
    content: Content,
}

impl Part {
    fn end(&self) -> u64 {
        self.start + self.content.size
    }
}

/// Holes read as zeros. A failure of the store comes as an [`Error`] inside the `io::Error`.
pub struct ContentReader {
    blobs: Arc<Blobs>,
    size: u64,
    position: u64,
    /// The lists that lead to the piece read last, below one that holds just the whole content.
    lists: Vec<Vec<Part>>,
    /// The chunk read last, and its offset.
    chunk: (u64, Vec<u8>),
}

impl ContentReader {
    /// The chunk or hole at the position, which must be before the end.
    fn piece(&mut self) -> Result<Part> {
        loop {
            let list = &self.lists[self.lists.len() - 1];
            let found = list.get(list.partition_point(|part| part.end() <= self.position));
            let Some(part) = found.filter(|part| part.start <= self.position) else {
                self.lists.pop();
                continue;
            };
            if part.content.level <= Content::CHUNK {
                return Ok(part.clone());
            }
            let mut next = part.start;
            let placed = self.blobs.parts(&part.content)?.into_iter().map(|content| {
                let start = next;
                next += content.size;
                Part { start, content }
            });
            self.lists.push(placed.collect());
        }
    }
}

impl Read for ContentReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.size || buffer.is_empty() {
            return Ok(0);
        }
        let piece = self.piece()?;
        let count = (piece.end() - self.position).min(buffer.len() as u64) as usize;
        if piece.content.level == Content::HOLE {
            buffer[..count].fill(0);
        } else {
            if self.chunk.0 != piece.start || self.chunk.1.is_empty() {
                self.chunk = (piece.start, self.blobs.chunk(&piece.content)?);
            }
            let skipped = (self.position - piece.start) as usize;
            buffer[..count].copy_from_slice(&self.chunk.1[skipped..][..count]);
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for ContentReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => self.size.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
