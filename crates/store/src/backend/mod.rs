//! Where a store's objects live. An object appears whole or not at all, and a listing shows every
//! object that was there from its start to its end.

mod bucket;
mod folder;
mod ledger;

use std::fs::File;
use std::ops::Range;

use bytes::Bytes;
use sandbank_api::Result;

pub use bucket::Bucket;
pub use folder::{Folder, read_open_range, read_range};
pub use ledger::{Fence, Ledger, Tag};

/// The object that makes a folder or a prefix a store.
pub const MARKER: &str = "sandbank-store";
pub const PACKS: &str = "packs";
pub const HINTS: &str = "hints";
pub const LABELS: &str = "labels";
pub const SNAPSHOTS: &str = "snapshots";
pub const HOLDS: &str = "holds";
pub const DAMAGED: &str = "damaged";
const LEASES: &str = "leases";

pub fn key(group: &str, name: impl std::fmt::Display) -> String {
    format!("{group}/{name}")
}

pub struct Listed {
    pub name: String,
    /// Given where it costs nothing.
    pub size: Option<u64>,
}

/// `None` always means that the store is there and the object is not.
pub trait Backend: Send + Sync {
    /// Writes the marker, unless anything is there.
    fn create(&self, marker: Bytes) -> Result<()>;

    fn list(&self, group: &str) -> Result<Vec<Listed>>;

    fn size(&self, key: &str) -> Result<Option<u64>>;

    /// An object of more than `limit` bytes is corrupt.
    fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>>;

    /// Fewer bytes if the object ends sooner.
    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>>;

    /// The object as a local file, where it is one.
    fn open(&self, _key: &str) -> Option<File> {
        None
    }

    fn as_bucket(&self) -> Option<&Bucket> {
        None
    }

    /// Replaces the object. That is durable once its group has been synced.
    fn put(&self, key: &str, bytes: Bytes) -> Result<()>;

    /// As [`Self::put`], for an empty object, whose group may be a new one within another.
    fn touch(&self, key: &str) -> Result<()> {
        self.put(key, Bytes::new())
    }

    /// As [`Self::put`], for bytes that the object `original` holds too.
    fn put_copy(&self, key: &str, bytes: Bytes, _original: &str) -> Result<()> {
        self.put(key, bytes)
    }

    /// An object that is not there is no error.
    fn delete(&self, key: &str) -> Result<()>;

    fn sync(&self, _group: &str) -> Result<()> {
        Ok(())
    }

    /// Removes what crashed writes left, and returns its size.
    fn remove_leftovers(&self) -> Result<u64> {
        Ok(0)
    }

    /// Makes a lease that lasts until it is dropped or its holder dies.
    fn announce(&self, name: &str) -> Result<Box<dyn Lease>>;
}

pub trait Lease: Send + Sync {
    /// The names of the other leases that have not lapsed.
    fn others(&self) -> Result<Vec<String>>;

    /// Fails if others may soon take this lease for lapsed, or may ever have.
    fn check(&self) -> Result<()>;
}

fn too_large() -> sandbank_api::Error {
    crate::corrupt("it is larger than the format allows")
}
