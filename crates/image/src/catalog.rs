//! The images that a server has, and their names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::{Context, Error, ErrorCode, ImageInfo, Result};
use serde::{Deserialize, Serialize};

use crate::digest::is_hex;
use crate::name::Name;
use crate::stage::{
    LAYER_PREFIX, SCRATCH_PREFIX, Scratch, layer_name, read_image, read_record, write_record,
};
use crate::{Image, Owners, Registries, quoted};

const NAMES_FILE: &str = "names.json";
const SHORTEST_ID: usize = 12;

pub struct Images {
    pub(crate) folder: PathBuf,
    pub(crate) registries: Registries,
    pub(crate) owners: Owners,
    /// The configs of the images whose layers are being fetched.
    pub(crate) pulling: Mutex<BTreeSet<String>>,
    catalog: Mutex<Catalog>,
}

#[derive(Default)]
struct Catalog {
    /// By layer.
    images: BTreeMap<String, Arc<Image>>,
    names: Names,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Names {
    /// The layer that each name stands for.
    layers: BTreeMap<String, String>,
}

pub(crate) enum Arrival {
    Staged(Scratch),
    Present(Arc<Image>),
}

impl Images {
    /// Clears away what a crash left unfinished. Entries of `folder` that are not its own stay.
    pub fn open(folder: &Path, registries: Registries, owners: Owners) -> Result<Self> {
        let registries = registries.checked()?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.during(format_args!("cannot make {}", folder.display()))?;
        let mut catalog = Catalog::default();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(SCRATCH_PREFIX) {
                drop(Scratch(entry.path()));
            } else if name.strip_prefix(LAYER_PREFIX).is_some_and(is_hex) {
                catalog.images.insert(name, Arc::new(read_image(&entry.path())?));
            } else if name == NAMES_FILE {
                catalog.names = read_record(&entry.path())?;
            }
        }
        catalog.names.layers.retain(|_, layer| catalog.images.contains_key(layer));
        let (folder, catalog) = (folder.to_owned(), Mutex::new(catalog));
        Ok(Self { folder, registries, owners, pulling: Mutex::default(), catalog })
    }

    /// The newest first.
    pub fn list(&self) -> Vec<ImageInfo> {
        let catalog = self.catalog.lock();
        let mut list: Vec<_> = catalog.images.values().map(|image| catalog.info(image)).collect();
        list.sort_by_key(|info| std::cmp::Reverse(info.added_at_ms));
        list
    }

    pub fn info(&self, image: &Image) -> ImageInfo {
        self.catalog.lock().info(image)
    }

    /// Takes a name, a fingerprint, a layer, an id, or twelve or more digits from an id's start.
    pub fn find(&self, name_or_id: &str) -> Option<Arc<Image>> {
        self.catalog.lock().find(name_or_id).map(|(image, _)| Arc::clone(image))
    }

    /// Drops one of an image's several names, or else deletes it, if `before_deleting` agrees.
    pub fn remove(
        &self,
        name_or_id: &str,
        before_deleting: &dyn Fn(&Image) -> Result<()>,
    ) -> Result<()> {
        let shown = quoted(name_or_id);
        let busy = || Error::new(ErrorCode::Busy, format!("the image {shown} is in use"));
        let mut catalog = self.catalog.lock();
        let missing = || Error::new(ErrorCode::NotFound, format!("there is no image {shown}"));
        let (image, name) = catalog.find(name_or_id).ok_or_else(missing)?;
        let (image, its_names) = (Arc::clone(image), catalog.info(image).names);
        if let Some(name) = name.filter(|_| its_names.len() > 1) {
            return self.change_names(&mut catalog, |names| _ = names.remove(&name));
        }
        let is_held = || Arc::strong_count(&image) > 2;
        if is_held() {
            return Err(busy());
        }
        parking_lot::MutexGuard::unlocked(&mut catalog, || before_deleting(&image))?;
        if is_held() || catalog.info(&image).names != its_names {
            return Err(busy());
        }
        let doomed = Scratch::name_in(&self.folder);
        fs::rename(self.folder.join(&image.layer), &doomed.0)?;
        catalog.images.remove(&image.layer);
        catalog.names.layers.retain(|_, layer| *layer != image.layer);
        let saved = self.save_names(&catalog.names);
        drop(catalog);
        saved.map_err(|error| error.after_changing("the image is gone"))
    }

    /// Lists the images, and moves the names to them.
    pub(crate) fn add(&self, arrivals: &[(Arrival, Vec<Name>)]) -> Result<Vec<Arc<Image>>> {
        let mut catalog = self.catalog.lock();
        let mut added = Vec::new();
        for (arrival, _) in arrivals {
            added.push(match arrival {
                Arrival::Present(image) => Arc::clone(image),
                Arrival::Staged(staged) => {
                    let image = read_image(&staged.0)?;
                    if !catalog.images.contains_key(&image.layer) {
                        fs::rename(&staged.0, self.folder.join(&image.layer))?;
                        File::open(&self.folder)?.sync_all()?;
                    }
                    Arc::clone(catalog.images.entry(image.layer.clone()).or_insert(image.into()))
                }
            });
        }
        let named = self.change_names(&mut catalog, |layers| {
            for (image, (_, names)) in added.iter().zip(arrivals) {
                layers.extend(names.iter().map(|name| (name.to_string(), image.layer.clone())));
            }
        });
        named.map_err(|error| error.after_changing("the image is there, without its name"))?;
        Ok(added)
    }

    fn change_names(
        &self,
        catalog: &mut Catalog,
        change: impl FnOnce(&mut BTreeMap<String, String>),
    ) -> Result<()> {
        let mut names = catalog.names.clone();
        change(&mut names.layers);
        if names != catalog.names {
            self.save_names(&names)?;
            catalog.names = names;
        }
        Ok(())
    }

    fn save_names(&self, names: &Names) -> Result<()> {
        let file = Scratch::name_in(&self.folder);
        write_record(&file.0, names)?;
        fs::rename(&file.0, self.folder.join(NAMES_FILE))?;
        Ok(File::open(&self.folder)?.sync_all()?)
    }
}

impl Catalog {
    /// The image, and the name if it was found by one.
    fn find(&self, text: &str) -> Option<(&Arc<Image>, Option<String>)> {
        if let Ok(name) = Name::parse(text).map(|name| name.to_string())
            && let Some(layer) = self.names.layers.get(&name)
        {
            return Some((self.images.get(layer)?, Some(name)));
        }
        let start = layer_name(text.strip_prefix(LAYER_PREFIX).unwrap_or(text));
        let mut found = self.images.values().filter(|image| image.layer.starts_with(&start));
        let image = found.next().filter(|_| start.len() >= LAYER_PREFIX.len() + SHORTEST_ID)?;
        found.next().is_none().then_some((image, None))
    }

    fn info(&self, image: &Image) -> ImageInfo {
        let names = self.names.layers.iter().filter(|(_, layer)| **layer == image.layer);
        ImageInfo {
            id: image.id().into(),
            names: names.map(|(name, _)| name.clone()).collect(),
            platform: image.platform.clone(),
            size: image.size,
            added_at_ms: image.added_at_ms,
            settings: image.settings(),
        }
    }
}
