//! `tests/fixtures/store-v1` was written by the first release. It must never be written again.

use std::ops::Range;
use std::path::Path;

use sandbank_api::{Skipped, SnapshotInfo};
use sandbank_store::*;

use crate::site::Site;
use crate::support::*;

/// A file's name, bytes and ranges of data.
type File = (&'static str, Vec<u8>, Vec<Range<u64>>);

fn files() -> Vec<File> {
    let dense = |name, bytes: Vec<u8>| {
        let ranges = Vec::from_iter((!bytes.is_empty()).then_some(0..bytes.len() as u64));
        (name, bytes, ranges)
    };
    let line = |number: u64| format!("{number:05} {}\n", "sand".repeat(number as usize % 97));
    let mut sparse = vec![0; 1 << 20];
    sparse[4096..8192].fill(b'a');
    sparse[65_536..69_632].fill(b'b');
    vec![
        dense("empty", Vec::new()),
        dense("hello.txt", "Hello from version 1.\n".into()),
        dense("hello-again.txt", "Hello from version 1.\n".into()),
        dense("large.txt", (0..7000).map(line).collect::<String>().into()),
        dense("random.bin", noise(1, 1000)),
        ("sparse.bin", sparse, vec![4096..8192, 65_536..69_632]),
    ]
}

fn meta(mode: u32, owner: u32) -> Meta {
    Meta { mode, uid: owner, gid: owner, modified_ns: 1_700_000_000_123_456_789, xattrs: vec![] }
}

/// Puts what the fixture holds, and returns its snapshot and each of its trees.
pub fn build(writer: &Writer) -> (Snapshot, Vec<(Id, Vec<Entry>)>) {
    let mut trees = Vec::new();
    let mut tree = |mut entries: Vec<Entry>| {
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        let id = writer.put_tree(&entries).unwrap();
        trees.push((id, entries));
        id
    };
    let entry = |name: &[u8], mode, kind| Entry { name: name.into(), meta: meta(mode, 1000), kind };
    let by_root = |name: &[u8], kind| Entry { name: name.into(), meta: meta(0o755, 0), kind };
    let folder = |tree, under| Kind::Folder { tree, under };

    let nothing = || Kind::File(Content::default());
    let many = (0..400).map(|number| entry(format!("{number}").as_bytes(), 0o600, nothing()));
    let mut workspace = vec![
        entry(b"caf\xe9", 0o755, nothing()),
        entry(b"empty-folder", 0o700, folder(tree(vec![]), Under::Nothing)),
        entry(b"link", 0o777, Kind::Symlink("hello.txt".into())),
        entry(b"many", 0o755, folder(tree(many.collect()), Under::Nothing)),
        entry(b"pipe", 0o644, Kind::Fifo),
    ];
    for (name, bytes, ranges) in files() {
        let data = ranges.iter().map(|range| &bytes[range.start as usize..range.end as usize]);
        let data = Vec::from_iter(data).concat();
        let content = writer.put_stream(&mut &data[..], bytes.len() as u64, &ranges, GO).unwrap();
        let mut file = entry(name.as_bytes(), 0o644, Kind::File(content));
        if name == "random.bin" {
            file.meta.xattrs = vec![("user.a".into(), vec![]), ("user.b".into(), vec![0, 255])];
        }
        workspace.push(file);
    }
    let removed = Entry { name: "yes".into(), meta: Meta::default(), kind: Kind::Removed };
    let usr = vec![
        by_root(b"bin", folder(tree(vec![removed]), Under::Same)),
        by_root(b"moved", folder(tree(vec![]), Under::At("/usr/games".into()))),
    ];
    let top = vec![
        by_root(b"usr", folder(tree(usr), Under::Same)),
        entry(b"workspace", 0o755, folder(tree(workspace), Under::Nothing)),
    ];
    let root =
        Root { meta: meta(0o755, 0), tree: tree(top), links: writer.put_links(&links()).unwrap() };
    let info = SnapshotInfo {
        id: "sn0000000000000001".into(),
        name: Some("version-1".into()),
        image: "host".into(),
        image_fingerprint: "fixture".into(),
        created_at_ms: 1_700_000_000_000,
        exclude: vec!["*.log".into()],
        skipped: vec![Skipped { path: "/workspace/socket".into(), reason: "a socket".into() }],
        skipped_count: 1,
        ..SnapshotInfo::default()
    };
    (Snapshot { info, root }, trees)
}

fn links() -> Links {
    vec![vec!["/workspace/hello-again.txt".into(), "/workspace/hello.txt".into()]]
}

#[test]
fn the_first_format_reads_back_and_the_same_files_still_get_the_same_ids() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/store-v1");
    assert!(folder.join("sandbank-store").exists());
    let store = Store::open_folder(&folder).unwrap();
    let scratch = Site::folder();
    let (mut expected, trees) = build(&scratch.open().writer(GO).unwrap());

    let report = store.verify(GO).unwrap();
    assert_eq!((report.snapshots, report.problems), (1, vec![]));
    let record = std::fs::read(folder.join("snapshots").join(&expected.info.id)).unwrap();
    expected.info.stored_bytes = report.bytes + record.len() as u64;
    assert_eq!(store.snapshots().unwrap(), [expected.clone()]);
    assert_eq!(*store.links(&expected.root.links).unwrap(), links());
    for (id, entries) in &trees {
        assert!(store.tree(id).unwrap().iter().map(|entry| &**entry).eq(entries.iter()));
    }
    for (name, bytes, ranges) in files() {
        let entry = trees.iter().flat_map(|tree| &tree.1).find(|it| it.name == name.as_bytes());
        let Kind::File(content) = &entry.unwrap().kind else { panic!("{name} is no file") };
        assert!(read(&store, content).unwrap() == bytes, "{name} differs");
        assert_eq!(store.data_ranges(content).unwrap(), ranges);
    }
}
