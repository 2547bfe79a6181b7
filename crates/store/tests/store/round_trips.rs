use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use fastrand::Rng;
use sandbank_api::ErrorCode::*;
use sandbank_api::RawPath;
use sandbank_store::*;

use crate::site::Site;
use crate::support::*;

on_both!(
    random_files_come_back_with_their_holes,
    a_second_server_shares_snapshots_and_data,
    a_small_change_to_large_things_stores_little,
    what_is_not_a_store_of_this_version_is_refused,
);

const BLOCK: usize = 4096;

fn random_files_come_back_with_their_holes(site: &Site) {
    let store = site.open();
    let writer = store.writer(GO).unwrap();
    let make = |seed: u64| {
        let mut rng = Rng::with_seed(seed);
        let file = tempfile::tempfile().unwrap();
        let (mut bytes, mut data, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rng.usize(0..6) {
            let most = if seed == 1 { 2500 } else { rng.choice([1, 20, 300]).unwrap() };
            let length = rng.usize(1..=most) * BLOCK;
            let piece = match rng.u8(0..3) {
                0 => noise(rng.u64(..), length),
                1 => vec![rng.u8(0..2); length],
                _ => {
                    bytes.resize(bytes.len() + length, 0);
                    continue;
                }
            };
            file.write_all_at(&piece, bytes.len() as u64).unwrap();
            ranges.push(bytes.len() as u64..(bytes.len() + length) as u64);
            bytes.extend(&piece);
            data.extend(piece);
        }
        bytes.truncate(bytes.len().saturating_sub(rng.usize(0..BLOCK)));
        let size = bytes.len() as u64;
        ranges.iter_mut().for_each(|range| range.end = range.end.min(size));
        file.set_len(size).unwrap();
        let content = writer.put_file(&file, size, GO).unwrap();
        assert_eq!(writer.put_stream(&mut &data[..], size, &ranges, GO).unwrap(), content);
        (content, bytes, ranges.iter().map(|range| range.end - range.start).sum::<u64>())
    };
    let files: Vec<_> = std::thread::scope(|scope| {
        let halves = [0..20, 20..40].map(|seeds| scope.spawn(|| Vec::from_iter(seeds.map(make))));
        halves.into_iter().flat_map(|half| half.join().unwrap()).collect()
    });
    finish(writer, &Vec::from_iter(files.iter().map(|file| file.0.clone()))).unwrap();

    let (store, mut rng) = (site.open(), Rng::with_seed(0));
    store.prefetch(&Vec::from_iter(files.iter().map(|file| &file.0)), GO).unwrap();
    let writer = store.writer(GO).unwrap();
    for (content, bytes, data_bytes) in &files {
        assert!(read(&store, content).unwrap() == *bytes);
        let ranges = store.data_ranges(content).unwrap();
        assert_eq!(ranges.iter().map(|range| range.end - range.start).sum::<u64>(), *data_bytes);
        let copy = tempfile::tempfile().unwrap();
        store.write_out(content, &copy, GO).unwrap();
        assert_eq!(writer.put_file(&copy, copy.metadata().unwrap().len(), GO).unwrap(), *content);
        let mut reader = store.reader(content);
        for _ in 0..10 {
            let start = rng.usize(0..=bytes.len());
            let mut piece = vec![0; rng.usize(0..=(bytes.len() - start).min(200_000))];
            reader.seek(SeekFrom::End(start as i64 - bytes.len() as i64)).unwrap();
            reader.read_exact(&mut piece).unwrap();
            assert!(piece == bytes[start..][..piece.len()]);
        }
    }
    assert_sound(&store);
}

fn a_second_server_shares_snapshots_and_data(site: &Site) {
    let (one, other) = (site.open(), site.open());
    assert_eq!(other.snapshots().unwrap(), []);
    let data = noise(1, 1 << 20);
    let first = save(&one, &[&data, b""]);
    let record = site.get(&format!("snapshots/{}", first.info.id));
    assert_eq!(first.info.stored_bytes, site.pack_bytes() + record.len() as u64);
    assert_eq!(other.snapshot(&first.info.id).unwrap(), first);
    assert_holds(&other, &first, &[&data, b""]);
    assert!(vouches(&other, &first));

    let second = save(&other, &[b"new", &data]);
    assert!(second.info.stored_bytes < 2000);
    assert_eq!(one.snapshots().unwrap(), [first.clone(), second.clone()]);
    assert_fails(one.writer(GO).unwrap().commit(second.clone()), AlreadyExists);
    other.remove_snapshot(&first.info.id).unwrap();
    assert_eq!(one.snapshots().unwrap(), [second]);
    assert!(!vouches(&one, &first));
    for id in [&*first.info.id, "../sandbank-store", ""] {
        assert_fails(one.snapshot(id), NotFound);
        assert_fails(one.remove_snapshot(id), NotFound);
    }
    assert_eq!(site.keys("leases"), [""; 0]);
}

fn a_small_change_to_large_things_stores_little(site: &Site) {
    let store = site.open();
    let path = |number: u64| RawPath::from(format!("/{}", sandbank_api::hex(&noise(number, 12))));
    let mut links: Links = (0..10_000).map(|n| vec![path(2 * n), path(2 * n + 1)]).collect();
    let writer = store.writer(GO).unwrap();
    let mut files: Vec<_> =
        (0..50_000).map(|n| put_bytes(&writer, &noise(n, 8)).unwrap()).collect();
    writer.put_links(&links).unwrap();
    finish(writer, &files).unwrap();

    let writer = store.writer(GO).unwrap();
    files[25_000] = put_bytes(&writer, b"changed").unwrap();
    links[5_000].push("/one/more".into());
    let mut snapshot = describe(&writer, &files).unwrap();
    snapshot.root.links = writer.put_links(&links).unwrap();
    let snapshot = writer.commit(snapshot).unwrap();
    assert!(snapshot.info.stored_bytes < 64 << 10, "{}", snapshot.info.stored_bytes);
    links.iter_mut().for_each(|group| group.sort());
    links.sort();
    let store = site.open();
    assert!(contents(&store, &snapshot).unwrap() == files);
    assert!(*store.links(&snapshot.root.links).unwrap() == links);

    let mut data = noise(0, 10 << 20);
    save(&store, &[&data]);
    data.insert(1 << 20, 0);
    assert!(save(&store, &[&data]).info.stored_bytes < 1 << 20);
}

fn what_is_not_a_store_of_this_version_is_refused(site: &Site) {
    site.put("photos/cat", b"mine");
    assert!(assert_fails(site.try_open(), InvalidArgument).contains("neither empty nor"));
    site.put("sandbank-store", b"sandbank-store 3\n");
    assert!(assert_fails(site.try_open(), Unsupported).contains("version 3"));
}

#[test]
fn a_huge_file_of_many_holes_costs_only_its_data() {
    let site = Site::folder();
    let (store, file) = (site.open(), tempfile::tempfile().unwrap());
    let starts = || (0..3000).map(|number| number << 28);
    starts().for_each(|start| file.write_all_at(&noise(start, BLOCK), start).unwrap());
    file.set_len(1 << 40).unwrap();
    let writer = store.writer(GO).unwrap();
    let content = writer.put_file(&file, 1 << 40, GO).unwrap();
    finish(writer, std::slice::from_ref(&content)).unwrap();

    let ranges = Vec::from_iter(starts().map(|start| start..start + BLOCK as u64));
    assert_eq!(store.data_ranges(&content).unwrap(), ranges);
    let (mut reader, mut block) = (store.reader(&content), [0; BLOCK]);
    for start in starts().rev() {
        reader.seek(SeekFrom::Start(start)).unwrap();
        reader.read_exact(&mut block).unwrap();
        assert!(block[..] == noise(start, BLOCK));
    }
    let copy = tempfile::tempfile().unwrap();
    store.write_out(&content, &copy, GO).unwrap();
    let metadata = copy.metadata().unwrap();
    assert!(metadata.len() == 1 << 40 && metadata.blocks() * 512 < 32 << 20);
}

#[test]
fn bad_input_is_refused_and_spoils_nothing() {
    let site = Site::folder();
    let store = site.open();
    let (writer, file) = (store.writer(GO).unwrap(), tempfile::tempfile().unwrap());
    file.write_all_at(b"short", 0).unwrap();
    assert_fails(writer.put_file(&file, 6, GO), SizeMismatch);
    assert_fails(writer.put_file(&file, 5, &|| true), Cancelled);
    let stream = |size, ranges: &[_]| writer.put_stream(&mut &b"short"[..], size, ranges, GO);
    assert_fails(stream(9, &[0..3, 4..7]), SizeMismatch);
    assert_fails(stream(9, &[0..2, 1..3]), InvalidArgument);
    assert_fails(stream(2, &[0..1, 2..3]), InvalidArgument);
    assert_fails(stream(u64::MAX, &[]), InvalidArgument);
    assert_eq!(stream(0, &[]).unwrap(), Content::default());
    let content = writer.put_file(&file, 4, GO).unwrap();
    let snapshot = finish(writer, &[content]).unwrap();
    assert_holds(&store, &snapshot, &[b"shor"]);
    assert_fails(store.hold("../packs", &snapshot), InvalidArgument);
}
