//! Connections to a port in a sandbox.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use sandbank_api::{Context, Error, ErrorCode, Result};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::{kernel, limits};

/// Connects to the loopback of `guest`, a pidfd: to 127.0.0.1, then to ::1. The error is
/// `not_found` if nothing listens.
pub async fn connect(guest: BorrowedFd<'_>, port: u16) -> Result<TcpStream> {
    // A socket stays in the namespace that it was made in.
    let (sender, receiver) = oneshot::channel();
    kernel::visit(guest, move |entered| {
        let _ = sender.send(entered.and_then(|()| {
            Ok((TcpSocket::new_v4().during("make a socket")?, TcpSocket::new_v6().ok()))
        }));
    })?;
    let (v4, v6) = receiver.await.map_err(|_| kernel::visitor_lost())??;

    let mut outcome = dial(v4, (Ipv4Addr::LOCALHOST, port).into()).await;
    if let (Err(error), Some(v6)) = (&outcome, v6)
        && error.kind() == io::ErrorKind::ConnectionRefused
    {
        outcome = dial(v6, (Ipv6Addr::LOCALHOST, port).into()).await.or(outcome);
    }
    outcome.map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused => Error::new(
            ErrorCode::NotFound,
            format!("nothing listens on port {port} in the sandbox"),
        ),
        _ => Error::from(error).during(format_args!("connect to port {port} in the sandbox")),
    })
}

async fn dial(socket: TcpSocket, address: SocketAddr) -> io::Result<TcpStream> {
    let stream = timeout(limits::CONNECT_TIME, socket.connect(address)).await??;
    // With no listener, a socket that is given the port as its own connects to itself.
    if stream.local_addr()? == address {
        stream.set_zero_linger()?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}
