//! Scrubs the WebSocket frames that a site sends (RFC 6455, section 5.2).

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::scrub::{Scrubber, Swaps};

const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const OPCODE: u8 = 0x0f;
const CONTROL: u8 = 0x08;
const CLOSE: u8 = 0x08;
const MASKED: u8 = 0x80;
const LONGEST_CONTROL: usize = 125;
/// A frame's length comes first, so it is passed on only when whole. Longer ones are fragmented.
const LONGEST_FRAME: u64 = 1 << 20;

pub struct Frames {
    scrubber: Scrubber,
    input: BytesMut,
    /// The first byte of the frame that is being read, and the length of what remains of it.
    frame: Option<(u8, u64)>,
}

impl Frames {
    pub fn new(swaps: Swaps) -> Self {
        Self { scrubber: Scrubber::new(swaps), input: BytesMut::new(), frame: None }
    }

    /// Takes the site's next bytes, and gives those for the sandbox.
    pub fn push(&mut self, piece: &[u8]) -> io::Result<Bytes> {
        self.input.extend_from_slice(piece);
        let mut output = BytesMut::new();
        loop {
            if self.frame.is_none() {
                self.frame = take_header(&mut self.input)?;
            }
            let Some((mut first, length)) = self.frame else { break };
            let count = length.min(LONGEST_FRAME);
            if (self.input.len() as u64) < count {
                break;
            }
            let payload = self.input.split_to(count as usize).freeze();
            self.frame = (count < length).then(|| (first & FINAL, length - count));
            if self.frame.is_some() {
                first &= !FINAL;
            }
            let payload = self.scrub(first, payload);
            put_header(&mut output, first, payload.len());
            output.extend_from_slice(&payload);
        }
        Ok(output.freeze())
    }

    fn scrub(&mut self, first: u8, payload: Bytes) -> Bytes {
        if first & CONTROL != 0 {
            let Some(mut payload) = self.scrubber.swaps.apply(&payload) else { return payload };
            if payload.len() > LONGEST_CONTROL {
                // A close keeps its code alone, since a cut reason may not be UTF-8.
                payload.truncate(if first & OPCODE == CLOSE { 2 } else { LONGEST_CONTROL });
            }
            return payload.into();
        }
        let payload = self.scrubber.push(payload);
        let tail = if first & FINAL != 0 { self.scrubber.finish() } else { Bytes::new() };
        if tail.is_empty() { payload } else { [payload, tail].concat().into() }
    }
}

fn take_header(input: &mut BytesMut) -> io::Result<Option<(u8, u64)>> {
    let [first, second, ..] = input[..] else { return Ok(None) };
    let is_long_control = first & CONTROL != 0 && usize::from(second) > LONGEST_CONTROL;
    // A mask or an extension would hide what the frame holds.
    if first & RESERVED != 0 || second & MASKED != 0 || is_long_control {
        return Err(io::Error::other("the site sent a malformed WebSocket frame"));
    }
    let extra = match second {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    if input.len() < 2 + extra {
        return Ok(None);
    }
    input.advance(2);
    Ok(Some((first, if extra == 0 { second.into() } else { input.get_uint(extra) })))
}

fn put_header(output: &mut BytesMut, first: u8, length: usize) {
    let (second, extra) = match length {
        0..126 => (length as u8, 0),
        126..0x1_0000 => (126, 2),
        _ => (127, 8),
    };
    output.put_slice(&[first, second]);
    output.put_slice(&(length as u64).to_be_bytes()[8 - extra..]);
}
