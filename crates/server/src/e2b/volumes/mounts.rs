//! The `volumeMounts` of a sandbox.

use sandbank_api::{RawPath, SandboxInfo, VolumeMount};
use sandbank_engine::Engine;
use serde::{Deserialize, Serialize};

use super::entry::rooted;
use crate::e2b::failure::{Failure, Outcome};

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    name: String,
    path: String,
}

/// One refusal names every mount that is at fault.
pub fn translate(engine: &Engine, mounts: Vec<Mount>) -> Outcome<Vec<VolumeMount>> {
    let (mut valid, mut faults) = (Vec::<VolumeMount>::new(), String::new());
    for (index, Mount { name, path }) in mounts.into_iter().enumerate() {
        let raw = RawPath::from(&*path);
        let fault = if engine.volume_token(&name).is_err() {
            format!("volume '{name}' not found")
        } else if raw.is_empty() {
            "path cannot be empty".into()
        } else if !raw.is_absolute() {
            "path must be absolute".into()
        } else if rooted(&path) != raw {
            "path must not contain any '.' or '..' components".into()
        } else if let Some(other) = valid.iter().find(|other| overlap(&other.path, &raw)) {
            match other.path == raw {
                true => format!("path '{raw}' is already used"),
                false => format!("Sandbank does not support a path that overlaps '{}'", other.path),
            }
        } else {
            valid.push(VolumeMount { volume: name, path: raw, ..VolumeMount::default() });
            continue;
        };
        faults += &format!("\n\t- volume mount #{index}: {fault}");
    }
    if faults.is_empty() {
        Ok(valid)
    } else {
        Err(Failure::invalid(format!("invalid mounts:{faults}")))
    }
}

fn overlap(one: &RawPath, other: &RawPath) -> bool {
    one.is_within(other) || other.is_within(one)
}

pub fn describe(sandbox: &SandboxInfo) -> Vec<Mount> {
    let describe = |mount: &VolumeMount| Mount {
        name: mount.volume.clone(),
        path: String::from_utf8_lossy(mount.path.as_bytes()).into(),
    };
    sandbox.volumes.iter().map(describe).collect()
}
