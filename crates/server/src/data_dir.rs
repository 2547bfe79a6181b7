//! Makes sure that a data folder has one server.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_engine::make_private_folder;

pub struct DataDir {
    /// Canonical.
    pub path: PathBuf,
    /// The kernel releases it however the server ends.
    _lock: File,
}

impl DataDir {
    pub fn claim(path: &Path) -> Result<Self> {
        make_private_folder(path)?;
        let context = format!("the data folder {}", path.display());
        let lock = File::create(path.join("server.lock")).during(&context)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.canonicalize()?, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                Err(Error::new(ErrorCode::Busy, format!("another server is using {context}")))
            }
            Err(TryLockError::Error(error)) => Err(error).during(context),
        }
    }
}
