//! The database, and a spare copy of its records from which it is rebuilt when it is damaged.
//!
//! The spare is written second, and removed if it misses a write. Both count their writes, since
//! SQLite takes a damaged log for the end of it, and an empty file for a new database.

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use sandbank_api::{ErrorCode, Result};

use super::database::{FILE, Row, Table, checked_rows, connect, damaged, execute, failure, shrink};

const SPARE: &str = "state-spare.db";
const DAMAGED: &str = "state-damaged.db";
const PARTS: [&str; 3] = ["", "-wal", "-shm"];

pub struct Copies {
    folder: PathBuf,
    main: Connection,
    spare: Option<Connection>,
    writes: i32,
}

/// In SQLite's header.
const COUNTER: &str = "application_id";

fn writes_of(connection: &Connection) -> i32 {
    connection.pragma_query_value(None, COUNTER, |row| row.get(0)).unwrap_or(0)
}

fn remove(folder: &Path, name: &str) {
    for part in PARTS {
        let _ = fs::remove_file(folder.join(format!("{name}{part}")));
    }
}

fn rename(folder: &Path, from: &str, to: &str) -> Result<()> {
    remove(folder, to);
    for part in PARTS.into_iter().rev() {
        let source = folder.join(format!("{from}{part}"));
        if source.exists() {
            fs::rename(source, folder.join(format!("{to}{part}")))?;
        }
    }
    Ok(())
}

/// Makes a closed database at `name`, which appears only once it is whole.
fn write_out(folder: &Path, name: &str, rows: &[Vec<Row>; 2], writes: i32) -> Result<()> {
    const NEXT: &str = "state-next.db";
    remove(folder, NEXT);
    let mut connection = connect(&folder.join(NEXT))?;
    let transaction = connection.transaction().map_err(failure)?;
    for (table, rows) in Table::ALL.into_iter().zip(rows) {
        rows.iter().try_for_each(|row| table.put(&transaction, row))?;
    }
    transaction.pragma_update(None, COUNTER, writes).map_err(failure)?;
    transaction.commit().map_err(failure)?;
    connection.close().map_err(|(_, error)| failure(error))?;
    rename(folder, NEXT, name)
}

fn open_checked(path: &Path) -> Result<(Connection, [Vec<Row>; 2])> {
    let connection = connect(path)?;
    checked_rows(&connection).map(|rows| (connection, rows))
}

/// Takes over as much of the logs as can still be read.
fn salvage_logs(folder: &Path, into: &Connection) -> rusqlite::Result<()> {
    let old = Connection::open(folder.join(DAMAGED))?;
    let (mut query, transaction) =
        (old.prepare("SELECT * FROM log")?, into.unchecked_transaction()?);
    let entries = query.query_map([], |row| <(String, i64, String, String)>::try_from(row))?;
    for entry in entries.map_while(Result::ok) {
        let _ = execute(&transaction, "INSERT INTO log VALUES (?1, ?2, ?3, ?4)", entry);
    }
    transaction.commit()
}

impl Copies {
    pub fn open(folder: &Path) -> Result<Self> {
        let (path, spare_path) = (folder.join(FILE), folder.join(SPARE));
        let spare = spare_path.exists().then(|| open_checked(&spare_path).ok()).flatten();
        let found = (path.exists() || spare.is_none()).then(|| open_checked(&path));
        let writes = spare.as_ref().map_or(0, |(spare, _)| writes_of(spare));
        let found = found.map(|found| match (found?, &spare) {
            ((main, rows), Some((_, kept)))
                if rows != *kept && writes.wrapping_sub(writes_of(&main)) > 0 =>
            {
                Err(damaged("it has lost writes"))
            }
            (sound, _) => Ok(sound),
        });
        let is_damage = |code| matches!(code, ErrorCode::Corrupt | ErrorCode::Internal);
        let (main, spare) = match (found, spare) {
            (Some(Ok((main, rows))), Some((spare, same))) if rows == same => (main, Some(spare)),
            (Some(Ok((main, _))), stale) => {
                drop(stale);
                remove(folder, SPARE);
                (main, None)
            }
            (Some(Err(error)), spare) if spare.is_none() || !is_damage(error.code) => {
                return Err(error);
            }
            (found, spare) => {
                let cause = found
                    .and_then(Result::err)
                    .map_or("it is missing".into(), |error| error.message);
                tracing::error!(
                    cause,
                    "rebuilding {FILE} from its spare; the old one is {DAMAGED}"
                );
                let (spare, rows) = spare.unzip();
                rename(folder, FILE, DAMAGED)?;
                write_out(folder, FILE, &rows.unwrap_or_default(), writes)?;
                let main = connect(&path)?;
                let _ = salvage_logs(folder, &main);
                (main, spare)
            }
        };
        let mut copies = Self { folder: folder.to_owned(), writes: writes_of(&main), main, spare };
        copies.replace_missing_spare();
        Ok(copies)
    }

