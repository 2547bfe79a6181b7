//! Cuts bytes into chunks, and gathers those in lists. Every cut depends only on what is near it,
//! so an edit changes few blobs. The numbers here are part of the format: with others, equal files
//! would look changed.

use std::mem::take;
use std::num::NonZero;
use std::sync::LazyLock;

use fastcdc::v2020::FastCDC;
use sandbank_api::Result;

use crate::courtesy::give_way;
use crate::format::{MAX_BLOB_BYTES, encode_list};
use crate::packer::Class;
use crate::{Content, Id, Stop, check_stop, parallel};

/// Data of up to this size is never cut.
pub const MIN_DATA_CHUNK_BYTES: usize = 64 << 10;
pub const MAX_TABLE_CHUNK_BYTES: usize = 16 << 10;
const MIN_LIST_PARTS: usize = 16;
const MAX_LIST_PARTS: usize = 512;
/// One part in this many ends its list.
const LIST_ODDS: u8 = 64;

/// How much of a large file is in memory at a time.
const WINDOW_BYTES: usize = 4 << 20;
static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(4));

pub type PutBlob<'a> = &'a (dyn Fn(&[u8], Class) -> Result<Id> + Sync);

/// Builds one [`Content`] from its start to its end.
pub struct Chunker<'a> {
    put: PutBlob<'a>,
    class: Class,
    /// The parts that are in no list yet. Those of later rows come earlier in the content.
    rows: Vec<Vec<Content>>,
}

impl<'a> Chunker<'a> {
    pub fn new(put: PutBlob<'a>, class: Class) -> Self {
        Self { put, class, rows: Vec::new() }
    }

    /// The least, the usual and the greatest size of a chunk.
    fn sizes(&self) -> (usize, usize, usize) {
        match self.class {
            Class::Data => (MIN_DATA_CHUNK_BYTES, 128 << 10, MAX_BLOB_BYTES),
            Class::Structure => (2 << 10, 4 << 10, MAX_TABLE_CHUNK_BYTES),
        }
    }

    /// The length of the first chunk. `rest` must hold the longest possible one, or all that is left.
    fn first_cut(&self, rest: &[u8]) -> usize {
        let (min, usual, max) = self.sizes();
        match rest.len() {
            short if short <= min => short,
            length => FastCDC::new(rest, min, usual, max).cut(0, length).1,
        }
    }

    /// Stores the first chunk of `rest`, which is as for [`Self::first_cut`], without adding it.
    pub fn put_first_chunk(&self, rest: &[u8]) -> Result<Content> {
        let chunk = &rest[..self.first_cut(rest)];
        let id = (self.put)(chunk, self.class)?;
        Ok(Content { size: chunk.len() as u64, level: Content::CHUNK, id })
    }

    /// Adds a chunk that is stored already.
    pub fn stored(&mut self, chunk: Content) -> Result<()> {
        self.push(0, chunk)
    }

    pub fn hole(&mut self, size: u64) -> Result<()> {
        if size == 0 { Ok(()) } else { self.push(0, Content::hole(size)) }
    }

    /// Adds all of a stretch of data between holes. `fill` is given each next piece to fill.
    pub fn data(
        &mut self,
        size: u64,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
        stop: Stop,
    ) -> Result<()> {
        let (.., max) = self.sizes();
        let threads = if size > WINDOW_BYTES as u64 { *THREADS } else { 1 };
        let mut window = vec![0; size.min(WINDOW_BYTES as u64) as usize];
        let (mut unread, mut carried) = (size, 0);
        while unread > 0 {
            check_stop(stop)?;
            let end = (carried as u64 + unread).min(window.len() as u64) as usize;
            for piece in window[carried..end].chunks_mut(max) {
                give_way();
                fill(piece)?;
            }
            unread -= (end - carried) as u64;

            let mut rest = &window[..end];
            let mut chunks = Vec::new();
            // A cut is final only if the longest possible chunk was in view.
            while rest.len() >= if unread == 0 { 1 } else { max } {
                give_way();
                let length = self.first_cut(rest);
                chunks.extend(rest.split_off(..length));
            }
            carried = rest.len();
            let (put, class) = (self.put, self.class);
            let ids = parallel::map(&chunks, threads, |chunk| put(chunk, class))?;
            for (chunk, id) in chunks.iter().zip(ids) {
                self.push(0, Content { size: chunk.len() as u64, level: Content::CHUNK, id })?;
            }
            window.copy_within(end - carried..end, 0);
        }
        Ok(())
    }

    fn push(&mut self, row: usize, part: Content) -> Result<()> {
        if self.rows.len() == row {
            self.rows.push(Vec::new());
        }
        let may_end = part.level != Content::HOLE && part.id.0[0].is_multiple_of(LIST_ODDS);
        self.rows[row].push(part);
        if self.rows[row].len() >= if may_end { MIN_LIST_PARTS } else { MAX_LIST_PARTS } {
            self.close(row)?;
        }
        Ok(())
    }

    fn close(&mut self, row: usize) -> Result<()> {
        let whole = match &take(&mut self.rows[row])[..] {
            [] => return Ok(()),
            [only] => only.clone(),
            parts => Content {
                size: parts.iter().map(Content::size).sum(),
                level: row as u8 + 2,
                id: (self.put)(&encode_list(parts), Class::Structure)?,
            },
        };
        self.push(row + 1, whole)
    }

    pub fn finish(mut self) -> Result<Content> {
        let mut row = 0;
        while row < self.rows.len() {
            if let [parts] = &self.rows[row..]
                && let [whole] = &parts[..]
            {
                return Ok(whole.clone());
            }
            self.close(row)?;
            row += 1;
        }
        Ok(Content::default())
    }
}
