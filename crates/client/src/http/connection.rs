//! One non-blocking socket, with or without TLS.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use rustix::event::PollFlags;
use rustls::ClientConnection;
use sandbank_api::{Context, Error, ErrorCode};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::endpoint::tls_failed;
use crate::call::{Attempt, Call, Fault};

/// Also the longest head that a reply may have.
const BUFFER_BYTES: usize = 32 * 1024;

pub(super) struct Connection {
    pub socket: Socket,
    pub tls: Option<Box<ClientConnection>>,
    /// The lines that every request on this connection carries.
    pub headers: String,
    /// The process that opened it. A forked child must leave it alone.
    owner: u32,
    buffer: Box<[u8]>,
    unread: std::ops::Range<usize>,
}

fn unreachable(error: io::Error) -> Fault {
    Fault::Unreachable(error.into())
}

fn broken(error: io::Error) -> Fault {
    Fault::broken(Error::from(error))
}

fn connect(call: &Call, address: &SockAddr) -> Attempt<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None).map_err(unreachable)?;
    socket.set_nonblocking(true).map_err(unreachable)?;
    let mut tries_left = 500;
    loop {
        match socket.connect(address) {
            Ok(()) => return Ok(socket),
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                call.wait(socket.as_fd(), PollFlags::OUT)?;
                let error = socket.take_error().map_err(unreachable)?;
                return error.map_or(Ok(socket), |error| Err(unreachable(error)));
            }
            // A Unix socket's queue is full, and there is no event for its having room again.
            Err(error) if error.kind() == ErrorKind::WouldBlock && tries_left > 0 => {
                tries_left -= 1;
                call.pause(Duration::from_millis(10))?;
            }
            Err(error) => return Err(unreachable(error)),
        }
    }
}

pub(super) fn connect_tcp(call: &Call, address: SocketAddr) -> Attempt<Socket> {
    let socket = connect(call, &address.into())?;
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
    socket.set_tcp_nodelay(true).and(socket.set_tcp_keepalive(&keepalive)).map_err(unreachable)?;
    Ok(socket)
}

pub(crate) fn connect_unix(call: &Call, path: &Path) -> Attempt<Socket> {
    let socket = match (SockAddr::unix(path), path.parent().zip(path.file_name())) {
        // An address holds about 100 bytes, so a longer path goes through its folder's descriptor.
        (Err(_), Some((folder, name))) if cfg!(target_os = "linux") => {
            let folder = File::open(folder).map_err(unreachable)?;
            let short = crate::files::descriptor_path(&folder).join(name);
            connect(call, &SockAddr::unix(short).map_err(unreachable)?)
        }
        (address, _) => connect(call, &address.map_err(unreachable)?),
    }?;
    // Unlike TCP's, this buffer never grows by itself. The kernel may grant less, which is fine.
    let _ = socket.set_send_buffer_size(1 << 20);
    Ok(socket)
}

/// Writes without raising `SIGPIPE`.
pub(super) struct Quiet<'a>(pub &'a Socket);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Connection {
    pub fn new(socket: Socket, headers: String) -> Self {
        let buffer = vec![0; BUFFER_BYTES].into();
        Self { socket, tls: None, headers, owner: std::process::id(), buffer, unread: 0..0 }
    }

