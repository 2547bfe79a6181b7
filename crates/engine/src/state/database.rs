//! One SQLite file: its schema, and rows that are checked as they are read.

use std::fs;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rusqlite::Connection;
use sandbank_api::{Context, Error, ErrorCode, Result};

const FILE: &str = "state.db";
pub const LOG_FILE: &str = "state.db-wal";
/// Earlier releases kept a copy of the records here, buckets' keys included.
const OLD_COPY: &str = "state-spare.db";
/// A vacuum copies all that is in use, while every sandbox waits.
const MAX_VACUUMED_BYTES: u32 = 16 << 20;

const VERSION: u32 = 3;
const SCHEMA: &str = "
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        deleted INTEGER NOT NULL DEFAULT 0,
        sum TEXT
    ) STRICT;
    CREATE TABLE volumes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        whole INTEGER NOT NULL DEFAULT 0,
        sum TEXT
    ) STRICT;
";
const LOG_SCHEMA: &str = "
    CREATE TABLE steps (
        number INTEGER PRIMARY KEY,
        entry TEXT NOT NULL,
        changes BLOB NOT NULL
    ) STRICT;
    CREATE TABLE log (
        sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        at INTEGER NOT NULL,
        key TEXT NOT NULL,
        step INTEGER NOT NULL,
        PRIMARY KEY (sandbox, at, key)
    ) STRICT, WITHOUT ROWID;
    CREATE UNIQUE INDEX log_by_key ON log (sandbox, key);
    CREATE INDEX log_by_step ON log (step);
    CREATE TRIGGER unused_step AFTER DELETE ON log
    WHEN NOT EXISTS (SELECT 1 FROM log WHERE step = old.step)
    BEGIN DELETE FROM steps WHERE number = old.step; END;
    CREATE TABLE log_tips (
        sandbox TEXT PRIMARY KEY REFERENCES sandboxes ON DELETE CASCADE,
        snapshot TEXT NOT NULL
    ) STRICT, WITHOUT ROWID;
";
/// Version 2 had one table for logs, whose entries had no id and named snapshots within a command.
const LOG_FROM_VERSION_2: &str = "
    INSERT INTO steps
    SELECT rowid, json_set(entry, '$.id', key, '$.before', earlier, '$.after', later, '$.spans',
        json(iif(earlier != later, json_array(json_object('before', earlier, 'after', later)), '[]'))), x''
    FROM (SELECT rowid, key, entry, entry ->> '$.command.tracking.after.id' AS later,
              ifnull(entry ->> '$.before', entry ->> '$.command.tracking.before.id') AS earlier
          FROM old_log WHERE json_valid(entry));
    INSERT INTO log SELECT sandbox, ifnull(entry ->> '$.at_ms', 0), key, rowid
    FROM old_log WHERE json_valid(entry);
    DROP TABLE old_log;
";

#[derive(Clone, Copy)]
pub enum Table {
    /// Its flag says that the deletion was begun.
    Sandboxes,
    /// Its flag says that the volume is whole.
    Volumes,
}

pub struct Row {
    pub id: String,
    pub record: String,
    pub flag: bool,
}

impl Table {
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Sandboxes => ("sandboxes", "deleted"),
            Self::Volumes => ("volumes", "whole"),
        }
    }

    /// In the order of their ids.
    pub fn rows(self, connection: &Connection) -> Result<Vec<Row>> {
        let (table, flag) = self.names();
        let query = format!("SELECT id, record, {flag}, sum FROM {table} ORDER BY id");
        let mut query = connection.prepare(&query).map_err(damaged)?;
        let rows = query.query_map([], |row| {
            let read = Row { id: row.get(0)?, record: row.get(1)?, flag: row.get(2)? };
            Ok((read, row.get::<_, String>(3)?))
        });
        let check = |(row, sum): (Row, String)| match sum == row.sum() {
            true => Ok(row),
            false => Err(damaged(format!("the record of {:?} fails its checksum", row.id))),
        };
        rows.map_err(damaged)?.map(|read| check(read.map_err(damaged)?)).collect()
    }

    pub fn put(self, connection: &Connection, row: &Row) -> Result<()> {
        let (table, flag) = self.names();
        let statement = format!(
            "INSERT INTO {table} (id, record, {flag}, sum) VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT DO UPDATE SET record = ?2, {flag} = ?3, sum = ?4"
        );
        execute(connection, &statement, (&row.id, &row.record, row.flag, row.sum()))
    }

    pub fn remove(self, connection: &Connection, id: &str) -> Result<()> {
        execute(connection, &format!("DELETE FROM {} WHERE id = ?1", self.names().0), [id])
    }
}

