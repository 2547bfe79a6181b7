//! How the snapshots that builds make are marked.

use sandbank_api::SnapshotInfo;

/// In the metadata of an automatic snapshot that a build made. It holds the key by which a later
/// build finds it, or is empty.
pub const BUILD_STEP: &str = "sandbank.step";
/// In that of a built image. It holds its size.
pub const BUILT_SIZE: &str = "sandbank.built";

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
