//! Moves bytes between two sockets without copying them.
//!
//! Only a stream that really ended is passed on as ended. Whatever else stops a relay resets both
//! sides, so that a cut download never looks whole.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const PIPE_SIZE: usize = 256 << 10;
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

pub async fn run(one: &TcpStream, other: &TcpStream) -> io::Result<()> {
    let broken = CancellationToken::new();
    let flows = async { tokio::try_join!(pump(one, other, &broken), pump(other, one, &broken)) };
    let given_up = async {
        tokio::select! {
            _ = one.ready(Interest::ERROR) => {}
            _ = other.ready(Interest::ERROR) => {}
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
    end_cleanly(one).and(end_cleanly(other))
}

/// A failure to write is only noted: the side that failed may have said why before it went.
async fn pump(from: &TcpStream, to: &TcpStream, broken: &CancellationToken) -> io::Result<()> {
    let mut kept = None;
    loop {
        if kept.is_some() && timeout(PIPE_IDLE, from.readable()).await.is_err() {
            kept = None;
        }
        from.readable().await?;
        let pipe = kept.take().map_or_else(Pipe::new, Ok)?;
        let outcome = match pipe.fill(from) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            Err(error) => return Err(error),
            Ok(0) => break,
            Ok(count) => pipe.drain(to, count).await,
        };
        if outcome.is_err() {
            broken.cancel();
            return Ok(());
        }
        kept = Some(pipe);
    }
    // The kernel reports a reset once. If a write took that report, a read sees a plain end.
    if broken.is_cancelled() || shutdown(to, Shutdown::Write).is_err() {
        broken.cancel();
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
    fn fill(&self, from: &TcpStream) -> io::Result<usize> {
        from.try_io(Interest::READABLE, || {
            Ok(splice(from, None, &self.writer, None, PIPE_SIZE, SpliceFlags::NONBLOCK)?)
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
