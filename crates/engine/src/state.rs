//! What the engine remembers across restarts, in SQLite.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use parking_lot::Mutex;
use rusqlite::Connection;
use sandbank_api::{
    Context, Error, ErrorCode, Grant, Limits, LogEntry, RestoreSnapshot, Result, SandboxState,
    SnapshotInfo,
};
use sandbank_store::{Id, Meta, Root, Snapshot};
use serde::{Deserialize, Serialize};

use crate::buckets::StoredMount;
use crate::lifetime::Clock;
use crate::network::StoredNetwork;
use crate::notes::Notes;
use crate::volumes::{VolumeMounts, VolumeRecord};

const FILE: &str = "state.db";
const MAX_LOG_ENTRIES: u32 = 10_000;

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
        whole INTEGER NOT NULL DEFAULT 0
    ) STRICT;
";

/// A sandbox as it is stored. A field added later needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    #[serde(default)]
    pub name: Option<String>,
    pub state: SandboxState,
    pub image: String,
    /// The image's folder, on which the sandbox's overlay stands.
    pub image_layer: String,
    /// The snapshot that it started from, and the layers that show it, top first.
    pub base: Option<Base>,
    pub layers: Vec<String>,
    /// The parent of its next snapshot.
    pub head: Option<String>,
    /// A restore that has begun to change its files and not yet finished.
    pub restoring: Option<RestoreSnapshot>,
    pub warnings: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The image's `PATH`. It is kept out of `env`, where a `PATH` is taken as it stands.
    #[serde(default)]
    pub image_path: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub grants: Vec<Grant>,
    pub mounts: Vec<StoredMount>,
    #[serde(default)]
    pub volumes: VolumeMounts,
    pub network: StoredNetwork,
    pub limits: Limits,
    pub created_at_ms: u64,
    pub expires_at_ms: Option<u64>,
    #[serde(default)]
    pub clock: Clock,
    #[serde(default)]
    pub notes: Notes,
}

/// A snapshot in full, since its own record may be deleted while the sandbox lives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    pub info: SnapshotInfo,
    tree: [u8; 32],
    links: [u8; 32],
    mode: u32,
    uid: u32,
    gid: u32,
    modified_ns: i64,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl From<Snapshot> for Base {
    fn from(Snapshot { info, root: Root { meta, tree, links } }: Snapshot) -> Self {
        let Meta { mode, uid, gid, modified_ns, xattrs } = meta;
        Self { info, tree: tree.0, links: links.0, mode, uid, gid, modified_ns, xattrs }
    }
}

impl From<&Base> for Snapshot {
    fn from(base: &Base) -> Self {
        let Base { info, tree, links, mode, uid, gid, modified_ns, xattrs } = base.clone();
        let meta = Meta { mode, uid, gid, modified_ns, xattrs };
        Self { info, root: Root { meta, tree: Id(tree), links: Id(links) } }
    }
}

pub struct State(Mutex<Connection>);

impl State {
    pub fn open(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join(FILE);
        // Made here so that it is private: it holds the sandboxes' environments and buckets' keys.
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
        self.records("SELECT id, record, deleted FROM sandboxes")
    }

    /// Each volume, and whether it is whole: neither still being made nor being deleted.
    pub fn volumes(&self) -> Result<Vec<(VolumeRecord, bool)>> {
        self.records("SELECT id, record, whole FROM volumes")
    }

    fn records<T: serde::de::DeserializeOwned>(&self, query: &str) -> Result<Vec<(T, bool)>> {
        let connection = self.0.lock();
        let rows = connection.prepare(query).and_then(|mut query| {
            let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
            rows.collect::<Result<Vec<(String, String, bool)>, _>>()
        });
        (rows.map_err(failure)?.into_iter())
            .map(|(id, record, flag)| Ok((parse(&id, &record)?, flag)))
            .collect()
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.save_marked(record, false)
    }

    /// For a sandbox that a restart must clear away, unless it is saved again first.
    pub fn save_as_deleted(&self, record: &Record) -> Result<()> {
        self.save_marked(record, true)
    }

    fn save_marked(&self, record: &Record, deleted: bool) -> Result<()> {
        let json = serde_json::to_string(record).map_err(std::io::Error::from)?;
        self.execute(
            "INSERT INTO sandboxes VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET record = ?2, deleted = ?3",
            (&record.id, &json, deleted),
        )
    }

    /// The row stays until the files are gone, so that a restart finishes the deletion.
    pub fn mark_deleted(&self, id: &str) -> Result<()> {
        self.execute("UPDATE sandboxes SET deleted = 1 WHERE id = ?1", [id])
    }

    pub fn forget(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM sandboxes WHERE id = ?1", [id])
    }

    pub fn add_volume(&self, record: &VolumeRecord) -> Result<()> {
        let json = serde_json::to_string(record).map_err(std::io::Error::from)?;
        self.execute("INSERT INTO volumes (id, record) VALUES (?1, ?2)", [&record.id, &json])
    }

    /// Unlike other changes, this one is on the disk when it returns.
    pub fn mark_volume(&self, id: &str, is_whole: bool) -> Result<()> {
        let connection = self.0.lock();
        connection.pragma_update(None, "synchronous", "FULL").map_err(failure)?;
        let marked =
            connection.execute("UPDATE volumes SET whole = ?2 WHERE id = ?1", (id, is_whole));
        marked.and(connection.pragma_update(None, "synchronous", "NORMAL")).map_err(failure)
    }

    pub fn forget_volume(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM volumes WHERE id = ?1", [id])
    }

    /// An entry with the same `key` is replaced. A sandbox that is gone gets none.
    pub fn add_to_log(&self, id: &str, key: &str, entry: &LogEntry) -> Result<()> {
        let json = serde_json::to_string(entry).map_err(std::io::Error::from)?;
        self.execute(
            "INSERT INTO log SELECT id, (SELECT ifnull(max(number), 0) + 1 FROM log WHERE sandbox = ?1), ?2, ?3
             FROM sandboxes WHERE id = ?1 ON CONFLICT (key) DO UPDATE SET entry = ?3",
            [id, key, &json],
        )?;
        self.execute(
            "DELETE FROM log WHERE sandbox = ?1 AND number <= (SELECT max(number) FROM log WHERE sandbox = ?1) - ?2",
            (id, MAX_LOG_ENTRIES),
        )
    }

    pub fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        let connection = self.0.lock();
        let rows = connection
            .prepare_cached("SELECT entry FROM log WHERE sandbox = ?1 ORDER BY number")
            .and_then(|mut query| {
                query.query_map([id], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()
            });
        drop(connection);
        rows.map_err(failure)?.iter().map(|json| parse(id, json)).collect()
    }

    fn execute(&self, statement: &str, parameters: impl rusqlite::Params) -> Result<()> {
        let connection = self.0.lock();
        let done =
            connection.prepare_cached(statement).and_then(|mut cached| cached.execute(parameters));
        done.map(drop).map_err(failure)
    }
}

fn parse<T: serde::de::DeserializeOwned>(id: &str, json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        Error::new(ErrorCode::Corrupt, format!("{FILE}: the record of {id}: {error}"))
    })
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
