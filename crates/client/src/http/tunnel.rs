//! A connection that has left HTTP behind, and carries raw bytes both ways.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use sandbank_api::{Context, Result};
use socket2::Socket;

use super::connection::{Connection, Quiet};

/// A connection to a port in a sandbox.
pub struct Tunnel(pub(super) Connection);

impl Tunnel {
    /// Joins it to `local` until both directions have ended, each by itself. If the tunnel breaks,
    /// `local` is reset, so that its peer cannot take the break for an end.
    pub fn relay(self, local: TcpStream) -> Result<()> {
        let mut relay = Relay {
            remote: self.0,
            local: local.into(),
            buffer: vec![0; 64 * 1024],
            unsent: 0..0,
            sending: Sending::Open,
            receiving: true,
        };
        let outcome = relay.run();
        if outcome.is_err() {
            let _ = relay.local.set_linger(Some(Duration::ZERO));
        }
        outcome.during("the tunnel")
    }
}

#[derive(PartialEq)]
enum Sending {
    Open,
    /// The local side has ended, and TLS may still have that to say.
    Closing,
    Closed,
}

/// One thread serves both directions, because they share the TLS session.
struct Relay {
    remote: Connection,
    local: Socket,
    buffer: Vec<u8>,
    unsent: Range<usize>,
    sending: Sending,
    receiving: bool,
}

impl Relay {
    fn run(&mut self) -> io::Result<()> {
        self.local.set_nonblocking(true)?;
        self.local.set_tcp_nodelay(true)?;
        while self.receiving || self.sending != Sending::Closed {
            let sent = self.sending != Sending::Closed && moved(self.send())?;
            let received = self.receiving && moved(self.receive())?;
            if !sent && !received {
                moved(self.wait())?;
            }
        }
        Ok(())
    }

    fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() || self.remote.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    fn send(&mut self) -> io::Result<()> {
        if self.has_unsent() {
            match self.write_remote() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                // What the other side said before it left is still to be read.
                Err(_) => self.sending = Sending::Closed,
                Ok(()) => {}
            }
        } else if self.sending == Sending::Closing {
            let _ = self.remote.socket.shutdown(Shutdown::Write);
            self.sending = Sending::Closed;
        } else {
            self.unsent = 0..self.local.read(&mut self.buffer)?;
            if self.unsent.is_empty() {
                self.remote.tls.iter_mut().for_each(|tls| tls.send_close_notify());
                self.sending = Sending::Closing;
            }
        }
        Ok(())
    }

    fn write_remote(&mut self) -> io::Result<()> {
        let (bytes, mut socket) = (&self.buffer[self.unsent.clone()], Quiet(&self.remote.socket));
        self.unsent.start += match &mut self.remote.tls {
            Some(tls) if tls.wants_write() => tls.write_tls(&mut socket).map(|_| 0),
            Some(tls) => tls.writer().write(bytes),
            None => socket.write(bytes),
        }?;
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        if !self.remote.unread().is_empty() {
            let count = Quiet(&self.local).write(self.remote.unread())?;
            self.remote.consume(count);
        } else if self.remote.try_fill()? == 0 {
            self.receiving = false;
            self.local.shutdown(Shutdown::Write)?;
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<()> {
        let (local, remote) = (&self.local, &self.remote.socket);
        let sending = match self.has_unsent() {
            true => PollFd::new(remote, PollFlags::OUT),
            false => PollFd::new(local, PollFlags::IN),
        };
        let receiving = match self.remote.unread() {
            [] => PollFd::new(remote, PollFlags::IN),
            _ => PollFd::new(local, PollFlags::OUT),
        };
        let open = usize::from(self.sending == Sending::Closed)..1 + usize::from(self.receiving);
        poll(&mut [sending, receiving][open], None)?;
        Ok(())
    }
}

fn moved(step: io::Result<()>) -> io::Result<bool> {
    match step {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(false)
        }
        step => step.map(|()| true),
    }
}
