//! What the merged snapshot has at each changed path.

use std::collections::{HashMap, HashSet};

use sandbank_api::{Change, ChangeKind, FileInfo, FileKind, ListFolder, RawPath, Result, StatFile};
use sandbank_client::Snapshot;

use super::state::parent;
use super::tally::meets_every_path;
use crate::signals;

/// With this many changes in a folder, listing it is quicker than asking about each.
const CHANGES_WORTH_A_LISTING: usize = 8;

pub struct Side {
    snapshot: Snapshot,
    listed: HashMap<RawPath, FileInfo>,
}

impl Side {
    /// `changes` has each folder before its content.
    pub fn new(snapshot: Snapshot, changes: &[Change]) -> Result<Self> {
        let present = || changes.iter().filter(|change| change.kind != ChangeKind::Removed);
        let wanted: HashSet<_> = present().map(|change| &change.path).collect();
        let mut side = Self { snapshot, listed: HashMap::new() };
        let (mut counts, mut tree) = (HashMap::<_, usize>::new(), None::<&RawPath>);
        for Change { path, kind, file_kind, .. } in present() {
            if tree.is_some_and(|top| path.is_within(top)) {
                continue;
            }
            *counts.entry(parent(path)).or_default() += 1;
            // All that is in an added folder is a change too.
            if *file_kind == FileKind::Directory && *kind == ChangeKind::Added {
                side.list(path.clone(), u32::MAX, &wanted)?;
                tree = Some(path);
            }
        }
        for (folder, count) in counts {
            if count >= CHANGES_WORTH_A_LISTING {
                side.list([folder, b"/"].concat().into(), 1, &wanted)?;
            }
        }
        Ok(side)
    }

    fn list(&mut self, folder: RawPath, depth: u32, wanted: &HashSet<&RawPath>) -> Result<()> {
        let mut request = ListFolder::new(folder);
        request.depth = Some(depth);
        let entries = match self.snapshot.list(&request, &signals::control()) {
            // Each path is asked about instead, and refused by name if the fault is its own.
            Err(error) if !meets_every_path(&error) => return Ok(()),
            entries => entries?.into_iter().filter(|info| wanted.contains(&info.path)),
        };
        self.listed.extend(entries.map(|info| (info.path.clone(), info)));
        Ok(())
    }

    pub fn stat(&self, path: &RawPath) -> Result<FileInfo> {
        match self.listed.get(path) {
            Some(info) => Ok(info.clone()),
            None => self.snapshot.stat(&StatFile::new(path.clone()), &signals::control()),
        }
    }
}
