//! Whom the calling thread acts as.
//!
//! Linux keeps credentials for each thread, and checks file access by the filesystem ids and the
//! effective capabilities. Only those change here, so a thread can always change back.

use std::cell::RefCell;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Gid;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::accounts::Account;
use crate::{GUEST_ID, USER_ID};

/// What lets root past permission bits, and nothing else that root can do.
const FILE_POWERS: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP);

const SWITCHING: CapabilitySet = CapabilitySet::SETUID.union(CapabilitySet::SETGID);

/// Set before the guest has a second thread.
pub static SINGLE_ID: AtomicBool = AtomicBool::new(false);

pub fn has_single_id() -> bool {
    SINGLE_ID.load(Ordering::Relaxed)
}

thread_local! {
    /// Saves the system calls when one user makes call after call.
    static ACTING_AS: RefCell<Option<(Account, bool)>> = const { RefCell::new(None) };
}

/// A privileged thread has root's power over files, and what it makes is still the account's.
pub fn act_as(account: &Account, is_privileged: bool) -> io::Result<()> {
    let has_powers = is_privileged || account.uid == 0;
    ACTING_AS.with_borrow_mut(|current| {
        if current.as_ref().is_none_or(|(now, had)| now != account || *had != has_powers) {
            *current = None;
            let powers = if has_powers { FILE_POWERS } else { CapabilitySet::empty() };
            switch(account.uid, account.gid, &account.groups, powers)?;
            *current = Some((account.clone(), has_powers));
        }
        Ok(())
    })
}

pub fn act_as_guest() -> io::Result<()> {
    ACTING_AS.set(None);
    let id = if has_single_id() { USER_ID } else { GUEST_ID };
    switch(id, id, &[], CapabilitySet::all())
}

/// As root, or as the one user with root's power over files.
pub fn act_as_administrator() -> io::Result<()> {
    ACTING_AS.set(None);
    let id = if has_single_id() { USER_ID } else { 0 };
    switch(id, id, &[], FILE_POWERS)
}

/// Runs `work` with root's power over files, for a step that changes nothing the user could not.
pub fn with_file_powers<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let before = capabilities(None)?.effective;
    // Forgotten meanwhile, so that a panic in `work` cannot leave the powers to the next request.
    let account = ACTING_AS.take();
    set_effective(before | FILE_POWERS)?;
    let outcome = work();
    set_effective(before)?;
    ACTING_AS.set(account);
    Ok(outcome)
}

fn switch(uid: u32, gid: u32, groups: &[u32], powers: CapabilitySet) -> io::Result<()> {
    let groups: Vec<_> = groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    // With a single id, the kernel lets no group be dropped.
    if !has_single_id() {
        rustix::thread::set_thread_groups(&groups)?;
    }
    // SAFETY: these calls take plain numbers. They report no error but return the id before the
    // call, so each is made twice to see that it took effect.
    let switched = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        libc::setfsgid(gid) as u32 == gid && libc::setfsuid(uid) as u32 == uid
    };
    if !switched {
        return Err(io::Error::other(format!("cannot act as user {uid}, group {gid}")));
    }
    set_effective(SWITCHING | powers)
}

fn set_effective(wanted: CapabilitySet) -> io::Result<()> {
    let held = capabilities(None)?;
    Ok(set_capabilities(None, CapabilitySets { effective: wanted & held.permitted, ..held })?)
}
