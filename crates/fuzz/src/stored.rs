//! The store's formats. Checksums are made to fit, or the fuzzer would get past none.

use sandbank_api::{Result, SnapshotInfo};
use sandbank_store::format::pack::{PackBuilder, decode_slots, tail_length, with_stored_form};
use sandbank_store::format::record;
use sandbank_store::format::table::{Head, decode_links, decode_tree, encode_links, encode_tree};
use sandbank_store::{Content, Entry, Id, Kind, Meta, Root, Snapshot, Under};

pub fn pack(input: &[u8]) -> Result<bool> {
    let (mut pack, trailer) = (input.to_vec(), PackBuilder::default().finish().0.len());
    if let Some(start) = tail_length(&pack).ok().and_then(|length| pack.len().checked_sub(length)) {
        let sum_at = pack.len() - trailer + 8;
        let sum = blake3::hash(&pack[start..sum_at]);
        pack[sum_at..][..32].copy_from_slice(sum.as_bytes());
    }
    let Ok(slots) = decode_slots(&pack, pack.len() as u64) else { return Ok(false) };
    for (id, slot) in slots {
        assert!(slot.unpack_from(&id, &pack).is_none_or(|blob| blake3::hash(&blob) == id.0));
    }
    Ok(true)
}

pub fn pack_seeds() -> Result<Vec<Vec<u8>>> {
    let mut pack = PackBuilder::default();
    for blob in [&b"short"[..], &[7; 3000]] {
        with_stored_form(blob, |stored| {
            pack.add(Id(blake3::hash(blob).into()), stored, blob.len())
        });
    }
    Ok(vec![pack.finish().0])
}

/// Trees, tables of links, their heads, and the records of snapshots.
pub fn tree(input: &[u8]) -> Result<bool> {
    if let Ok(head) = Head::decode(input) {
        assert_eq!(head.encode(), input);
    }
    if let Ok(entries) = decode_tree(input) {
        assert_eq!(encode_tree(&entries).as_deref(), Ok(input));
        return Ok(true);
    } else if let Ok(links) = decode_links(input) {
        assert_eq!(encode_links(&links).as_deref(), Ok(input));
        return Ok(true);
    }
    let summed = [input, format!("{}\n", blake3::hash(input)).as_bytes()].concat();
    let Ok(snapshot) = record::decode(&summed) else { return Ok(false) };
    assert_eq!(record::encode(&snapshot).and_then(|bytes| record::decode(&bytes)), Ok(snapshot));
    Ok(true)
}

pub fn tree_seeds() -> Result<Vec<Vec<u8>>> {
    let meta = Meta { mode: 0o644, xattrs: vec![("user.a".into(), "b".into())], ..Meta::default() };
    let folder = Kind::Folder { tree: Id([1; 32]), under: Under::At("/usr".into()) };
    let kinds = [Kind::File(Content::default()), Kind::Symlink("to".into()), Kind::Fifo, folder];
    let entry = |(name, kind)| Entry { name: vec![name], meta: meta.clone(), kind };
    let entries: Vec<_> = (b'a'..).zip(kinds).map(entry).collect();
    let info = SnapshotInfo { id: "sn0123456789abcdef".into(), ..SnapshotInfo::default() };
    let root = Root { meta, tree: Id([2; 32]), links: Id([3; 32]) };
    let mut record = record::encode(&Snapshot { info, root })?;
    record.truncate(record.len() - 65);
    Ok(vec![encode_tree(&entries)?, encode_links(&vec![vec!["/a".into(), "/b".into()]])?, record])
}
