//! A picture of an overlay's upper folder, with the lower folder that each of its folders lies over.
//!
//! With a journal it outlives its capture, and the next replaces only the folders that were touched.

use std::collections::{BTreeSet, HashMap, HashSet};

use sandbank_api::{RawPath, Result, TransferReport};
use sandbank_store::{Id, Kind};

use super::Files;
use super::folder::{FolderId, Item, LiesOver, TOP, UpperFolder};
use super::unchanged::compare_with_image;
use crate::journal::Key;
use crate::{Exclusions, Node, Stop, View, check_stop};

#[derive(Default)]
pub struct Upper {
    pub folders: HashMap<FolderId, UpperFolder>,
    /// Those whose trees have yet to be stored. With a folder, all those above it are here.
    pub unstored: BTreeSet<FolderId>,
    pub last_id: FolderId,
    /// The stored table of hard links, while no link in the upper folder has changed.
    pub links: Option<Id>,
    /// Since `links` was stored. That may have hidden or moved the links of lower layers.
    pub names_have_changed: bool,
    pub with_links: HashSet<FolderId>,
    with_skipped: HashSet<FolderId>,
    /// For each lower folder that shows through one of `folders`: which.
    by_lower_path: HashMap<RawPath, FolderId>,
    /// Where each watched inode is.
    homes: BTreeSet<(Key, FolderId)>,
    /// Watched inodes that may have no home any more. A file's comes with its number.
    evicted: Vec<(Key, Option<u64>)>,
}

impl Upper {
    pub fn homes_of(&self, key: Key) -> impl Iterator<Item = FolderId> {
        self.homes.range((key, TOP)..=(key, FolderId::MAX)).map(|(_, id)| *id)
    }

    /// Adds the folders above `id` to `found`, and `id` itself.
    pub fn add_way_to(&self, mut id: FolderId, found: &mut BTreeSet<FolderId>) {
        while found.insert(id) {
            id = self.folders[&id].parent;
        }
    }

    /// The entries of the folders that have yet to be stored.
    pub fn unstored_entries(&self) -> impl Iterator<Item = (&UpperFolder, &Vec<u8>, &Item)> {
        let folders = self.unstored.iter().map(|id| &self.folders[id]);
        folders.flat_map(|folder| folder.entries.iter().map(move |(name, it)| (folder, name, it)))
    }

    /// Takes in what a scan found, in place of what was known of the same folders.
    pub fn update(
        &mut self,
        found: Vec<(FolderId, UpperFolder)>,
        (files, base): (&Files, &View),
        exclusions: &Exclusions,
        stop: Stop,
    ) -> Result<()> {
        let mut unresolved: BTreeSet<_> = found.iter().map(|(id, _)| *id).collect();
        found.into_iter().for_each(|(id, folder)| self.replace(id, folder));
        // Parents come first. More are added meanwhile: the lower folders that exclusions reach into.
        while let Some(id) = unresolved.pop_first() {
            check_stop(stop)?;
            if let (Some(lower), Files::Plain(plain)) = (self.find_lower(id, base)?, files) {
                let read_only = if id == TOP { &plain.read_only[..] } else { &[] };
                compare_with_image(self.folder_mut(id), &lower, base, read_only)?;
            }
            unresolved.extend(self.exclude_from_lower(id, base, exclusions)?);
            if !self.folders[&id].skipped.is_empty() {
                self.with_skipped.insert(id);
            }
            let mut unstored = std::mem::take(&mut self.unstored);
            self.add_way_to(id, &mut unstored);
            self.unstored = unstored;
        }
        Ok(())
    }

    pub fn folder_mut(&mut self, id: FolderId) -> &mut UpperFolder {
        self.folders.get_mut(&id).expect("a folder stays for as long as its parent names it")
    }

    fn replace(&mut self, id: FolderId, new: UpperFolder) {
        let old = self.take_out(id);
        if !old.iter().flat_map(UpperFolder::linked).eq(new.linked()) {
            self.links = None;
        }
        self.names_have_changed |= old.as_ref().is_none_or(|old| {
            let [before, now] = [old, &new].map(|it| it.entries.iter().map(|(name, _)| name));
            old.lies_over != new.lies_over || !before.eq(now)
        });
        let mut gone: Vec<_> = (old.iter().flat_map(|old| &old.entries))
            .filter_map(|(name, item)| {
                item.folder().filter(|id| new.get(name).and_then(Item::folder) != Some(*id))
            })
            .collect();
        while let Some(id) = gone.pop() {
            let Some(folder) = self.take_out(id) else { continue };
            self.unstored.remove(&id);
            self.names_have_changed = true;
            self.links = self.links.filter(|_| folder.linked().next().is_none());
            gone.extend(folder.entries.iter().filter_map(|(_, item)| item.folder()));
        }
        self.homes.extend(new.keys().map(|key| (key, id)));
        if new.linked().next().is_some() {
            self.with_links.insert(id);
        }
        self.folders.insert(id, new);
    }

