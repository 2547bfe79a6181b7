//! An edited tree is the one that storing all of its entries anew would give.

use std::collections::BTreeMap;

use sandbank_api::SnapshotInfo;
use sandbank_store::*;

use crate::site::Site;
use crate::support::GO;

fn entry(name: &[u8], rng: &mut fastrand::Rng) -> Entry {
    // A few are larger than any chunk.
    let size = if rng.u32(..300) == 0 { 40_000 } else { rng.usize(..8) };
    let xattrs =
        vec![(b"user.key".to_vec(), std::iter::repeat_with(|| rng.u8(..)).take(size).collect())];
    let meta = Meta { modified_ns: rng.i64(..), xattrs, ..Meta::default() };
    Entry { name: name.into(), meta, kind: Kind::Fifo }
}

#[test]
fn edits_give_the_same_blobs_as_a_new_tree() {
    let (site, mut rng) = (Site::folder(), fastrand::Rng::with_seed(0));
    let (mut store, mut model, mut tree) = (site.open(), BTreeMap::new(), None);
    for round in 0..120 {
        let (count, odds_of_removal) = match round % 40 {
            0 => (3000, 0),
            30 => (30_000, 100),
            _ => (rng.usize(..6), 30),
        };
        let mut edits = BTreeMap::new();
        for _ in 0..count {
            let number = [0, 3999, rng.u32(..4000), rng.u32(..4000)][rng.usize(..4)];
            let name = format!("{number:04}").into_bytes();
            let new = (rng.u32(..100) >= odds_of_removal).then(|| entry(&name, &mut rng));
            edits.insert(name, new);
        }
        let mut differing = Vec::new();
        for (name, new) in &edits {
            let old = match new {
                Some(new) => model.insert(name.clone(), new.clone()),
                None => model.remove(name),
            };
            differing.extend((old != *new).then_some(&name[..]));
        }
        let writer = store.writer(GO).unwrap();
        let listed = edits.iter().map(|(name, new)| (&name[..], new.clone())).collect();
        let edited = writer.edit_tree(tree, listed).unwrap();
        let root =
            Root { meta: Meta::default(), tree: edited, links: writer.put_links(&vec![]).unwrap() };
        let info = SnapshotInfo { id: new_snapshot_id(), ..SnapshotInfo::default() };
        writer.commit(Snapshot { info, root }).unwrap();

        let entries: Vec<_> = model.values().cloned().collect();
        assert_eq!(store.writer(GO).unwrap().put_tree(&entries).unwrap(), edited, "round {round}");
        // Now and then with nothing in memory.
        if round % 7 == 0 {
            store = site.open();
        }
        let new = store.tree(&edited).unwrap();
        assert!(new.iter().map(|entry| &**entry).eq(&entries), "round {round}");
        if let Some(old) = tree.replace(edited) {
            assert_eq!(store.tree(&old).unwrap().differences(&new), differing, "round {round}");
        }
    }
    assert!(store.verify(GO).unwrap().problems.is_empty());
}
