//! Takes, compares, restores and moves snapshots of a root filesystem.
//!
//! A snapshot holds a sandbox's changes to its image. A [`View`] lays one over an image, and all
//! else (a diff, a patch, a restore, a layer) comes from comparing two views.
//!
//! This runs with privilege on trees that sandboxes made, so no link on disk is ever followed.

mod apply;
pub mod archive;
mod attributes;
pub mod browse;
pub mod build;
mod capture;
mod changes;
pub mod copies;
mod diff;
mod exclusions;
mod image;
mod journal;
mod layer_record;
mod layers;
mod link_tag;
mod merge;
mod noise;
mod parallel;
mod patch;
mod place;
mod plain;
mod view;

pub use apply::{Displaced, Draft, Remedy, Restore, relink};
pub use attributes::Owners;
pub use capture::{
    Captured, Files, Method, Overlay, Partial, Recollection, Subject, capture, capture_partly,
    rejoin, settle,
};
pub use changes::changes;
pub use diff::{Diff, Difference, Scope, Standing};
pub use exclusions::Exclusions;
pub use image::Image;
pub use journal::Journals;
pub use layer_record::Unflushed;
pub use layers::{Layers, Stack};
pub use merge::{MergeOptions, Merged, Sides, merge};
pub use noise::Noise;
pub use patch::{write_patch, write_patch_in};
pub use plain::Plain;
pub use sandbank_store::Stop;
pub use view::{Body, FileData, Folder, Node, Reader, View};

use sandbank_store::check_stop;
