//! Names, in a sealed sandbox's own folder, the snapshot that its files lie over. A database that is
//! put back from a backup may not know. These calls block.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_store::format::check_version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::database::json;
use super::write_private;
use crate::record::Base;

const FILE: &str = "sealed";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct SealNote<T> {
    version: u32,
    snapshot: T,
}

pub fn write(folder: &Path, snapshot: &Base) -> Result<()> {
    write_private(folder, FILE, json(&SealNote { version: VERSION, snapshot })?.as_bytes()).typed()
}

pub fn read(folder: &Path) -> Result<Option<Base>> {
    let path = folder.join(FILE);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found.during(path.display())?,
    };
    let damaged =
        |error| Error::new(ErrorCode::Corrupt, format!("{} is damaged: {error}", path.display()));
    let note: SealNote<Value> = serde_json::from_slice(&bytes).map_err(damaged)?;
    check_version(path.display(), note.version, VERSION)?;
    serde_json::from_value(note.snapshot).map_err(damaged)
}

/// It is gone from the disk when this returns.
pub fn remove(folder: &Path) -> Result<()> {
    match fs::remove_file(folder.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| File::open(folder)?.sync_all()).typed(),
    }
}
