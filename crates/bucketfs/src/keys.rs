//! Between names and keys. A folder's key ends in `/`, and the root's is empty.

use std::ffi::OsStr;
use std::ops::Bound;

use fuser::Errno;
use sandbank_api::random_hex;
use sandbank_bucket::Bucket;
use sandbank_folder::STAGING_PREFIX;

pub const MAX_NAME: usize = 255;

pub fn is_folder(key: &str) -> bool {
    key.is_empty() || key.ends_with('/')
}

/// The key's folder and the rest, which for a folder ends in `/`.
pub fn split(key: &str) -> (&str, &str) {
    key.split_at(bare(key).rfind('/').map_or(0, |slash| slash + 1))
}

pub fn bare(key: &str) -> &str {
    key.strip_suffix('/').unwrap_or(key)
}

/// The range of a sorted map that starts just after `key`.
pub fn after(key: &str) -> (Bound<&str>, Bound<&str>) {
    (Bound::Excluded(key), Bound::Unbounded)
}

/// The range of a sorted map that starts at `key`.
pub fn from(key: &str) -> (Bound<&str>, Bound<&str>) {
    (Bound::Included(key), Bound::Unbounded)
}

/// Whether it is local only.
pub fn is_staged(key: &str) -> bool {
    key.split('/').any(|name| name.starts_with(STAGING_PREFIX))
}

/// Whether a part of a key that another tool wrote can be shown as a name.
pub fn is_shown(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= MAX_NAME
        && !name.contains(['\0', '/'])
        && !name.starts_with(STAGING_PREFIX)
}

pub fn name(name: &OsStr) -> Result<String, Errno> {
    if name.len() > MAX_NAME {
        return Err(Errno::ENAMETOOLONG);
    }
    name.to_str().map(str::to_owned).ok_or(Errno::EILSEQ)
}

pub fn check(bucket: &dyn Bucket, key: &str) -> Result<(), Errno> {
    bucket.check_key(key).map_err(|_| {
        let harmless: String = key.bytes().map(|b| if b == b'/' { '/' } else { 'x' }).collect();
        if bucket.check_key(&harmless).is_err() { Errno::ENAMETOOLONG } else { Errno::EINVAL }
    })
}

/// A new key beside `key`, for content that must not replace what is there.
pub fn conflict_sibling(bucket: &dyn Bucket, key: &str) -> String {
    let (folder, name) = split(key);
    let dot = name.rfind('.').filter(|&dot| dot > 0 && name.len() - dot <= 16);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    let ending = format!(".conflict-{}{extension}", random_hex(4));
    let lengths = (0..=stem.len().min(MAX_NAME - ending.len())).rev();
    lengths
        .filter_map(|length| Some(format!("{folder}{}{ending}", stem.get(..length)?)))
        .find(|sibling| bucket.check_key(sibling).is_ok())
        .unwrap_or(ending)
}
