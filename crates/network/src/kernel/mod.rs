//! Sets up a sandbox's network namespace.

mod netlink;
mod nftables;
mod routes;

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::{io, thread};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use sandbank_api::{Context, Error, ErrorCode, RESOLVER, Result};

use netlink::Netlink;
pub use routes::is_local;

pub const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(RESOLVER, 53);
/// Every sandbox's own address: the dummy address of RFC 7600, which no real host has.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
/// Where the server listens, for TCP and UDP. No program can bind this port on all addresses, so
/// it is one that has no known use and that the kernel never hands out.
const LISTENER: SocketAddrV4 = SocketAddrV4::new(RESOLVER, 61_953);

/// Returns the sockets at which the guest's connections and look-ups now arrive.
pub fn set_up(guest: BorrowedFd) -> Result<(TcpListener, UdpSocket)> {
    let (sender, receiver) = mpsc::channel();
    visit(guest, move |entered| {
        let filter = entered.and_then(|()| Netlink::netfilter().map_err(lacks_nftables));
        // Closing `filter` waits for an RCU grace period, so the answer goes first.
        let _ = sender.send(filter.as_ref().map_err(Error::clone).and_then(configure));
    })?;
    receiver.recv().map_err(|_| visitor_lost())?
}

/// Runs `work` on a new thread, and tells it whether that is in the guest's network namespace.
/// The thread ends there, so nothing else of the server's can run in the wrong namespace.
pub fn visit(guest: BorrowedFd, work: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
    let guest = guest.try_clone_to_owned().during("copy the guest's handle")?;
    let visitor = move || {
        let entered = move_into_thread_name_spaces(guest.as_fd(), ThreadNameSpaceType::NETWORK);
        work(entered.map_err(|errno| {
            let code = match errno {
                rustix::io::Errno::SRCH => ErrorCode::NotRunning,
                rustix::io::Errno::PERM | rustix::io::Errno::INVAL => ErrorCode::Unsupported,
                _ => ErrorCode::Internal,
            };
            Error::new(code, format!("cannot enter the sandbox's network namespace: {errno}"))
        }));
    };
    thread::Builder::new().name("network".into()).spawn(visitor).map(drop).during("start a thread")
}

pub fn visitor_lost() -> Error {
    Error::internal("the thread in the sandbox's network namespace ended early")
}

fn configure(filter: &Netlink) -> Result<(TcpListener, UdpSocket)> {
    let sockets = listen().during("listen in the sandbox")?;
    // The route comes last: without the rules, it would lead every address back to the sandbox.
    nftables::divert(filter).map_err(lacks_nftables)?;
    routes::add_default().during("give the sandbox an address and a route")?;
    Ok(sockets)
}

/// Neither socket allows its address to be reused, so nothing in the sandbox can take its place.
fn listen() -> io::Result<(TcpListener, UdpSocket)> {
    let bound = |kind| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
        rustix::net::bind(&socket, &LISTENER).map(|()| socket)
    };
    let listener = bound(SocketType::STREAM)?;
    rustix::net::listen(&listener, 4096)?;
    Ok((listener.into(), bound(SocketType::DGRAM)?.into()))
}

fn lacks_nftables(error: io::Error) -> Error {
    use libc::{EAFNOSUPPORT, EINVAL, ENOENT, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};
    match error.raw_os_error() {
        Some(EAFNOSUPPORT | EINVAL | ENOENT | EOPNOTSUPP | EPERM | EPROTONOSUPPORT) => Error::new(
            ErrorCode::Unsupported,
            format!(
                "the kernel refused nftables NAT, which outbound connections need ({error}); \
                 on the host, run `modprobe -a nf_tables nft_chain_nat nft_nat`, or use a kernel \
                 with CONFIG_NF_TABLES_IPV4 and CONFIG_NFT_NAT"
            ),
        ),
        _ => Error::from(error).during("add the sandbox's nftables rules"),
    }
}
