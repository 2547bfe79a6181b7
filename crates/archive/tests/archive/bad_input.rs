use sandbank_api::ErrorCode;
use sandbank_archive::UnpackOptions;
use tar::{EntryType, Header};

use crate::support::*;

#[test]
fn nothing_lands_outside_the_target() {
    let place = Place::new();
    place.run("mkdir out outside; echo canary > outside/canary; ln -s ../outside out/there");
    let absolute = place.path("outside/canary").display().to_string();
    for members in [
        &["ok=1", "../outside/canary=x"][..],
        &["a/../../outside/new=x"],
        &[&format!("{absolute}=x")],
        &["link->../outside", "link/canary=x"],
        &["link->../outside", "link/new/"],
        &["link->../outside", "hard=>link/canary"],
        &["hard=>../outside/canary"],
        &["hard=>there/canary"],
        &[&format!("hard=>{absolute}")],
        &[".->../outside"],
    ] {
        let error = place.fails_cleanly(|| place.unpack("out", &tar_of(members)));
        assert_eq!(error.code, ErrorCode::UnsafeArchive, "{members:?}: {error}");
    }
    let zip = place.run("cd out; bsdtar -cPf - --format=zip ../outside/canary");
    assert_eq!(place.fails_cleanly(|| place.unpack("out", &zip)).code, ErrorCode::UnsafeArchive);
}

#[test]
fn an_archive_cut_anywhere_is_corrupt() {
    let place = Place::new();
    place.run("mkdir source; seq 300 > source/a; ln -s a source/b; truncate -s 1M source/c");
    let (tar, _) = place.pack("source", &Default::default()).unwrap();
    std::fs::write(place.path("tar"), &tar).unwrap();
    let zip = place.run("bsdtar -cf zip --format=zip source; cat zip");
    for (archive, step) in
        [(tar, 128), (place.run("gzip < tar"), 13), (place.run("zstd < tar"), 13), (zip, 29)]
    {
        for length in (0..archive.len()).step_by(step).chain([archive.len() - 1]) {
            let error = place.unpack("out", &archive[..length]).unwrap_err();
            assert_eq!(error.code, ErrorCode::Corrupt, "{length} of {}: {error}", archive.len());
        }
    }
    assert_eq!(place.run("ls -A"), b"source\ntar\nzip\n");
}

#[test]
fn other_formats_are_named_and_garbage_is_corrupt() {
    let place = Place::new();
    place.run("echo text > BZh9");
    for name in ["bzip2", "xz"] {
        let error =
            place.unpack("out", &place.run(&format!("bsdtar -cf - --{name} ."))).unwrap_err();
        assert!(error.code == ErrorCode::Unsupported && error.message.contains(name), "{error}");
    }
    for garbage in ["seq 1000", "seq 1000 | gzip", "tar -cz BZh9; echo trailing"] {
        let error = place.fails_cleanly(|| place.unpack("out", &place.run(garbage)));
        assert_eq!(error.code, ErrorCode::Corrupt, "{garbage}");
    }
    let report = place.unpack("out", &place.run("tar -c BZh9; echo trailing")).unwrap();
    assert_eq!((report.entries, skipped(&report)), (1, vec![".".into()]));
    assert_eq!(place.unpack("empty", &tar_of(&[])).unwrap().entries, 0);
    assert!(place.path("empty").is_dir());
}

#[test]
fn limits_are_exact() {
    let place = Place::new();
    let archive = tar_of(&["./", "a=123", "b/", "b/c=45"]);
    let limited = |max_members, max_bytes| {
        let options = UnpackOptions { max_members, max_bytes, ..Default::default() };
        place.unpack_with("out", &archive[..], &options, &|| false)
    };
    assert_eq!(place.fails_cleanly(|| limited(Some(2), None)).code, ErrorCode::LimitExceeded);
    assert_eq!(place.fails_cleanly(|| limited(None, Some(4))).code, ErrorCode::LimitExceeded);
    assert_eq!(limited(Some(3), Some(5)).unwrap().bytes, 5);
}

#[test]
fn no_header_decides_how_much_memory_is_used() {
    let place = Place::new();
    let huge = |kind| {
        let mut header = Header::new_gnu();
        header.set_path("name").unwrap();
        header.set_entry_type(kind);
        header.set_size(u64::MAX);
        header.set_cksum();
        header.as_bytes().to_vec()
    };
    let kinds = [EntryType::XHeader, EntryType::GNULongName, EntryType::Regular];
    for archive in kinds.map(huge).into_iter().chain([place.run("seq 9 | zstd --long=30")]) {
        let error = place.fails_cleanly(|| place.unpack("out", &archive));
        assert_eq!(error.code, ErrorCode::LimitExceeded, "{error}");
    }
}

#[test]
fn privileges_and_devices_are_left_out_and_reported() {
    let place = Place::new();
    let archive = place.run(
        "mkdir source; cd source; mknod null c 1 3; touch marked suid; chown 7:7 suid; chmod 6755 suid
        python3 -c 'import os; os.setxattr(\"marked\", \"trusted.overlay.opaque\", b\"y\")'
        tar -c --xattrs null suid marked",
    );
    assert_eq!(skipped(&place.unpack("out", &archive).unwrap()), ["null", "suid", "marked"]);
    assert_eq!(place.run("ls out; stat -c '%a %u' out/suid"), b"marked\nsuid\n755 0\n");
    assert!(place.tree("out").values().all(|facts| facts.xattrs.is_empty()));
}
