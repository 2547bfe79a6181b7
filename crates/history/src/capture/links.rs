//! Hard links, which the upper folder alone does not show.
//!
//! When a file of a lower layer has several names and one is used to change it, the overlay keeps
//! the new content in its index, and every name shows it. Only the name used is in the upper folder.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    AtFlags, CWD, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, fstat, statat, utimensat,
};
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::{names, open_folder, proc_path};
use sandbank_store::{Id, Links, Writer};

use super::folder::Stamp;
use super::upper::Upper;
use super::{Overlay, ROOT_NAME};
use crate::attributes::xattrs_at;
use crate::place::Place;
use crate::{Exclusions, Stop, View, check_stop};

/// The overlay's count of a file's names, against the links of its upper inode. This value means
/// that all its names are in the upper folder: the one link more is the index's own.
const ALL_NAMES_COPIED: (&[u8], &[u8]) = (b"trusted.overlay.nlink", b"U-1");

/// Has the overlay put the other names of changed files in the upper folder, which changes nothing
/// that the sandbox sees. Says whether there were any.
pub fn copy_up_other_names(
    overlay: &Overlay,
    base: &View,
    upper: &Upper,
    stop: Stop,
) -> Result<bool> {
    let indexed = indexed_with_names_left(overlay)?;
    if indexed.is_empty() {
        return Ok(false);
    }
    let merged = Place::top(open_folder(overlay.merged.as_fd(), ROOT_NAME)?);
    let open =
        |path: &RawPath| -> Result<OwnedFd> { merged.at(path)?.open(OFlags::PATH).during(path) };
    let (mut stale, mut unexplained) = (Vec::new(), indexed.clone());
    let mut check = |lower: &RawPath, unexplained: &mut HashSet<Stamp>| {
        check_stop(stop)?;
        let Some(path) = upper.where_is(lower) else { return Ok(()) };
        // The host may have removed a file of the image since its names were listed.
        let Ok(handle) = open(&path) else { return Ok(()) };
        let stamp = Stamp::of(&fstat(handle).typed()?);
        if indexed.contains(&stamp) {
            unexplained.remove(&stamp);
            stale.push(path);
        }
        Ok::<_, sandbank_api::Error>(())
    };
    base.links()?.iter().flatten().try_for_each(|path| check(path, &mut unexplained))?;
    if !unexplained.is_empty() {
        base.image.linked_paths(stop)?.iter().try_for_each(|path| check(path, &mut unexplained))?;
    }
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let accessed = Timestamps { last_access: time(UTIME_NOW), last_modification: time(UTIME_OMIT) };
    for path in &stale {
        utimensat(CWD, proc_path(open(path)?.as_fd()), &accessed, AtFlags::empty()).during(path)?;
    }
    Ok(!stale.is_empty())
}

/// Whether any hard link of a lower layer has been changed or removed.
pub fn has_indexed(overlay: &Overlay) -> Result<bool> {
    match open_folder(overlay.work.as_fd(), b"index") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        index => Ok(names(index?.as_fd())?.iter().any(|name| is_index_entry(name))),
    }
}

/// An entry is named by a file handle in hex. The overlay keeps its scratch files there too.
fn is_index_entry(name: &[u8]) -> bool {
    name.iter().all(u8::is_ascii_hexdigit)
}

pub fn indexed_with_names_left(overlay: &Overlay) -> Result<HashSet<Stamp>> {
    let index = match open_folder(overlay.work.as_fd(), b"index") {
        // The kernel turned the index off, so a change splits the links and all is in the upper.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(HashSet::new()),
        index => index?,
    };
    let mut stamps = HashSet::new();
    for name in names(index.as_fd())?.into_iter().filter(|name| is_index_entry(name)) {
        let xattrs = xattrs_at(index.as_fd(), &name)?;
        if !xattrs.iter().any(|(name, value)| (&name[..], &value[..]) == ALL_NAMES_COPIED) {
            stamps.insert(Stamp::of(&statat(&index, &*name, AtFlags::SYMLINK_NOFOLLOW).typed()?));
        }
    }
    Ok(stamps)
}

/// Stores the table of links, unless the last one still holds.
pub fn table(
    base: &View,
    upper: &mut Upper,
    exclusions: &Exclusions,
    writer: &Writer,
) -> Result<Id> {
    if std::mem::take(&mut upper.names_have_changed) && !base.links()?.is_empty() {
        upper.links = None;
    }
    let table = match upper.links {
        Some(table) => table,
        None => writer.put_links(&groups(base, upper, exclusions)?)?,
    };
    Ok(*upper.links.insert(table))
}

/// The links within the upper folder, and those that the sandbox started with and still shows.
fn groups(base: &View, upper: &Upper, exclusions: &Exclusions) -> Result<Links> {
    let mut by_inode: HashMap<u64, Vec<RawPath>> = HashMap::new();
    for folder in upper.with_links.iter().map(|id| &upper.folders[id]) {
        for (name, item) in &folder.entries {
            let Some(inode) = item.shared_inode() else { continue };
            by_inode.entry(inode).or_default().push(folder.place.path().join(name));
        }
    }
    let inherited = base.links()?;
    let still_shown = inherited.iter().map(|group| {
        let paths = group.iter().filter_map(|path| upper.where_is(path));
        paths.filter(|path| !exclusions.covers(path)).collect::<Vec<_>>()
    });
    let mut groups: Links =
        by_inode.into_values().chain(still_shown).filter(|group| group.len() > 1).collect();
    groups.iter_mut().for_each(|group| group.sort());
    groups.sort();
    Ok(groups)
}
