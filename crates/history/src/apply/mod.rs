//! Puts the difference between two views on disk: as an overlay's layer, or over a sandbox's files.

mod build;
mod plan;
mod restore;

pub use build::{Purpose, build};
pub use plan::Plan;
pub use restore::{Restore, remove_if_there};