    fn replace_missing_spare(&mut self) {
        let make = || {
            let rows = [Table::Sandboxes.rows(&self.main)?, Table::Volumes.rows(&self.main)?];
            write_out(&self.folder, SPARE, &rows, self.writes)?;
            connect(&self.folder.join(SPARE))
        };
        if self.spare.is_none() {
            self.spare = make().inspect_err(|_| remove(&self.folder, SPARE)).ok();
        }
    }

    pub fn shrink(&self) -> Result<()> {
        self.spare.iter().chain([&self.main]).try_for_each(shrink).map_err(failure)
    }

    /// If that meets damage, the database is rebuilt and `work` is tried again.
    pub fn on_main<T>(&mut self, work: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        match work(&self.main) {
            Err(error) if error.code == ErrorCode::Corrupt && self.spare.is_some() => {
                // The files are closed first. Meanwhile every statement fails, for want of tables.
                (self.main, self.spare) = (Connection::open_in_memory().map_err(failure)?, None);
                *self = Self::open(&self.folder)?;
                work(&self.main)
            }
            Err(_) if self.main.path().is_none_or(str::is_empty) => {
                *self = Self::open(&self.folder)?;
                work(&self.main)
            }
            outcome => outcome,
        }
    }

    /// With `is_durable`, the change is on the disk when this returns.
    pub fn on_both(
        &mut self,
        is_durable: bool,
        change: impl Fn(&Connection) -> Result<()>,
    ) -> Result<()> {
        let writes = self.writes.wrapping_add(1);
        let commit = |connection: &Connection| {
            let transaction = connection.unchecked_transaction().map_err(failure)?;
            change(&transaction)?;
            transaction.pragma_update(None, COUNTER, writes).map_err(failure)?;
            transaction.commit().map_err(failure)
        };
        let change = |connection: &Connection| {
            let set = |level| connection.pragma_update(None, "synchronous", level).map_err(failure);
            match is_durable {
                true => set("FULL").and_then(|()| commit(connection)).and(set("NORMAL")),
                false => commit(connection),
            }
        };
        self.on_main(change)?;
        self.writes = writes;
        if self.spare.take_if(|spare| change(spare).is_err()).is_some() {
            remove(&self.folder, SPARE);
        }
        self.replace_missing_spare();
        Ok(())
    }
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
        let row = |id: &str| Row { id: id.into(), record: "{}".into(), flag: false };
        let mut copies = Copies::open(folder.path()).unwrap();
        for id in ["gone", "kept"] {
            copies.on_both(false, |copy| Table::Sandboxes.put(copy, &row(id))).unwrap();
        }
        let log = |copies: &mut Copies, id: &str, entry: &str| {
            let insert = "INSERT INTO log VALUES (?1, 1, ?1, ?2)";
            copies.on_main(|main| execute(main, insert, [id, entry])).unwrap();
        };
        log(&mut copies, "kept", "an entry");
        copies.shrink().unwrap();
        let before = size();
        log(&mut copies, "gone", &"x".repeat(2 << 20));
        copies.on_both(false, |copy| Table::Sandboxes.remove(copy, "gone")).unwrap();
        copies.shrink().unwrap();
        assert_eq!(size(), before);

        drop(copies);
        let copies = Copies::open(folder.path()).unwrap();
        assert!(Table::Sandboxes.rows(&copies.main).unwrap() == [row("kept")]);
        let entry = copies.main.query_one("SELECT entry FROM log", [], |row| row.get(0));
        assert_eq!((entry, copies.writes), (Ok("an entry".to_owned()), 3));
    }
}
