//! What the engine remembers across restarts, in SQLite.

mod database;
mod flusher;
mod log;
mod seal;
pub mod seal_note;
mod secrets;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;
use sandbank_api::{Context, ErrorCode, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::record::{Record, VolumeRecord};
use crate::room::Room;
use database::{LOG_FILE, Row, Table, damaged, failure, json};
use flusher::Flusher;
pub use seal::Seal;
use secrets::FolderKey;
pub use secrets::{KEY_FILE, write_private};

/// A change survives a crash of the server at once. One to a record reaches the disk moments later.
pub struct State {
    pub key: FolderKey,
    database: Mutex<Connection>,
    flusher: Flusher,
    room: Arc<Room>,
    /// Records that are in force but could not be stored, by id. Locked after the database.
    unsaved: Mutex<HashMap<String, Row>>,
}

impl State {
    pub fn open(data_dir: &Path, room: Arc<Room>) -> Result<Self> {
        let database = Mutex::new(database::open(data_dir)?);
        let log = File::open(data_dir.join(LOG_FILE)).during(LOG_FILE)?;
        let key = FolderKey::of(data_dir);
        Ok(Self { key, database, flusher: Flusher::start(log)?, room, unsaved: Mutex::default() })
    }

    /// Blocks until every change to a record so far is on the disk.
    pub fn flush(&self) -> Result<()> {
        self.flusher.flush()
    }

    fn with<T>(&self, work: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        work(&self.database.lock())
    }

    /// Draws on the disk's reserve if it must.
    fn change(&self, work: impl Fn(&Connection) -> Result<()>) -> Result<()> {
        loop {
            match self.with(&work) {
                Err(error) if error.code == ErrorCode::NoSpace && self.room.free_a_little() => {}
                outcome => return outcome.inspect(|()| self.flusher.request()),
            }
        }
    }

    /// A change that makes an unsaved record of `id` out of date.
    fn change_row(&self, id: &str, work: impl Fn(&Connection) -> Result<()>) -> Result<()> {
        self.change(|connection| work(connection).map(|()| drop(self.unsaved.lock().remove(id))))
    }

    /// For a record that could not be saved. [`Self::catch_up`] saves it, unless a newer one is first.
    pub fn save_later(&self, record: &Record) -> Result<()> {
        let row = Row {
            id: record.id.clone(),
            record: json(&self.key.close(record.clone())?)?,
            flag: false,
        };
        self.unsaved.lock().insert(record.id.clone(), row);
        Ok(())
    }

    pub fn is_behind(&self) -> bool {
        self.unsaved.try_lock().is_some_and(|unsaved| !unsaved.is_empty())
    }

    /// What fails stays for the next call.
    pub fn catch_up(&self) {
        let _ = self.change(|connection| {
            let mut unsaved = self.unsaved.lock();
            unsaved.values().try_for_each(|row| Table::Sandboxes.put(connection, row))?;
            unsaved.clear();
            Ok(())
        });
    }

    /// Gives back the room that past writes took. If that fails, later writes use it.
    pub fn shrink(&self) {
        if let Err(error) = database::shrink(&self.database.lock()) {
            tracing::warn!(%error, "cannot shrink the database");
        }
    }

    /// Leaves no trace of deleted sandboxes' variables, keys and logs.
    pub fn scrub(&self) -> Result<()> {
        self.with(|connection| database::scrub(connection).map_err(failure))
    }

    /// Each sandbox, and whether its deletion was begun.
    pub fn sandboxes(&self) -> Result<Vec<(Record, bool)>> {
        let open = |(record, is_deleted)| Ok((self.key.open(record)?, is_deleted));
        self.records(Table::Sandboxes)?.into_iter().map(open).collect()
    }

    /// Each volume, and whether it is whole: neither still being made nor being deleted.
    pub fn volumes(&self) -> Result<Vec<(VolumeRecord, bool)>> {
        self.records(Table::Volumes)
    }

    fn records<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<(T, bool)>> {
        let parse = |Row { id, record, flag }| match serde_json::from_str(&record) {
            Ok(record) => Ok((record, flag)),
            Err(error) => Err(damaged(format_args!("the record of {id}: {error}"))),
        };
        self.with(|connection| table.rows(connection))?.into_iter().map(parse).collect()
    }

    fn put(&self, table: Table, id: &str, record: &impl Serialize, flag: bool) -> Result<()> {
        let row = Row { id: id.to_owned(), record: json(record)?, flag };
        self.change_row(id, |connection| table.put(connection, &row))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.put(Table::Sandboxes, &record.id, &self.key.close(record.clone())?, false)
    }

    /// A restart clears such a sandbox away, unless it is saved again first.
    pub fn save_as_deleted(&self, record: &Record) -> Result<()> {
        self.put(Table::Sandboxes, &record.id, &self.key.close(record.clone())?, true)
    }

    pub fn forget(&self, id: &str) -> Result<()> {
        self.change_row(id, |connection| Table::Sandboxes.remove(connection, id))
    }

    pub fn add_volume(&self, record: &VolumeRecord) -> Result<()> {
        self.put(Table::Volumes, &record.id, record, false)
    }

    /// Unlike other changes, this one is on the disk when it returns.
    pub fn mark_volume(&self, record: &VolumeRecord, is_whole: bool) -> Result<()> {
        self.put(Table::Volumes, &record.id, record, is_whole)?;
        self.flush()
    }

    pub fn forget_volume(&self, id: &str) -> Result<()> {
        self.change(|connection| Table::Volumes.remove(connection, id))
    }
}
