//! Puts the difference between two views on disk: as an overlay's layer, or over a sandbox's files.

mod build;
mod displaced;
mod donors;
mod plan;
mod relink;
mod restore;

pub use build::{OVERHEAD_BYTES, Purpose, build};
pub use displaced::{Displaced, Remedy};
pub use donors::Donors;
pub use plan::Plan;
pub use relink::relink;
pub use restore::{Draft, Restore, remove_if_there};
