//! How the snapshots that builds make are marked.

use std::collections::HashSet;

use sandbank_api::SnapshotInfo;

/// In the metadata of an automatic snapshot that a build made. It holds the key by which a later
/// build finds it, or is empty.
pub const BUILD_STEP: &str = "sandbank.step";
/// In that of a built image. It holds its size.
pub const BUILT_SIZE: &str = "sandbank.built";
/// In that of a tenant's built image. Its steps stored its files, so it holds how many of their bytes
/// it takes over in the quota when they go, and the id of one of them.
pub const BUILT_SHARE: &str = "sandbank.share";

/// The share of each named build among a tenant's snapshots, and whether its steps are gone.
fn shares(all: &[SnapshotInfo]) -> impl Iterator<Item = (&str, u64, bool)> {
    let ids: HashSet<&str> = all.iter().map(|info| &*info.id).collect();
    all.iter().filter(|info| info.name.is_some()).filter_map(move |info| {
        let (bytes, step) = info.metadata.get(BUILT_SHARE)?.split_once(' ')?;
        Some((&*info.id, bytes.parse().ok()?, !ids.contains(step)))
    })
}

/// What a tenant's snapshots count for in its quota.
pub fn counted_bytes(all: &[SnapshotInfo]) -> u64 {
    let stored = all.iter().map(|info| info.stored_bytes).sum();
    let due = shares(all).filter(|(.., is_due)| *is_due);
    due.fold(stored, |sum: u64, (_, bytes, _)| sum.saturating_add(bytes))
}

/// For a new build whose files have `size`. Builds have steps in common, so it gets no more than
/// the others have left of the cache, and what the build that it replaces counts for.
pub fn share_for(size: u64, replaced: Option<&str>, all: &[SnapshotInfo]) -> u64 {
    let is_cache =
        |info: &&SnapshotInfo| is_build_cache(info) || (info.automatic && info.sandbox.is_none());
    let mut left: u64 = all.iter().filter(is_cache).map(|info| info.stored_bytes).sum();
    let mut handed_on = 0;
    for (id, bytes, is_due) in shares(all) {
        match (Some(id) == replaced, is_due) {
            (true, true) => handed_on = bytes,
            (false, false) => left = left.saturating_sub(bytes),
            _ => {}
        }
    }
    size.min(left.saturating_add(handed_on))
}

pub fn is_build_cache(info: &SnapshotInfo) -> bool {
    info.automatic && info.metadata.contains_key(BUILD_STEP)
}

/// The name of a built image. As in Docker, the tag `latest` goes without saying.
pub fn built_name(info: &SnapshotInfo) -> Option<&str> {
    info.name.as_deref().filter(|_| info.metadata.contains_key(BUILT_SIZE)).map(without_latest)
}

pub fn without_latest(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}