impl Row {
    fn sum(&self) -> String {
        let summed = format!("{} {} {}", self.id, self.flag, self.record);
        blake3::hash(summed.as_bytes()).to_hex()[..32].to_owned()
    }
}

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Corrupt, format!("{FILE}: {cause}"))
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(std::io::Error::from)?)
}

pub fn execute(
    connection: &Connection,
    statement: &str,
    values: impl rusqlite::Params,
) -> Result<()> {
    let done = connection.prepare_cached(statement).and_then(|mut cached| cached.execute(values));
    done.map(drop).map_err(failure)
}

/// The database of this data folder, once the whole file has passed its checks.
pub fn open(data_dir: &Path) -> Result<Connection> {
    let connection = connect(data_dir).map_err(|error| match error.code {
        ErrorCode::Corrupt => with_remedy(error, data_dir),
        _ => error,
    })?;
    for name in [OLD_COPY, "state-next.db"] {
        for part in ["-wal", "-shm", ""] {
            let _ = fs::remove_file(data_dir.join(format!("{name}{part}")));
        }
    }
    Ok(connection)
}

fn with_remedy(error: Error, data_dir: &Path) -> Error {
    let remedy = match data_dir.join(OLD_COPY).exists() {
        true => format!("move {FILE}* away, and rename each {OLD_COPY}* to {FILE}*"),
        false => "put back a backup, or start with a new data folder and this one's store".into(),
    };
    let (folder, cause) = (data_dir.display(), error.message);
    Error::new(
        ErrorCode::Corrupt,
        format!("the database in {folder} is damaged ({cause}); {remedy}"),
    )
}

fn connect(data_dir: &Path) -> Result<Connection> {
    let path = data_dir.join(FILE);
    // Made here so that it is private: it holds the sandboxes' environments and buckets' keys.
    File::options().append(true).create(true).mode(0o600).open(&path).during(FILE)?;
    let connection = Connection::open(&path).map_err(failure)?;
    // Before the first read, this keeps the log's index on the heap. Otherwise it is a mapped file
    // with holes, and a store into one on a full disk raises SIGBUS.
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE").map_err(unreadable)?;
    let version = number(&connection, "user_version").map_err(unreadable)?;
    match version {
        2 | VERSION => check(&connection)?,
        // SQLite takes an empty file for a new database.
        0 if was_used(data_dir) => return Err(damaged("it is empty or was missing")),
        0 => {}
        _ => {
            let path = path.display();
            let advice = if version > VERSION { "; upgrade Sandbank" } else { "" };
            let message = format!(
                "{path} has schema version {version}, and this release knows only 2 to {VERSION}{advice}"
            );
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
    }
    // A commit does not wait for the disk. With secure_delete, the keys of a mount that is gone do
    // not stay in free pages.
    let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                    PRAGMA secure_delete = FAST; PRAGMA foreign_keys = ON";
    connection.execute_batch(settings).map_err(failure)?;
    if version != VERSION {
        let tables = match version {
            0 => format!("{SCHEMA} {LOG_SCHEMA}"),
            _ => format!("ALTER TABLE log RENAME TO old_log; {LOG_SCHEMA} {LOG_FROM_VERSION_2}"),
        };
        let create = format!("BEGIN; {tables} PRAGMA user_version = {VERSION}; COMMIT");
        connection.execute_batch(&create).map_err(failure)?;
        File::open(data_dir.join(LOG_FILE)).and_then(|log| log.sync_data()).during(LOG_FILE)?;
    }
    // A read opens the log, if the file was in another mode until now.
    number(&connection, "user_version").map_err(failure)?;
    Ok(connection)
}

fn was_used(data_dir: &Path) -> bool {
    let has_entries =
        |name| fs::read_dir(data_dir.join(name)).is_ok_and(|mut all| all.next().is_some());
    has_entries("sandboxes") || has_entries("volumes")
}

/// SQLite reports some damage, such as an unknown format in the header, as a general error.
fn unreadable(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(rusqlite::ErrorCode::Unknown) => damaged(error),
        _ => failure(error),
    }
}