    pub fn start_tls(&mut self, call: &Call, mut session: ClientConnection) -> Attempt<()> {
        while session.is_handshaking() || session.wants_write() {
            let (step, events) = match session.wants_write() {
                true => (session.write_tls(&mut Quiet(&self.socket)), PollFlags::OUT),
                false => (session.read_tls(&mut &self.socket), PollFlags::IN),
            };
            match step {
                Ok(0) => return Err(Fault::broken("closed during the TLS handshake")),
                Ok(_) => session.process_new_packets().map(drop).map_err(tls_failed)?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    call.wait(self.socket.as_fd(), events)?;
                }
                Err(error) => return Err(broken(error)),
            }
        }
        self.tls = Some(Box::new(session));
        Ok(())
    }

    pub fn is_ours(&self) -> bool {
        self.owner == std::process::id()
    }

    /// Whether the server has neither said anything nor hung up. Never waits.
    pub fn is_silent(&mut self) -> bool {
        self.unread.is_empty()
            && self.try_fill().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// What has been received and not yet consumed.
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }

    /// Adds at least one byte to `unread`.
    pub fn fill(&mut self, call: &Call) -> Attempt<()> {
        if self.unread.len() == BUFFER_BYTES {
            return Err(Fault::broken("the head of its reply is too long"));
        }
        self.receive_by(call, Self::try_fill).map(drop)
    }

    /// Reads at least one byte. A large read goes straight from the socket to `into`.
    pub fn read(&mut self, call: &Call, into: &mut [u8]) -> Attempt<usize> {
        if self.unread.is_empty() {
            if into.len() >= BUFFER_BYTES {
                return self
                    .receive_by(call, |this| try_receive(&this.socket, &mut this.tls, into));
            }
            self.fill(call)?;
        }
        let count = into.len().min(self.unread.len());
        into[..count].copy_from_slice(&self.unread()[..count]);
        self.consume(count);
        Ok(count)
    }

    pub fn try_fill(&mut self) -> io::Result<usize> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let count = try_receive(&self.socket, &mut self.tls, &mut self.buffer[self.unread.end..])?;
        self.unread.end += count;
        Ok(count)
    }

    fn receive_by(
        &mut self,
        call: &Call,
        mut receive: impl FnMut(&mut Self) -> io::Result<usize>,
    ) -> Attempt<usize> {
        call.check()?;
        loop {
            match receive(self) {
                Ok(0) => return Err(Fault::broken("it was closed")),
                Ok(count) => return Ok(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    call.wait(self.socket.as_fd(), PollFlags::IN)?;
                }
                Err(error) => return Err(broken(error)),
            }
        }
    }

    /// Fails if the server has answered, which it does early only to refuse a request.
    pub fn expect_silence(&mut self) -> Attempt<()> {
        if self.is_silent() { Ok(()) } else { Err(Fault::broken("it was closed while sending")) }
    }

    /// Repeats `send` until the socket takes something.
    fn send_by(
        &mut self,
        call: &Call,
        mut send: impl FnMut(&mut Self) -> io::Result<usize>,
    ) -> Attempt<usize> {
        loop {
            match send(self) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let ready = call.wait(self.socket.as_fd(), PollFlags::IN | PollFlags::OUT)?;
                    if ready != PollFlags::OUT {
                        self.expect_silence()?;
                    }
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => call.check_now()?,
                result => return result.map_err(broken),
            }
        }
    }

    pub fn send<const N: usize>(&mut self, call: &Call, parts: [&[u8]; N]) -> Attempt<()> {
        let mut parts = &mut parts.map(IoSlice::new)[..];
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let count = self.send_by(call, |this| match &mut this.tls {
                Some(tls) => tls.writer().write_vectored(parts),
                None => Quiet(&this.socket).write_vectored(parts),
            })?;
            IoSlice::advance_slices(&mut parts, count);
            while self.tls.as_ref().is_some_and(|tls| tls.wants_write()) {
                self.send_by(call, |this| {
                    this.tls.as_mut().map_or(Ok(0), |tls| tls.write_tls(&mut Quiet(&this.socket)))
                })?;
            }
        }
        Ok(())
    }

    /// Sends up to `length` bytes of `file`, and says how many.
    pub fn send_file(
        &mut self,
        call: &Call,
        file: &File,
        offset: u64,
        length: usize,
    ) -> Attempt<usize> {
        #[cfg(target_os = "linux")]
        if self.tls.is_none() {
            let count = self.send_by(call, |this| {
                match rustix::fs::sendfile(&this.socket, file, Some(&mut { offset }), length) {
                    // The plain path below tells a fault of the file from one of the socket.
                    Err(error) if error != rustix::io::Errno::AGAIN => Ok(0),
                    result => Ok(result?),
                }
            })?;
            if count > 0 {
                return Ok(count);
            }
        }
        let mut piece = vec![0; length];
        let count = file.read_at(&mut piece, offset).during("reading the local file")?;
        if count == 0 {
            let message = "the local file shrank during the upload; send it when it is complete";
            return Err(Error::new(ErrorCode::VersionConflict, message).into());
        }
        self.send(call, [&piece[..count]])?;
        Ok(count)
    }
}

fn try_receive(
    mut socket: &Socket,
    tls: &mut Option<Box<ClientConnection>>,
    into: &mut [u8],
) -> io::Result<usize> {
    let Some(tls) = tls else { return socket.read(into) };
    loop {
        match tls.reader().read(into) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result,
        }
        tls.read_tls(&mut socket)?;
        tls.process_new_packets().map_err(io::Error::other)?;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing is not enough while a forked child still holds a copy.
        if self.is_ours() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}
