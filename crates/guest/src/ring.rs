//! The file in memory through which an archive passes between the server and the guest.
//!
//! A socket would allocate pages for every byte, and wake its reader for every few of them. So the
//! sender copies a piece into the ring and sends only its length over the stream: four bytes,
//! little-endian. The receiver sends one byte back for each part of the ring that it has emptied.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

const PART_BYTES: u64 = 512 << 10;
const RING_BYTES: u64 = 4 * PART_BYTES;

/// One side's view of the ring.
pub struct Ring {
    file: File,
    /// How many bytes this side has put, or taken.
    position: u64,
    /// How many the sender knows to be taken.
    released: u64,
}

impl From<OwnedFd> for Ring {
    fn from(file: OwnedFd) -> Self {
        Self { file: file.into(), position: 0, released: 0 }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Ring {
    pub fn create() -> io::Result<Self> {
        Ok(memfd_create(c"archive", MemfdFlags::CLOEXEC)?.into())
    }

    /// How many of `wanted` bytes one step can move.
    pub fn step(&self, wanted: usize) -> usize {
        wanted.min((PART_BYTES - self.position % PART_BYTES) as usize)
    }

    pub fn is_full(&self) -> bool {
        self.position - self.released == RING_BYTES
    }

    /// Copies the start of `bytes` into a ring that is not full, and says how many.
    pub fn put(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.step(bytes.len());
        self.file.write_all_at(&bytes[..count], self.position % RING_BYTES)?;
        self.position += count as u64;
        Ok(count)
    }

    /// The receiver has emptied a part. It cannot release more than was put.
    pub fn release(&mut self) {
        if self.position - self.released >= PART_BYTES {
            self.released += PART_BYTES;
        }
    }

    /// Fills `piece`, which is at most a [`Self::step`]. Says whether that emptied a part.
    pub fn take(&mut self, piece: &mut [u8]) -> io::Result<bool> {
        self.file.read_exact_at(piece, self.position % RING_BYTES)?;
        self.position += piece.len() as u64;
        Ok(!piece.is_empty() && self.position.is_multiple_of(PART_BYTES))
    }
}
