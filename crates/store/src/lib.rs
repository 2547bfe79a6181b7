//! Snapshots as Merkle trees of chunks, in a folder or a bucket. See `docs/internals/format.md`.
//!
//! Every call blocks. A store may be shared with other servers, so nothing read from it is trusted
//! before it is checked, and nothing remembered about it is relied on without a lease.

mod backend;
mod blobs;
mod cache;
mod chunker;
mod courtesy;
#[doc(hidden)]
pub mod format;
mod gc;
mod hints;
mod index;
mod indexer;
mod labels;
mod lease;
mod memo;
mod packer;
mod parallel;
mod reader;
mod records;
mod store;
mod sweep;
mod tree;
mod types;
mod verify;
mod walk;
mod writer;

use sandbank_api::{Error, ErrorCode, Result};

pub use backend::{Fence, Ledger, Tag};
pub use labels::Label;
pub use reader::{ContentReader, Extractor};
pub use records::no_such_snapshot;
pub use store::Store;
pub use tree::{Edit, Tree};
pub use types::*;
pub use writer::Writer;

/// Asked between steps. `true` cancels the call.
pub type Stop<'a> = &'a (dyn Fn() -> bool + Sync);

/// Also lets waiting requests have the core, so long work calls it often.
pub fn check_stop(stop: Stop) -> Result<()> {
    courtesy::give_way();
    if stop() { Err(Error::cancelled()) } else { Ok(()) }
}

fn corrupt(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Corrupt, message)
}

/// Sets damage, which callers can often work around, apart from failures that end the call.
fn unless_corrupt<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.code != ErrorCode::Corrupt => Err(error),
        other => Ok(other),
    }
}
