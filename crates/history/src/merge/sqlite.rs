//! An SQLite database is merged whole with its journals. Beside another side's, it is corrupt.

use std::collections::{BTreeSet, HashSet};

use sandbank_api::{OnConflict, RawPath, Result};

use super::changes::{Change, Sides, are_alike};
use super::merger::Merger;
use crate::{Body, Node, check_stop};

const MAGIC: &[u8] = b"SQLite format 3\0";
/// The last is only an index, which readers write too.
const SUFFIXES: [&str; 4] = ["", "-wal", "-journal", "-shm"];

fn files_of(database: &RawPath) -> [RawPath; 4] {
    SUFFIXES.map(|suffix| RawPath::from(&[database.as_bytes(), suffix.as_bytes()].concat()[..]))
}

/// An empty journal is as good as none.
fn if_filled(node: &Option<Node>) -> Option<Node> {
    node.clone().filter(|node| !matches!(&node.body, Body::File(data) if data.size() == 0))
}

impl Merger<'_> {
    /// Rewrites `changes` so that all files of a database come from one side.
    pub fn keep_databases_whole(&mut self, changes: &mut Vec<Change>) -> Result<()> {
        let Sides { base, ours, theirs } = self.sides;
        let (mut settled, mut taken) = (HashSet::new(), Vec::new());
        for database in self.databases_with_journals(changes)? {
            let mut files = Vec::new();
            for path in files_of(&database) {
                settled.insert(path.clone());
                let [base, ours, theirs] = [base, ours, theirs].map(|view| view.lookup(&path));
                files.push(Change { path, base: base?, ours: ours?, theirs: theirs? });
            }
            let (mut is_untouched, mut differ) = (true, [false; 3]);
            for (number, it) in files.iter().enumerate() {
                is_untouched &= are_alike(ours, &it.base, &it.ours, self.stop)?;
                let pairs = [(&it.base, &it.ours), (&it.base, &it.theirs), (&it.ours, &it.theirs)];
                for (differs, (one, other)) in differ.iter_mut().zip(pairs) {
                    *differs |= number + 1 < SUFFIXES.len()
                        && !are_alike(ours, &if_filled(one), &if_filled(other), self.stop)?;
                }
            }
            let takes_theirs = match differ {
                [true, true, true] => {
                    !self.keeps_noise(&database, false)?
                        && (self.conflict(&database)
                            || (files[0].ours.is_none() && self.on_conflict == OnConflict::Markers))
                }
                [we_changed, they_changed, _] => is_untouched || (they_changed && !we_changed),
            };
            if takes_theirs {
                taken.extend(files.into_iter().map(|it| Change { base: it.ours.clone(), ..it }));
            }
        }
        changes.retain(|change| !settled.contains(&change.path));
        changes.extend(taken);
        Ok(())
    }

    /// One with no journal is like any other binary.
    fn databases_with_journals(&self, changes: &[Change]) -> Result<BTreeSet<RawPath>> {
        let (Sides { base, ours, theirs }, mut found) = (self.sides, BTreeSet::new());
        for Change { path, ours: our_file, .. } in changes {
            check_stop(self.stop)?;
            let stem = |suffix: &&str| path.as_bytes().strip_suffix(suffix.as_bytes());
            let has = |journal: &RawPath| matches!(ours.lookup(journal), Ok(Some(_)));
            let database = match SUFFIXES[1..].iter().find_map(stem) {
                Some(stem) => RawPath::from(stem),
                None if our_file.is_some() && files_of(path)[1..3].iter().any(has) => path.clone(),
                None => continue,
            };
            for view in [base, ours, theirs] {
                if view.starts_with(&view.lookup(&database)?, &[MAGIC])? {
                    found.insert(database);
                    break;
                }
            }
        }
        Ok(found)
    }
}
