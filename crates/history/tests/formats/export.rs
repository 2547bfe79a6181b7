use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use proptest::prelude::*;
use sandbank_api::{Compression, ErrorCode, RawPath, SnapshotInfo};
use sandbank_archive::{PackOptions, pack};
use sandbank_history::archive;
use sandbank_store::{Entry, Kind, Links, Meta, Root, Snapshot, Under};

use crate::support::*;

fn unpack(world: &World, tar: &[u8]) -> PathBuf {
    let folder = world.scratch();
    let options = ["--numeric-owner", "--xattrs", "--xattrs-include=*", "-xpf"];
    world.feed(Command::new("tar").current_dir(&folder).args(options), tar);
    folder
}

fn things() -> impl Strategy<Value = (Meta, Thing)> {
    let under =
        prop::sample::select(vec![Under::Nothing, Under::Same, Under::At(b"/usr/\xff"[..].into())]);
    let sparse = prop::sample::subsequence(vec![0, 1 << 20, 1 << 33], 0..=3);
    let thing = prop_oneof![
        any::<Vec<u8>>().prop_map(Thing::File),
        (sparse, 0..2u64).prop_map(|(starts, more)| Thing::Sparse((1 << 33) + 4096 + more, starts)),
        prop::collection::vec(1..=255u8, 1..200).prop_map(Thing::Link),
        under.prop_map(Thing::Folder),
        Just(Thing::Fifo),
        Just(Thing::Removed),
    ];
    let xattr = prop::option::of(any::<Vec<u8>>());
    (thing, 0..=0o7777u32, any::<[u16; 2]>(), 0..TIME, xattr).prop_map(
        |(thing, mode, [uid, gid], modified_ns, xattr)| {
            let plain =
                Meta { mode, uid: uid.into(), gid: gid.into(), modified_ns, xattrs: Vec::new() };
            let xattrs = xattr.map(|value| (b"user.a=%\xff".to_vec(), value)).into_iter().collect();
            let meta = match thing {
                Thing::Removed => Meta::default(),
                Thing::Link(_) => Meta { mode: 0o777, ..plain },
                Thing::Fifo => plain,
                _ => Meta { xattrs, ..plain },
            };
            (meta, thing)
        },
    )
}

/// A tree, in which some files have a second name.
fn trees() -> impl Strategy<Value = (Tree, Links)> {
    let names = vec![
        b"a".to_vec(),
        b"a.b".to_vec(),
        b"PaxHeader".to_vec(),
        b"n\n ".to_vec(),
        vec![0xfe; 200],
    ];
    prop::collection::vec((paths(names), things()), 0..12).prop_map(|items| {
        let mut tree = items
            .into_iter()
            .fold(Tree::default(), |tree, (path, (meta, thing))| tree.with(path, meta, thing));
        let mut links = Links::new();
        for (number, (path, (meta, thing))) in tree.0.clone().into_iter().enumerate() {
            if number % 2 == 0 && !matches!(thing, Thing::Folder(_) | Thing::Removed) {
                let other = format!("links/{number}");
                links.push(
                    [&path[..], other.as_bytes()].map(|path| RawPath::from("/").join(path)).into(),
                );
                tree = tree.with(other, meta, thing);
            }
        }
        links.iter_mut().for_each(|group| group.sort());
        links.sort();
        (tree, links)
    })
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn an_export_imports_as_the_same_root_and_gnu_tar_has_no_complaint(
        (tree, links) in trees(),
        compression in prop::sample::select(vec![Compression::None, Compression::Gzip, Compression::Zstd]),
    ) {
        let world = World::empty();
        let snapshot = world.snapshot(&tree, &links);
        let tar = world.export(&snapshot, None, compression).unwrap();
        let imported = World::empty().import(&tar).unwrap();
        prop_assert_eq!(imported.root, snapshot.root);
        prop_assert_eq!(imported.info.skipped_count, 0);

        let folder = unpack(&world, &tar);
        for (path, (meta, thing)) in &tree.0 {
            let found = below(&folder, path).symlink_metadata().ok();
            let found = found.map(|found| (found.mode() & 0o7777, found.uid(), found.gid()));
            prop_assert_eq!(found, (*thing != Thing::Removed).then_some((meta.mode, meta.uid, meta.gid)));
        }
    }
}

