//! The folder that file calls take for `/`. In a guest that serves a volume alone, it is the volume.

use std::sync::OnceLock;

use sandbank_api::RawPath;

static TOP: OnceLock<RawPath> = OnceLock::new();

/// From now on, no path, `..` or link in a file call leads out of `folder`.
pub fn confine(folder: RawPath) {
    let _ = TOP.set(folder);
}

pub fn is_confined() -> bool {
    TOP.get().is_some()
}

/// The guest's own path to what file calls know as `real`, which has no link or `..` in it.
pub fn own_path(real: &RawPath) -> RawPath {
    TOP.get().map_or_else(
        || real.clone(),
        |top| real.names().fold(top.clone(), |at, name| at.join(name)),
    )
}
