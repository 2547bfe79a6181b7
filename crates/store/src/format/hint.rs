//! A file of hints, which say what packs to look in for a blob.

use super::pack::PackName;
use crate::Id;

pub const HINT_BYTES: usize = 24;
pub const MAX_FILE_BYTES: u64 = 64 << 20;

/// The start of a blob's id, and then the name of a pack.
pub type Hint = [u8; HINT_BYTES];

pub fn hint(id: &Id, pack: PackName) -> Hint {
    std::array::from_fn(|at| if at < 8 { id.0[at] } else { pack.0[at - 8] })
}

/// The start of an id or a hint, as a number that sorts alike.
pub fn prefix<const N: usize>(bytes: &[u8; N]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|at| bytes[at]))
}

pub fn pack_of(hint: &Hint) -> PackName {
    PackName(std::array::from_fn(|at| hint[at + 8]))
}

/// A file's name is also its checksum.
fn name_of(bytes: &[u8]) -> PackName {
    let sum = Id::of(bytes);
    PackName(std::array::from_fn(|at| sum.0[at]))
}

pub fn encode(mut hints: Vec<Hint>) -> (PackName, Vec<u8>) {
    hints.sort_unstable();
    hints.dedup();
    (name_of(hints.as_flattened()), hints.into_flattened())
}

/// `None` if the file is damaged.
pub fn decode(name: PackName, bytes: &[u8]) -> Option<&[Hint]> {
    (name_of(bytes) == name).then_some(bytes.as_chunks().0)
}
