//! Frees the layers whose snapshots are gone.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, mknodat, renameat, statat};
use rustix::io::Errno;
use sandbank_api::{Context, Result, random_hex};
use sandbank_folder::{names, open_folder, read_xattrs, remove_tree};
use sandbank_store::Snapshot;

use super::{Layers, State};
use crate::capture::{OPAQUE, ROOT_NAME};
use crate::layer_record::RECORD_FILE;

/// Each level holds a descriptor for every layer above.
const MAX_SCRUB_DEPTH: usize = 256;

impl Layers {
    /// Removes the layers that show none of `snapshots`, unless a sandbox or a layer stands on them.
    pub fn free_unused(&self, snapshots: &[Snapshot]) -> Result<()> {
        let shown = self.state.lock().showing(snapshots);
        self.evict(|_, name| !shown.contains(name))
    }

    /// From each layer that stays only because others lie over it, removes what all of those hide.
    ///
    /// No mount can look such an entry up, so it may go while the layer is mounted.
    pub fn remove_hidden(self: &std::sync::Arc<Self>, snapshots: &[Snapshot]) -> Result<()> {
        let mut state = self.state.lock();
        let mut tops = state.showing(snapshots);
        tops.extend(state.pinned_tops());
        // For each buried layer, the layers above it in each stack.
        let mut buried = HashMap::<String, Vec<Vec<String>>>::new();
        let mut all = Vec::new();
        for stack in tops.iter().filter_map(|top| state.names_from(top)) {
            for (index, name) in stack.iter().enumerate().filter(|(_, name)| !tops.contains(*name))
            {
                buried.entry(name.clone()).or_default().push(stack[..index].to_vec());
            }
            all.extend(stack);
        }
        let mut records = Vec::new();
        for (name, layer) in state.layers.iter_mut().filter(|(name, _)| buried.contains_key(*name))
        {
            layer.is_partial = true;
            records.push((name.clone(), layer.clone()));
        }
        // Whole stacks, so that none of them passes for a top.
        let _pinned = state.pin(self, all);
        drop(state);
        for (name, layer) in records {
            let folder = self.folder.join(&name);
            layer.write(&folder)?;
            File::open(folder.join(RECORD_FILE))?.sync_all()?;
            let root =
                |name: &String| open_folder(File::open(self.folder.join(name))?.as_fd(), ROOT_NAME);
            let scrub = || {
                let open_all =
                    |above: &Vec<String>| above.iter().map(root).collect::<io::Result<Vec<_>>>();
                let stacks: Vec<Vec<_>> =
                    buried[&name].iter().map(open_all).collect::<io::Result<_>>()?;
                scrub(root(&name)?.as_fd(), &stacks, File::open(&folder)?.as_fd(), 0)
            };
            scrub().during("cannot remove hidden files from a layer")?;
        }
        Ok(())
    }
}

impl State {
    fn showing(&self, snapshots: &[Snapshot]) -> HashSet<String> {
        let images: HashSet<_> = self.layers.values().map(|layer| &layer.image).collect();
        let names = images
            .into_iter()
            .flat_map(|image| snapshots.iter().map(move |one| self.name_for(one, image)));
        // A layer that is built later is no concern of this list.
        names.filter(|name| self.layers.contains_key(name)).collect()
    }

    /// The layers that some stack ends in: those with more pins than the layers just above have.
    fn pinned_tops(&self) -> Vec<String> {
        let mut own = self.pins.clone();
        for (name, pins) in &self.pins {
            let below = self.layers.get(name).and_then(|layer| layer.below.as_ref());
            if let Some(left) = below.and_then(|below| own.get_mut(below)) {
                *left = left.saturating_sub(*pins);
            }
        }
        own.into_iter().filter(|(_, pins)| *pins > 0).map(|(name, _)| name).collect()
    }
}

/// What the layers of one stack do to a name of a layer below them.
enum Cover {
    /// One has a file, a whiteout or an opaque folder there, which hides everything below.
    Whole,
    /// Their folders of that name, if any. A folder hides a file, and merges with a folder.
    Folders(Vec<OwnedFd>),
}

/// Only a sealed layer has such folders.
fn is_opaque(folder: BorrowedFd) -> io::Result<bool> {
    let xattrs = read_xattrs(folder)?;
    Ok(xattrs.iter().any(|(name, value)| name == OPAQUE && value == b"y"))
}

fn cover(above: &[OwnedFd], name: &[u8]) -> io::Result<Cover> {
    let mut folders = Vec::new();
    for layer in above {
        match open_folder(layer.as_fd(), name) {
            Ok(folder) if is_opaque(folder.as_fd())? => return Ok(Cover::Whole),
            Ok(folder) => folders.push(folder),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(Cover::Whole),
            Err(error) => return Err(error),
        }
    }
    Ok(Cover::Folders(folders))
}

/// `stacks` has, for each stack that shows `folder`, the same folder in its higher layers.
fn scrub(
    folder: BorrowedFd,
    stacks: &[Vec<OwnedFd>],
    scratch: BorrowedFd,
    depth: usize,
) -> io::Result<()> {
    if depth > MAX_SCRUB_DEPTH {
        return Err(Errno::NAMETOOLONG.into());
    }
    'names: for name in names(folder)? {
        let mut merging = Vec::new();
        for above in stacks {
            match cover(above, &name)? {
                Cover::Whole => {}
                Cover::Folders(folders) if folders.is_empty() => continue 'names,
                Cover::Folders(folders) => merging.push(folders),
            }
        }
        let mode = statat(folder, &name[..], AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
        if merging.is_empty() {
            remove_tree(folder, &name)?;
        } else if FileType::from_raw_mode(mode) == FileType::Directory {
            scrub(open_folder(folder, &name)?.as_fd(), &merging, scratch, depth + 1)?;
        } else {
            // The file keeps the folders above from merging with lower ones, and so will a whiteout.
            let whiteout = random_hex(8);
            mknodat(scratch, &whiteout, FileType::CharacterDevice, Mode::empty(), 0)?;
            renameat(scratch, &whiteout, folder, &name[..])?;
        }
    }
    Ok(())
}
