//! The cache of read-only layers from which sandboxes start.
//!
//! A layer holds the difference between two snapshots, and lies over the layers of the first. So a
//! fork costs what changed since the last one. What a layer shows never changes, and it stays while a
//! sandbox or another layer stands on it.

mod sealing;
mod unused;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use sandbank_api::{Context, ErrorCode, Result, now_ms, random_hex};
use sandbank_folder::{open_folder, remove_tree};
use sandbank_store::Snapshot;

use crate::apply::{Donors, Plan, Purpose, build};
use crate::capture::ROOT_NAME;
use crate::layer_record::{Layer, RECORD_FILE, RECORD_VERSION, Unflushed};
use crate::{Scope, Stop, View, check_stop};

/// Each layer slows the look-up of a missing name, so a stack is flattened past this.
const MAX_DEPTH: usize = 24;
/// How far back a snapshot's parents are searched for one that has a layer.
const MAX_ANCESTORS: usize = 32;
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Layers {
    folder: PathBuf,
    max_bytes: u64,
    state: Mutex<State>,
    unflushed: Unflushed,
    built: Condvar,
}

#[derive(Default)]
struct State {
    layers: HashMap<String, Layer>,
    /// How many stacks hold each layer.
    pins: HashMap<String, usize>,
    building: HashSet<String>,
}

/// Layers that stay for as long as this does.
pub struct Stack {
    /// The top one first.
    pub names: Vec<String>,
    cache: Arc<Layers>,
}

