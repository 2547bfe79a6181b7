//! A three-way merge of trees: what they changed since the base is made in ours too.
//!
//! It starts from the diff of the base and theirs, and stores only the folders on the way to an
//! edit, so its cost follows what they changed. Our own changes are listed only to find a file
//! that we moved and they changed, or to date what they compiled.

mod changes;
mod draft;
mod git;
mod links;
mod merger;
mod outputs;
mod renames;
mod sqlite;
mod text;

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use sandbank_api::limits::MAX_MERGE_PATHS;
use sandbank_api::{Error, OnConflict, RawPath, Result};
use sandbank_store::{Root, Writer};

pub use changes::Sides;
pub(crate) use changes::differences;
pub(crate) use draft::{Draft, put_bytes};
use merger::Merger;

use crate::{Noise, Scope, Stop};

#[derive(Default)]
pub struct MergeOptions<'a> {
    /// Which of their changes to take.
    pub scope: Scope,
    pub on_conflict: OnConflict,
    /// Where both sides made git commits, their refs go under `refs/sandbank/NAME`.
    pub name: Option<&'a str>,
    /// The folder that is merged. What is above it makes nothing in it noise.
    pub top: Option<&'a RawPath>,
    /// What git ignores is merged, and can conflict, as source does.
    pub merges_ignored: bool,
}

/// All paths are absolute.
#[derive(Debug)]
pub struct Merged {
    pub root: Root,
    /// Those that `on_conflict` settled.
    pub conflicts: Vec<RawPath>,
    /// Noise that both sides changed, of which ours stayed.
    pub kept: Vec<RawPath>,
    /// The files of the git refs that it made.
    pub refs: Vec<RawPath>,
}

/// Puts the merged tree in `writer`, which must vouch for ours and theirs. It can be read once that
/// is committed. What differs from ours has the present time. A file for which `is_log` holds is
/// noise, whatever its name.
pub fn merge(
    sides: Sides,
    options: &MergeOptions,
    is_log: &dyn Fn(&RawPath) -> Result<bool>,
    writer: &Writer,
    stop: Stop,
) -> Result<Merged> {
    let MergeOptions { scope, on_conflict, name, top, merges_ignored } = options;
    let mut merger = Merger {
        sides,
        on_conflict: *on_conflict,
        merges_ignored: *merges_ignored,
        is_log,
        writer,
        stop,
        draft: Draft::new(sides.ours)?,
        noise: Noise::new(&[sides.ours, sides.theirs]).within(*top),
        conflicts: BTreeSet::new(),
        kept: BTreeSet::new(),
    };
    let mut changes = sides.their_changes(scope, stop)?;
    merger.backdate_outputs(&mut changes)?;
    merger.keep_databases_whole(&mut changes)?;
    let refs = merger.merge_repositories(&mut changes, scope, *name)?;
    merger.follow_renames(&mut changes, scope)?;
    merger.apply(changes)?;
    let links = merger.links(scope)?;
    if *on_conflict == OnConflict::Fail && !merger.conflicts.is_empty() {
        return Err(Error::conflict(merger.conflicts.into_iter().collect()));
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let (meta, tree) = merger.draft.store(Some(now.as_nanos() as i64), writer, stop)?;
    let [conflicts, kept] =
        [merger.conflicts, merger.kept].map(|it| it.into_iter().take(MAX_MERGE_PATHS).collect());
    Ok(Merged {
        root: Root { meta, tree, links: writer.put_links(&links)? },
        conflicts,
        kept,
        refs,
    })
}
