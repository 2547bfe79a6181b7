use std::io::{self, Read};
use std::process::Command;

use sandbank_api::{Compression, Error, ErrorCode, ReadFile, StatFile};
use sandbank_history::{archive, browse};
use sandbank_store::Links;

use crate::support::*;

const PRELUDE: &str = r#"
import io, struct, sys, tarfile
from tarfile import CHRTYPE, DIRTYPE, LNKTYPE, SYMTYPE
tar = tarfile.open(fileobj=sys.stdout.buffer, mode="w|", format=tarfile.PAX_FORMAT)
def add(name, data=b"", pax={}, **fields):
    member = tarfile.TarInfo(name)
    member.size, member.pax_headers = len(data), pax
    for field in fields.items():
        setattr(member, *field)
    tar.addfile(member, io.BytesIO(data))
def noted(name, json, version=1):
    add(name, type=DIRTYPE, pax={"comment": f"sandbank-snapshot {version} {json}"})
def start(version=1, name="n"):
    noted(".", '{"snapshot":{"name":"%s","image":"i","image_fingerprint":"","exclude":[]}}' % name, version)
def acl(user):
    entries = [(1, 6, 0), (2, 6, user), (4, 4, 0), (16, 6, 0), (32, 4, 0)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    return {"SCHILY.xattr.system.posix_acl_access": value.decode()}
"#;

fn made_by_python(world: &World, script: &str) -> Vec<u8> {
    world.feed(&mut Command::new("python3"), format!("{PRELUDE}{script}\ntar.close()").as_bytes())
}

#[test]
fn any_other_tar_becomes_the_workspace() {
    let world = World::new(&Tree::default().file("workspace/old", "1").file("etc/motd", "hi"));
    let script = r#"
add("z/deep/f", b"first")
add("./a", b"a", uid=5_000_000, mode=0o4755, mtime=7)
add("z/hard", type=LNKTYPE, linkname="a")
add("z/deep/f", b"second", pax={"SCHILY.xattr.user.k": "v", "SCHILY.xattr.trusted.k": "v"} | acl(7))
add("z", type=DIRTYPE, mode=0o700, pax={"SCHILY.xattr.system.posix_acl_default": "broken"})
add("null", type=CHRTYPE)"#;
    let snapshot = world.import(&made_by_python(&world, script)).unwrap();
    let view = world.view_of(&snapshot);
    let content = |path| read(&view, &ReadFile::new(path)).map_err(|error| error.code);
    assert_eq!(content("z/deep/f").unwrap(), b"second");
    assert_eq!(content("/etc/motd").unwrap(), b"hi");
    assert_eq!(content("old"), Err(ErrorCode::NotFound));
    let [hard, folder] =
        ["z/hard", "z"].map(|path| browse::stat(&view, &StatFile::new(path)).unwrap());
    assert_eq!(
        (hard.uid, hard.gid, hard.mode, hard.modified_ns),
        (1000, 1000, 0o755, 7_000_000_000)
    );
    assert_eq!((folder.uid, folder.mode), (1000, 0o700));
    assert_eq!(*view.links().unwrap(), [["/workspace/a".into(), "/workspace/z/hard".into()]]);
    let xattrs = view.lookup(&"/workspace/z/deep/f".into()).unwrap().unwrap().meta.xattrs;
    assert!(xattrs.iter().map(|(name, _)| name).eq([&b"system.posix_acl_access"[..], b"user.k"]));
    let skipped =
        snapshot.info.skipped.iter().map(|skipped| format!("{}: {}", skipped.path, skipped.reason));
    let expected = [
        "/workspace/a: its setuid and setgid bits",
        "/workspace/z/deep/f: its extended attribute trusted.k",
        "/workspace/z: its extended attribute system.posix_acl_default",
        "/workspace/null: a device",
    ];
    assert_eq!(skipped.collect::<Vec<_>>(), expected);
}

#[test]
fn a_bad_tar_makes_no_snapshot() {
    use ErrorCode::*;
    let world = World::empty();
    for (script, code, cause) in [
        ("add('/abs')", UnsafeArchive, "/abs"),
        ("add('a/../../up')", UnsafeArchive, "outside"),
        ("add('l', type=SYMTYPE, linkname='d'); add('l/f')", UnsafeArchive, "link l"),
        ("add('h', type=LNKTYPE, linkname='later'); add('later')", UnsafeArchive, "later"),
        ("add('d/f'); add('h', type=LNKTYPE, linkname='d')", UnsafeArchive, "no earlier file"),
        ("add('f'); add('f/g')", NotADirectory, "f/g"),
        ("add('n' * 256)", InvalidPath, "255"),
        ("add('l', type=SYMTYPE, linkname='t' * 4096)", InvalidPath, "4095"),
        ("add('f', pax=acl(65536))", LimitExceeded, "65536"),
        ("add('f', pax={'GNU.sparse.size': str(1 << 41)})", LimitExceeded, "bytes"),
        ("for top in range(40): add(str(top) + '/d' * 30000)", LimitExceeded, "memory"),
        ("start(); add('f', gid=65536)", LimitExceeded, "65536"),
        ("start(); add('f', uid=1 << 32)", LimitExceeded, "4294967296"),
        ("start(version=2)", Unsupported, "version 2"),
        (r"start(name='\\u001b')", Corrupt, "name"),
        ("start(); noted('d', '{')", Corrupt, "malformed"),
        (r#"start(); noted('d', '{"removed":["a/b"]}')"#, Corrupt, "invalid path"),
        (r#"start(); noted('d', '{"under":{"at":"/a/.."}}')"#, Corrupt, "invalid path"),
        (r#"noted('d', '{"under":"same"}')"#, Corrupt, "first member"),
    ] {
        let error = world.import(&made_by_python(&world, script)).unwrap_err();
        assert!(error.code == code && error.message.contains(cause), "{script}: {error:?}");
    }
    assert_eq!(world.import(b"PK\x05\x06").unwrap_err().code, Unsupported);
    assert!(world.store.snapshots().unwrap().is_empty());
}

#[test]
fn only_a_source_that_ends_well_makes_a_snapshot() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(Error::new(ErrorCode::Unavailable, "the connection broke").into())
        }
    }
    let (home, world) = (World::empty(), World::empty());
    let snapshot = home.snapshot(&Tree::default().file("d/f", [7; 2000]), &Links::new());
    for compression in [Compression::None, Compression::Gzip, Compression::Zstd] {
        let tar = home.export(&snapshot, None, compression).unwrap();
        for length in (0..tar.len()).step_by(tar.len() / 20).chain([tar.len() - 1]) {
            assert_eq!(
                world.import(&tar[..length]).unwrap_err().code,
                ErrorCode::Corrupt,
                "{length}"
            );
        }
        let code = |source: &mut dyn Read, stop| {
            archive::import(&world.store, &world.image, info(), source, stop).unwrap_err().code
        };
        assert_eq!(code(&mut tar.chain(Broken), GO_ON), ErrorCode::Unavailable);
        assert_eq!(code(&mut &tar[..], &|| true), ErrorCode::Cancelled);
    }
    assert!(world.store.snapshots().unwrap().is_empty());
}
