//! Paths in a volume, and what E2B says of the entry at one.

use std::time::{Duration, UNIX_EPOCH};

use sandbank_api::{FileInfo, FileKind, RawPath};
use serde_json::{Value, json};

/// From the volume's top, with each `..` resolved by the text alone, as E2B does.
pub fn rooted(path: &str) -> RawPath {
    let (path, mut names) = (RawPath::from(path), Vec::new());
    for name in path.names() {
        match name {
            b".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names.into_iter().fold("/".into(), |path: RawPath, name| path.join(name))
}

/// `info` must be resolved. A link has the type and the mode of what it leads to.
pub fn describe(info: &FileInfo) -> Value {
    let text = |path: &RawPath| String::from_utf8_lossy(path.as_bytes()).into_owned();
    let end = info.resolved.as_deref();
    let mut entry = json!({
        "name": text(&info.name),
        "path": text(&info.path),
        "type": match end.map(|end| end.kind) {
            Some(FileKind::File) => "file",
            Some(FileKind::Directory) => "directory",
            _ => "unknown",
        },
        "size": info.size,
        "mode": end.map_or(0, |end| end.mode & 0o777),
        "uid": info.uid,
        "gid": info.gid,
        "atime": time(end.map_or(info.modified_ns, |end| end.accessed_ns)),
        "mtime": time(info.modified_ns),
        "ctime": time(end.map_or(info.modified_ns, |end| end.changed_ns)),
    });
    if let Some(target) = &info.symlink_target {
        entry["target"] = text(end.map_or(target, |end| &end.path)).into();
    }
    entry
}

fn time(nanoseconds: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_nanos(nanoseconds.max(0) as u64);
    humantime::format_rfc3339_micros(time).to_string()
}
