//! Messages with descriptors, over a `SOCK_SEQPACKET` socket.
//!
//! A message is the length of its JSON (four bytes), the JSON, and a raw payload. JSON too large
//! for a packet goes in a memory file instead: the length is then 0, and that file is the last
//! descriptor. The sender is not trusted, so every size is bounded.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, fcntl_get_seals, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::INLINE_BYTES;

const INLINE_JSON_BYTES: usize = 16 * 1024;
const MAX_JSON_BYTES: u64 = 64 * 1024 * 1024;
const PACKET_BYTES: usize = 4 + INLINE_JSON_BYTES + INLINE_BYTES;

/// The most descriptors in one message. The kernel allows 253.
pub const MAX_DESCRIPTORS: usize = 128;

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

pub struct Message<T> {
    pub body: T,
    pub payload: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
    /// The receiver had no room for some descriptors, and the kernel closed them.
    pub lost_descriptors: bool,
}

/// A message's JSON, ready to be sent, and sent again if the socket was full.
pub struct Encoded {
    json: Vec<u8>,
    spilled: Option<File>,
}

impl Encoded {
    pub fn new(body: &impl Serialize) -> io::Result<Self> {
        let json = serde_json::to_vec(body)?;
        if json.len() <= INLINE_JSON_BYTES {
            return Ok(Self { json, spilled: None });
        }
        if json.len() as u64 > MAX_JSON_BYTES {
            return Err(io::Error::new(io::ErrorKind::ArgumentListTooLong, "message too large"));
        }
        let mut file = File::from(memfd_create("message", MemfdFlags::CLOEXEC)?);
        file.write_all(&json)?;
        Ok(Self { json: Vec::new(), spilled: Some(file) })
    }

    pub fn send(&self, socket: BorrowedFd, payload: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
        let spilled = self.spilled.iter().map(AsFd::as_fd);
        let descriptors: Vec<_> = fds.iter().copied().chain(spilled).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(malformed("too many descriptors"));
        }
        let length = (self.json.len() as u32).to_le_bytes();
        let parts = [IoSlice::new(&length), IoSlice::new(&self.json), IoSlice::new(payload)];
        retry_on_intr(|| rustix::net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }
}

/// Sends a message with no payload on a blocking socket.
pub fn send(socket: BorrowedFd, body: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    Encoded::new(body)?.send(socket, &[], fds)
}

/// The next message, or `None` once the other end has closed.
pub fn receive<T: DeserializeOwned>(socket: BorrowedFd) -> io::Result<Option<Message<T>>> {
    thread_local! {
        /// Kept, since to clear it for each message would cost more than most messages do.
        static PACKET: RefCell<Vec<u8>> = RefCell::new(vec![0; PACKET_BYTES]);
    }
    PACKET.with_borrow_mut(|packet| receive_into(socket, packet))
}

fn receive_into<T: DeserializeOwned>(
    socket: BorrowedFd,
    packet: &mut [u8],
) -> io::Result<Option<Message<T>>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        let parts = &mut [IoSliceMut::new(packet)];
        rustix::net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Ok(None);
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(malformed("packet too large"));
    }
    let (json, payload) = split(&packet[..received.bytes])?;
    let body = if json.is_empty() {
        serde_json::from_slice(&read_spilled(descriptors.pop())?)?
    } else {
        serde_json::from_slice(json)?
    };
    let lost_descriptors = received.flags.contains(ReturnFlags::CTRUNC);
    Ok(Some(Message { body, payload: payload.to_vec(), descriptors, lost_descriptors }))
}

fn split(packet: &[u8]) -> io::Result<(&[u8], &[u8])> {
    let (length, rest) = packet.split_first_chunk().ok_or_else(|| malformed("short packet"))?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
        .ok_or_else(|| malformed("length past the end of the packet"))
}

fn read_spilled(descriptor: Option<OwnedFd>) -> io::Result<Vec<u8>> {
    let file = File::from(descriptor.ok_or_else(|| malformed("no memory file"))?);
    // Only memory files have seals, and reading one cannot block.
    fcntl_get_seals(&file)?;
    let size = file.metadata()?.len();
    if size > MAX_JSON_BYTES {
        return Err(malformed("message too large"));
    }
    let mut json = vec![0; size as usize];
    file.read_exact_at(&mut json, 0)?;
    Ok(json)
}

fn malformed(fault: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("malformed message: {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_message_arrives_with_its_payload_and_descriptors() {
        let (near, far) = pair().unwrap();
        let text = "x".repeat(3 * PACKET_BYTES);
        Encoded::new(&text).unwrap().send(near.as_fd(), b"payload", &[near.as_fd()]).unwrap();
        let message = receive::<String>(far.as_fd()).unwrap().unwrap();
        assert_eq!((message.body, &*message.payload), (text, &b"payload"[..]));
        assert_eq!(message.descriptors.len(), 1);
    }

    #[test]
    fn malformed_packets_are_errors() {
        for packet in [&b"\x01"[..], b"\xff\0\0\0{}", b"\0\0\0\0", b"\x01\0\0\0{"] {
            let (near, far) = pair().unwrap();
            rustix::io::write(&near, packet).unwrap();
            assert!(receive::<serde_json::Value>(far.as_fd()).is_err());
        }
    }
}
