//! What the engine remembers across restarts, in SQLite.

mod copies;
mod database;
mod record;

use std::path::Path;

use parking_lot::Mutex;
use sandbank_api::{LogEntry, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use copies::Copies;
use database::{Row, Table, damaged, execute, failure};
pub use record::{Base, Record};

use crate::volumes::VolumeRecord;

const MAX_LOG_ENTRIES: u32 = 10_000;

pub struct State(Mutex<Copies>);

fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(std::io::Error::from)?)
}

impl State {
    pub fn open(data_dir: &Path) -> Result<Self> {
        Ok(Self(Mutex::new(Copies::open(data_dir)?)))
    }

    /// Gives back the room that past writes took. If that fails, later writes use it.
    pub fn shrink(&self) {
        if let Err(error) = self.0.lock().shrink() {
            tracing::warn!(%error, "cannot shrink the database");
        }
    }

    /// Each sandbox, and whether its deletion was begun.
    pub fn sandboxes(&self) -> Result<Vec<(Record, bool)>> {
        self.records(Table::Sandboxes)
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
        self.0.lock().on_main(|main| table.rows(main))?.into_iter().map(parse).collect()
    }

    fn put(&self, table: Table, id: &str, record: &impl Serialize, flag: bool) -> Result<()> {
        let row = Row { id: id.to_owned(), record: json(record)?, flag };
        self.0.lock().on_both(false, |connection| table.put(connection, &row))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.put(Table::Sandboxes, &record.id, record, false)
    }

    /// A restart clears such a sandbox away, unless it is saved again first.
    pub fn save_as_deleted(&self, record: &Record) -> Result<()> {
        self.put(Table::Sandboxes, &record.id, record, true)
    }

    pub fn forget(&self, id: &str) -> Result<()> {
        self.0.lock().on_both(false, |connection| Table::Sandboxes.remove(connection, id))
    }

    pub fn add_volume(&self, record: &VolumeRecord) -> Result<()> {
        self.put(Table::Volumes, &record.id, record, false)
    }

    /// Unlike other changes, this one is on the disk when it returns.
    pub fn mark_volume(&self, record: &VolumeRecord, is_whole: bool) -> Result<()> {
        let row = Row { id: record.id.clone(), record: json(record)?, flag: is_whole };
        self.0.lock().on_both(true, |connection| Table::Volumes.put(connection, &row))
    }

    pub fn forget_volume(&self, id: &str) -> Result<()> {
        self.0.lock().on_both(false, |connection| Table::Volumes.remove(connection, id))
    }

    /// An entry with the same `key` is replaced. A sandbox that is gone gets none.
    pub fn add_to_log(&self, id: &str, key: &str, entry: &LogEntry) -> Result<()> {
        let json = json(entry)?;
        self.0.lock().on_main(|main| {
            execute(
                main,
                "INSERT INTO log SELECT id, (SELECT ifnull(max(number), 0) + 1 FROM log WHERE sandbox = ?1), ?2, ?3
                 FROM sandboxes WHERE id = ?1 ON CONFLICT (key) DO UPDATE SET entry = ?3",
                [id, key, &json],
            )?;
            execute(
                main,
                "DELETE FROM log WHERE sandbox = ?1 AND number <= (SELECT max(number) FROM log WHERE sandbox = ?1) - ?2",
                (id, MAX_LOG_ENTRIES),
            )
        })
    }

    /// An entry that is damaged is left out.
    pub fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        let rows = self.0.lock().on_main(|main| {
            let query = "SELECT CAST(entry AS BLOB) FROM log WHERE sandbox = ?1 ORDER BY number";
            let mut query = main.prepare_cached(query).map_err(failure)?;
            let rows = query.query_map([id], |row| row.get::<_, Vec<u8>>(0)).map_err(failure)?;
            rows.collect::<Result<Vec<_>, _>>().map_err(failure)
        })?;
        let parse = |json: &Vec<u8>| {
            let warn =
                |error: &_| tracing::error!(sandbox = id, %error, "an entry of its log is damaged");
            serde_json::from_slice(json).inspect_err(warn).ok()
        };
        Ok(rows.iter().filter_map(parse).collect())
    }
}
