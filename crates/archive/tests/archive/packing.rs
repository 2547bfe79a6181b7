use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicUsize, Ordering};

use sandbank_api::{Compression, Error, ErrorCode, Result, TransferReport};
use sandbank_archive::{PackOptions, UnpackOptions, pack};

use crate::support::*;

/// Packs `source`, and runs `disturb` when the first bytes come out.
fn pack_disturbed(
    place: &Place,
    compression: Compression,
    disturb: impl FnOnce() -> io::Result<()>,
) -> (Vec<u8>, Result<TransferReport>) {
    struct Disturbing<F>(Vec<u8>, Option<F>);
    impl<F: FnOnce() -> io::Result<()>> Write for Disturbing<F> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1.take().map_or(Ok(()), |disturb| disturb())?;
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut into = Disturbing(Vec::new(), Some(disturb));
    let options = PackOptions { compression, ..Default::default() };
    let result = pack(place.handle("source").as_fd(), &options, &mut into, &|| false);
    (into.0, result)
}

fn with_large_file() -> (Place, File) {
    let place = Place::new();
    place.run("mkdir source; seq 200000 > source/log; cp source/log first; echo > source/next");
    let file = File::options().write(true).open(place.path("source/log")).unwrap();
    (place, file)
}

#[test]
fn a_file_that_is_rewritten_or_shrinks_is_an_error_and_the_stream_is_not_whole() {
    let changes: [fn(&File) -> io::Result<()>; 3] = [
        |file| file.set_len(500_000),
        |file| file.write_all_at(b"new", 0),
        |file| file.set_len(0).and_then(|()| file.write_all_at(&vec![b'x'; 2 << 20], 0)),
    ];
    for (change, compression) in
        changes.into_iter().zip([Compression::None, Compression::Gzip, Compression::Zstd])
    {
        let (place, file) = with_large_file();
        let (archive, result) = pack_disturbed(&place, compression, || change(&file));
        let error = result.unwrap_err();
        assert_eq!(error.code, ErrorCode::VersionConflict);
        assert!(error.message.contains("log"), "{error}");
        assert_eq!(place.unpack("out", &archive).unwrap_err().code, ErrorCode::Corrupt);
    }
}

#[test]
fn a_file_that_grew_is_cut_and_one_that_vanished_is_reported() {
    let (place, file) = with_large_file();
    // The first of these is open by then, and `next` is too far ahead for that.
    place.run("cd source; seq -f more%03g 100 | xargs touch");
    let (archive, result) = pack_disturbed(&place, Compression::None, || {
        fs::remove_file(place.path("source/next"))?;
        fs::write(place.path("source/more001"), "rewritten")?;
        file.write_all_at(b"more", file.metadata()?.len())
    });
    assert_eq!(skipped(&result.unwrap()), ["next"]);
    place.unpack("out", &archive).unwrap();
    assert!(place.read("out/log") == place.read("first"));
    assert!(place.read("out/more001") == place.read("source/more001"));
}

#[test]
fn the_streams_error_comes_back_unchanged() {
    let error = Error::new(ErrorCode::Timeout, "no progress");
    let broken = || Err(error.clone().into());
    assert_eq!(pack_disturbed(&with_large_file().0, Compression::Gzip, broken).1, Err(error));
}

#[test]
fn a_cancel_stops_it_inside_a_file() {
    let place = Place::new();
    place.run("head -c 16M /dev/zero > large");
    let (asked, mut archive) = (AtomicUsize::new(0), Vec::new());
    let cancelled = || asked.fetch_add(1, Ordering::Relaxed) > 0;
    let result = pack(place.handle("").as_fd(), &Default::default(), &mut archive, &cancelled);
    assert_eq!(result, Err(Error::cancelled()));
    assert!(archive.len() < 8 << 20);
}

#[test]
fn what_cannot_be_packed_is_reported() {
    let place = Place::new();
    place.run("mkdir -p source/proc source/.sandbank-staging-1; mknod source/null c 1 3");
    let _socket = UnixListener::bind(place.path("source/socket")).unwrap();
    with_own_mounts(|| {
        place.run("cd source; : > bound; mount --bind null bound; mount -t proc proc proc");
        let (archive, report) = place.pack("source", &Default::default()).unwrap();
        assert_eq!(skipped(&report), ["bound", "null", "proc", "socket"]);
        assert_eq!(place.unpack("out", &archive).unwrap(), TransferReport::default());
        let error = place.pack("source/proc", &Default::default()).unwrap_err();
        assert_eq!(error.code, ErrorCode::Unsupported);
    });
}

#[test]
fn what_cannot_be_read_is_an_error() {
    for (setup, name) in [(": > source/a/file", "a/file"), ("mkdir source/a/folder", "a/folder")] {
        let place = Place::new();
        place.run(&format!("umask 022; mkdir -p source/a; umask 077; {setup}"));
        let error = as_user(0o022, || place.pack("source", &Default::default()).unwrap_err());
        assert_eq!(error.code, ErrorCode::PermissionDenied);
        assert!(error.message.contains(name), "{error}");
    }
}

#[test]
fn exclude_agrees_with_git_in_both_directions() {
    let place = Place::new();
    place.run(
        "mkdir source; cd source; mkdir -p build/x src/build src/deep
        touch '{top,x}' build/x/keep.log src/build/b src/deep/build a.log keep.log top src/top src/deep/c.log",
    );
    let text = "\u{feff}build/\r\n# comment\r\n*.log\r\n!keep.log\r\n/top\r\n{top,x}\r\n";
    fs::write(place.path("rules"), text).unwrap();
    let by_git = place.run("git init -q; git --work-tree=source ls-files -o -X $PWD/rules");
    let left_out = ["a.log", "build", "src/build", "src/deep/c.log", "top", "{top,x}"];

    let exclude = vec![text.to_owned()];
    let options = PackOptions { exclude: exclude.clone(), ..Default::default() };
    let (archive, report) = place.pack("source", &options).unwrap();
    assert_eq!(skipped(&report), left_out);
    place.unpack("packed", &archive).unwrap();
    let (whole, _) = place.pack("source", &Default::default()).unwrap();
    let options = UnpackOptions { exclude, ..Default::default() };
    let report = place.unpack_with("unpacked", &whole[..], &options, &|| false).unwrap();
    assert_eq!(skipped(&report), left_out);
    for out in ["packed", "unpacked"] {
        let files = place.run(&format!("cd {out}; git ls-files -o"));
        assert_eq!(String::from_utf8_lossy(&files), String::from_utf8_lossy(&by_git));
    }

    let options = PackOptions { exclude: vec!["[z-a]".into()], ..Default::default() };
    assert_eq!(place.pack("source", &options).unwrap_err().code, ErrorCode::InvalidArgument);
}
