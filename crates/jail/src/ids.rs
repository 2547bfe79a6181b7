//! Which of the host's user and group ids stand for a sandbox's.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use sandbank_guest::{GUEST_ID, USER_ID};

use crate::Privilege;

/// The host's id for root in every sandbox; the other ids follow it. It lies just past the range
/// that systemd and `/etc/subuid` hand out. Stored files carry these ids, so it can never change.
/// Without root, the server's own user namespace gives the user's ids these numbers.
pub const FIRST_HOST_ID: u32 = 0x7000_0000;

const GUEST_IDS: u32 = 1 << 24;

/// A host id for one guest alone. The kernel counts inotify instances and descriptors in flight
/// by user, so a shared id would let one sandbox use up the others'.
pub fn next_guest_id() -> u32 {
    // Starting by process id keeps the servers of one machine apart.
    static NEXT: LazyLock<AtomicU32> =
        LazyLock::new(|| AtomicU32::new(std::process::id().wrapping_mul(0x9E37_79B9)));
    FIRST_HOST_ID + GUEST_ID + NEXT.fetch_add(1, Ordering::Relaxed) % GUEST_IDS
}

/// The server's number for the id that a guest runs as. Only root has one to spare for each.
pub fn guest_owner(guest_id: u32) -> u32 {
    match Privilege::current() {
        Privilege::Root => guest_id,
        Privilege::SubordinateIds => 0,
        Privilege::SingleId => FIRST_HOST_ID + USER_ID,
    }
}

/// The `uid_map` of a guest's namespace.
pub fn guest_map(guest_id: u32) -> String {
    let owner = guest_owner(guest_id);
    match Privilege::current() {
        Privilege::SingleId => format!("{USER_ID} {owner} 1\n"),
        _ => format!("{}{GUEST_ID} {owner} 1\n", shifted_map()),
    }
}

/// The `uid_map` line that shifts a sandbox's ids to the host's.
pub fn shifted_map() -> String {
    format!("0 {FIRST_HOST_ID} {GUEST_ID}\n")
}
