//! Sandboxes' logs in the database.
//!
//! A row of `steps` never changes, so a fork shares its parent's: it copies only the rows of `log`
//! that point to them. A step goes with the last row that points to it.

use rusqlite::{Connection, OptionalExtension, Params};
use sandbank_api::{Change, Result};
use sandbank_store::Snapshot;

use super::State;
use super::database::{execute, failure, json};
use crate::record::{Base, Position, Step};

const MAX_STEPS: u32 = 50_000;
/// Finding the steps past the limit costs a walk of the log, so only one write in this many does.
const TRIM_EVERY: u64 = 256;

/// SQLite's integers are signed.
fn time(at_ms: u64) -> i64 {
    i64::try_from(at_ms).unwrap_or(i64::MAX)
}

fn rows<T>(
    connection: &Connection,
    query: &str,
    values: impl Params,
    read: impl FnMut(&rusqlite::Row) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    let mut query = connection.prepare_cached(query).map_err(failure)?;
    let rows = query.query_map(values, read).map_err(failure)?;
    rows.collect::<Result<_, _>>().map_err(failure)
}

/// A step's entry, and apart from it its changes, which can be many and are often not wanted.
fn encode(mut step: Step) -> Result<(Position, String, Vec<u8>)> {
    let changes = match std::mem::take(&mut step.entry.changes) {
        changes if changes.is_empty() => Vec::new(),
        changes => zstd::bulk::compress(json(&changes)?.as_bytes(), 1)?,
    };
    Ok((step.position(), json(&step)?, changes))
}

fn decode(entry: &[u8], changes: &[u8]) -> std::io::Result<Step> {
    let mut step: Step = serde_json::from_slice(entry)?;
    if !changes.is_empty() {
        step.entry.changes = serde_json::from_slice::<Vec<Change>>(&zstd::decode_all(changes)?)?;
    }
    Ok(step)
}

impl State {
    /// Adds or replaces steps, and with them the snapshot that the log adds up to. A sandbox that
    /// is gone gets neither.
    pub fn save_steps(&self, id: &str, steps: Vec<Step>, tip: Option<Snapshot>) -> Result<()> {
        let steps = steps.into_iter().map(encode).collect::<Result<Vec<_>>>()?;
        let tip = tip.map(|tip| json(&Base::from(tip))).transpose()?;
        self.with(|connection| {
            let exists = "SELECT 1 FROM sandboxes WHERE id = ?1";
            if rows(connection, exists, [id], |_| Ok(()))?.is_empty() {
                return Ok(());
            }
            let transaction = connection.unchecked_transaction().map_err(failure)?;
            for ((at_ms, key), entry, changes) in &steps {
                execute(connection, "DELETE FROM log WHERE sandbox = ?1 AND key = ?2", (id, key))?;
                execute(connection, "INSERT INTO steps VALUES (NULL, ?1, ?2)", (entry, changes))?;
                let link = (id, time(*at_ms), key, connection.last_insert_rowid());
                execute(connection, "INSERT INTO log VALUES (?1, ?2, ?3, ?4)", link)?;
                if at_ms % TRIM_EVERY == 0 {
                    let trim = "DELETE FROM log WHERE sandbox = ?1 AND at <=
                        (SELECT at FROM log WHERE sandbox = ?1 ORDER BY at DESC LIMIT 1 OFFSET ?2)";
                    execute(connection, trim, (id, MAX_STEPS))?;
                }
            }
            if let Some(tip) = &tip {
                execute(connection, "INSERT OR REPLACE INTO log_tips VALUES (?1, ?2)", (id, tip))?;
            }
            transaction.commit().map_err(failure)
        })
    }

    /// Up to `count` places before `end`, newest first, each with its step unless that is damaged.
    pub fn steps_before(
        &self,
        id: &str,
        end: &Position,
        count: u32,
        with_changes: bool,
    ) -> Result<Vec<(Position, Option<Step>)>> {
        let query = "SELECT at, key, CAST(entry AS BLOB), iif(?5, changes, x'')
            FROM log JOIN steps ON step = number
            WHERE sandbox = ?1 AND (at, key) < (?2, ?3) ORDER BY at DESC, key DESC LIMIT ?4";
        let found: Vec<(i64, String, Vec<u8>, Vec<u8>)> = self.with(|connection| {
            let values = (id, time(end.0), &end.1, count, with_changes);
            rows(connection, query, values, |row| row.try_into())
        })?;
        let warn =
            |error: &_| tracing::error!(sandbox = id, %error, "a step of its log is damaged");
        let read = |(at_ms, key, entry, changes): (i64, _, Vec<u8>, Vec<u8>)| {
            ((at_ms.unsigned_abs(), key), decode(&entry, &changes).inspect_err(warn).ok())
        };
        Ok(found.into_iter().map(read).collect())
    }

    /// The latest commands since that time that did not end by themselves, newest first.
    pub fn interrupted_steps(&self, id: &str, since_ms: u64, count: usize) -> Result<Vec<Step>> {
        // Quotes in a user's text are escaped, so only keys can match.
        let query = r#"SELECT CAST(entry AS BLOB), changes FROM log JOIN steps ON step = number
            WHERE sandbox = ?1 AND at >= ?2
            AND (instr(entry, '"exit":null') OR instr(entry, '"interrupted":true'))
            ORDER BY at DESC LIMIT ?3"#;
        let found: Vec<(Vec<u8>, Vec<u8>)> = self.with(|connection| {
            rows(connection, query, (id, time(since_ms), count as i64), |row| row.try_into())
        })?;
        Ok(found.iter().filter_map(|(entry, changes)| decode(entry, changes).ok()).collect())
    }

    pub fn time_of_step(&self, id: &str, step: &str) -> Result<Option<u64>> {
        let query = "SELECT at FROM log WHERE sandbox = ?1 AND key = ?2";
        let found = self.with(|connection| {
            connection.query_row(query, [id, step], |row| row.get(0)).optional().map_err(failure)
        })?;
        Ok(found.map(i64::unsigned_abs))
    }

    /// Gives the sandbox `to` the steps that began in `from` up to that time.
    pub fn share_steps(&self, from: &str, to: &str, until_ms: u64) -> Result<()> {
        let copy =
            "INSERT INTO log SELECT ?2, at, key, step FROM log WHERE sandbox = ?1 AND at <= ?3";
        self.change(|connection| execute(connection, copy, (from, to, time(until_ms))))
    }

    /// The snapshot that a sandbox's log adds up to.
    pub fn log_tip(&self, id: &str) -> Result<Option<Snapshot>> {
        Ok(self.tips("SELECT snapshot FROM log_tips WHERE sandbox = ?1", &[id])?.pop())
    }

    fn tips(&self, query: &str, values: &[&str]) -> Result<Vec<Snapshot>> {
        let found: Vec<String> = self.with(|connection| {
            rows(connection, query, rusqlite::params_from_iter(values), |row| row.get(0))
        })?;
        let tips = found.iter().filter_map(|tip| serde_json::from_str::<Base>(tip).ok());
        Ok(tips.map(|tip| Snapshot::from(&tip)).collect())
    }

    /// The ids of those of all sandboxes. Without one, the next changes cannot be listed.
    pub fn log_tips(&self) -> Result<Vec<String>> {
        let tips = self.tips("SELECT snapshot FROM log_tips", &[])?;
        Ok(tips.into_iter().map(|tip| tip.info.id).collect())
    }
}
