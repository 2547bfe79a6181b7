//! Snapshots in and out as tars. `docs/snapshot-tar.md` specifies the form of a whole snapshot.

mod attributes;
mod draft;
mod export;
mod import;
mod note;

pub use export::export;
pub use import::import;
