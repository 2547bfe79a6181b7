//! Makes a sandbox's upper folder the layer of the snapshot that it holds, with no copy.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{CWD, OFlags, renameat};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, Result};
use sandbank_folder::open_folder;
use sandbank_store::Snapshot;

use super::{Layers, MAX_DEPTH, Stack};
use crate::View;
use crate::capture::ROOT_NAME;
use crate::link_tag::tag;
use crate::place::Place;

impl Layers {
    /// Whether `snapshot` lacks a layer, and can have one over `below`.
    pub fn can_seal(&self, snapshot: &Snapshot, image: &str, below: &[String]) -> bool {
        let state = self.state.lock();
        let name = state.name_for(snapshot, image);
        below.len() < MAX_DEPTH
            && !state.layers.contains_key(&name)
            && !state.building.contains(&name)
    }

    /// Moves the files out of `upper`, which no overlay uses any more. Over `below` they must show
    /// `snapshot`, and take `bytes`. After a failure they may be gone; with `None` they are untouched.
    pub fn seal(
        self: &Arc<Self>,
        upper: &Path,
        (snapshot, bytes): (&Snapshot, u64),
        (image, bare): (&str, &View),
        below: &[String],
    ) -> Result<Option<Stack>> {
        let mut state = self.state.lock();
        let name = state.name_for(snapshot, image);
        if state.layers.contains_key(&name) || !state.building.insert(name.clone()) {
            return Ok(None);
        }
        drop(state);
        let made = self.add(&name, snapshot, image, below.first().cloned(), |root| {
            let upper = File::open(upper)?;
            let top = Place::top(open_folder(upper.as_fd(), ROOT_NAME)?);
            for group in bare.store.links(&snapshot.root.links)?.iter() {
                group.first().map_or(Ok(()), |path| tag_if_there(&top, path).during(path))?;
            }
            renameat(&upper, ROOT_NAME, CWD, root).typed().map(|()| bytes)
        });
        let mut state = self.state.lock();
        state.building.remove(&name);
        self.built.notify_all();
        state.layers.insert(name.clone(), made?);
        Ok(Some(state.pin(self, [&[name][..], below].concat())))
    }
}

/// The links that are not there are in a lower layer, and have their tags.
fn tag_if_there(top: &Place, path: &RawPath) -> Result<()> {
    let mut names = path.names();
    let name = names.next_back().unwrap_or_default();
    let above = top.at(&names.fold(RawPath::from("/"), |above, name| above.join(name)))?;
    match above.clone().shortened()?.child(name).open(OFlags::PATH) {
        Err(Errno::NOENT) => Ok(()),
        found => tag(found.and(above.open(OFlags::PATH)).typed()?.as_fd(), name, path),
    }
}
