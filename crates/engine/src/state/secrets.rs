//! The data folder's key, which keeps secrets out of the database and its backups.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use sandbank_api::{Context, Result, Secret, random_hex};

use super::Seal;
use crate::record::{LOST_SECRETS, Record};

pub const KEY_FILE: &str = "secrets.key";
const KIND: &str = "secret";

pub struct FolderKey {
    data_dir: PathBuf,
    key: Mutex<Option<Secret>>,
}

impl FolderKey {
    pub fn of(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.to_owned(), key: Mutex::default() }
    }

    /// The key is made when it is first needed.
    pub fn seal(&self, kind: &'static str) -> Result<Seal> {
        let mut known = self.key.lock();
        if let Some(key) = &*known {
            return Seal::new(kind, key);
        }
        let key = match fs::read_to_string(self.data_dir.join(KEY_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let key = random_hex(32);
                write_private(&self.data_dir, KEY_FILE, key.as_bytes()).map(|()| key)
            }
            read => read,
        };
        Seal::new(kind, known.insert(key.during(KEY_FILE)?.trim().into()))
    }

    /// The record as it is stored.
    pub fn close(&self, mut record: Record) -> Result<Record> {
        if !record.secrets.is_empty() {
            let sealed =
                self.seal(KIND)?.close(&record.id, &std::mem::take(&mut record.secrets))?;
            record.sealed_secrets = Some(STANDARD.encode(sealed));
        }
        Ok(record)
    }

    /// A lost key costs a sandbox its secrets, and nothing else.
    pub fn open(&self, mut record: Record) -> Result<Record> {
        let Some(sealed) = record.sealed_secrets.take() else { return Ok(record) };
        match self.seal(KIND)?.open(&record.id, &STANDARD.decode(sealed).unwrap_or_default())? {
            Some(secrets) => record.secrets = secrets,
            None => record.warnings.push(LOST_SECRETS.into()),
        }
        Ok(record)
    }
}

/// The file is on the disk, whole, when this returns.
pub fn write_private(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let next = folder.join(format!("{name}.next"));
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&next)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(next, folder.join(name))?;
    File::open(folder)?.sync_all()
}
