//! An image on disk, and the making of one.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use sandbank_api::{Context, Error, Result, TemplateSettings, now_ms, random_hex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::documents::{Config, own_platform, parse};
use crate::name::Name;
use crate::tree::Tree;
use crate::{Image, Owners, Stop, split_fingerprint, unsupported};

/// Covers the records, and the way in which a tree is unpacked and adapted.
const FORMAT: u32 = 1;
const RECORD_FILE: &str = "image.json";
pub const LAYER_PREFIX: &str = "oci-";
pub const SCRATCH_PREFIX: &str = "unfinished-";

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Serialize, Deserialize)]
struct Record {
    fingerprint: String,
    env: BTreeMap<String, String>,
    /// The first release kept none.
    settings: Option<TemplateSettings>,
    platform: String,
    size: u64,
    added_at_ms: u64,
}

pub fn read_record<T: DeserializeOwned>(path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Anything {}

    let shown = path.display().to_string();
    let bytes = fs::read(path).during(&shown)?;
    match parse::<Stored<Anything>>(&shown, &bytes)?.format {
        FORMAT => parse(&shown, &bytes),
        format => Err(unsupported(format!("{shown} has format {format}, from a newer Sandbank"))),
    }
}

pub fn write_record(path: &Path, content: impl Serialize) -> Result<()> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec(&Stored { format: FORMAT, content }).typed()?)?;
    Ok(file.sync_all()?)
}

pub fn read_image(folder: &Path) -> Result<Image> {
    let Record { fingerprint, env, settings, platform, size, added_at_ms } =
        read_record(&folder.join(RECORD_FILE))?;
    let (layer, settings) =
        (layer_name(&fingerprint), settings.map_or(OnceLock::new(), Into::into));
    Ok(Image { layer, fingerprint, env, settings, platform, size, added_at_ms })
}

/// Gives its settings to an image that was stored without them.
pub fn add_settings(parent: &Path, image: &Image, config: &Config) -> Result<()> {
    if image.has_settings() {
        return Ok(());
    }
    let (path, draft) = (parent.join(&image.layer).join(RECORD_FILE), Scratch::name_in(parent));
    write_record(
        &draft.0,
        Record { settings: Some(config.settings.clone()), ..read_record(&path)? },
    )?;
    fs::rename(&draft.0, path)?;
    image.settings.get_or_init(|| config.settings.clone());
    Ok(())
}

pub fn layer_name(fingerprint: &str) -> String {
    format!("{LAYER_PREFIX}{}", split_fingerprint(fingerprint).0.trim_start_matches("sha256:"))
}

/// A path that is removed on drop, or else when the server next starts.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn name_in(parent: &Path) -> Self {
        Self(parent.join(format!("{SCRATCH_PREFIX}{}", random_hex(8))))
    }

    pub fn folder_in(parent: &Path) -> Result<Self> {
        let scratch = Self::name_in(parent);
        DirBuilder::new().mode(0o700).create(&scratch.0)?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (Some(parent), Some(name)) = (self.0.parent(), self.0.file_name()) else { return };
        let removed = File::open(parent).and_then(|parent| {
            sandbank_folder::remove_own_tree(parent.as_fd(), name.as_encoded_bytes())
        });
        if let Some(error) = removed.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
            tracing::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}

/// Makes a whole image under a scratch name. `open_layer` is asked for each layer in turn.
pub fn stage(
    parent: &Path,
    owners: Owners,
    config: &Config,
    source: Option<&Name>,
    mut open_layer: impl FnMut(usize) -> Result<File>,
    stop: Stop,
) -> Result<Scratch> {
    let folder = Scratch::folder_in(parent)?;
    let mut tree = Tree::create(&folder.0.join("fs"), owners)?;
    for (index, diff_id) in config.diff_ids.iter().enumerate() {
        let applied = open_layer(index).and_then(|layer| tree.apply(layer, diff_id, stop));
        let (number, count) = (index + 1, config.diff_ids.len());
        applied.map_err(|error| error.during(format_args!("layer {number} of {count}")))?;
    }
    tree.adapt().map_err(|error| error.during("cannot make the image fit for a sandbox"))?;
    let id = &config.id;
    let record = Record {
        fingerprint: source.map_or(id.to_string(), |source| format!("{id} {source}")),
        env: config.env.clone(),
        settings: Some(config.settings.clone()),
        platform: own_platform(),
        size: tree.finish(stop)?,
        added_at_ms: now_ms(),
    };
    write_record(&folder.0.join(RECORD_FILE), record)?;
    // One flush of the filesystem is far quicker than one for each file.
    rustix::fs::syncfs(File::open(&folder.0)?).typed()?;
    if stop() { Err(Error::cancelled()) } else { Ok(folder) }
}