impl Layers {
    /// Layers that are not in use are removed, oldest first, while all together pass `max_bytes`.
    pub fn open(folder: &Path, max_bytes: u64) -> Result<Arc<Self>> {
        let mut state = State::default();
        let unflushed = Unflushed::beside(folder)?;
        let lost_cache = unflushed.lost_cache()?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let mut layer = Layer::read(&entry.path())?;
            if layer.take_if(|layer| lost_cache.is_some() && layer.cache == lost_cache).is_some() {
                Layer::disown(&entry.path())?;
            }
            state.layers.extend(entry.file_name().into_string().ok().zip(layer));
        }
        let is_grounded = |layers: &HashMap<String, Layer>, layer: &Layer| {
            layer.below.as_ref().is_none_or(|below| layers.contains_key(below))
        };
        for _ in 0..MAX_DEPTH {
            let known = state.layers.clone();
            state.layers.retain(|_, layer| is_grounded(&known, layer));
            if state.layers.len() == known.len() {
                break;
            }
        }
        if lost_cache.is_some() {
            unflushed.flush()?;
        }
        Ok(Arc::new(Self {
            folder: folder.to_owned(),
            max_bytes,
            unflushed,
            state: Mutex::new(state),
            built: Condvar::new(),
        }))
    }

    /// The snapshots that have a layer, the last used first.
    pub fn cached(&self, most: usize) -> Vec<String> {
        let state = self.state.lock();
        let mut layers: Vec<_> = state.layers.values().collect();
        layers.sort_by_key(|layer| std::cmp::Reverse(layer.used_at_ms));
        layers.into_iter().take(most).map(|layer| layer.snapshot.clone()).collect()
    }

    /// Whether all of these layers can be trusted. If not, the stack is to be built again.
    pub fn has_all(&self, names: &[String]) -> bool {
        let state = self.state.lock();
        // A layer that was built again has its old name, and may lie over others.
        let is_in_place = |(index, name): (usize, &String)| {
            state.layers.get(name).is_some_and(|layer| layer.below.as_ref() == names.get(index + 1))
        };
        names.iter().enumerate().all(is_in_place)
    }

    /// Puts the layers on the disk. Call it when no more are being built.
    pub fn flush(&self) -> Result<()> {
        self.unflushed.flush()
    }

    pub fn pin(self: &Arc<Self>, names: Vec<String>) -> Stack {
        self.state.lock().pin(self, names)
    }

    /// Removes what a crash left, and the layers over images that are gone. Call it once, after
    /// pinning the stacks of all sandboxes.
    pub fn clear_up(&self, is_current: impl Fn(&str) -> bool) -> Result<()> {
        let mut state = self.state.lock();
        let State { layers, pins, .. } = &mut *state;
        layers.retain(|name, layer| is_current(&layer.image) || pins.contains_key(name));
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if !layers.contains_key(&name) && !pins.contains_key(&name) {
                self.remove(&name)?;
            }
        }
        drop(state);
        self.trim()
    }

    /// The layers that show `snapshot` over `image`, built if need be. `bare` is the view of that
    /// image, and `relative` a snapshot that is likely to be close and to have layers.
    pub fn stack_for(
        self: &Arc<Self>,
        snapshot: &Snapshot,
        (image, bare): (&str, &View),
        relative: Option<&Snapshot>,
        stop: Stop,
    ) -> Result<Stack> {
        let mut state = self.state.lock();
        while state.building.contains(&state.name_for(snapshot, image)) {
            check_stop(stop)?;
            self.built.wait_for(&mut state, STOP_CHECK_INTERVAL);
        }
        let name = state.name_for(snapshot, image);
        if let Some(stack) = state.stack(self, &name) {
            return Ok(stack);
        }
        state.building.insert(name.clone());
        drop(state);

        let footing = self.footing(snapshot, (image, bare), relative);
        let build = |footing| self.build(&name, snapshot, (image, bare), footing, stop);
        let built = match build(footing.as_ref()) {
            // The other snapshot's trees may have been collected meanwhile.
            Err(error) if footing.is_some() && error.code == ErrorCode::Corrupt => build(None),
            built => built,
        };
        let mut state = self.state.lock();
        state.building.remove(&name);
        self.built.notify_all();
        let layer = built?;
        let below = footing
            .iter()
            .filter(|_| layer.below.is_some())
            .flat_map(|(stack, _)| stack.names.clone());
        let stack = state.pin(self, [name.clone()].into_iter().chain(below).collect());
        state.layers.insert(name, layer);
        drop(state);
        self.trim()?;
        Ok(stack)
    }

    /// The stack to build on, and the snapshot that it shows.
    fn footing(
        self: &Arc<Self>,
        snapshot: &Snapshot,
        (image, bare): (&str, &View),
        relative: Option<&Snapshot>,
    ) -> Option<(Stack, Snapshot)> {
        let fetch = |id: &String| bare.store.snapshot(id).ok();
        let cached = |snapshot: Snapshot| {
            let mut state = self.state.lock();
            let name = state.name_for(&snapshot, image);
            Some((state.stack(self, &name)?, snapshot))
        };
        let sibling = {
            let state = self.state.lock();
            let siblings = state
                .layers
                .values()
                .filter(|layer| layer.sandbox.is_some() && layer.sandbox == snapshot.info.sandbox);
            siblings.max_by_key(|layer| layer.used_at_ms).map(|layer| layer.snapshot.clone())
        };
        let mut parent = snapshot.info.parent.clone();
        let ancestors = std::iter::from_fn(|| {
            let ancestor = fetch(&parent.take()?)?;
            parent = ancestor.info.parent.clone();
            Some(ancestor)
        });
        let near = sibling
            .iter()
            .filter_map(fetch)
            .chain(ancestors.take(MAX_ANCESTORS))
            .chain(relative.cloned());
        let (stack, shown) = near.into_iter().find_map(cached)?;
        if stack.names.len() < MAX_DEPTH {
            return Some((stack, shown));
        }
        // Flattening copies all that is above the layer kept, so keep one that outweighs it.
        let records: Vec<_> = stack
            .names
            .iter()
            .filter_map(|name| self.state.lock().layers.get(name).cloned())
            .collect();
        let outweighs = |index: &usize| {
            records[*index].bytes >= records[..*index].iter().map(|layer| layer.bytes).sum()
        };
        let kept =
            (MAX_DEPTH / 3..records.len()).filter(outweighs).chain(records.len().checked_sub(1));
        kept.filter_map(|index| fetch(&records[index].snapshot)).find_map(cached)
    }

    fn build(
        &self,
        name: &str,
        snapshot: &Snapshot,
        (image, bare): (&str, &View),
        footing: Option<&(Stack, Snapshot)>,
        stop: Stop,
    ) -> Result<Layer> {
        let old = bare.with_root(footing.map(|(_, shown)| shown.root.clone()));
        let new = bare.with_root(Some(snapshot.root.clone()));
        let plan = Plan::new(&old, &new, &mut Scope::default(), stop)?;
        let top_of = |name| open_folder(File::open(self.folder.join(name))?.as_fd(), ROOT_NAME);
        let donors =
            Donors::new(footing.iter().flat_map(|(stack, _)| &stack.names).flat_map(top_of));
        let below = footing.and_then(|(stack, _)| stack.names.first().cloned());
        self.add(name, snapshot, image, below, |root| {
            fs::create_dir(root)?;
            build(&plan, (&new, &donors), File::open(root)?.into(), Purpose::Layer, stop)
        })
    }

    /// `make` makes the layer's `/` at the path that it is given, and says how much disk that took.
    fn add(
        &self,
        name: &str,
        snapshot: &Snapshot,
        image: &str,
        below: Option<String>,
        make: impl FnOnce(&Path) -> Result<u64>,
    ) -> Result<Layer> {
        self.unflushed.mark()?;
        let unfinished = format!("new-{}", random_hex(8));
        let folder = self.folder.join(&unfinished);
        let fill = || {
            fs::create_dir_all(&folder)?;
            let layer = Layer {
                version: RECORD_VERSION,
                below,
                image: image.to_owned(),
                snapshot: snapshot.info.id.clone(),
                sandbox: snapshot.info.sandbox.clone(),
                bytes: make(&folder.join(String::from_utf8_lossy(ROOT_NAME).as_ref()))?,
                used_at_ms: now_ms(),
                cache: Some(self.unflushed.cache.clone()),
                is_partial: false,
            };
            layer.write(&folder)?;
            fs::rename(&folder, self.folder.join(name))?;
            Ok(layer)
        };
        fill().inspect_err(|_| drop(self.remove(&unfinished)))
    }

    /// Brings the cache within its bound, as far as layers in use allow.
    pub fn trim(&self) -> Result<()> {
        self.evict(|bytes, _| bytes > self.max_bytes)
    }

    /// Removes every layer that is not in use.
    pub fn empty(&self) -> Result<()> {
        self.evict(|_, _| true)
    }

    /// Removes the layers that nothing stands on and that `goes` picks, the least recently used
    /// first. It is given the size of all layers, and the name of one.
    fn evict(&self, goes: impl Fn(u64, &str) -> bool) -> Result<()> {
        loop {
            let mut state = self.state.lock();
            let bytes: u64 = state.layers.values().map(|layer| layer.bytes).sum();
            let carrying: HashSet<_> =
                state.layers.values().filter_map(|layer| layer.below.as_ref()).collect();
            let free = state
                .layers
                .iter()
                .filter(|(name, _)| !state.pins.contains_key(*name) && !carrying.contains(name))
                .filter(|(name, _)| goes(bytes, name));
            let Some(oldest) =
                free.min_by_key(|(_, layer)| layer.used_at_ms).map(|(name, _)| name.clone())
            else {
                return Ok(());
            };
            // Without its record first, so that half a layer can never pass for a whole one.
            fs::remove_file(self.folder.join(&oldest).join(RECORD_FILE))?;
            state.layers.remove(&oldest);
            let doomed = format!("old-{}", random_hex(8));
            fs::rename(self.folder.join(oldest), self.folder.join(&doomed))?;
            drop(state);
            self.remove(&doomed)?;
        }
    }

    fn remove(&self, name: &str) -> Result<()> {
        remove_tree(File::open(&self.folder)?.as_fd(), name.as_bytes())
            .during("cannot remove a layer")
    }
}

