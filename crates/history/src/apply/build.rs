//! Makes all that a plan puts, in a new folder that nobody else can reach.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, linkat, mkdirat, mknodat, openat, symlinkat};
use sandbank_api::{Context, Error, Result};
use sandbank_store::Extractor;

use super::donors::{Donors, MIN_CLONED_BYTES};
use super::plan::{Action, Plan, SharedInode};
use crate::link_tag::tag;
use crate::place::{FOLDER, Place};
use crate::{Body, FileData, Node, Stop, View, check_stop, parallel};

const PRIVATE: Mode = Mode::RWXU;
/// What one more inode and its last block cost, roughly.
pub const OVERHEAD_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It will lie over the old view in an overlay, so removals are marked in it.
    Layer,
    /// Its entries will be moved over the old view's.
    Staging,
}

struct Folder<'a> {
    parent: usize,
    depth: usize,
    name: &'a [u8],
    /// With none, its attributes do not matter.
    node: Option<&'a Node>,
}

#[derive(Clone, Copy)]
struct Leaf<'a> {
    /// Its index among the folders.
    folder: usize,
    name: &'a [u8],
    node: &'a Node,
}

/// Fills `top`, which stands for `/`, from `view`. Returns about how much disk that took.
pub fn build(
    plan: &Plan,
    (view, donors): (&View, &Donors),
    top: OwnedFd,
    purpose: Purpose,
    stop: Stop,
) -> Result<u64> {
    let (mut folders, mut removals) = (Vec::new(), Vec::new());
    let (mut leaves, mut links, mut first_names) = (Vec::new(), Vec::new(), HashMap::new());
    let mut way = Vec::<usize>::new();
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
                removals.push((folder, name));
                continue;
            }
            Action::Remove => continue,
        };
        way.push(folders.len());
        folders.push(Folder { parent: folder, depth: step.depth, name, node });
    }
    let places = make_folders(&folders, Place::top(top), stop)?;
    for (folder, name) in removals {
        check_stop(stop)?;
        let parent = places[folder].open(OFlags::PATH).typed()?;
        mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0).typed()?;
    }

    let stored = leaves.iter().filter_map(|leaf| match &leaf.node.body {
        Body::File(FileData::Stored(content)) => Some(content),
        _ => None,
    });
    view.store.prefetch(&stored.collect::<Vec<_>>(), stop)?;
    let open = |leaf: &Leaf| places[leaf.folder].open(OFlags::PATH).typed();
    let at = |leaf: &Leaf, error: Error| error.during(places[leaf.folder].child(leaf.name).path());
    let used = std::sync::atomic::AtomicU64::new(plan.steps.len() as u64 * OVERHEAD_BYTES);
    parallel::in_batches(&leaves, size_of_leaf, |batch| {
        let mut extractor = view.store.extractor();
        batch.chunk_by(|one, other| one.folder == other.folder).try_for_each(|neighbours| {
            let folder = open(&neighbours[0])?;
            neighbours.iter().try_for_each(|leaf| {
                let path = || places[leaf.folder].child(leaf.name).path();
                let clone = |file: &File| donors.clone_into(&path(), file);
                let bytes = make(view, (&mut extractor, &clone), folder.as_fd(), leaf, stop)
                    .map_err(|error| at(leaf, error))?;
                used.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed);
                Ok(())
            })
        })
    })?;
    for (first, link) in &links {
        let first = &leaves[*first];
        let linked = linkat(open(first)?, first.name, open(link)?, link.name, AtFlags::empty());
        linked.typed().map_err(|error| at(link, error))?;
        if purpose == Purpose::Layer {
            let path = places[link.folder].child(link.name).path();
            tag(open(link)?.as_fd(), link.name, &path).map_err(|error| at(link, error))?;
        }
    }
    // Last, since making an entry changes its folder's time and inherits its access list.
    let described =
        places.iter().zip(&folders).filter_map(|(place, folder)| Some((place, folder.node?)));
    parallel::in_batches(
        &described.collect::<Vec<_>>(),
        |_| 0,
        |batch| {
            batch.iter().try_for_each(|(place, node)| {
                check_stop(stop)?;
                let folder = place.open(FOLDER).typed()?;
                view.image.ids.apply(folder.as_fd(), &node.meta).during(place.path())
            })
        },
    )?;
    Ok(used.into_inner())
}

/// Makes all of one depth side by side. The first folder is `top` itself.
fn make_folders(folders: &[Folder], top: Place, stop: Stop) -> Result<Vec<Place>> {
    let mut places = vec![top; folders.len()];
    let mut order: Vec<usize> = (1..folders.len()).collect();
    order.sort_by_key(|index| folders[*index].depth);
    for level in order.chunk_by(|one, other| folders[*one].depth == folders[*other].depth) {
        let made = Mutex::new(Vec::new());
        parallel::in_batches(
            level,
            |_| 0,
            |batch| {
                for siblings in
                    batch.chunk_by(|one, other| folders[*one].parent == folders[*other].parent)
                {
                    let parent = &places[folders[siblings[0]].parent];
                    let handle = parent.open(OFlags::PATH).typed()?;
                    for &index in siblings {
                        check_stop(stop)?;
                        let name = folders[index].name;
                        mkdirat(&handle, name, PRIVATE).during(parent.path())?;
                        let place = parent.child(name).shortened()?;
                        made.lock().push((index, place));
                    }
                }
                Ok(())
            },
        )?;
        made.into_inner().into_iter().for_each(|(index, place)| places[index] = place);
    }
    Ok(places)
}

fn size_of_leaf(leaf: &Leaf) -> u64 {
    if let Body::File(data) = &leaf.node.body { data.size() } else { 0 }
}

/// Returns the bytes that it takes, holes aside.
fn make(
    view: &View,
    (extractor, clone): (&mut Extractor, &dyn Fn(&File)),
    folder: BorrowedFd,
    leaf: &Leaf,
    stop: Stop,
) -> Result<u64> {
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
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    // Most files need no later change of mode. Special bits wait until the owner is right.
    let mode =
        if meta.xattrs.is_empty() { Mode::from_raw_mode(meta.mode & 0o777) } else { PRIVATE };
    let mut file = File::from(openat(folder, name, flags, mode).typed()?);
    match data {
        FileData::Stored(content) if content.size() < MIN_CLONED_BYTES => {
            extractor.write_out(content, &file, stop)?;
        }
        FileData::Stored(content) => extractor.write_over(content, &file, || clone(&file), stop)?,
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
    let status = rustix::fs::fstat(&file).typed()?;
    ids.apply_to_new(file.as_fd(), status.st_mode, meta)?;
    Ok(data.size().min(status.st_blocks as u64 * 512))
}
