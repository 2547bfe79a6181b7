//! One SQLite file: its schema, and rows that are checked as they are read.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;
use sandbank_api::{Context, Error, ErrorCode, Result};

pub const FILE: &str = "state.db";
/// A vacuum copies all that is in use, while every sandbox waits.
const MAX_VACUUMED_BYTES: u32 = 16 << 20;

/// Each takes the schema from the version of its index to the next. Never change a released one.
const MIGRATIONS: [&str; 2] = [FIRST_SCHEMA, SECOND_SCHEMA];

const FIRST_SCHEMA: &str = "
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        deleted INTEGER NOT NULL DEFAULT 0
    ) STRICT;
    CREATE TABLE log (
        sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        number INTEGER NOT NULL,
        key TEXT NOT NULL UNIQUE,
        entry TEXT NOT NULL,
        PRIMARY KEY (sandbox, number)
    ) STRICT;
";

/// Records may now hold a lifetime, which the first release would ignore and so delete the sandbox.
const SECOND_SCHEMA: &str = "
    CREATE TABLE volumes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        whole INTEGER NOT NULL DEFAULT 0,
        sum TEXT
    ) STRICT;
    ALTER TABLE sandboxes ADD COLUMN sum TEXT;
";

#[derive(Clone, Copy)]
pub enum Table {
    /// Its flag says that the deletion was begun.
    Sandboxes,
    /// Its flag says that the volume is whole.
    Volumes,
}

#[derive(PartialEq)]
pub struct Row {
    pub id: String,
    pub record: String,
    pub flag: bool,
}

impl Table {
    pub const ALL: [Self; 2] = [Self::Sandboxes, Self::Volumes];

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
            Ok((read, row.get::<_, Option<String>>(3)?))
        });
        // The first release wrote no sums.
        let check = |(row, sum): (Row, Option<String>)| match sum.is_none_or(|sum| sum == row.sum())
        {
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

pub fn execute(
    connection: &Connection,
    statement: &str,
    values: impl rusqlite::Params,
) -> Result<()> {
    let done = connection.prepare_cached(statement).and_then(|mut cached| cached.execute(values));
    done.map(drop).map_err(failure)
}

pub fn connect(path: &Path) -> Result<Connection> {
    // Made here so that it is private: it holds the sandboxes' environments and buckets' keys.
    File::options().append(true).create(true).mode(0o600).open(path).during(FILE)?;
    let mut connection = Connection::open(path).map_err(failure)?;
    let version = number(&connection, "user_version").map_err(failure)? as usize;
    let Some(pending) = MIGRATIONS.get(version..) else {
        let (path, newest) = (path.display(), MIGRATIONS.len());
        let message = format!(
            "{path} has schema version {version}, and this release knows only up to {newest}; \
             upgrade Sandbank"
        );
        return Err(Error::new(ErrorCode::Unsupported, message));
    };
    migrate(&mut connection, pending).map_err(failure)?;
    if version == 1 {
        let rows = Table::Sandboxes.rows(&connection)?;
        rows.iter().try_for_each(|row| Table::Sandboxes.put(&connection, row))?;
    }
    Ok(connection)
}

/// The rows of each of [`Table::ALL`], once the whole file has passed its checks.
pub fn checked_rows(connection: &Connection) -> Result<[Vec<Row>; 2]> {
    let verdict =
        connection.pragma_query_value(None, "integrity_check", |row| row.get::<_, String>(0));
    match verdict.map_err(damaged)? {
        verdict if verdict == "ok" => {}
        verdict => return Err(damaged(verdict)),
    }
    connection.prepare("SELECT sandbox, number, key, entry FROM log").map_err(damaged)?;
    Ok([Table::Sandboxes.rows(connection)?, Table::Volumes.rows(connection)?])
}

/// SQLite reuses its free pages, write-ahead log and cache, but gives them back only when asked.
pub fn shrink(connection: &Connection) -> rusqlite::Result<()> {
    // Every sandbox waits meanwhile, so give up at once if another program is using the file.
    let patience = number(connection, "busy_timeout")?;
    connection.busy_timeout(Duration::ZERO)?;
    let vacuumed = vacuum_if_mostly_free(connection);
    let emptied = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    connection.busy_timeout(Duration::from_millis(patience.into()))?;
    connection.execute_batch("PRAGMA shrink_memory").and(vacuumed).and(emptied)
}

fn vacuum_if_mostly_free(connection: &Connection) -> rusqlite::Result<()> {
    let free = number(connection, "freelist_count")?;
    let used = number(connection, "page_count")?.saturating_sub(free);
    if free <= used || used > MAX_VACUUMED_BYTES / number(connection, "page_size")? {
        return Ok(());
    }
    // The copy holds buckets' keys, which must not reach the machine's temporary folder.
    connection.execute_batch("PRAGMA temp_store = MEMORY; VACUUM")
}

fn number(connection: &Connection, pragma: &str) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, pragma, |row| row.get(0))
}

fn migrate(connection: &mut Connection, pending: &[&str]) -> rusqlite::Result<()> {
    // A commit survives a crash of the server without waiting for the disk, as live files do.
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    // So that the keys of a mount that is gone do not stay in free pages.
    connection.pragma_update(None, "secure_delete", "FAST")?;
    connection.pragma_update(None, "foreign_keys", "ON")?;
    if pending.is_empty() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    transaction.commit()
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
