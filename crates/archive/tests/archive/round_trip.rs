use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, XattrFlags};
use sandbank_api::{Compression, ErrorCode};
use sandbank_archive::PackOptions;

use crate::support::*;

#[derive(Clone, Debug)]
enum Thing {
    File { start: u64, bytes: Vec<u8>, xattr: Option<(Vec<u8>, Vec<u8>)> },
    Symlink(Vec<u8>),
    HardLink,
    Fifo,
    Folder(Vec<(Vec<u8>, Node)>),
}

#[derive(Clone, Debug)]
struct Node(Thing, u32, Timespec);

fn name() -> impl Strategy<Value = Vec<u8>> {
    let bytes =
        |length| vec((1..=255u8).prop_map(|byte| if byte == b'/' { b'=' } else { byte }), length);
    prop_oneof![bytes(1..6), bytes(95..105), bytes(240..250)]
        .prop_filter("not a name", |name| name != b"." && name != b"..")
}

fn node(thing: impl Strategy<Value = Thing>) -> impl Strategy<Value = Node> {
    (thing, 0..0o2000u32, -(1i64 << 30)..1 << 33, prop_oneof![Just(0), 0..1_000_000_000i64])
        .prop_map(|(thing, mode, tv_sec, tv_nsec)| Node(thing, mode, Timespec { tv_sec, tv_nsec }))
}

fn folder(inner: impl Strategy<Value = Node>) -> impl Strategy<Value = Node> {
    node(btree_map(name(), inner, 0..6).prop_map(|all| Thing::Folder(all.into_iter().collect())))
}

fn tree() -> impl Strategy<Value = Node> {
    let xattr = prop::option::of((name(), vec(any::<u8>(), 0..20)));
    let file =
        (prop_oneof![3 => Just(0), 1 => 100_000..400_000u64], vec(any::<u8>(), 0..1100), xattr)
            .prop_map(|(start, bytes, xattr)| Thing::File { start, bytes, xattr });
    let others = [Thing::HardLink, Thing::Fifo];
    let leaf = prop_oneof![
        3 => file,
        1 => vec(1..=255u8, 1..300).prop_map(Thing::Symlink),
        1 => prop::sample::select(others.to_vec()),
    ];
    folder(node(leaf).prop_recursive(4, 40, 5, folder))
}

fn build(path: &Path, Node(thing, mode, time): &Node, last_leaf: &mut Option<PathBuf>) {
    match (thing, &*last_leaf) {
        (Thing::File { start, bytes, xattr }, _) => {
            let file = File::create(path).unwrap();
            file.write_all_at(bytes, *start).unwrap();
            if let Some((name, value)) = xattr {
                let name = [b"user.", &name[..]].concat();
                rustix::fs::fsetxattr(&file, name, value, XattrFlags::empty()).unwrap();
            }
        }
        (Thing::Symlink(target), _) => symlink(OsStr::from_bytes(target), path).unwrap(),
        (Thing::HardLink, Some(first)) => fs::hard_link(first, path).unwrap(),
        (Thing::HardLink | Thing::Fifo, _) => rustix::fs::mkfifoat(CWD, path, Mode::RUSR).unwrap(),
        (Thing::Folder(children), _) => {
            fs::create_dir(path).unwrap();
            for (name, child) in children {
                build(&path.join(OsStr::from_bytes(name)), child, last_leaf);
            }
        }
    }
    if !matches!(thing, Thing::Folder(_)) {
        *last_leaf = Some(path.into());
    }
    if !path.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(*mode)).unwrap();
    }
    let times = Timestamps { last_access: *time, last_modification: *time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_tree_survives_for_a_user_with_any_umask(
        tree in tree(),
        umask in 0..0o1000u32,
        compression in prop::sample::select(&[Compression::None, Compression::Gzip, Compression::Zstd]),
    ) {
        let place = Place::new();
        build(&place.path("source"), &tree, &mut None);
        let options = PackOptions { compression, ..Default::default() };
        let (archive, packed) = place.pack("source", &options).unwrap();
        prop_assert!(place.pack("source", &options).unwrap().0 == archive);
        let unpacked = as_user(umask, || place.unpack("new/out", &archive)).unwrap();
        prop_assert_eq!(unpacked, packed);
        assert_alike(place.tree("new/out"), place.tree("source"), |_| {}, "new");

        if tree.1 & 0o700 == 0o700 {
            as_user(umask, || place.unpack("new/out", &archive)).unwrap();
            assert_alike(place.tree("new/out"), place.tree("source"), |_| {}, "merged");
        }
    }

    #[test]
    fn damage_gives_a_typed_error_and_no_litter(tree in tree(), flips in vec(any::<(usize, u8)>(), 1..8)) {
        let place = Place::new();
        build(&place.path("source"), &tree, &mut None);
        let (mut archive, _) = place.pack("source", &Default::default()).unwrap();
        for (position, byte) in flips {
            let position = position % archive.len();
            archive[position] = byte;
        }
        let result = place.unpack("out", &archive);
        prop_assert_eq!(fs::read_dir(place.path("")).unwrap().count(), 1 + result.is_ok() as usize);
        prop_assert!(!result.is_err_and(|error| error.partial || error.code == ErrorCode::Internal));
    }
}

#[test]
fn a_tree_deeper_than_any_path_survives_and_merges() {
    let place = Place::new();
    place.run(
        "mkdir source; cd source; python3 -c 'import os
for _ in range(300): os.mkdir(\"d\" * 20); os.chdir(\"d\" * 20); open(\"f\", \"w\").write(\"x\")'",
    );
    let (archive, _) = place.pack("source", &Default::default()).unwrap();
    for _ in 0..2 {
        assert_eq!(place.unpack("out", &archive).unwrap().entries, 600);
        assert!(place.pack("out", &Default::default()).unwrap().0 == archive);
    }
}
