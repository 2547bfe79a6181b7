//! The config's `[buckets]`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Error, MountSource, Result};
use sandbank_engine::{BucketSettings, Profile};
use serde::Deserialize;

use super::values::{Size, Span};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Buckets {
    allowed_endpoints: Option<Vec<String>>,
    refresh: Option<Span>,
    cache_size: Option<Size>,
    profiles: BTreeMap<String, WrittenProfile>,
}

#[derive(Deserialize)]
struct WrittenProfile {
    #[serde(default)]
    ambient: bool,
    #[serde(default)]
    read_only: bool,
    service_account_file: Option<PathBuf>,
    box_config_file: Option<PathBuf>,
    /// Takes every other key, and refuses those that it does not know.
    #[serde(flatten)]
    source: MountSource,
}

impl Buckets {
    /// Reads the files of keys that profiles name.
    pub fn read_key_files(&mut self, locate: impl Fn(&Path) -> PathBuf) -> Result<()> {
        let read = |file: &Path| {
            let file = locate(file);
            std::fs::read_to_string(&file).map(Into::into).during(file.display())
        };
        for (name, profile) in &mut self.profiles {
            match (&mut profile.source, &profile.service_account_file, &profile.box_config_file) {
                (_, None, None) => {}
                (MountSource::Gcs(source), Some(file), None) => {
                    source.service_account_credentials = Some(read(file)?);
                }
                (MountSource::Box(source), None, Some(file)) => {
                    source.config_credentials = Some(read(file)?);
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "the profile {name:?}: service_account_file is only for the kind \"gcs\", \
                         and box_config_file for \"box\""
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn settings(&self) -> BucketSettings {
        let standard = BucketSettings::default();
        let profiles = self.profiles.iter().map(|(name, written)| {
            let WrittenProfile { ambient, read_only, .. } = *written;
            (name.clone(), Profile { source: written.source.clone(), ambient, read_only })
        });
        BucketSettings {
            profiles: profiles.collect(),
            allowed_endpoints: self.allowed_endpoints.clone(),
            refresh: self.refresh.map_or(standard.refresh, |span| span.0),
            cache_bytes: self.cache_size.map_or(standard.cache_bytes, |size| size.0),
        }
    }
}