#[test]
fn a_folder_comes_out_as_from_a_sandbox() {
    let world = World::new(&Tree::default().file("usr/one", "image").file("usr/gone", "1"));
    let usr = world.folder.path().join("image/usr");
    fs::hard_link(usr.join("one"), usr.join("two")).unwrap();
    let marked = Meta { xattrs: vec![(b"user.a".into(), b"1".into())], ..meta(0o4755) };
    let own = (Tree::default().with("usr/gone", Meta::default(), Thing::Removed))
        .with("usr/d/a", marked.clone(), Thing::File(b"own".into()))
        .with("usr/d/b", marked, Thing::File(b"own".into()))
        .with("usr/sparse", meta(0o600), Thing::Sparse(1 << 30, vec![1 << 20]))
        .link("workspace/usr", "/usr");
    let snapshot = world.snapshot(&own, &vec![vec!["/usr/d/a".into(), "/usr/d/b".into()]]);
    let tar = world.export(&snapshot, Some("usr"), Compression::None).unwrap();

    let folder = unpack(&world, &tar);
    assert!(!folder.join("gone").exists());
    assert_eq!(fs::read(folder.join("two")).unwrap(), b"image");
    assert_eq!(["one", "d/b"].map(|path| folder.join(path).metadata().unwrap().nlink()), [2, 2]);
    let mut repacked = Vec::new();
    pack(File::open(folder).unwrap().as_fd(), &PackOptions::default(), &mut repacked, GO_ON)
        .unwrap();
    assert!(repacked == tar);

    let code = |path| world.export(&snapshot, Some(path), Compression::None).unwrap_err().code;
    assert_eq!(
        [code("/usr/gone"), code("/usr/one")],
        [ErrorCode::NotFound, ErrorCode::NotADirectory]
    );
}

#[test]
fn the_description_and_thousands_of_removals_travel_in_no_member_of_their_own() {
    let world = World::new(&Tree::default().file("etc/motd", "not exported"));
    let removed =
        |tree: Tree, number| tree.with(format!("{number}"), Meta::default(), Thing::Removed);
    let mut snapshot =
        world.snapshot(&(0..2500).fold(Tree::default().file("f", "1"), removed), &Links::new());
    let (name, exclude) = (Some("mine".to_owned()), vec!["*.log\n!é".to_owned()]);
    snapshot.info = SnapshotInfo {
        name,
        exclude,
        image: "other".into(),
        image_fingerprint: "f1".into(),
        ..info()
    };
    let tar = world.export(&snapshot, None, Compression::None).unwrap();
    assert_eq!(world.feed(Command::new("tar").arg("-tf"), &tar), b"./\n./\n./\nf\n");

    let Snapshot { info: imported, root } = world.import(&tar).unwrap();
    assert_eq!(root, snapshot.root);
    assert_eq!(
        SnapshotInfo { id: snapshot.info.id.clone(), stored_bytes: 0, ..imported },
        snapshot.info
    );
    let renamed = SnapshotInfo { name: Some("yours".into()), ..info() };
    let renamed =
        archive::import(&world.store, &world.image, renamed, &mut &tar[..], GO_ON).unwrap();
    assert_eq!(renamed.info.name.unwrap(), "yours");
}

#[test]
fn a_deep_tree_needs_no_deep_stack() {
    let world = World::empty();
    let writer = world.store.writer(GO_ON).unwrap();
    let tree = (0..2000).fold(writer.put_tree(&[]).unwrap(), |tree, _| {
        let kind = Kind::Folder { tree, under: Under::Nothing };
        writer.put_tree(&[Entry { name: b"d".into(), meta: meta(0o755), kind }]).unwrap()
    });
    let root = Root { meta: meta(0o755), tree, links: writer.put_links(&Links::new()).unwrap() };
    let snapshot = writer.commit(Snapshot { info: info(), root }).unwrap();
    let round_trip = std::thread::Builder::new().stack_size(256 << 10).spawn(move || {
        let tar = world.export(&snapshot, None, Compression::None).unwrap();
        assert_eq!(world.import(&tar).unwrap().root, snapshot.root);
    });
    round_trip.unwrap().join().unwrap();
}
