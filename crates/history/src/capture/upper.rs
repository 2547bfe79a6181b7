//! A picture of an overlay's upper folder, with the lower folder that each of its folders lies over.
//!
//! It outlives its capture, and the next changes only the entries that differ.

use std::collections::{BTreeSet, HashMap, HashSet};

use sandbank_api::{RawPath, Result, TransferReport};
use sandbank_store::{Entry, Id, Kind, Meta};

use super::Files;
use super::folder::{FolderId, Inode, Item, LiesOver, Name, TOP, UpperFolder};
use super::unchanged::compare_with_image;
use crate::journal::Key;
use crate::{Exclusions, Node, Stop, View, check_stop};

#[derive(Default)]
pub struct Upper {
    pub folders: HashMap<FolderId, UpperFolder>,
    /// Those whose trees have yet to be stored. With a folder, all those above it are here.
    pub unstored: BTreeSet<FolderId>,
    pub last_id: FolderId,
    /// How many entries the folders have.
    pub name_count: usize,
    /// The stored table of hard links, while no link in the upper folder has changed.
    pub links: Option<Id>,
    /// Since `links` was stored. That may have hidden or moved the links of lower layers.
    pub names_have_changed: bool,
    /// The folders that have had a hard link.
    pub with_links: HashSet<FolderId>,
    with_skipped: HashSet<FolderId>,
    /// For each lower folder that shows through one of `folders`: which.
    by_lower_path: HashMap<RawPath, FolderId>,
    /// Where each watched inode is. A folder is in itself, with an empty name.
    homes: BTreeSet<(Key, FolderId, Name)>,
    /// Inodes that have lost a home.
    evicted: Vec<Inode>,
    /// Files that a journal led to, and that have not changed. They may be open for writing.
    pub opened: Vec<(FolderId, Name)>,
}

/// What a scan found of one folder.
pub enum Found {
    /// It takes the place of all that was known under its id.
    New(Box<UpperFolder>),
    /// The entries are those that may differ, in order.
    Changed { own: Option<(Inode, Meta)>, entries: Vec<(Name, Option<Item>)> },
}

impl Upper {
    pub fn homes_of(&self, key: Key) -> impl Iterator<Item = (FolderId, &Name)> {
        let from_first = self.homes.range((key, TOP, Name::default())..);
        from_first.take_while(move |home| home.0 == key).map(|(_, id, name)| (*id, name))
    }

    /// Adds the folders above `id` to `found`, and `id` itself.
    pub fn add_way_to(&self, mut id: FolderId, found: &mut BTreeSet<FolderId>) {
        while found.insert(id) {
            id = self.folders[&id].parent;
        }
    }

    /// The files that the folders' trees have yet to take in.
    pub fn changed_files(&self) -> impl Iterator<Item = (FolderId, &Name, &Inode)> {
        self.unstored.iter().flat_map(|id| {
            self.folders[id].changes().filter_map(|(name, item)| match item {
                Some(Item::File(inode)) => Some((*id, name, inode)),
                _ => None,
            })
        })
    }

    /// Takes in what a scan found.
    pub fn update(
        &mut self,
        found: Vec<(FolderId, Found)>,
        (files, base): (&Files, &View),
        exclusions: &Exclusions,
        stop: Stop,
    ) -> Result<()> {
        let mut unresolved: BTreeSet<_> = found.iter().map(|(id, _)| *id).collect();
        found.into_iter().for_each(|(id, found)| self.take_in(id, found));
        // Parents come first. More are added meanwhile: the lower folders that exclusions reach into.
        while let Some(id) = unresolved.pop_first() {
            check_stop(stop)?;
            if let Files::Plain(plain) = files {
                if let Some(lower) = self.find_lower(id, base)? {
                    let read_only = if id == TOP { &plain.read_only[..] } else { &[] };
                    for name in compare_with_image(self.folder_mut(id), &lower, base, read_only)? {
                        self.set(id, name.into(), Some(Item::Absent));
                    }
                }
            } else if self.folders[&id].tree.is_none() {
                self.find_lower(id, base)?;
            }
            unresolved.extend(self.exclude_from_lower(id, base, exclusions)?);
            let mut unstored = std::mem::take(&mut self.unstored);
            self.add_way_to(id, &mut unstored);
            self.unstored = unstored;
        }
        Ok(())
    }

    pub fn folder_mut(&mut self, id: FolderId) -> &mut UpperFolder {
        self.folders.get_mut(&id).expect("a folder stays for as long as its parent names it")
    }

