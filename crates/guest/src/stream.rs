//! The socket on which a long request sends or receives its data.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sandbank_api::{Error, Result};
use serde::Serialize;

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

    pub fn pieces(&self) -> Pieces<'_> {
        Pieces { source: BufReader::with_capacity(BUFFER_BYTES, &self.0), left: 0, ended: false }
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

/// Reads an import's pieces. The end of the socket is an error, so a cut upload never looks whole.
pub struct Pieces<'a> {
    source: BufReader<&'a UnixStream>,
    left: usize,
    ended: bool,
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && !self.ended {
            let mut length = [0; 4];
            self.source.read_exact(&mut length).map_err(hang_up_as_cancel)?;
            self.left = u32::from_le_bytes(length) as usize;
            self.ended = self.left == 0;
        }
        let wanted = buffer.len().min(self.left);
        if wanted == 0 {
            return Ok(0);
        }
        match self.source.read(&mut buffer[..wanted]).map_err(hang_up_as_cancel)? {
            0 => Err(Error::cancelled().into()),
            count => {
                self.left -= count;
                Ok(count)
            }
        }
    }
}
