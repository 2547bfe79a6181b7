//! Snapshots of flat folders, to test with.

use std::io::Read;

use sandbank_api::{ErrorCode, Result, SnapshotInfo, now_ms};
use sandbank_store::*;

pub const GO: Stop = &|| false;

/// Incompressible, and the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn put_bytes(writer: &Writer, mut bytes: &[u8]) -> Result<Content> {
    let size = bytes.len() as u64;
    writer.put_stream(&mut bytes, size, std::slice::from_ref(&(0..size)), GO)
}

pub fn describe(writer: &Writer, contents: &[Content]) -> Result<Snapshot> {
    let entry = |(number, content): (usize, &Content)| Entry {
        name: format!("file-{number:06}").into(),
        meta: Meta::default(),
        kind: Kind::File(content.clone()),
    };
    let tree = writer.put_tree(&Vec::from_iter(contents.iter().enumerate().map(entry)))?;
    let root = Root { meta: Meta::default(), tree, links: writer.put_links(&Links::new())? };
    let info =
        SnapshotInfo { id: new_snapshot_id(), created_at_ms: now_ms(), ..Default::default() };
    Ok(Snapshot { info, root })
}

pub fn finish(writer: Writer, contents: &[Content]) -> Result<Snapshot> {
    let snapshot = describe(&writer, contents)?;
    writer.commit(snapshot)
}

pub fn try_save(store: &Store, files: &[&[u8]]) -> Result<Snapshot> {
    let writer = store.writer(GO)?;
    let contents: Result<Vec<_>> = files.iter().map(|bytes| put_bytes(&writer, bytes)).collect();
    finish(writer, &contents?)
}

pub fn save(store: &Store, files: &[&[u8]]) -> Snapshot {
    try_save(store, files).unwrap()
}

pub fn read(store: &Store, content: &Content) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    store.reader(content).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn contents(store: &Store, snapshot: &Snapshot) -> Result<Vec<Content>> {
    let content = |entry: &Entry| match &entry.kind {
        Kind::File(content) => content.clone(),
        other => panic!("{other:?} is no file"),
    };
    Ok(store.tree(&snapshot.root.tree)?.iter().map(|entry| content(entry)).collect())
}

pub fn load(store: &Store, snapshot: &Snapshot) -> Result<Vec<Vec<u8>>> {
    contents(store, snapshot)?.iter().map(|content| read(store, content)).collect()
}

#[track_caller]
pub fn assert_holds(store: &Store, snapshot: &Snapshot, files: &[&[u8]]) {
    assert!(load(store, snapshot).unwrap() == files, "the files differ");
}

#[track_caller]
pub fn assert_sound(store: &Store) {
    assert_eq!(store.verify(GO).unwrap().problems, [""; 0]);
}

/// Returns the message.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, code: ErrorCode) -> String {
    let error = result.err().expect("the call succeeded");
    assert_eq!(error.code, code, "{error}");
    error.message
}

pub fn vouches(store: &Store, snapshot: &Snapshot) -> bool {
    store.writer(GO).unwrap().vouches_for(snapshot).unwrap()
}
