//! The store of snapshots, and the layers and images that show them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result, SnapshotInfo};
use sandbank_history::{Files, Image, Journals, Layers, Overlay, Plain, View};
use sandbank_jail::{FIRST_HOST_ID, Jail, LAYERS, RootFolders, RootFs, make_private_folder};
use sandbank_store::{Label, Snapshot, Store, is_snapshot_id, no_such_snapshot};

use super::builds::{built_name, without_latest};
use super::images::BaseImage;
use super::scans::Scans;
use crate::machine::file_owners;
use crate::settings::Settings;
use crate::tenant::Viewer;

const MAX_NAME_BYTES: usize = 255;

pub struct HistoryStore {
    pub store: Store,
    pub layers: Arc<Layers>,
    /// `None` if the config turns them off.
    pub journals: Option<Journals>,
    pub scans: Mutex<Scans>,
    /// The store's fingerprint when it was last swept for room. Locked during a sweep.
    pub swept: Mutex<String>,
    /// By the name of the image's folder.
    images: Mutex<HashMap<String, OpenImage>>,
}

#[derive(Clone)]
pub struct OpenImage {
    /// The image with no snapshot over it.
    pub bare: View,
    pub fingerprint: String,
}

impl HistoryStore {
    pub fn open(settings: &Settings) -> Result<Self> {
        let [layers, cache, own_store] =
            [LAYERS, "store-cache", "store"].map(|name| settings.data_dir.join(name));
        make_private_folder(&layers)?;
        let store = match &settings.store {
            Some(url) => make_private_folder(&cache)
                .and_then(|()| Store::open(url, &settings.store_options.0, &cache)),
            None => make_private_folder(&own_store).and_then(|()| Store::open_folder(&own_store)),
        };
        let store = store.map_err(|error| error.during("cannot open the store"))?;
        // No other server writes to this one, so whatever is half written is from a crash.
        for leftover in std::fs::read_dir(own_store.join("tmp")).into_iter().flatten().flatten() {
            let _ = std::fs::remove_file(leftover.path());
        }
        Ok(Self {
            store,
            layers: Layers::open(&layers, settings.layer_cache_bytes)?,
            journals: settings.journal.then(|| Journals::new(&settings.data_dir)),
            scans: Mutex::default(),
            swept: Mutex::default(),
            images: Mutex::default(),
        })
    }

    pub fn image(&self, jail: &Jail, base_image: &BaseImage) -> Result<OpenImage> {
        let mut images = self.images.lock();
        if let Some(image) = images.get(base_image.layer()) {
            return Ok(image.clone());
        }
        let top = jail.open_image(base_image.layer())?;
        let fingerprint = match base_image {
            BaseImage::Host(layer) => jail.host_fingerprint(layer)?,
            BaseImage::Oci(image) => image.fingerprint.clone(),
        };
        let image = Image::new(top, FIRST_HOST_ID).with_owners(file_owners());
        let bare = View::new(self.store.clone(), Arc::new(image), None);
        Ok(images
            .entry(base_image.layer().to_owned())
            .or_insert(OpenImage { bare, fingerprint })
            .clone())
    }

    pub fn forget_image(&self, layer: &str) {
        self.images.lock().remove(layer);
    }

    /// The snapshot with this id, or the newest with this name.
    pub fn find(&self, viewer: &Viewer, id_or_name: &str) -> Result<Snapshot> {
        if is_snapshot_id(id_or_name) {
            let snapshot = self.store.snapshot(id_or_name)?;
            if !viewer.sees(&snapshot.info.tenant) {
                return Err(no_such_snapshot(id_or_name));
            } else if snapshot.info.has_expired() {
                let message = format!("the snapshot {id_or_name} has expired");
                return Err(Error::new(ErrorCode::NotFound, message));
            }
            return Ok(snapshot);
        }
        let short = without_latest(id_or_name);
        let named = |info: &SnapshotInfo| {
            (info.name.as_deref() == Some(id_or_name) || built_name(info) == Some(short))
                && viewer.is(&info.tenant)
                && !info.has_expired()
        };
        let labels = [Label::Name(short), Label::Name(&format!("{short}:latest"))];
        self.store.newest_snapshot(viewer.owner().as_deref(), &labels, named)?.ok_or_else(|| {
            Error::new(
                ErrorCode::NotFound,
                format!("there is no snapshot with the id or name {id_or_name:?}"),
            )
        })
    }
}

impl OpenImage {
    pub fn under(&self, snapshot: &Snapshot) -> View {
        self.bare.with_root(Some(snapshot.root.clone()))
    }
}

pub fn files_of(root: &RootFs) -> Result<Files> {
    Ok(match root.open_folders()? {
        RootFolders::Overlay { merged, upper, work } => {
            Files::Overlay(Overlay { merged, upper, work })
        }
        RootFolders::Plain { folder, read_only } => {
            let read_only = read_only.into_iter().map(OsString::into_encoded_bytes).collect();
            Files::Plain(Plain { folder, read_only })
        }
    })
}

pub fn has_unfinished_writes(root: &RootFs) -> Result<bool> {
    Ok(sandbank_guest::has_unfinished_writes(files_of(root)?.open_root()?.as_fd()))
}

pub fn check_name(name: Option<&str>) -> Result<()> {
    let fault = match name {
        Some(name) if name.is_empty() || name.len() > MAX_NAME_BYTES => "must have 1 to 255 bytes",
        Some(name) if name.contains(char::is_control) => "cannot hold a control character",
        Some(name) if is_snapshot_id(name) || name == "." || name == ".." => {
            "cannot look like an id, or be . or .."
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("a snapshot's name {fault}")))
}