    fn take_in(&mut self, id: FolderId, found: Found) {
        match found {
            Found::New(folder) => {
                self.remove(id);
                self.names_have_changed = true;
                self.homes.extend(folder.key().map(|key| (key, id, Name::default())));
                folder.entries.iter().for_each(|(name, item)| self.note_arrival(id, name, item));
                if folder.entries.values().any(|item| item.shared_inode().is_some()) {
                    self.links = None;
                }
                self.folders.insert(id, *folder);
            }
            Found::Changed { own, entries } => {
                if let Some((inode, meta)) = own {
                    let folder = self.folder_mut(id);
                    (folder.inode, folder.meta) = (Some(inode), meta);
                }
                entries.into_iter().for_each(|(name, item)| self.set(id, name, item));
            }
        }
    }

    fn set(&mut self, id: FolderId, name: Name, new: Option<Item>) {
        let old = self.folder_mut(id).entries.remove(&name);
        self.names_have_changed |= old.is_some() != new.is_some();
        if old.as_ref().and_then(Item::shared_inode) != new.as_ref().and_then(Item::shared_inode) {
            self.links = None;
        }
        if let Some(old) = old {
            self.note_departure(id, &name, &old);
            old.folder().into_iter().for_each(|id| self.remove(id));
        }
        new.iter().for_each(|new| self.note_arrival(id, &name, new));
        let folder = self.folder_mut(id);
        folder.entries.extend(new.map(|new| (name.clone(), new)));
        folder.changed.insert(name);
    }

    fn note_arrival(&mut self, id: FolderId, name: &Name, item: &Item) {
        self.name_count += 1;
        self.homes.extend(item.inode().and_then(|inode| Some((inode.key?, id, name.clone()))));
        self.with_links.extend(item.shared_inode().map(|_| id));
        self.with_skipped.extend(item.reason_to_skip().map(|_| id));
    }

    fn note_departure(&mut self, id: FolderId, name: &Name, item: &Item) {
        self.name_count -= 1;
        item.inode().into_iter().for_each(|inode| self.evict(id, name, *inode));
    }

    fn evict(&mut self, id: FolderId, name: &Name, inode: Inode) {
        if let Some(key) = inode.key {
            self.homes.remove(&(key, id, name.clone()));
        }
        self.evicted.push(inode);
    }

    /// Forgets a folder, with all that is in it.
    fn remove(&mut self, id: FolderId) {
        let mut gone = vec![id];
        while let Some(id) = gone.pop() {
            let Some(folder) = self.folders.remove(&id) else { continue };
            self.names_have_changed = true;
            self.unstored.remove(&id);
            self.with_skipped.remove(&id);
            if self.with_links.remove(&id) {
                self.links = None;
            }
            if let Some(path) = &folder.lower_path
                && self.by_lower_path.get(path) == Some(&id)
            {
                self.by_lower_path.remove(path);
            }
            folder.inode.into_iter().for_each(|inode| self.evict(id, &Name::default(), inode));
            for (name, item) in &folder.entries {
                self.note_departure(id, name, item);
                gone.extend(item.folder());
            }
        }
    }

    /// For when its trees are stored. Gives the inodes that have lost a home since the last call.
    pub fn finish_capture(&mut self) -> Vec<Inode> {
        for id in std::mem::take(&mut self.unstored) {
            self.folder_mut(id).changed.clear();
        }
        self.opened = Vec::new();
        std::mem::take(&mut self.evicted)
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
        let folder = &self.folders[&id];
        if exclusions.is_empty() || folder.lower.tree.is_none() {
            return Ok(Vec::new());
        }
        let (place, inherited) = (folder.place.clone(), base.stored(&folder.lower)?);
        let mut showing: Vec<&Entry> = match folder.tree {
            None => inherited.iter().map(|entry| &**entry).collect(),
            Some(_) => folder.changed.iter().filter_map(|name| inherited.find(name)).collect(),
        };
        showing.retain(|entry| !folder.has(&entry.name));
        let (above, first_id) = (place.path(), self.last_id + 1);
        for Entry { name, meta, kind } in showing {
            let (path, is_folder) = (above.join(name), matches!(kind, Kind::Folder { .. }));
            if let Some(reason) = exclusions.reason(&path, is_folder) {
                self.set(id, name[..].into(), Some(Item::LeftOut(reason)));
            } else if is_folder && exclusions.may_match_within(&path) {
                self.last_id += 1;
                let lower =
                    UpperFolder::untouched(id, name[..].into(), place.child(name), meta.clone());
                self.set(id, lower.name.clone(), Some(Item::LowerFolder(self.last_id)));
                self.folders.insert(self.last_id, lower);
            }
        }
        Ok((first_id..=self.last_id).collect())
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
        let mut skipped = Vec::new();
        for folder in self.with_skipped.iter().map(|id| &self.folders[id]) {
            skipped.extend(folder.entries.iter().filter_map(|(name, item)| {
                item.reason_to_skip().map(|reason| (folder.place.path().join(name), reason))
            }));
        }
        skipped.sort();
        let mut report = TransferReport::default();
        skipped.into_iter().for_each(|(path, reason)| report.skip(path, reason));
        report
    }
}