impl State {
    fn pin(&mut self, cache: &Arc<Layers>, names: Vec<String>) -> Stack {
        names.iter().for_each(|name| *self.pins.entry(name.clone()).or_default() += 1);
        Stack { names, cache: Arc::clone(cache) }
    }

    /// The name of the layer that shows `snapshot`, or would. A partial one shows none.
    fn name_for(&self, snapshot: &Snapshot, image: &str) -> String {
        let mut name = name_of(snapshot, image);
        while self.layers.get(&name).is_some_and(|layer| layer.is_partial) {
            name = short_hash(&name);
        }
        name
    }

    fn names_from(&self, top: &str) -> Option<Vec<String>> {
        let (mut names, mut next) = (Vec::new(), Some(top.to_owned()));
        while let Some(name) = next.filter(|_| names.len() <= MAX_DEPTH) {
            next = self.layers.get(&name)?.below.clone();
            names.push(name);
        }
        Some(names)
    }

    fn stack(&mut self, cache: &Arc<Layers>, top: &str) -> Option<Stack> {
        let names = self.names_from(top)?;
        self.layers.get_mut(top)?.used_at_ms = now_ms();
        Some(self.pin(cache, names))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        for name in &self.names {
            if state.pins.get_mut(name).is_some_and(|pins| std::mem::replace(pins, *pins - 1) == 1)
            {
                state.pins.remove(name);
            }
        }
    }
}

/// Snapshots with the same files share their layer.
fn name_of(snapshot: &Snapshot, image: &str) -> String {
    let root = &snapshot.root;
    let identity = format!("{image} {} {} {:?}", root.tree, root.links, root.meta);
    short_hash(&identity)
}

fn short_hash(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..32].to_owned()
}
