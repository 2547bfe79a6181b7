//! The ledger on disk: a line of JSON for each record, in batches that count whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_folder::boot_id;
use serde::{Deserialize, Serialize};

use crate::entry::{Body, Entry, Meta};

const VERSION: u32 = 1;
/// Outdated records that are put up with, beyond as many as there are live ones.
const SLACK: usize = 10_000;

#[derive(Clone, Serialize, Deserialize)]
struct Header {
    version: u32,
    #[serde(default)]
    boot: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// Replaces what earlier records said of the key.
    Change(String, Option<SavedChange>),
    /// By inode number.
    Draft(u64, Option<SavedDraft>),
    /// An upload in parts, and whether it is still open.
    Note(String, bool),
    Conflict(SavedConflict),
    ConflictsReported,
    /// Everything before this is on the disk itself, content included.
    Synced,
    End,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedChange {
    pub base: Option<String>,
    pub want: Option<SavedEntry>,
    pub origin: Option<String>,
    pub token: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedDraft {
    pub key: String,
    pub base: Option<String>,
    pub entry: SavedEntry,
    pub rewritten: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedConflict {
    pub key: String,
    pub kept_as: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedEntry {
    pub meta: Meta,
    pub body: SavedBody,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedBody {
    Empty,
    Local { blob: u64, size: u64 },
    Stored { key: String, version: String, size: u64 },
}

impl From<&Entry> for SavedEntry {
    fn from(entry: &Entry) -> Self {
        let size = entry.body.size();
        let body = match &entry.body {
            Body::Empty => SavedBody::Empty,
            Body::Local(frozen) => SavedBody::Local { blob: frozen.blob.id, size },
            Body::Stored(object) => {
                SavedBody::Stored { key: object.key.clone(), version: object.version.clone(), size }
            }
        };
        Self { meta: entry.meta, body }
    }
}

pub struct Journal {
    path: PathBuf,
    file: File,
    length: u64,
    records: usize,
}

impl Journal {
    /// Gives each record of each whole batch to `apply`. Returns whether the machine went down
    /// while the journal was in use, so that content may be missing from the files that it names.
    pub fn replay(path: &Path, mut apply: impl FnMut(Record)) -> Result<bool> {
        let mut lines = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => BufReader::new(file.typed()?).split(b'\n').peekable(),
        };
        let damaged = |line| Error::new(ErrorCode::Corrupt, format!("line {line} is damaged"));
        let Some(first) = lines.next() else { return Ok(true) };
        let header: Header = serde_json::from_slice(&first.typed()?).map_err(|_| damaged(1))?;
        if header.version > VERSION {
            let message = format!(
                "it has version {}, and this release reads up to version {VERSION}",
                header.version
            );
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let rebooted = header.boot != boot_id();
        let (mut batch, mut synced, mut number) = (Vec::new(), false, 1);
        while let Some(line) = lines.next() {
            number += 1;
            match serde_json::from_slice(&line.typed()?) {
                Ok(Record::End) => {
                    synced = matches!(batch.last(), Some(Record::Synced));
                    batch.drain(..).for_each(&mut apply);
                }
                Ok(record) => batch.push(record),
                Err(_) if rebooted || lines.peek().is_none() => break,
                Err(_) => return Err(damaged(number)),
            }
        }
        Ok(rebooted && !synced)
    }

    /// Replaces the journal at `path`, all at once.
    pub fn create(path: PathBuf, records: impl Iterator<Item = Record>) -> io::Result<Self> {
        let fresh = path.with_extension("new");
        let mut file = File::create(&fresh)?;
        let mut header = serde_json::to_vec(&Header { version: VERSION, boot: boot_id() })?;
        header.push(b'\n');
        file.write_all(&header)?;
        let mut journal = Self { path, file, length: header.len() as u64, records: 0 };
        let mut records = records.peekable();
        let has_records = records.peek().is_some();
        journal.append(records)?;
        if has_records {
            // Or a power cut could leave an empty file in place of changes that were safe.
            journal.sync()?;
        }
        fs::rename(fresh, &journal.path)?;
        Ok(journal)
    }

    pub fn append(&mut self, records: impl Iterator<Item = Record>) -> io::Result<()> {
        let mut writer = BufWriter::new(&self.file);
        let written = records.chain([Record::End]).try_for_each(|record| {
            self.records += 1;
            serde_json::to_writer(&mut writer, &record)?;
            writer.write_all(b"\n")
        });
        let written = written.and_then(|()| writer.flush());
        drop(writer);
        match written {
            Ok(()) => self.length = self.file.stream_position()?,
            Err(_) => {
                self.file.set_len(self.length)?;
                self.file.seek(SeekFrom::Start(self.length))?;
            }
        }
        written
    }

    /// Its path, if it is time to write it anew.
    pub fn outgrown(&self, live_records: usize) -> Option<PathBuf> {
        (self.records > 2 * live_records + SLACK).then(|| self.path.clone())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}
