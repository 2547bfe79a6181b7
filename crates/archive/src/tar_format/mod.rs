//! The tar format.
//!
//! The `tar` crate supplies the layout of a header. Its reader and builder are not used: they read
//! extended headers of any size into memory, split pax records at newlines (which names and xattrs
//! may hold), know no pax sparse files, accept a missing end marker, and write one on drop.

mod pax;
mod read;
mod sparse;
mod write;

pub use read::{Reader, Remarks, is_header, read_all};
pub use write::{END_MARKER, Extras, Owner, write_header};

pub const BLOCK: usize = 512;

/// The zeros that follow `length` bytes, up to the end of a block.
pub fn padding(length: u64) -> &'static [u8] {
    &[0; BLOCK][..(length.wrapping_neg() % BLOCK as u64) as usize]
}
