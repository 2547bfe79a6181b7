//! The framing of a command's stream: one byte of kind, four of big-endian length, the payload.

/// The media type of a framed stream.
pub const MEDIA_TYPE: &str = "application/vnd.sandbank.frames";
pub const HEADER_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Stdout = 1,
    Stderr = 2,
    /// A [`CommandEvent`](crate::CommandEvent) in JSON.
    Event = 3,
}

/// Adds one frame to `stream`.
pub fn encode(kind: FrameKind, payload: &[u8], stream: &mut Vec<u8>) {
    stream.push(kind as u8);
    stream.extend_from_slice(&(payload.len() as u32).to_be_bytes());
    stream.extend_from_slice(payload);
}

/// The kind and the payload's length. A reader passes over a kind that it does not know.
pub fn decode_header([kind, length @ ..]: [u8; HEADER_BYTES]) -> (Option<FrameKind>, usize) {
    let kinds = [FrameKind::Stdout, FrameKind::Stderr, FrameKind::Event];
    (kinds.into_iter().find(|known| *known as u8 == kind), u32::from_be_bytes(length) as usize)
}
