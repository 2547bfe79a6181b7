//! What the engine remembers across restarts, in SQLite.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use parking_lot::Mutex;
use rusqlite::Connection;
use sandbank_api::{Context, Error, ErrorCode, Grant, Limits, Result};
use serde::{Deserialize, Serialize};

const FILE: &str = "state.db";

/// Each takes the schema from the version of its index to the next. Never change a released one.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        deleted INTEGER NOT NULL DEFAULT 0
    ) STRICT;
"];

/// A sandbox as it is stored. A field added later needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub image: String,
    /// The generated layer that the sandbox's overlay stands on.
    pub host_layer: String,
    pub env: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    pub grants: Vec<Grant>,
    pub limits: Limits,
    pub created_at_ms: u64,
    pub expires_at_ms: Option<u64>,
}

pub struct State(Mutex<Connection>);

impl State {
    pub fn open(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join(FILE);
        // Made here so that it is private: it holds the sandboxes' environments.
        File::options().append(true).create(true).mode(0o600).open(&path).during(FILE)?;
        let mut connection = Connection::open(&path).map_err(failure)?;
        let version =
            connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
        let version = version.map_err(failure)? as usize;
        let Some(pending) = MIGRATIONS.get(version..) else {
            let (path, newest) = (path.display(), MIGRATIONS.len());
            let message = format!(
                "{path} has schema version {version}, and this release knows only up to {newest}; \
                 upgrade Sandbank"
            );
            return Err(Error::new(ErrorCode::Unsupported, message));
        };
        migrate(&mut connection, pending).map_err(failure)?;
        Ok(Self(Mutex::new(connection)))
    }

    /// Each sandbox, and whether its deletion was begun.
    pub fn sandboxes(&self) -> Result<Vec<(Record, bool)>> {
        let connection = self.0.lock();
        let rows = connection.prepare("SELECT id, record, deleted FROM sandboxes").and_then(
            |mut query| {
                let rows =
                    query.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
                rows.collect::<Result<Vec<(String, String, bool)>, _>>()
            },
        );
        (rows.map_err(failure)?.into_iter())
            .map(|(id, record, deleted)| {
                let record = serde_json::from_str(&record).map_err(|error| {
                    Error::new(ErrorCode::Corrupt, format!("{FILE}: sandbox {id}: {error}"))
                })?;
                Ok((record, deleted))
            })
            .collect()
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let json = serde_json::to_string(record).map_err(std::io::Error::from)?;
        self.execute(
            "INSERT INTO sandboxes (id, record) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
            [&record.id, &json],
        )
    }

    /// The row stays until the files are gone, so that a restart finishes the deletion.
    pub fn mark_deleted(&self, id: &str) -> Result<()> {
        self.execute("UPDATE sandboxes SET deleted = 1 WHERE id = ?1", [id])
    }

    pub fn forget(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM sandboxes WHERE id = ?1", [id])
    }

    fn execute(&self, statement: &str, parameters: impl rusqlite::Params) -> Result<()> {
        let connection = self.0.lock();
        let done =
            connection.prepare_cached(statement).and_then(|mut cached| cached.execute(parameters));
        done.map(drop).map_err(failure)
    }
}

fn migrate(connection: &mut Connection, pending: &[&str]) -> rusqlite::Result<()> {
    // A commit survives a crash of the server without waiting for the disk, as live files do.
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    if pending.is_empty() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    transaction.commit()
}

fn failure(error: rusqlite::Error) -> Error {
    use rusqlite::ErrorCode as Sqlite;
    let code = match error.sqlite_error_code() {
        Some(Sqlite::DiskFull) => ErrorCode::NoSpace,
        Some(Sqlite::ReadOnly) => ErrorCode::ReadOnly,
        Some(Sqlite::DatabaseCorrupt | Sqlite::NotADatabase) => ErrorCode::Corrupt,
        _ => ErrorCode::Internal,
    };
    Error::new(code, format!("{FILE}: {error}"))
}
