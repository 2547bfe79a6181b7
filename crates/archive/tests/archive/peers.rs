//! Other programs read what we write, and we read what they write.

use std::fs;

use sandbank_api::{Compression, ErrorCode};
use sandbank_archive::PackOptions;

use crate::support::*;

#[test]
fn gnu_tar_bsdtar_and_python_read_our_archives() {
    let place = Place::with_sample();
    for (compression, reader) in [
        (Compression::None, "tar --xattrs -xpf ours -C out"),
        (Compression::Gzip, "tar --xattrs -xpzf ours -C out"),
        (Compression::Zstd, "zstd -dc ours | tar --xattrs -xpf - -C out"),
        (
            Compression::None,
            "bsdtar -xpf ours -C out; chmod --reference=source out; touch -r source out",
        ),
        (
            Compression::None,
            "python3 -c 'import tarfile as t; a = t.open(\"ours\")
a.extraction_filter = lambda member, _: member; a.extractall(\"out\")'",
        ),
    ] {
        let options = PackOptions { compression, ..Default::default() };
        fs::write(place.path("ours"), place.pack("source", &options).unwrap().0).unwrap();
        place.run(&format!("rm -rf out; mkdir out; {reader}"));
        // Python restores no xattrs and no time of a link, and holds times as floats.
        let blur = |facts: &mut Facts| {
            if reader.starts_with("python") {
                (facts.xattrs, facts.nanos, facts.seconds) = (Vec::new(), 0, 0);
            }
        };
        assert_alike(place.tree("out"), place.tree("source"), blur, reader);
    }
}

#[test]
fn we_read_pax_archives_exactly() {
    let place = Place::with_sample();
    for (index, writer) in [
        "tar -c --xattrs --format=pax --sparse --sparse-version=0.0 .",
        "tar -c --xattrs --format=pax --sparse --sparse-version=0.1 . | gzip",
        "tar -c --xattrs --format=pax --sparse --sparse-version=1.0 . | zstd --long",
        "tar -c --xattrs --format=pax --sparse . | split -b 100K --filter=gzip",
        "tar -c --xattrs --format=pax --sparse . | split -b 100K --filter=zstd",
        "bsdtar -czf - --format=pax .",
        "bsdtar -cf - --zstd --format=pax --options=xattrheader=LIBARCHIVE .",
    ]
    .into_iter()
    .enumerate()
    {
        let out = format!("out{index}");
        let report = place.unpack(&out, &place.run(&format!("cd source; {writer}"))).unwrap();
        assert_alike(place.tree(&out), place.tree("source"), |_| {}, writer);
        assert_eq!((report.entries + 1, report.skipped), (place.tree(&out).len() as u64, vec![]));
    }
}

#[test]
fn we_read_formats_that_keep_less() {
    let place = Place::with_sample();
    let python = "python3 -c 'import sys, tarfile as t
with t.open(fileobj=sys.stdout.buffer, mode=\"w|\") as archive: archive.add(\".\")'";
    for (out, writer, keeps_holes) in [
        ("gnu", "tar -c --format=gnu --sparse --label=volume .", true),
        ("oldgnu", "tar -c --format=oldgnu --sparse --listed-incremental=../state .", true),
        ("python", python, false),
    ] {
        place.unpack(out, &place.run(&format!("cd source; {writer}"))).unwrap();
        let blur = |facts: &mut Facts| {
            (facts.xattrs, facts.nanos) = (Vec::new(), 0);
            facts.sparse &= keeps_holes;
        };
        assert_alike(place.tree(out), place.tree("source"), blur, writer);
    }
}

#[test]
fn we_read_ustar_v7_and_git_archive() {
    let place = Place::new();
    let deep = format!("{0}/{0}/file", "d".repeat(60));
    place.run(&format!(
        "mkdir -p source/$(dirname {deep}); cd source; echo deep > {deep}; echo x > run
        chmod 755 run; ln -s run link; touch -d @-86400 run; git init -q; git add .
        git -c user.name=A -c user.email=a@example.org commit -qm first"
    ));
    for (out, writer) in [
        ("ustar", "tar -c --format=ustar --mtime=@5 *"),
        ("git", "git archive HEAD"),
        ("git-gzip", "git archive --format=tar.gz HEAD"),
        ("git-zip", "git archive --format=zip HEAD"),
    ] {
        let report = place.unpack(out, &place.run(&format!("cd source; {writer}"))).unwrap();
        assert_eq!((report.entries, report.bytes, report.skipped_count), (5, 7, 0), "{writer}");
        assert_eq!(place.read(&format!("{out}/{deep}")), "deep\n");
        assert_eq!(fs::read_link(place.path(out).join("link")).unwrap().as_os_str(), "run");
        assert_eq!(place.mode(&format!("{out}/run")) & 0o755, 0o755);
    }
    place.unpack("v7", &place.run("tar -c --format=v7 --mtime=@5 -C source run")).unwrap();
    assert_eq!(place.read("v7/run"), "x\n");
    place.unpack("old", &place.run("tar -c --format=gnu -C source run run")).unwrap();
    assert_eq!(place.run("stat -c %Y old/run"), b"-86400\n");
}

#[test]
fn we_read_zips() {
    let place = Place::new();
    place.run("mkdir -p source/a/empty; cd source; seq 99999 > a/é; chmod 751 a/é; ln -s /x link");
    place.unpack("out", &place.run("cd source; bsdtar -cf - --format=zip *")).unwrap();
    place.run("touch -r source out");
    assert_alike(place.tree("out"), place.tree("source"), |facts| facts.nanos = 0, "bsdtar");

    let python = |method: &str| {
        place.run(&format!(
            r#"python3 -c 'import sys, zipfile as z
entry = z.ZipInfo("folder\\note", (2024, 3, 1, 12, 30, 10)); entry.create_system = 0
with z.ZipFile(sys.stdout.buffer, "w") as archive: archive.writestr(entry, "some text", z.{method})'"#
        ))
    };
    place.unpack("windows", &python("ZIP_DEFLATED")).unwrap();
    assert_eq!(place.read("windows/folder/note"), "some text");
    assert_eq!(place.run("stat -c '%a %Y' windows/folder/note"), b"644 1709296210\n");

    let error = place.fails_cleanly(|| place.unpack("bad", &python("ZIP_BZIP2")));
    assert_eq!(error.code, ErrorCode::Unsupported, "{error}");
    let mut damaged = python("ZIP_STORED");
    let text = damaged.windows(4).position(|bytes| bytes == b"some").unwrap();
    damaged[text] ^= 1;
    assert_eq!(place.fails_cleanly(|| place.unpack("bad", &damaged)).code, ErrorCode::Corrupt);
}

#[test]
fn a_zip_time_may_lie_before_1970_or_after_2038() {
    let place = Place::new();
    let zip = place.run(
        r#"python3 -c 'import struct, sys, zipfile as z
with z.ZipFile(sys.stdout.buffer, "w") as archive:
    for name, year, time in [("early", 1980, -86400), ("late", 2040, 2208988800)]:
        entry = z.ZipInfo(name, (year, 1, 1, 0, 0, 0))
        entry.extra = struct.pack("<HHBI", 0x5455, 5, 1, time % 2**32)
        archive.writestr(entry, "text")'"#,
    );
    place.unpack("out", &zip).unwrap();
    assert_eq!(place.run("stat -c %Y out/early out/late"), b"-86400\n2208988800\n");
}
