//! Moves bytes between two sockets without copying them.
//!
//! Only a stream that really ended is passed on as ended. Whatever else stops a relay resets both
//! sides, so that a cut download never looks whole.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{SendFlags, Shutdown, send, shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const PIPE_SIZE: usize = 256 << 10;
const READ_SIZE: usize = 4 << 10;
/// A quiet direction gives up its pipe, since pipes count against the server's user.
const PIPE_IDLE: Duration = Duration::from_secs(1);
/// How long the last words of a broken side may take to reach the other.
const LAST_WORDS: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(60);

/// From now on, closing the socket resets it.
pub fn prepare(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
    // A program's own keep-alives end at the server.
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, KEEPALIVE)?;
    socket.set_nodelay(true)
}

/// Undoes [`prepare`], so that what was written is still sent after the socket is closed.
pub fn end_cleanly(socket: &TcpStream) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(socket, None)?)
}

/// Adds what has arrived to `buffer`. Returns how much that was, which is 0 at the end.
pub async fn read(socket: &TcpStream, buffer: &mut Vec<u8>) -> io::Result<usize> {
    loop {
        socket.readable().await?;
        buffer.reserve(READ_SIZE);
        match socket.try_read_buf(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

pub struct Relay {
    inside: TcpStream,
    outside: TcpStream,
    broken: CancellationToken,
}

impl Relay {
    pub fn new(inside: TcpStream, outside: TcpStream) -> Self {
        Self { inside, outside, broken: CancellationToken::new() }
    }

    /// `unsent` has been read from the inside already.
    pub fn outward(&self, unsent: Vec<u8>) -> Flow<'_> {
        Flow::new(&self.inside, &self.outside, &self.broken, unsent)
    }

    /// `outward` drives the flow of that name to its end.
    pub async fn run(&self, outward: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let Self { inside, outside, broken } = self;
        let inward = Flow::new(outside, inside, broken, Vec::new()).finish(Ok(()));
        let flows = async { tokio::try_join!(outward, inward) };
        let given_up = async {
            tokio::select! {
                _ = inside.ready(Interest::ERROR) => {}
                _ = outside.ready(Interest::ERROR) => {}
                () = broken.cancelled() => {}
            }
            sleep(LAST_WORDS).await;
        };
        tokio::select! {
            outcome = flows => drop(outcome?),
            () = given_up => broken.cancel(),
        }
        if broken.is_cancelled() {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        end_cleanly(inside).and(end_cleanly(outside))
    }
}

/// One direction of a relay. Its owner may read and rewrite parts of it before it is finished.
pub struct Flow<'a> {
    from: &'a TcpStream,
    to: &'a TcpStream,
    broken: &'a CancellationToken,
    unsent: Vec<u8>,
    pipe: Option<Pipe>,
    write_failed: bool,
}

impl<'a> Flow<'a> {
    fn new(
        from: &'a TcpStream,
        to: &'a TcpStream,
        broken: &'a CancellationToken,
        unsent: Vec<u8>,
    ) -> Self {
        Self { from, to, broken, unsent, pipe: None, write_failed: false }
    }

    /// What has been read, and not yet sent.
    pub fn unsent(&self) -> &[u8] {
        &self.unsent
    }

    pub async fn read(&mut self) -> io::Result<usize> {
        self.readable().await?;
        read(self.from, &mut self.unsent).await
    }

    /// The next byte, or None at the end.
    pub async fn peek(&mut self) -> io::Result<Option<u8>> {
        if self.unsent.is_empty() {
            self.read().await?;
        }
        Ok(self.unsent.first().copied())
    }

    /// Sends `text` in place of the first `length` unsent bytes, and then the next `count` bytes
    /// as they are, or as many as there are.
    pub async fn send(&mut self, length: usize, text: &[u8], count: u64) -> io::Result<()> {
        let at_hand = count.min((self.unsent.len() - length) as u64);
        let end = length + at_hand as usize;
        let data = [text, &self.unsent[length..end]].concat();
        self.unsent.drain(..end);
        let written = write_all(self.to, &data).await;
        written.inspect_err(|_| self.write_failed = true)?;
        self.splice(count - at_hand).await
    }

    /// Relays the rest, unless what came before it failed. A failure to write is only noted: the
    /// side that failed may have said why before it went.
    pub async fn finish(mut self, mut outcome: io::Result<()>) -> io::Result<()> {
        if outcome.is_ok() {
            outcome = self.send(0, &[], u64::MAX).await;
        }
        if !self.write_failed {
            outcome?;
        }
        // The kernel reports a reset once. If a write took that report, a read sees a plain end.
        if self.write_failed
            || self.broken.is_cancelled()
            || shutdown(self.to, Shutdown::Write).is_err()
        {
            self.broken.cancel();
        }
        Ok(())
    }

    async fn readable(&mut self) -> io::Result<()> {
        if self.pipe.is_some() && timeout(PIPE_IDLE, self.from.readable()).await.is_err() {
            self.pipe = None;
        }
        self.from.readable().await
    }

    async fn splice(&mut self, mut count: u64) -> io::Result<()> {
        while count > 0 {
            self.readable().await?;
            let pipe = self.pipe.take().map_or_else(Pipe::new, Ok)?;
            match pipe.fill(self.from, count.min(PIPE_SIZE as u64) as usize) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
                Ok(0) => break,
                Ok(moved) => {
                    pipe.drain(self.to, moved).await.inspect_err(|_| self.write_failed = true)?;
                    count -= moved as u64;
                }
            }
            self.pipe = Some(pipe);
        }
        Ok(())
    }
}

async fn write_all(socket: &TcpStream, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        let step = || Ok(send(socket, data, SendFlags::NOSIGNAL)?);
        data = &data[socket.async_io(Interest::WRITABLE, step).await?..];
    }
    Ok(())
}

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // Over the user's quota it stays small, which is only slower.
        let _ = fcntl_setpipe_size(&writer, PIPE_SIZE);
        Ok(Self { reader, writer })
    }

    /// The pipe is empty, so only the socket can be what would block.
    fn fill(&self, from: &TcpStream, most: usize) -> io::Result<usize> {
        from.try_io(Interest::READABLE, || {
            Ok(splice(from, None, &self.writer, None, most, SpliceFlags::NONBLOCK)?)
        })
    }

    async fn drain(&self, to: &TcpStream, mut count: usize) -> io::Result<()> {
        while count > 0 {
            let step = || Ok(splice(&self.reader, None, to, None, count, SpliceFlags::NONBLOCK)?);
            count -= to.async_io(Interest::WRITABLE, step).await?;
        }
        Ok(())
    }
}
