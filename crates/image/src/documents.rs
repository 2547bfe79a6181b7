//! Indexes, manifests and configs, in the OCI's form and in Docker's.

use std::collections::{BTreeMap, BTreeSet};

use sandbank_api::{Error, ErrorCode, RawPath, Result, TemplateSettings};
use sandbank_archive::stream::too_large;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::limits::{MAX_DOCUMENT_BYTES, MAX_IMAGE_BYTES, MAX_LAYERS, MAX_NESTED_INDEXES};
use crate::{corrupt, quoted, unsupported};

pub const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const CONFIG_TYPES: [&str; 3] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
];
/// These follow the account that a command runs as, which is not the image's.
const ACCOUNT_VARIABLES: [&str; 3] = ["HOME", "USER", "LOGNAME"];

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    #[serde(default, rename = "mediaType")]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

/// An index or a manifest.
#[derive(Deserialize)]
pub struct Listing {
    #[serde(rename = "schemaVersion")]
    schema: Option<u32>,
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub struct Manifest {
    pub digest: Digest,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub struct Config {
    pub id: Digest,
    pub env: BTreeMap<String, String>,
    /// Its variables are only the account's, which `env` lacks.
    pub settings: TemplateSettings,
    /// The digest of each layer once it is uncompressed.
    pub diff_ids: Vec<Digest>,
}

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| corrupt(format!("{what} is malformed: {}", quoted(&error.to_string()))))
}

pub fn document_too_large() -> Error {
    too_large("a manifest or config has too many bytes", MAX_DOCUMENT_BYTES)
}

pub fn own_platform() -> String {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    format!("linux/{architecture}")
}

impl Platform {
    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

fn other_platforms<'a>(platforms: impl Iterator<Item = &'a Platform>) -> Error {
    // Attestations are listed as images for the platform `unknown/unknown`.
    let names = platforms.filter(|platform| platform.os != "unknown").map(|platform| {
        let variant = platform.variant.iter().map(|variant| format!("/{variant}"));
        platform.name() + &variant.collect::<String>()
    });
    let names = Vec::from_iter(names.collect::<BTreeSet<_>>()).join(", ");
    let names = if names.is_empty() { "no platform".into() } else { quoted(&names) };
    unsupported(format!("the image is for {names}, and this server needs {}", own_platform()))
}

/// The entries of an index that can run here, the plainest processor first. There is at least one.
pub fn runnable(entries: &[Descriptor]) -> Result<Vec<&Descriptor>> {
    let fits = |platform: &Platform| platform.name() == own_platform();
    let known = || entries.iter().filter(|entry| entry.is_listing());
    let mut found: Vec<_> =
        known().filter(|entry| entry.platform.as_ref().is_none_or(fits)).collect();
    found.sort_by_key(|entry| {
        (entry.platform.is_none(), entry.platform.as_ref().map(|p| &p.variant))
    });
    if found.is_empty() {
        return Err(other_platforms(known().flat_map(|entry| &entry.platform)));
    }
    Ok(found)
}

impl Descriptor {
    /// An index may also list things of other types, which a reader has to pass over.
    fn is_listing(&self) -> bool {
        self.media_type.is_empty() || MANIFEST_TYPES.split(", ").any(|kind| kind == self.media_type)
    }

    pub fn check_size(&self, size: u64) -> Result<()> {
        let message = || format!("it has {size} bytes, not the {} that are listed", self.size);
        (size == self.size)
            .then_some(())
            .ok_or_else(|| Error::new(ErrorCode::SizeMismatch, message()))
    }

    /// Passes on a document that is the one described.
    pub fn checked(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let outcome = self.check_size(bytes.len() as u64).and_then(|()| self.digest.check(&bytes));
        outcome
            .map_err(|error| error.during(format_args!("the document {}", self.digest.short())))?;
        Ok(bytes)
    }
}

impl Manifest {
    /// Goes from an index or a manifest to the manifest for this machine.
    pub fn resolve(mut bytes: Vec<u8>, fetch: impl Fn(&Digest) -> Result<Vec<u8>>) -> Result<Self> {
        for _ in 0..=MAX_NESTED_INDEXES {
            match parse("the manifest", &bytes)? {
                Listing { schema: Some(1), .. } => {
                    return Err(unsupported("the manifest is of Docker's retired schema 1"));
                }
                Listing { manifests: Some(entries), config: None, .. } => {
                    let entry = runnable(&entries)?[0];
                    bytes = entry.checked(fetch(&entry.digest)?)?;
                }
                Listing { manifests: None, config: Some(config), layers, .. } => {
                    let layers = layers.unwrap_or_default();
                    return Self { digest: Digest::of(&bytes), config, layers }.usable();
                }
                _ => return Err(corrupt("the manifest must have either a config or manifests")),
            }
        }
        Err(too_large("the image has too many indexes inside one another", MAX_NESTED_INDEXES))
    }

    fn usable(self) -> Result<Self> {
        let kind = &self.config.media_type;
        if !kind.is_empty() && !CONFIG_TYPES.contains(&&**kind) {
            return Err(unsupported(format!("it is not an image, but {}", quoted(kind))));
        }
        if let Some(layer) = self.layers.iter().find(|layer| layer.media_type.contains("encrypted"))
        {
            return Err(unsupported(format!("the layer {} is encrypted", layer.digest.short())));
        }
        let bytes = self.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        if bytes > MAX_IMAGE_BYTES {
            return Err(too_large("the image has too many bytes", MAX_IMAGE_BYTES));
        }
        Ok(self)
    }
}

impl Config {
    pub fn parse(bytes: &[u8], layers: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            #[serde(flatten)]
            platform: Platform,
            config: Option<Settings>,
            rootfs: Layers,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Settings {
            env: Option<Vec<String>>,
            user: Option<String>,
            working_dir: Option<String>,
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
        }
        #[derive(Deserialize)]
        struct Layers {
            diff_ids: Option<Vec<Digest>>,
        }

        let Document { platform, config, rootfs } = parse("the image's config", bytes)?;
        let is_stated = !platform.os.is_empty() && !platform.architecture.is_empty();
        if is_stated && platform.name() != own_platform() {
            return Err(other_platforms([&platform].into_iter()));
        }
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        if layers > MAX_LAYERS {
            return Err(too_large("the image has too many layers", MAX_LAYERS));
        } else if diff_ids.len() != layers {
            let listed = diff_ids.len();
            return Err(corrupt(format!(
                "the image has {layers} layers, but its config lists {listed}"
            )));
        }
        let Settings { env, user, working_dir, entrypoint, cmd } = config.unwrap_or_default();
        let cwd = working_dir.map(|folder| RawPath::from("/").join(folder).absolute());
        let variables = env.unwrap_or_default();
        let (of_account, env) = (variables.iter().filter(|variable| !variable.contains('\0')))
            .filter_map(|variable| variable.split_once('='))
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .partition(|(name, _)| ACCOUNT_VARIABLES.contains(&&**name));
        let settings = TemplateSettings {
            env: of_account,
            user: user.filter(|user| !user.is_empty()),
            // Builders write `/` where the Dockerfile names no folder.
            cwd: cwd.filter(|cwd| cwd.names().next().is_some() && cwd.check().is_ok()),
            entrypoint,
            cmd,
            ..TemplateSettings::default()
        };
        Ok(Self { id: Digest::of(bytes), env, settings, diff_ids })
    }
}
