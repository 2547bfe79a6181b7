//! The file in memory through which an archive passes between the server and the guest.
//!
//! A socket would allocate pages for every byte, and wake its reader for every few of them. So the
//! sender copies a piece into the ring and sends only its length over the stream: four bytes,
//! little-endian. The receiver sends one byte back for each part of the ring that it has emptied.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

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
    /// Its size is sealed. The guest shares the open file, and by setting `O_APPEND` on it could
    /// otherwise make a whole import pile up in the server's memory.
    pub fn create() -> io::Result<Self> {
        let file = memfd_create(c"archive", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, RING_BYTES)?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(file.into())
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

#[cfg(test)]
mod tests {
    use rustix::fs::{OFlags, fcntl_setfl};

    use super::*;

    fn both_sides() -> (Ring, Ring) {
        let one = Ring::create().unwrap();
        let other = Ring::from(one.as_fd().try_clone_to_owned().unwrap());
        (one, other)
    }

    #[test]
    fn bytes_arrive_whole_over_several_laps() {
        let (mut sender, mut receiver) = both_sides();
        let sent: Vec<u8> = (0..3 * RING_BYTES).map(|index| (index % 251) as u8).collect();
        let (mut put, mut arrived) = (0_usize, Vec::<u8>::new());
        while arrived.len() < sent.len() {
            while put < sent.len() && !sender.is_full() {
                put += sender.put(&sent[put..sent.len().min(put + 300_007)]).unwrap();
            }
            let mut piece = vec![0; receiver.step((put - arrived.len()).min(200_003))];
            if receiver.take(&mut piece).unwrap() {
                sender.release();
            }
            arrived.extend(piece);
        }
        assert!(arrived == sent);
    }

    #[test]
    fn the_other_side_cannot_change_its_size() {
        let (mut ring, other) = both_sides();
        assert!(ftruncate(&other, 0).is_err());
        assert!(ftruncate(&other, 2 * RING_BYTES).is_err());
        fcntl_setfl(&other, OFlags::APPEND).unwrap();
        assert!(ring.put(b"more").is_err());
        assert_eq!(ring.file.metadata().unwrap().len(), RING_BYTES);
    }
}
