//! Hints and labels, by which a store is used without a listing of its packs or records.

use std::fs;

use fastrand::Rng;
use sandbank_api::SnapshotInfo;
use sandbank_store::{Label, Snapshot, Store};

use crate::site::{Site, wait_until};
use crate::support::*;

on_both!(
    other_servers_find_data_through_a_file_of_hints,
    stale_lost_or_damaged_hints_give_no_wrong_result,
    a_look_up_by_label_agrees_with_a_reading_of_all_records,
    a_store_of_version_1_is_read_as_it_is_and_upgraded_by_a_writer,
);

fn hint_files(site: &Site) -> Vec<String> {
    site.keys("hints").into_iter().filter(|key| key.ends_with(".hints")).collect()
}

fn save_as(store: &Store, change: impl FnOnce(&mut SnapshotInfo)) -> Snapshot {
    let writer = store.writer(GO).unwrap();
    let mut snapshot = describe(&writer, &[]).unwrap();
    change(&mut snapshot.info);
    writer.commit(snapshot).unwrap()
}

fn named(store: &Store, name: &str) -> Option<Snapshot> {
    store.newest_snapshot(None, &[Label::Name(name)], |_| true).unwrap()
}

fn other_servers_find_data_through_a_file_of_hints(site: &Site) {
    let (store, data) = (site.open(), noise(1, 100_000));
    let first = save(&store, &[&data]);
    (0..128).for_each(|byte| drop(save(&store, &[&[byte]])));
    wait_until("a file in place of the flags", || site.keys("hints") == hint_files(site));
    assert_holds(&site.open(), &first, &[&data]);
    assert!(save(&site.open(), &[&data, b"new"]).info.stored_bytes < 2000);
}

fn stale_lost_or_damaged_hints_give_no_wrong_result(site: &Site) {
    let (store, data) = (site.open(), noise(1, 100_000));
    let first = save(&store, &[&data]);
    store.gc(GO).unwrap();
    assert!(vouches(&store, &first));
    let [key] = &site.keys("hints")[..] else { panic!("gc leaves one file, and no flag") };
    let (sound, other) = (site.get(key), site.open());
    assert_holds(&other, &first, &[&data]);

    for bytes in [&[][..], &sound[..24], &vec![7; sound.len()]] {
        site.put(key, bytes);
        assert_holds(&site.open(), &first, &[&data]);
        assert!(vouches(&site.open(), &first));
        assert_sound(&site.open());
        site.open().gc(GO).unwrap();
        assert_eq!(site.get(key), sound);
    }

    store.remove_snapshot(&first.info.id).unwrap();
    store.gc(GO).unwrap();
    assert_eq!(site.keys("hints"), [""; 0]);
    site.put(key, &sound);
    assert!(!store.writer(GO).unwrap().has_all_of(&first).unwrap());
    let again = save(&other, &[&data]);
    assert_holds(&site.open(), &again, &[&data]);
}

fn a_look_up_by_label_agrees_with_a_reading_of_all_records(site: &Site) {
    let (stores, mut rng) = ([site.open(), site.open()], Rng::with_seed(25));
    let (tenants, names) = ([None, Some("ann"), Some("bob")], ["a", "b/c"]);
    for _ in 0..40 {
        let (writer, reader) = (&stores[rng.usize(..2)], &stores[rng.usize(..2)]);
        let (tenant, name) = (rng.choice(tenants).unwrap(), rng.choice(names).unwrap());
        let is_note = rng.bool();
        match rng.choice(writer.snapshots().unwrap()).filter(|_| rng.u8(..3) == 0) {
            Some(old) => writer.remove_snapshot(&old.info.id).unwrap(),
            None => drop(save_as(writer, |info| {
                (info.tenant, info.created_at_ms) = (tenant.map(Into::into), rng.u64(..300));
                match is_note {
                    true => drop(info.metadata.insert("sandbank.step".into(), name.into())),
                    false => info.name = Some(name.into()),
                }
            })),
        }
        let mut own = reader.snapshots().unwrap().into_iter().map(|it| it.info).collect::<Vec<_>>();
        own.retain(|info| info.tenant.as_deref() == tenant);
        assert_eq!(reader.snapshots_of(tenant).unwrap(), own);
        let label = if is_note { Label::Note("sandbank.step", name) } else { Label::Name(name) };
        let is_wanted = |info: &SnapshotInfo| !info.created_at_ms.is_multiple_of(3);
        let expected = own.into_iter().filter(is_wanted).rfind(|info| {
            let text =
                if is_note { info.metadata.get("sandbank.step") } else { info.name.as_ref() };
            text.is_some_and(|text| text == name)
        });
        let found = reader.newest_snapshot(tenant, &[label], is_wanted).unwrap();
        assert_eq!(found.map(|it| it.info), expected);
    }
    for snapshot in stores[0].snapshots().unwrap() {
        stores[1].remove_snapshot(&snapshot.info.id).unwrap();
    }
    assert_eq!(site.keys("labels"), [""; 0]);
}

