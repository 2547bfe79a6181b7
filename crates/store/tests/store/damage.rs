use sandbank_api::ErrorCode::*;

use crate::site::Site;
use crate::support::*;

on_both!(
    a_flipped_bit_is_named_and_healed_by_a_later_writer,
    a_missing_or_cut_pack_is_corrupt_until_it_is_back,
    a_cut_pack_is_replaced_and_then_collected,
    gc_deletes_nothing_while_a_snapshot_cannot_be_read,
    gc_keeps_the_sound_one_of_two_copies,
);

fn flip(site: &Site, (key, bytes): &(String, Vec<u8>)) {
    let mut bytes = bytes.clone();
    bytes[100] ^= 4;
    site.put(key, &bytes);
}

fn a_flipped_bit_is_named_and_healed_by_a_later_writer(site: &Site) {
    let (store, data) = (site.open(), noise(1, 2 << 20));
    let (hurt, _unhurt) = (save(&store, &[&data]), save(&store, &[b"other"]));
    let pack = site.packs().pop().unwrap();
    flip(site, &pack);
    assert!(assert_fails(load(&site.open(), &hurt), Corrupt).contains(&pack.0["packs/".len()..]));
    assert!(!vouches(&store, &hurt), "another server's finding counts");
    let report = store.verify(GO).unwrap();
    assert_eq!((report.snapshots, report.bytes), (2, site.pack_bytes()));
    assert_eq!(report.damaged_snapshots, [&*hurt.info.id]);

    assert!(save(&site.open(), &[&data]).info.stored_bytes < 1 << 20);
    assert_holds(&store, &hurt, &[&data]);
    assert!(vouches(&store, &hurt));
    assert!(store.verify(GO).unwrap().damaged_snapshots.is_empty());
    store.gc(GO).unwrap();
    assert_sound(&store);
    assert_eq!(site.keys("damaged"), [""; 0]);
}

fn a_missing_or_cut_pack_is_corrupt_until_it_is_back(site: &Site) {
    let data = noise(1, 2 << 20);
    let snapshot = save(&site.open(), &[&data]);
    let (key, bytes) = site.packs().pop().unwrap();
    for kept in [None, Some(0), Some(1000), Some(bytes.len() / 2)] {
        let store = site.open();
        assert!(vouches(&store, &snapshot));
        match kept {
            Some(kept) => site.put(&key, &bytes[..kept]),
            None => site.delete(&key),
        }
        assert!(assert_fails(load(&store, &snapshot), Corrupt).contains(&key["packs/".len()..]));
        assert_fails(load(&site.open(), &snapshot), Corrupt);
        assert!(!vouches(&store, &snapshot) && !vouches(&site.open(), &snapshot));
        assert_eq!(store.verify(GO).unwrap().damaged_snapshots, [&*snapshot.info.id]);
        assert_eq!(store.gc(GO).unwrap().bytes_freed, 0);
        site.put(&key, &bytes);
        assert_holds(&store, &snapshot, &[&data]);
        assert_sound(&store);
    }
}

fn a_cut_pack_is_replaced_and_then_collected(site: &Site) {
    let (store, data) = (site.open(), noise(1, 2 << 20));
    let snapshot = save(&store, &[&data]);
    assert_holds(&store, &snapshot, &[&data]);
    let (key, bytes) = site.packs().pop().unwrap();
    site.put(&key, &bytes[..bytes.len() - 1]);
    assert_eq!(store.verify(GO).unwrap().damaged_snapshots.len(), 1, "no cache hides it");
    save(&store, &[&data]);
    store.gc(GO).unwrap();
    assert_sound(&store);
    assert_holds(&site.open(), &snapshot, &[&data]);
}

fn gc_deletes_nothing_while_a_snapshot_cannot_be_read(site: &Site) {
    let store = site.open();
    let snapshot = save(&store, &[&noise(1, 2 << 20)]);
    let (id, trees) = (&snapshot.info.id, site.packs().remove(0));
    store.remove_snapshot(&save(&store, &[b"garbage"]).info.id).unwrap();
    let record = format!("snapshots/{id}");
    for (key, bytes) in [trees, (record.clone(), site.get(&record))] {
        site.put(&key, &bytes[1..]);
        let (store, before) = (site.open(), site.pack_bytes());
        assert!(assert_fails(store.gc(GO), Corrupt).contains(id));
        assert_eq!(site.pack_bytes(), before);
        assert_eq!(store.verify(GO).unwrap().damaged_snapshots, [&**id]);
        site.put(&key, &bytes);
    }
    site.put(&record, b"");
    assert_fails(store.snapshot(id), Corrupt);
    assert_eq!(site.open().snapshots().unwrap(), []);
    store.remove_snapshot(id).unwrap();
    assert_eq!(store.gc(GO).unwrap().bytes_kept, 0);
}

fn gc_keeps_the_sound_one_of_two_copies(site: &Site) {
    let data = noise(1, 2 << 20);
    let snapshot = save(&site.open(), &[&data]);
    let (_, bytes) = site.packs().pop().unwrap();
    // Of two equal packs, gc prefers the one whose name sorts first.
    flip(site, &(format!("packs/{:032}", 0), bytes));
    site.open().gc(GO).unwrap();
    assert_holds(&site.open(), &snapshot, &[&data]);
}

#[test]
fn a_prefetch_serves_reads_and_a_damaged_cache_is_refilled() {
    let (site, data) = (Site::bucket(), noise(1, 10 << 20));
    let snapshot = save(&site.open(), &[&data]);
    let cache = site.scratch.path().join("cache");
    let store = sandbank_store::Store::open(&site.url, &site.options, &cache).unwrap();
    store.prefetch(&[&contents(&store, &snapshot).unwrap()[0]], GO).unwrap();
    let packs = site.packs();
    packs.iter().for_each(|(key, _)| site.delete(key));
    assert_holds(&store, &snapshot, &[&data]);
    for (key, bytes) in &packs {
        site.put(key, bytes);
        std::fs::write(cache.join(key), vec![0; bytes.len()]).unwrap();
    }
    assert_holds(&store, &snapshot, &[&data]);
    assert_eq!(site.keys("damaged"), [""; 0]);
}
