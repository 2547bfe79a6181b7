//! The socket on which a long request sends or receives its data.

use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sandbank_api::{Error, Result};
use serde::Serialize;

use crate::ring::Ring;

const BUFFER_BYTES: usize = 64 * 1024;

/// The server cancels the request by closing its end.
pub struct Stream(UnixStream);

impl Stream {
    pub fn new(descriptor: Option<OwnedFd>) -> Result<Self> {
        let descriptor = descriptor.ok_or_else(|| Error::internal("the request has no stream"))?;
        Ok(Self(descriptor.into()))
    }

    pub fn is_cancelled(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    pub fn lines(&self) -> Lines<'_> {
        Lines(BufWriter::with_capacity(BUFFER_BYTES, self))
    }

    pub fn pieces(&self, ring: Option<OwnedFd>) -> Result<Pieces<'_>> {
        let ring = ring.ok_or_else(|| Error::internal("the request has no ring"))?.into();
        Ok(Pieces { stream: self, ring, left: 0, ended: false })
    }

    fn next_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        (&self.0).read_exact(&mut bytes).map_err(hang_up_as_cancel)?;
        Ok(bytes)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.0).write(bytes).map_err(hang_up_as_cancel)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn hang_up_as_cancel(error: io::Error) -> io::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => Error::cancelled().into(),
        _ => error,
    }
}

/// Writes one JSON value a line.
pub struct Lines<'a>(BufWriter<&'a Stream>);

impl Lines<'_> {
    pub fn push(&mut self, value: &impl Serialize) -> Result<()> {
        serde_json::to_writer(&mut self.0, value).map_err(io::Error::from)?;
        Ok(self.0.write_all(b"\n")?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush()?)
    }
}

/// Writes an export, or reads an import. The end of the socket is an error, so a cut upload never
/// looks whole.
pub struct Pieces<'a> {
    stream: &'a Stream,
    ring: Ring,
    left: usize,
    ended: bool,
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && !self.ended {
            self.left = u32::from_le_bytes(self.stream.next_array()?) as usize;
            self.ended = self.left == 0;
        }
        let count = self.ring.step(buffer.len().min(self.left));
        self.left -= count;
        if self.ring.take(&mut buffer[..count])? {
            self.stream.write_all(&[0])?;
        }
        Ok(count)
    }
}

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while self.ring.is_full() {
            self.stream.next_array::<1>()?;
            self.ring.release();
        }
        let count = self.ring.put(bytes)?;
        self.stream.write_all(&(count as u32).to_le_bytes())?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
