use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use sandbank_api::{ErrorCode, RawPath, SnapshotInfo};

use super::pack::{PackBuilder, decode_slots};
use super::table::{Head, decode_links, decode_tree, encode_links, encode_tree};
use super::*;
use crate::{Entry, Kind, Meta, Root, Snapshot, Under};

fn name() -> impl Strategy<Value = Vec<u8>> {
    vec(1..=255_u8, 1..20).prop_filter("a name", |name| !name.contains(&b'/') && name[0] != b'.')
}

fn entries() -> impl Strategy<Value = Vec<Entry>> {
    let id = || any::<[u8; 32]>().prop_map(Id);
    let under = prop_oneof![
        Just(Under::Nothing),
        Just(Under::Same),
        name().prop_map(|name| Under::At(RawPath::from("/").join(name))),
    ];
    let kind = prop_oneof![
        (0..=MAX_FILE_BYTES).prop_map(|size| Kind::File(Content::hole(size))),
        (1..9999_u64, 1..=MAX_LEVEL, id()).prop_map(|(size, level, id)| Kind::File(Content {
            size,
            level,
            id
        })),
        name().prop_map(Kind::Symlink),
        Just(Kind::Fifo),
        Just(Kind::Removed),
        (id(), under).prop_map(|(tree, under)| Kind::Folder { tree, under }),
    ];
    let xattrs = btree_map(name(), vec(any::<u8>(), 0..9), 0..3).prop_map(Vec::from_iter);
    let meta = (0..=0o7777_u32, 0..u32::MAX, 0..u32::MAX, any::<i64>(), xattrs).prop_map(
        |(mode, uid, gid, modified_ns, xattrs)| Meta { mode, uid, gid, modified_ns, xattrs },
    );
    let entry = |(name, (meta, kind))| Entry { name, meta, kind };
    btree_map(name(), (meta, kind), 1..8).prop_map(move |map| map.into_iter().map(entry).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_tree_survives_in_any_order(entries in entries()) {
        let reversed: Vec<_> = entries.iter().rev().cloned().collect();
        prop_assert_eq!(decode_tree(&encode_tree(&reversed)?)?, entries);
    }

    #[test]
    fn any_bytes_are_refused_or_are_the_one_spelling_of_a_valid_table(
        entries in entries(),
        at: prop::sample::Index,
        byte: u8,
    ) {
        let mut bytes = encode_tree(&entries)?;
        *at.get_mut(&mut bytes) = byte;
        for bytes in [&bytes[..], &bytes[..at.index(bytes.len())]] {
            if let Ok(entries) = decode_tree(bytes) {
                prop_assert_eq!(encode_tree(&entries)?, bytes);
            }
            if let Ok(links) = decode_links(bytes) {
                prop_assert_eq!(encode_links(&links)?, bytes);
            }
            if let Ok(head) = Head::decode(bytes) {
                prop_assert_eq!(head.encode(), bytes);
            }
        }
    }
}

fn fifo(name: &str) -> Entry {
    Entry { name: name.into(), meta: Meta::default(), kind: Kind::Fifo }
}

/// Stands for a store that someone else wrote.
fn forged(mut bytes: Vec<u8>, from: &str, to: &str) -> Vec<u8> {
    let at = bytes.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
    bytes[at..at + to.len()].copy_from_slice(to.as_bytes());
    bytes
}

#[test]
fn names_that_could_leave_a_folder_are_refused_both_ways() {
    for name in ["..", "a/", "a\0", "zz"] {
        let refused = encode_tree(&[fifo(name), fifo("zz")]).unwrap_err();
        assert_eq!(refused.code, ErrorCode::InvalidArgument);
        let bytes = forged(encode_tree(&[fifo("ab"), fifo("zz")]).unwrap(), "ab", name);
        assert_eq!(decode_tree(&bytes).unwrap_err().code, ErrorCode::Corrupt);
    }
    for path in ["/../c", "ab/cd", "/a//c", "/abc/"] {
        let over = |path: &str| {
            let kind = Kind::Folder { tree: Id::default(), under: Under::At(path.into()) };
            encode_tree(&[Entry { kind, ..fifo("a") }])
        };
        let linked = |path: &str| encode_links(&vec![vec!["/!".into(), path.into()]]);
        assert!(over(path).is_err() && linked(path).is_err());
        assert!(decode_tree(&forged(over("/ab/c").unwrap(), "/ab/c", path)).is_err());
        assert!(decode_links(&forged(linked("/ab/c").unwrap(), "/ab/c", path)).is_err());
    }
}

#[test]
fn impossible_metadata_is_refused() {
    for meta in [
        Meta { mode: 0o10000, ..Meta::default() },
        Meta { uid: u32::MAX, ..Meta::default() },
        Meta { xattrs: vec![("user.a".into(), vec![0; 65_537])], ..Meta::default() },
        Meta { xattrs: vec![("user.a".into(), vec![]); 2], ..Meta::default() },
    ] {
        assert!(encode_tree(&[Entry { meta, ..fifo("a") }]).is_err());
    }
}

#[test]
fn a_list_must_add_up_and_descend() {
    let list = |size, level| Content { size, level, id: Id::default() };
    let blob = encode_list(&[Content::hole(1), list(2, 2)]);
    assert!(decode_list(&list(3, 3), &blob).is_ok());
    assert!(decode_list(&list(4, 3), &blob).is_err());
    assert!(decode_list(&list(3, 2), &blob).is_err());
}

fn assert_every_flip_is_corrupt<T: std::fmt::Debug>(
    bytes: &[u8],
    read: impl Fn(&[u8]) -> Result<T>,
) {
    read(bytes).unwrap();
    for at in 0..bytes.len() {
        let mut flipped = bytes.to_vec();
        flipped[at] ^= 1 << (at % 8);
        assert_eq!(read(&flipped).unwrap_err().code, ErrorCode::Corrupt);
        assert_eq!(read(&bytes[..at]).unwrap_err().code, ErrorCode::Corrupt);
    }
}

fn assert_names_version_2(error: Error) {
    assert!(error.code == ErrorCode::Unsupported && error.message.contains("version 2"), "{error}");
}

#[test]
fn a_damaged_pack_is_told_from_a_newer_one() {
    let mut builder = PackBuilder::default();
    builder.add(Id::of(b"blob"), b"blob", 4);
    let (mut pack, _) = builder.finish();
    let read = |pack: &[u8]| {
        let (id, slot) = decode_slots(pack, pack.len() as u64)?[0];
        slot.unpack_from(&id, pack).ok_or_else(|| corrupt("damaged"))
    };
    assert_every_flip_is_corrupt(&pack, read);
    let sum_at = pack.len() - 40;
    pack[sum_at - 4] = 2;
    let sum = Id::of(&pack[4..sum_at]);
    pack[sum_at..sum_at + 32].copy_from_slice(&sum.0);
    assert_names_version_2(read(&pack).unwrap_err());
}

#[test]
fn a_damaged_record_is_told_from_a_newer_one() {
    let info = SnapshotInfo { id: crate::new_snapshot_id(), ..SnapshotInfo::default() };
    let root = Root { meta: Meta::default(), tree: Id::of(b"a"), links: Id::of(b"b") };
    let bytes = record::encode(&Snapshot { info, root }).unwrap();
    assert_every_flip_is_corrupt(&bytes, record::decode);
    let text = "sandbank-snapshot 2\nanything\n";
    let newer = format!("{text}{}\n", Id::of(text.as_bytes()));
    assert_names_version_2(record::decode(newer.as_bytes()).unwrap_err());
}
