//! Makes all that a plan puts, in a new folder that nobody else can reach.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, linkat, mkdirat, mknodat, openat, symlinkat};
use sandbank_api::{Context, Error, Result};

use super::plan::{Action, Plan, SharedInode};
use crate::place::{FOLDER, Place};
use crate::{Body, FileData, Node, Stop, View, check_stop, parallel};

const PRIVATE: Mode = Mode::RWXU;
/// What one more inode and its last block cost, roughly.
const OVERHEAD_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It will lie over the old view in an overlay, so removals are marked in it.
    Layer,
    /// Its entries will be moved over the old view's.
    Staging,
}

#[derive(Clone, Copy)]
struct Leaf<'a> {
    /// Its index among the folders.
    folder: usize,
    name: &'a [u8],
    node: &'a Node,
}

/// Fills `top`, which stands for `/`, from `view`. Returns about how much disk that took.
pub fn build(plan: &Plan, view: &View, top: OwnedFd, purpose: Purpose, stop: Stop) -> Result<u64> {
    let mut folders: Vec<(Place, Option<&Node>)> = Vec::new();
    let (mut leaves, mut links, mut first_names) = (Vec::new(), Vec::new(), HashMap::new());
    let (top, mut way) = (Place::top(top), Vec::<usize>::new());
    for step in &plan.steps {
        check_stop(stop)?;
        way.truncate(step.depth);
        let (folder, name) = (way.last().copied().unwrap_or_default(), &*step.name);
        let node = match &step.action {
            Action::Enter(node) => node.as_ref(),
            Action::Put(node, _) if node.folder().is_some() => Some(node),
            Action::Put(node, shared) => {
                // A capture knows only the links that snapshots record, so a layer has no others.
                let shared = shared.filter(|shared| {
                    purpose == Purpose::Staging || matches!(shared, SharedInode::Stored(_))
                });
                match shared.map(|shared| first_names.entry(shared)) {
                    Some(Entry::Occupied(first)) => {
                        links.push((*first.get(), Leaf { folder, name, node }))
                    }
                    first => {
                        first.map(|first| first.or_insert(leaves.len()));
                        leaves.push(Leaf { folder, name, node });
                    }
                }
                continue;
            }
            Action::Remove if purpose == Purpose::Layer => {
                let parent = folders[folder].0.open(OFlags::PATH).typed()?;
                mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0).typed()?;
                continue;
            }
            Action::Remove => continue,
        };
        let place = match folders.get(folder) {
            Some((parent, _)) => {
                mkdirat(parent.open(OFlags::PATH).typed()?, name, PRIVATE).during(parent.path())?;
                parent.child(name).shortened()?
            }
            None => top.clone(),
        };
        way.push(folders.len());
        folders.push((place, node));
    }

    let stored = leaves.iter().filter_map(|leaf| match &leaf.node.body {
        Body::File(FileData::Stored(content)) => Some(content),
        _ => None,
    });
    view.store.prefetch(&stored.collect::<Vec<_>>(), stop)?;
    let open = |leaf: &Leaf| folders[leaf.folder].0.open(OFlags::PATH).typed();
    let at =
        |leaf: &Leaf, error: Error| error.during(folders[leaf.folder].0.child(leaf.name).path());
    let used = std::sync::atomic::AtomicU64::new(plan.steps.len() as u64 * OVERHEAD_BYTES);
    parallel::in_batches(&leaves, size_of_leaf, |batch| {
        batch.chunk_by(|one, other| one.folder == other.folder).try_for_each(|neighbours| {
            let folder = open(&neighbours[0])?;
            neighbours.iter().try_for_each(|leaf| {
                let bytes =
                    make(view, folder.as_fd(), leaf, stop).map_err(|error| at(leaf, error))?;
                used.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed);
                Ok(())
            })
        })
    })?;
    for (first, link) in &links {
        let first = &leaves[*first];
        let linked = linkat(open(first)?, first.name, open(link)?, link.name, AtFlags::empty());
        linked.typed().map_err(|error| at(link, error))?;
    }
    // Last, since making an entry changes its folder's time and inherits its access list.
    parallel::in_batches(
        &folders,
        |_| 0,
        |batch| {
            batch.iter().filter_map(|(place, node)| Some((place, (*node)?))).try_for_each(
                |(place, node)| {
                    view.image
                        .ids
                        .apply(place.open(FOLDER).typed()?.as_fd(), &node.meta)
                        .during(place.path())
                },
            )
        },
    )?;
    Ok(used.into_inner())
}

fn size_of_leaf(leaf: &Leaf) -> u64 {
    if let Body::File(data) = &leaf.node.body { data.size() } else { 0 }
}

/// Returns the bytes that it takes, holes aside.
fn make(view: &View, folder: BorrowedFd, leaf: &Leaf, stop: Stop) -> Result<u64> {
    const MAY_BE_MOSTLY_HOLES: u64 = 1024 * 1024;
    check_stop(stop)?;
    let (ids, Leaf { name, node: Node { meta, body }, .. }) = (view.image.ids, *leaf);
    let data = match body {
        Body::File(data) => data,
        Body::Symlink(target) => {
            symlinkat(&**target, folder, name).typed()?;
            return ids.apply_at(folder, name, meta, true).map(|()| 0);
        }
        _ => {
            mknodat(folder, name, FileType::Fifo, PRIVATE, 0).typed()?;
            return ids.apply_at(folder, name, meta, false).map(|()| 0);
        }
    };
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(folder, name, flags, PRIVATE).typed()?);
    match data {
        FileData::Stored(content) => view.store.write_out(content, &file, stop)?,
        FileData::Image { path, size, .. } => {
            let mut source = view.image.open_file(path)?;
            for range in view.data_ranges(data)? {
                source.seek(SeekFrom::Start(range.start))?;
                file.seek(SeekFrom::Start(range.start))?;
                io::copy(&mut (&source).take(range.end - range.start), &mut file)?;
            }
            file.set_len(*size)?;
        }
    }
    ids.apply(file.as_fd(), meta)?;
    match data.size() {
        size if size < MAY_BE_MOSTLY_HOLES => Ok(size),
        _ => Ok(rustix::fs::fstat(&file).typed()?.st_blocks as u64 * 512),
    }
}
