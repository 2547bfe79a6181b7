//! A file's capabilities, laid out as in `<linux/capability.h>`.

use sandbank_api::Result;
use sandbank_guest::ROOT_POWERS;

use crate::corrupt;

const VERSION_3: u32 = 3 << 24;
const EFFECTIVE: u32 = 1;

/// Version 3 of the attribute, which holds only where `root` is root, and so not on the host.
/// None if a sandbox has none of the capabilities.
pub fn for_sandbox(root: u32, value: &[u8]) -> Result<Option<Vec<u8>>> {
    if !matches!((value.len(), value.get(3)), (12, Some(1)) | (20, Some(2)) | (24, Some(3))) {
        return Err(corrupt("its capabilities are malformed"));
    }
    let word = |index: usize| u32::from_le_bytes(value.as_chunks().0[index]);
    // The kernel refuses to start a program that demands more. All are in the first word of a set.
    let [permitted, inheritable] = [1, 2].map(|index| word(index) & ROOT_POWERS.bits() as u32);
    let words = [VERSION_3 | (word(0) & EFFECTIVE), permitted, inheritable, 0, 0, root];
    Ok((permitted | inheritable != 0).then(|| words.map(u32::to_le_bytes).concat()))
}
