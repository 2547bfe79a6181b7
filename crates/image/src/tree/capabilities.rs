//! A file's capabilities, laid out as in `<linux/capability.h>`.

use rustix::thread::CapabilitySet;
use sandbank_api::Result;

use crate::corrupt;

/// Those that the guest leaves to a sandbox's root. All are in the first word of a set. The kernel
/// refuses to start a program that demands any other.
const AVAILABLE: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::AUDIT_WRITE);
const VERSION_3: u32 = 3 << 24;
const EFFECTIVE: u32 = 1;

/// Version 3 of the attribute, which holds only where `root` is root, and so not on the host.
/// None if a sandbox has none of the capabilities.
pub fn for_sandbox(root: u32, value: &[u8]) -> Result<Option<Vec<u8>>> {
    if !matches!((value.len(), value.get(3)), (12, Some(1)) | (20, Some(2)) | (24, Some(3))) {
        return Err(corrupt("its capabilities are malformed"));
    }
    let word = |index: usize| u32::from_le_bytes(value.as_chunks().0[index]);
    let [permitted, inheritable] = [1, 2].map(|index| word(index) & AVAILABLE.bits() as u32);
    let words = [VERSION_3 | (word(0) & EFFECTIVE), permitted, inheritable, 0, 0, root];
    Ok((permitted | inheritable != 0).then(|| words.map(u32::to_le_bytes).concat()))
}
