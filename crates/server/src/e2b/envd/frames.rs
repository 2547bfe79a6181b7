//! The frames of a Connect stream: one byte of flags, four of big-endian length, and the payload.

use bytes::{Buf, Bytes, BytesMut};

const HEADER_BYTES: usize = 5;

/// The flags of an ordinary message.
pub const MESSAGE: u8 = 0;
/// The flags of a reply's last frame, which says how the call ended.
pub const END: u8 = 2;

/// Adds one frame to `stream`.
pub fn encode(flags: u8, payload: &[u8], stream: &mut Vec<u8>) {
    stream.push(flags);
    stream.extend_from_slice(&(payload.len() as u32).to_be_bytes());
    stream.extend_from_slice(payload);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The frame is compressed, or is no message at all.
    Flags(u8),
    /// The frame announces this many bytes.
    TooLarge(usize),
}

/// Takes a request's bytes in pieces of any size, and gives its messages.
pub struct Parser {
    buffer: BytesMut,
    limit: usize,
}

impl Parser {
    /// No message may have more than `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { buffer: BytesMut::new(), limit }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// `None` until a whole message has been pushed. A fault shows as soon as its header has.
    pub fn take(&mut self) -> Result<Option<Bytes>, Fault> {
        let Some((&[flags, length @ ..], rest)) = self.buffer.split_first_chunk::<HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if flags != MESSAGE {
            return Err(Fault::Flags(flags));
        } else if length > self.limit {
            return Err(Fault::TooLarge(length));
        } else if length > rest.len() {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        Ok(Some(self.buffer.split_to(length).freeze()))
    }

    /// Whether the stream may end here.
    pub fn is_between_frames(&self) -> bool {
        self.buffer.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_whole_however_the_bytes_are_cut() {
        let (messages, mut stream) = ([&b"{}"[..], b"", &[7; 300], b"last"], Vec::new());
        messages.iter().for_each(|message| encode(MESSAGE, message, &mut stream));
        for size in 1..=stream.len() {
            let (mut parser, mut taken) = (Parser::new(300), Vec::new());
            for piece in stream.chunks(size) {
                parser.push(piece);
                taken.extend(std::iter::from_fn(|| parser.take().unwrap()));
            }
            assert!(taken == messages && parser.is_between_frames(), "in pieces of {size}");
        }
    }

    #[test]
    fn a_header_is_refused_before_its_payload_arrives() {
        for (header, fault) in
            [([0, 0, 0, 1, 45], Fault::TooLarge(301)), ([1, 0, 0, 0, 9], Fault::Flags(1))]
        {
            let mut parser = Parser::new(300);
            parser.push(&header);
            assert_eq!(parser.take(), Err(fault));
        }
    }
}