    fn take_out(&mut self, id: FolderId) -> Option<UpperFolder> {
        let folder = self.folders.remove(&id)?;
        self.with_links.remove(&id);
        self.with_skipped.remove(&id);
        if let Some(path) = &folder.lower_path
            && self.by_lower_path.get(path) == Some(&id)
        {
            self.by_lower_path.remove(path);
        }
        let files = folder.inodes().filter_map(|inode| Some((inode.key?, Some(inode.number))));
        for (key, number) in files.chain(folder.key.map(|key| (key, None))) {
            self.homes.remove(&(key, id));
            self.evicted.push((key, number));
        }
        Some(folder)
    }

    /// The watched inodes that have left since the last call. A file's comes with its number.
    pub fn take_departed(&mut self) -> Vec<(Key, Option<u64>)> {
        let mut departed = std::mem::take(&mut self.evicted);
        departed.retain(|(key, _)| self.homes_of(*key).next().is_none());
        departed
    }

    /// Gives the lower folder, if there is one.
    fn find_lower(&mut self, id: FolderId, base: &View) -> Result<Option<Node>> {
        let folder = &self.folders[&id];
        let parent = &self.folders[&folder.parent];
        let (node, path) = match (&folder.lies_over, &parent.lower_path) {
            _ if id == TOP => (Some(base.root()?), "/".into()),
            (LiesOver::Name(name), Some(above)) => {
                (base.child(&parent.lower, name)?, above.join(name))
            }
            (LiesOver::Path(path), _) => (base.lookup(path)?, path.clone()),
            _ => return Ok(None),
        };
        if let Some(lower) = node.as_ref().and_then(Node::folder) {
            self.by_lower_path.insert(path.clone(), id);
            let folder = self.folder_mut(id);
            (folder.lower, folder.lower_path) = (lower.clone(), Some(path));
        }
        Ok(node.filter(|node| node.folder().is_some()))
    }

    /// What the sandbox started with is left out too, though the upper folder does not have it.
    /// Gives the folders that this adds.
    fn exclude_from_lower(
        &mut self,
        id: FolderId,
        base: &View,
        exclusions: &Exclusions,
    ) -> Result<Vec<FolderId>> {
        let mut last_id = self.last_id;
        let folder = self.folder_mut(id);
        if exclusions.is_empty() || folder.lower.tree.is_none() {
            return Ok(Vec::new());
        }
        let (path, mut added, mut below) = (folder.place.path(), Vec::new(), Vec::new());
        for entry in base.stored(&folder.lower)?.iter() {
            if folder.has(&entry.name) {
                continue;
            }
            let (name, is_folder) = (entry.name.clone(), matches!(entry.kind, Kind::Folder { .. }));
            let path = path.join(&name);
            if let Some(reason) = exclusions.reason(&path, is_folder) {
                folder.skipped.push((path, reason));
                added.push((name, Item::LeftOut));
            } else if is_folder && exclusions.may_match_within(&path) {
                last_id += 1;
                added.push((name.clone(), Item::LowerFolder(last_id)));
                let place = folder.place.child(&name);
                below.push((last_id, UpperFolder::untouched(id, name, place, entry.meta.clone())));
            }
        }
        folder.entries.extend(added);
        folder.entries.sort_by(|one, other| one.0.cmp(&other.0));
        let new_ids = (self.last_id + 1..=last_id).collect();
        self.last_id = last_id;
        self.folders.extend(below);
        Ok(new_ids)
    }

    /// Where a file of the lower layers shows now, unless the upper folder hides it.
    pub fn where_is(&self, lower: &RawPath) -> Option<RawPath> {
        let bytes = lower.as_bytes();
        let (slash, id) =
            (0..bytes.len()).rev().filter(|at| bytes[*at] == b'/').find_map(|slash| {
                Some((slash, self.by_lower_path.get(&RawPath::from(&bytes[..slash.max(1)]))?))
            })?;
        let (folder, rest) = (&self.folders[id], RawPath::from(&bytes[slash + 1..]));
        (!folder.has(rest.names().next()?)).then(|| folder.place.path().join(&rest))
    }

    /// What a snapshot leaves out.
    pub fn report(&self) -> TransferReport {
        let mut skipped: Vec<_> =
            self.with_skipped.iter().flat_map(|id| &self.folders[id].skipped).collect();
        skipped.sort();
        let mut report = TransferReport::default();
        skipped.into_iter().for_each(|(path, reason)| report.skip(path.clone(), *reason));
        report
    }
}
