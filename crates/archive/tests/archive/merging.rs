//! Unpacking into a folder that holds things already.

use std::fs;
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};

use sandbank_api::{Error, ErrorCode};

use crate::support::*;

fn with_target() -> Place {
    let place = Place::new();
    place.run(
        "umask 022; mkdir -p out/a/b out/z outside; chmod 711 out; echo canary > outside/canary
        cd out; echo old > a/b/file; echo other > a/other; echo z > zfile; ln -s ../outside/canary link
        find . -exec touch -h -d @1000 {} +",
    );
    place
}

/// A stream with no bytes, that runs a function when it is read.
struct Ending<F>(F);

impl<F: FnMut() -> io::Result<()>> Read for Ending<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0().map(|()| 0)
    }
}

#[test]
fn files_are_replaced_and_folders_merged() {
    let place = with_target();
    let archive = tar_of(&["./", "a/b/", "a/b/file=new", "a/c/d=added", "link=plain"]);
    place.unpack("out", &archive).unwrap();
    let files = ["out/a/b/file", "out/a/c/d", "out/link", "out/a/other", "outside/canary"];
    assert_eq!(
        files.map(|name| place.read(name)),
        ["new", "added", "plain", "other\n", "canary\n"]
    );
    let folders = ["out", "out/a", "out/a/b", "out/a/c"];
    assert_eq!(folders.map(|name| place.mode(name)), [0o711, 0o755, 0o750, 0o755]);
    assert_eq!(place.run("ls -A out; stat -c %Y out/a/b"), b"a\nlink\nz\nzfile\n0\n");
}

#[test]
fn the_last_member_of_a_name_wins() {
    let place = Place::new();
    let members = ["f=1", "h=>f", "f=2", "s->/x", "s=3", "t=4", "t->f", "d/in=5", "d=6", "e->/x"];
    place.unpack("out", &tar_of(&[&members[..], &["e/", "e/in=7", "x/../y=8"]].concat())).unwrap();
    let read = |name| place.read(&format!("out/{name}"));
    assert_eq!(
        ["f", "h", "s", "t", "d", "e/in", "y"].map(read),
        ["2", "1", "3", "2", "6", "7", "8"]
    );
}

#[test]
fn a_conflict_late_in_the_commit_undoes_it_all() {
    for (last, code) in [("z=file", ErrorCode::IsADirectory), ("zfile/", ErrorCode::NotADirectory)]
    {
        let place = with_target();
        let archive = tar_of(&["a/", "a/b/", "a/b/file=new", "a/new/x=1", "link=2", "new=3", last]);
        assert_eq!(place.fails_cleanly(|| place.unpack("out", &archive)).code, code);
    }
}

#[test]
fn a_user_merges_and_undoes_read_only_folders() {
    let place = Place::with_sample();
    let (archive, _) = place.pack("source", &Default::default()).unwrap();
    for _ in 0..2 {
        assert_eq!(as_user(0o077, || place.unpack("out", &archive)).unwrap().skipped, []);
        assert_alike(place.tree("out"), place.tree("source"), |_| {}, "merged");
    }
    place.run(
        "cd source; mkdir -m 500 closed; mkdir -p z; : > z/new; echo new > locked/in/file
        chmod 0 locked; python3 -c 'import os; os.setxattr(\"locked\", \"user.d\", b\"2\")'
        mkdir ../out/z",
    );
    let (archive, _) = place.pack("source", &Default::default()).unwrap();
    let error = place.fails_cleanly(|| as_user(0o022, || place.unpack("out", &archive)));
    assert_eq!(error.code, ErrorCode::PermissionDenied);
    assert!(error.message.contains("z/new"), "{error}");
}

#[test]
fn a_link_in_the_target_is_followed_only_to_a_folder_inside() {
    let place = with_target();
    place.run("cd out; ln -s a/b near; ln -s $PWD/z absolute; ln -s ../outside far; ln -s .. up");
    place.unpack("out", &tar_of(&["near/", "near/x=1", "absolute/y=2"])).unwrap();
    assert_eq!([place.read("out/a/b/x"), place.read("out/z/y")], ["1", "2"]);
    assert!(place.path("out/near").is_symlink());

    place.run("ln -s later out/via");
    for members in [
        &["absolute/y=3", "far/canary=x"][..],
        &["near/x=3", "up/x=1"],
        &["far/"],
        &["later->../outside", "via/canary=x"],
    ] {
        let error = place.fails_cleanly(|| place.unpack("out", &tar_of(members)));
        assert_eq!(error.code, ErrorCode::UnsafeArchive, "{members:?}: {error}");
    }
}

#[test]
fn another_mount_or_a_full_disk_fails_cleanly() {
    let place = with_target();
    with_own_mounts(|| {
        place.run("mount -t tmpfs -o size=64k tmpfs out/z");
        let archive = tar_of(&["a/b/file=new", "z/", "z/file=1"]);
        let error = place.fails_cleanly(|| place.unpack("out", &archive));
        assert_eq!(error.code, ErrorCode::CrossDevice);
        let archive = tar_of(&[&format!("small={}", "x".repeat(100_000))]);
        assert_eq!(
            place.fails_cleanly(|| place.unpack("out/z", &archive)).code,
            ErrorCode::NoSpace
        );
    });
}

#[test]
fn a_broken_stream_or_a_cancel_after_the_last_byte_changes_nothing() {
    let place = with_target();
    let options = Default::default();
    for archive in [
        tar_of(&["a/b/file=new"]),
        place.run("tar -cz outside"),
        place.run("tar -c outside | zstd"),
        place.run("bsdtar -cf - --format=zip outside"),
    ] {
        let broken = Error::new(ErrorCode::Unavailable, "the connection broke");
        let source = archive.chain(Ending(|| Err(broken.clone().into())));
        let error = place.fails_cleanly(|| place.unpack_with("out", source, &options, &|| false));
        assert_eq!(error, broken);

        let ended = AtomicBool::new(false);
        let source = archive.chain(Ending(|| {
            ended.store(true, Ordering::Relaxed);
            Ok(())
        }));
        let cancelled = || ended.load(Ordering::Relaxed);
        let error = place.fails_cleanly(|| place.unpack_with("x/y", source, &options, &cancelled));
        assert_eq!(error, Error::cancelled());
    }
}

#[test]
fn a_parent_that_appears_meanwhile_is_merged_into() {
    let place = Place::new();
    let archive = tar_of(&["./", "file=1"]);
    let source = archive.chain(Ending(|| fs::create_dir_all(place.path("shared/theirs"))));
    place.unpack_with("shared/ours", source, &Default::default(), &|| false).unwrap();
    assert_eq!(place.run("ls -A . shared"), b".:\nshared\n\nshared:\nours\ntheirs\n");
    assert_eq!((place.read("shared/ours/file"), place.mode("shared/ours")), ("1".into(), 0o750));
}