fn a_store_of_version_1_is_read_as_it_is_and_upgraded_by_a_writer(site: &Site) {
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/store-v1");
    let put_group = |group: &str| {
        for file in fs::read_dir(format!("{released}/{group}")).unwrap().map(Result::unwrap) {
            let key = format!("{group}/{}", file.file_name().display());
            site.put(&key, &fs::read(file.path()).unwrap());
        }
    };
    site.put("sandbank-store", b"sandbank-store 1\n");
    ["packs", "snapshots"].into_iter().for_each(put_group);
    let (store, late) = (site.open(), site.open());
    let old = named(&store, "version-1").unwrap();
    assert_eq!(named(&store, "version-2"), None);
    assert_sound(&store);
    assert_eq!(site.get("sandbank-store"), b"sandbank-store 1\n");

    let new = save_as(&site.open(), |info| info.name = Some("version-2".into()));
    assert_eq!(site.get("sandbank-store"), b"sandbank-store 2\n");
    for store in [store, late, site.open()] {
        assert!(save(&store, &[&noise(1, 1000)]).info.stored_bytes < 1000);
        assert_eq!(named(&store, "version-1").as_ref(), Some(&old));
        assert_eq!(named(&store, "version-2").as_ref(), Some(&new));
        assert!(vouches(&store, &old));
    }
}

#[test]
fn a_snapshot_and_a_look_up_list_neither_packs_nor_records() {
    let site = Site::folder();
    let (store, data) = (site.open(), noise(1, 100_000));
    let first = save(&store, &[&data]);
    let wanted = save_as(&store, |info| info.name = Some("wanted".into()));
    store.gc(GO).unwrap();
    // Whoever reads either of these fails.
    fs::create_dir(site.path(&format!("packs/{:032}", 0))).unwrap();
    fs::create_dir(site.path(&format!("snapshots/sn{:016}", 0))).unwrap();
    let store = site.open();
    assert!(vouches(&store, &first));
    assert!(save(&store, &[&data, b"new"]).info.stored_bytes < 2000);
    assert_eq!(named(&store, "wanted"), Some(wanted));
    assert!(store.snapshots().is_err() && store.gc(GO).is_err());
}

#[test]
fn a_label_without_a_record_means_nothing_and_gc_labels_a_record_without_one() {
    let site = Site::folder();
    let store = site.open();
    let [old, new] = [1, 2].map(|time| {
        save_as(&store, |info| (info.name, info.created_at_ms) = (Some("name".into()), time))
    });
    site.delete(&format!("snapshots/{}", new.info.id));
    assert_eq!(named(&store, "name").as_ref(), Some(&old));
    fs::remove_dir_all(site.path("labels")).unwrap();
    store.gc(GO).unwrap();
    assert_eq!(named(&store, "name"), Some(old));
}

#[test]
fn a_writer_skips_a_flood_of_packs_that_a_reader_still_finds() {
    let site = Site::folder();
    let (store, other, data) = (site.open(), site.open(), noise(1, 100_000));
    save(&store, &[b"first"]);
    let wanted = save(&other, &[&data, &data[1..]]);
    (0..20).for_each(|byte| drop(save(&other, &[&[byte]])));
    assert!(save(&store, &[&data]).info.stored_bytes > 100_000);
    assert_holds(&store, &wanted, &[&data, &data[1..]]);
}

#[test]
fn gc_notices_a_lost_pack_of_data() {
    let site = Site::folder();
    let store = site.open();
    let snapshot = save(&store, &[&noise(1, 2 << 20)]);
    site.delete(&site.packs().pop().unwrap().0);
    store.gc(GO).unwrap();
    assert!(!vouches(&store, &snapshot));
}

#[test]
fn a_running_server_notices_that_the_packs_are_gone() {
    let site = Site::folder();
    let store = site.open();
    let snapshot = save(&store, &[b"data"]);
    assert!(vouches(&store, &snapshot));
    site.keys("packs").iter().for_each(|key| site.delete(key));
    assert!(!vouches(&store, &snapshot));
    assert_holds(&site.open(), &save(&store, &[b"data"]), &[b"data"]);
}
