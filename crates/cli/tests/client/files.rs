//! The file contract, from Rust.

use std::fs::{self, File, Permissions};
use std::io::{Cursor, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use sandbank_client::api::*;
use sandbank_client::{DownloadOptions, UploadOptions};

use crate::support::*;

#[test]
fn any_name_and_any_size_round_trip() {
    let bench = Bench::new();
    let names: [&[u8]; 4] =
        [b"plain", b"a b&c=d+%20#?\r\n", b"\xff\xfe", "r\u{e9}sum\u{e9}".as_bytes()];
    for (name, length) in names.into_iter().zip([0, 1, 300_000, LARGE]) {
        let data = pattern(length);
        let info = bench.sandbox.write(&WriteFile::new(name), &data, &plain()).unwrap();
        assert_eq!((info.name.as_bytes(), info.size), (name, length as u64));
        assert!(bench.sandbox.read(&ReadFile::new(name), &plain()).unwrap() == data);
    }
    assert_eq!(bench.names().len(), names.len());
}

#[test]
fn each_failure_has_its_code() {
    let bench = Bench::new();
    let (sandbox, control) = (&bench.sandbox, &plain());
    bench.shell("touch file; ln -s nowhere dangling; mkdir closed; chmod 0 closed");
    let exists = |path| sandbox.exists(&StatFile::new(path), control);
    assert_eq!(["dangling", "absent", "file/below"].map(exists), [Ok(true), Ok(false), Ok(false)]);
    assert_eq!(code(exists("closed/inside")), ErrorCode::PermissionDenied);
    assert_eq!(code(exists("a\0b")), ErrorCode::InvalidPath);
    assert_eq!(code(sandbox.open_reader(&ReadFile::new("absent"), control)), ErrorCode::NotFound);
    assert_eq!(
        code(sandbox.open_writer(&WriteFile::new("/etc/x"), control)),
        ErrorCode::PermissionDenied
    );
    // Refused while the body is still being sent.
    assert_eq!(
        code(sandbox.write(&WriteFile::new("/etc/x"), &pattern(5_000_000), control)),
        ErrorCode::PermissionDenied
    );
    assert_eq!(
        code(sandbox.import_tar(
            &ImportTar::new("/etc/x"),
            &mut std::io::repeat(0).take(1 << 32),
            control
        )),
        ErrorCode::PermissionDenied
    );
    assert_eq!(code(sandbox.client().connect("no/such id", control)), ErrorCode::SandboxGone);
    let stranger = client(format!("http://{}", bench.address), "wrong-key");
    assert_eq!(code(stranger.list(control)), ErrorCode::Unauthorized);
    assert!(!format!("{stranger:?}").contains("wrong-key"));
}

#[test]
fn the_small_calls_do_what_they_say() {
    let bench = Bench::new();
    let (sandbox, control) = (&bench.sandbox, &plain());
    let file = |path: &str| BatchFile { write: WriteFile::new(path), data: path.as_bytes().into() };
    let written = sandbox.write_batch(&WriteBatch { files: ["a", "b"].map(file).into() }, control);
    assert_eq!(written.unwrap().len(), 2);
    sandbox.make_dir(&MakeFolder::new("d"), control).unwrap();
    let (mut rename, mut chmod, mut link) =
        (RenameFile::new("a"), ChangeMode::new("d/a"), MakeSymlink::new("l"));
    (rename.target, chmod.mode, link.target) = ("d/a".into(), Some(0o600), "d/a".into());
    sandbox.rename(&rename, control).unwrap();
    sandbox.chmod(&chmod, control).unwrap();
    sandbox.symlink(&link, control).unwrap();
    sandbox.remove(&RemoveFile::new("b"), control).unwrap();
    assert_eq!(bench.shell("ls; cat l; stat -Lc %a l"), "d\nl\na600\n");
    assert!(bench.read("/proc/meminfo").starts_with(b"MemTotal:"));
}

#[test]
fn a_range_moves_only_its_bytes() {
    let bench = Bench::new();
    let (proxy, sandbox) = bench.proxied();
    let data = pattern(1_000_000);
    bench.write("file", &data);
    let mut request = ReadFile::new("file");
    (request.offset, request.length) = (500_000, Some(4096));
    assert!(sandbox.read(&request, &plain()).unwrap() == data[500_000..][..4096]);
    assert!(proxy.traffic().1 < 8192);
    request.offset = 2_000_000;
    assert_eq!(sandbox.read(&request, &plain()).unwrap(), b"");
}

#[test]
fn a_reader_acts_like_a_local_file() {
    let bench = Bench::new();
    let data = pattern(2_000_000);
    bench.write("file", &data);
    let seek = prop_oneof![
        (0..2_100_000u64).prop_map(SeekFrom::Start),
        (-300_000..300_000i64).prop_map(SeekFrom::Current),
        (-2_100_000..10i64).prop_map(SeekFrom::End),
    ];
    let steps = prop::collection::vec((seek, 0..400_000u64), 1..8);
    let config = ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&steps, |steps| {
        let mut remote = bench.sandbox.open_reader(&ReadFile::new("file"), &plain()).unwrap();
        let mut model = Cursor::new(&data);
        for (target, length) in steps {
            prop_assert_eq!(remote.seek(target).ok(), model.seek(target).ok());
            let (mut got, mut expected) = (Vec::new(), Vec::new());
            (&mut remote).take(length).read_to_end(&mut got).unwrap();
            (&mut model).take(length).read_to_end(&mut expected).unwrap();
            prop_assert!(got == expected);
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_reader_refuses_to_seek_into_another_version() {
    let bench = Bench::new();
    bench.write("file", b"first");
    let mut reader = bench.sandbox.open_reader(&ReadFile::new("file"), &plain()).unwrap();
    reader.read_exact(&mut [0; 5]).unwrap();
    bench.write("file", b"second");
    reader.rewind().unwrap();
    assert_eq!(code(reader.read_with(&mut [0; 5], &plain())), ErrorCode::VersionConflict);
}

#[test]
fn a_writer_changes_the_file_only_by_a_commit() {
    let bench = Bench::new();
    bench.write("file", b"old");
    let mut control = plain();
    control.chunk_size = Some(1000);
    let data = pattern(4500);
    let written = |size| {
        let mut request = WriteFile::new("file");
        request.size = size;
        let mut writer = bench.sandbox.open_writer(&request, &control).unwrap();
        for part in [&data[..700], &data[700..3900], &data[3900..]] {
            writer.write_all(part).unwrap();
        }
        writer
    };
    drop(written(None));
    written(None).abort().unwrap();
    assert_eq!(code(written(Some(4501)).commit(&control)), ErrorCode::SizeMismatch);
    let mut full = written(Some(4500));
    assert_eq!(code(full.write_with(b"!", &control)), ErrorCode::SizeMismatch);
    assert_eq!(code(full.commit(&control)), ErrorCode::SizeMismatch);
    assert_eq!((bench.read("file"), bench.names()), (b"old".into(), vec!["file".into()]));
    written(None).commit(&control).unwrap();
    assert!(bench.read("file") == data);
}

#[test]
fn a_file_keeps_its_mode_and_time_both_ways() {
    let bench = Bench::new();
    let (sandbox, control) = (&bench.sandbox, &plain());
    let mut file = File::create(bench.local("script")).unwrap();
    file.write_all(b"text").unwrap();
    file.set_permissions(Permissions::from_mode(0o4750)).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::new(1_000_000_000, 123)).unwrap();
    sandbox
        .upload(&bench.local("script"), &"a/b".into(), &UploadOptions::default(), control)
        .unwrap();
    symlink("new/folder/copy", bench.local("link")).unwrap();
    for target in [bench.local("link"), "/dev/null".into()] {
        let report = sandbox.download(&"a/b".into(), &target, &DownloadOptions::default(), control);
        assert_eq!(report.unwrap().bytes, 4);
    }
    let copy = fs::metadata(bench.local("new/folder/copy")).unwrap();
    assert_eq!(
        (copy.mode() & 0o7777, copy.mtime(), copy.mtime_nsec()),
        (0o750, 1_000_000_000, 123)
    );
    assert!(bench.local("link").is_symlink());
}

#[test]
fn a_folder_merges_both_ways_less_what_is_excluded() {
    let bench = Bench::new();
    let (sandbox, control) = (&bench.sandbox, &plain());
    fs::create_dir_all(bench.local("in/empty")).unwrap();
    for name in ["in/kept", "in/a.log"] {
        fs::write(bench.local(name), name).unwrap();
    }
    symlink("/absolute", bench.local("in/link")).unwrap();
    std::os::unix::net::UnixListener::bind(bench.local("in/socket")).unwrap();
    bench.write("there/before", b"");
    let mut options = UploadOptions::default();
    options.exclude = vec!["*.log".into()];
    let report = sandbox.upload(&bench.local("in"), &"there".into(), &options, control).unwrap();
    let skipped: Vec<_> = report.skipped.iter().map(|each| each.path.to_string()).collect();
    assert_eq!((report.entries, skipped.join(" ")), (3, "a.log socket".into()));
    assert_eq!(bench.shell("ls there"), "before\nempty\nkept\nlink\n");

    sandbox
        .download(&"there".into(), &bench.local("x/out"), &DownloadOptions::default(), control)
        .unwrap();
    assert_eq!(fs::read(bench.local("x/out/kept")).unwrap(), b"in/kept");
    assert_eq!(fs::read_link(bench.local("x/out/link")).unwrap().as_os_str(), "/absolute");
    options.append = true;
    assert_eq!(
        code(sandbox.upload(&bench.local("in"), &"there".into(), &options, control)),
        ErrorCode::InvalidArgument
    );
}

#[test]
fn a_local_fifo_streams() {
    let bench = Bench::new();
    let (fifo, data) = (bench.local("fifo"), pattern(300_000));
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, 0o600.into()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| fs::write(&fifo, &data).unwrap());
        bench.sandbox.upload(&fifo, &"file".into(), &UploadOptions::default(), &plain()).unwrap();
        let reader = scope.spawn(|| fs::read(&fifo).unwrap());
        bench
            .sandbox
            .download(&"file".into(), &fifo, &DownloadOptions::default(), &plain())
            .unwrap();
        assert!(reader.join().unwrap() == data);
    });
}

#[test]
fn a_local_file_that_changes_is_not_uploaded() {
    let bench = Bench::new();
    for new_length in [LARGE as u64 / 2, LARGE as u64 + 1] {
        let file = File::create(bench.local("big")).unwrap();
        file.set_len(LARGE as u64).unwrap();
        let control = on_progress(move |_| Ok(file.set_len(new_length)?));
        let result = bench.sandbox.upload(
            &bench.local("big"),
            &"big".into(),
            &UploadOptions::default(),
            &control,
        );
        assert_eq!(code(result), ErrorCode::VersionConflict);
    }
    assert_eq!(bench.names(), [""; 0]);
}
