//! Snapshots in and out as tars. `docs/reference/snapshot-tar.md` specifies a whole snapshot.

mod attributes;
mod draft;
mod export;
mod import;
mod note;

pub(crate) use attributes::meta_of;
pub use export::export;
pub use import::import;