fn check(connection: &Connection) -> Result<()> {
    let verdict =
        connection.pragma_query_value(None, "integrity_check", |row| row.get::<_, String>(0));
    match verdict.map_err(damaged)? {
        verdict if verdict == "ok" => {}
        verdict => return Err(damaged(verdict)),
    }
    let columns = match number(connection, "user_version").map_err(damaged)? {
        VERSION => {
            "SELECT log.sandbox, at, key, step, number, entry, changes, log_tips.sandbox, snapshot
                    FROM log, steps, log_tips"
        }
        _ => "SELECT sandbox, number, key, entry FROM log",
    };
    connection.prepare(columns).map_err(damaged)?;
    Table::Sandboxes.rows(connection).and(Table::Volumes.rows(connection)).map(drop)
}

/// SQLite reuses its free pages, write-ahead log and cache, but gives them back only when asked.
pub fn shrink(connection: &Connection) -> rusqlite::Result<()> {
    let vacuumed = vacuum_if_mostly_free(connection);
    let emptied = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    connection.execute_batch("PRAGMA shrink_memory").and(vacuumed).and(emptied)
}

/// Rewrites the file and empties its write-ahead log, so that neither holds a deleted row.
pub fn scrub(connection: &Connection) -> rusqlite::Result<()> {
    vacuum(connection)?;
    connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
}

fn vacuum_if_mostly_free(connection: &Connection) -> rusqlite::Result<()> {
    let free = number(connection, "freelist_count")?;
    let used = number(connection, "page_count")?.saturating_sub(free);
    if free <= used || used > MAX_VACUUMED_BYTES / number(connection, "page_size")? {
        return Ok(());
    }
    vacuum(connection)
}

fn vacuum(connection: &Connection) -> rusqlite::Result<()> {
    // The copy holds buckets' keys, which must not reach the machine's temporary folder.
    connection.execute_batch("PRAGMA temp_store = MEMORY; VACUUM")
}

fn number(connection: &Connection, pragma: &str) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, pragma, |row| row.get(0))
}

pub fn failure(error: rusqlite::Error) -> Error {
    use rusqlite::ErrorCode as Sqlite;
    let code = match error.sqlite_error_code() {
        Some(Sqlite::DiskFull) => ErrorCode::NoSpace,
        Some(Sqlite::ReadOnly) => ErrorCode::ReadOnly,
        Some(Sqlite::DatabaseCorrupt | Sqlite::NotADatabase) => ErrorCode::Corrupt,
        Some(Sqlite::CannotOpen | Sqlite::SystemIoFailure) => ErrorCode::Unavailable,
        _ => ErrorCode::Internal,
    };
    Error::new(code, format!("{FILE}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shrinking_gives_back_the_room_of_a_deleted_sandbox_and_keeps_the_rest() {
        let folder = tempfile::tempdir().unwrap();
        let size = || -> u64 {
            let files = fs::read_dir(folder.path()).unwrap();
            files.map(|file| file.unwrap().metadata().unwrap().len()).sum()
        };
        let database = open(folder.path()).unwrap();
        let add = |id: &str, entry: &str| {
            let row = Row { id: id.into(), record: "{}".into(), flag: false };
            Table::Sandboxes.put(&database, &row).unwrap();
            execute(&database, "INSERT INTO steps VALUES (NULL, ?1, x'')", [entry]).unwrap();
            let link = (id, database.last_insert_rowid());
            execute(&database, "INSERT INTO log VALUES (?1, 1, ?1, ?2)", link).unwrap();
        };
        add("kept", "an entry");
        shrink(&database).unwrap();
        let before = size();
        add("gone", &"x".repeat(2 << 20));
        Table::Sandboxes.remove(&database, "gone").unwrap();
        shrink(&database).unwrap();
        assert_eq!(size(), before);

        drop(database);
        let entry =
            open(folder.path()).unwrap().query_one("SELECT entry FROM steps", [], |row| row.get(0));
        assert_eq!(entry, Ok("an entry".to_owned()));
    }
}
