//! A file, as the Filesystem service describes it.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use sandbank_api::{FileInfo, FileKind};
use serde::Serialize;

use crate::e2b::envd::caller::text;

/// What starts the name of each extended attribute that holds metadata.
pub const METADATA_PREFIX: &str = "user.e2b.";

/// Of a link, the type, the mode and the metadata are its target's.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

impl Entry {
    /// `info` must have been asked for with `resolve`.
    pub fn new(path: String, info: FileInfo) -> Self {
        let resolved = info.resolved.as_deref();
        let target = || resolved.map_or_else(|| path.clone(), |target| text(&target.path));
        let modified = UNIX_EPOCH + Duration::from_nanos(info.modified_ns.max(0) as u64);
        Self {
            name: text(&info.name),
            r#type: match resolved.map(|target| target.kind) {
                Some(FileKind::File) => "FILE_TYPE_FILE",
                Some(FileKind::Directory) => "FILE_TYPE_DIRECTORY",
                _ => "FILE_TYPE_UNSPECIFIED",
            },
            size: info.size.to_string(),
            mode: resolved.map_or(0, |target| target.mode & 0o777),
            permissions: permissions(info.kind, info.mode),
            modified_time: humantime::format_rfc3339_nanos(modified).to_string(),
            symlink_target: (info.kind == FileKind::Symlink).then(target),
            metadata: metadata_of(&info),
            path,
            owner: info.owner,
            group: info.group,
        }
    }
}

pub fn metadata_of(info: &FileInfo) -> BTreeMap<String, String> {
    let xattrs = info.resolved.iter().flat_map(|target| &target.xattrs);
    let own = xattrs.filter_map(|(name, value)| {
        Some((text(name.as_bytes().strip_prefix(METADATA_PREFIX.as_bytes())?), text(value)))
    });
    own.collect()
}

/// As Go prints a mode: a letter for each special bit, in front of the nine.
fn permissions(kind: FileKind, mode: u32) -> String {
    let letters = [
        ('d', kind == FileKind::Directory),
        ('L', kind == FileKind::Symlink),
        ('D', kind == FileKind::Device),
        ('p', kind == FileKind::Fifo),
        ('S', kind == FileKind::Socket),
        ('u', mode & 0o4000 != 0),
        ('g', mode & 0o2000 != 0),
        // A sandbox has no block devices.
        ('c', kind == FileKind::Device),
        ('t', mode & 0o1000 != 0),
    ];
    let mut shown: String = letters.iter().filter(|(_, is_set)| *is_set).map(|it| it.0).collect();
    if shown.is_empty() {
        shown.push('-');
    }
    let bits = "rwxrwxrwx".chars().enumerate();
    shown.extend(bits.map(|(place, letter)| if mode & 0o400 >> place != 0 { letter } else { '-' }));
    shown
}
