//! Keeps changed hard links whole when the overlay's index has lost its meaning.
//!
//! The index finds a changed file by the handle of the lower one. After the data folder is copied,
//! or a layer is built again, the mount moves its entries to a folder beside the sandbox's `/`. Each
//! is then linked over the names that would otherwise show the old bytes.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{
    AtFlags, OFlags, Timespec, Timestamps, UTIME_OMIT, fstat, futimens, linkat, renameat, statat,
    syncfs,
};
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{names, open_folder};

use super::known::KnownFiles;
use super::scan::Scanner;
use super::upper::Upper;
use super::{Files, Overlay, links};
use crate::apply::remove_if_there;
use crate::link_tag::{tag_for, tag_of};
use crate::place::{FOLDER, Place};
use crate::{Body, Exclusions, FileData, Stop, View};

/// The jail uses this name too.
const OLD_INDEX_NAME: &[u8] = b"old-index";
const NEW_LINK_NAME: &[u8] = b"link";

impl Overlay {
    /// Whether [`rejoin`] has anything to do.
    pub fn has_old_index(&self) -> bool {
        statat(&self.upper, OLD_INDEX_NAME, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    /// Whether [`settle`] has anything to do.
    pub fn relies_on_index(&self) -> Result<bool> {
        Ok(!links::indexed_with_names_left(self)?.is_empty())
    }
}

fn scan(files: &Files, base: &View, stop: Stop) -> Result<Upper> {
    let (exclusions, known) = (&Exclusions::default(), &KnownFiles::default());
    Scanner { files, base, exclusions, known, stop, examined: 0.into() }.all(None)
}

/// Puts every name of a changed file in the upper folder, so that a copy of that needs no index.
pub fn settle(files: &Files, base: &View, stop: Stop) -> Result<()> {
    let Files::Overlay(overlay) = files else { return Ok(()) };
    links::copy_up_other_names(overlay, base, &scan(files, base, stop)?, stop).map(drop)
}

/// Gives the new paths of those entries whose names could not be told. It can be repeated.
pub fn rejoin(files: &Files, base: &View, stop: Stop) -> Result<Vec<RawPath>> {
    let (old_index, root) = (open_folder(files.as_shown(), OLD_INDEX_NAME)?, files.open_root()?);
    remove_if_there(old_index.as_fd(), NEW_LINK_NAME)?;
    let (upper, top, inherited) = (scan(files, base, stop)?, Place::top(root), base.links()?);
    let by_tag: HashMap<_, _> = (inherited.iter())
        .flat_map(|group| group.iter().map(move |path| (tag_for(path), group)))
        .collect();
    let (mut by_inode, mut unplaced) = (None, Vec::new());
    for name in names(old_index.as_fd())? {
        let entry = statat(&old_index, &*name, AtFlags::SYMLINK_NOFOLLOW).typed()?;
        let group = match tag_of(old_index.as_fd(), &name)? {
            Some(tag) => by_tag.get(&tag).copied(),
            // An image's files have no tags, so only a name that is in the upper folder can tell.
            None => match &mut by_inode {
                Some(known) => known,
                unknown => unknown.insert(groups_by_shown_inode(&top, base, stop)?),
            }
            .get(&entry.st_ino),
        };
        for path in group.into_iter().flatten().filter_map(|lower| upper.where_is(lower)) {
            link_over(old_index.as_fd(), &name, &top, &path).during(&path)?;
        }
        if group.is_none() && entry.st_nlink == 1 {
            let found = format!("recovered-{}", &blake3::hash(&name).to_hex()[..8]);
            renameat(&old_index, &*name, top.open(FOLDER).typed()?, &found).typed()?;
            unplaced.push(RawPath::from("/").join(found));
        }
    }
    syncfs(&old_index).typed()?;
    remove_if_there(files.as_shown(), OLD_INDEX_NAME)?;
    Ok(unplaced)
}

/// Each set of lower names that are one file, by the inode that any of those paths shows now.
fn groups_by_shown_inode(
    top: &Place,
    base: &View,
    stop: Stop,
) -> Result<HashMap<u64, Vec<RawPath>>> {
    let mut in_image: HashMap<u64, Vec<RawPath>> = HashMap::new();
    for path in base.image.linked_paths(stop)?.iter() {
        if let Some(Body::File(FileData::Image { shared_inode: Some(inode), .. })) =
            base.lookup(path)?.map(|node| node.body)
        {
            in_image.entry(inode).or_default().push(path.clone());
        }
    }
    let shown = |path| fstat(top.at(path).ok()?.open(OFlags::PATH).ok()?).ok();
    let groups: Vec<_> = in_image.into_values().chain(base.links()?.iter().cloned()).collect();
    let inodes = groups.iter().flat_map(|group| {
        group.iter().filter_map(shown).map(|found| (found.st_ino, group.clone()))
    });
    Ok(inodes.collect())
}

fn link_over(from: BorrowedFd, name: &[u8], top: &Place, path: &RawPath) -> Result<()> {
    let mut names = path.names();
    let last = names.next_back().unwrap_or_default();
    let above = names.fold(RawPath::from("/"), |above, name| above.join(name));
    let folder = top.at(&above)?.open(FOLDER).typed()?;
    let before = fstat(&folder).typed()?;
    linkat(from, name, from, NEW_LINK_NAME, AtFlags::empty()).typed()?;
    renameat(from, NEW_LINK_NAME, &folder, last).typed()?;
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: before.st_mtime, tv_nsec: before.st_mtime_nsec as _ },
    };
    futimens(&folder, &times).typed()
}
