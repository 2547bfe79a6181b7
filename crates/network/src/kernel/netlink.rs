//! Just enough netlink for a few fixed requests. The libraries for nftables need a C library or
//! the `nft` program.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;

pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn routing() -> io::Result<Self> {
        Self::open(None)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(rustix::net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        // The kernel has replied by the time that a send returns, so nothing needs to wait.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let family = AddressFamily::NETLINK;
        Ok(Self(rustix::net::socket_with(family, SocketType::RAW, flags, protocol)?))
    }

    /// Sends messages that ask for no acknowledgement. Returns the first failure, or else the body
    /// of the first reply, if there is one.
    pub fn send(&self, messages: &[Vec<u8>]) -> io::Result<Option<Vec<u8>>> {
        rustix::net::send(&self.0, &messages.concat(), SendFlags::empty())?;
        let mut reply = [0; 256];
        let length = match rustix::net::recv(&self.0, &mut reply, RecvFlags::empty()) {
            Err(rustix::io::Errno::AGAIN) => return Ok(None),
            received => received?.0,
        };
        let body = reply.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
        if i32::from(u16::from_ne_bytes([reply[4], reply[5]])) != libc::NLMSG_ERROR {
            return Ok(Some(body.to_vec()));
        }
        let code = body.first_chunk().ok_or(io::ErrorKind::InvalidData)?;
        Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(*code)))
    }
}

/// `parts` are the header of the message's family, then its attributes.
pub fn message(kind: u16, flags: i32, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let length = (HEADER + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}
