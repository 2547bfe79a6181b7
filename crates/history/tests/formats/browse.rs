use sandbank_api::{ErrorCode, FileKind, ListFolder, ReadFile, StatFile};
use sandbank_history::View;
use sandbank_history::browse::{list, stat};
use sandbank_store::Meta;

use crate::support::*;

fn example() -> (World, View) {
    let image = (Tree::default().file("etc/passwd", "old:x:7:7::/:/bin/sh\n"))
        .file("etc/group", "staff:x:50:\nlater:x:50:\n")
        .file("etc/motd", "from the image")
        .file("etc/gone", "1");
    let world = World::new(&image);
    let own = (Tree::default().file("etc/passwd", "ann:x:7:7::/:/bin/sh\n"))
        .with("etc/gone", Meta::default(), Thing::Removed)
        .with(
            "workspace/a/f",
            Meta { uid: 7, gid: 50, ..meta(0o640) },
            Thing::File(b"0123456789".into()),
        )
        .file("workspace/a/b/deep", "")
        .with("workspace/pipe", meta(0o644), Thing::Fifo)
        .link("workspace/etc", "/etc")
        .link("workspace/up", "../../../../etc/motd")
        .link("workspace/b", "a/b")
        .link("workspace/loop", "loop")
        .link("workspace/host", "/bin/sh");
    let view = world.view(&own);
    (world, view)
}

#[test]
fn links_and_dots_stay_inside_the_view() {
    let (_world, view) = example();
    for path in ["etc/motd", "up", "/../etc/motd", "etc/../etc/./motd"] {
        assert_eq!(read(&view, &ReadFile::new(path)).unwrap(), b"from the image", "{path}");
    }
    assert_eq!(read(&view, &ReadFile::new("b/../f")).unwrap(), b"0123456789");
    for (path, code) in [
        ("host", ErrorCode::NotFound),
        ("/etc/gone", ErrorCode::NotFound),
        ("missing/../a/f", ErrorCode::NotFound),
        ("loop", ErrorCode::InvalidPath),
        ("", ErrorCode::InvalidPath),
        ("a", ErrorCode::IsADirectory),
        ("a/f/", ErrorCode::NotADirectory),
        ("a/f/..", ErrorCode::NotADirectory),
        ("pipe", ErrorCode::NotAFile),
    ] {
        assert_eq!(read(&view, &ReadFile::new(path)).unwrap_err().code, code, "{path}");
    }
}

#[test]
fn stat_names_owners_as_the_view_does() {
    let (_world, view) = example();
    let file = stat(&view, &StatFile::new("a/f")).unwrap();
    assert_eq!((&*file.owner, &*file.group, file.mode, file.size), ("ann", "staff", 0o640, 10));
    assert_eq!((file.path, file.modified_ns), ("/workspace/a/f".into(), TIME));
    let link = stat(&view, &StatFile::new("b")).unwrap();
    assert_eq!(
        (link.symlink_target, &*link.owner, &*link.group),
        (Some("a/b".into()), "user", "1000")
    );
    assert_eq!(stat(&view, &StatFile::new("b/")).unwrap().kind, FileKind::Directory);
}

#[test]
fn a_listing_is_sorted_and_follows_only_the_link_at_its_path() {
    let (_world, view) = example();
    let listed = |path: &str, depth| {
        let (mut request, mut paths) = (ListFolder::new(path), Vec::new());
        request.depth = depth;
        let outcome = list(&view, &request, &mut |info| {
            paths.push(info.path.to_string().replace("/workspace/", ""));
            Ok(())
        });
        outcome.map(|()| paths.join(" ")).map_err(|error| error.code)
    };
    assert_eq!(listed(".", Some(2)).unwrap(), "a a/b a/f b etc host loop pipe up");
    assert_eq!(listed("etc", None).unwrap(), "etc/group etc/motd etc/passwd");
    assert_eq!(listed("a/f", None), Err(ErrorCode::NotADirectory));
    assert_eq!(listed("a", Some(0)), Err(ErrorCode::InvalidArgument));
}

#[test]
fn a_read_takes_a_range_and_a_version() {
    let (world, view) = example();
    let mut request = ReadFile::new("a/f");
    let version = stat(&view, &StatFile::new("a/f")).unwrap().version;
    request.if_version = Some(version);
    for (offset, length, bytes) in
        [(2, Some(3), "234"), (8, Some(u64::MAX), "89"), (u64::MAX, None, "")]
    {
        (request.offset, request.length) = (offset, length);
        assert_eq!(read(&view, &request).unwrap(), bytes.as_bytes());
    }
    let holding = |bytes: &[u8]| {
        let owned = Meta { uid: 7, gid: 50, ..meta(0o640) };
        world.view(&Tree::default().with("workspace/a/f", owned, Thing::File(bytes.into())))
    };
    read(&holding(b"0123456789"), &request).unwrap();
    let error = read(&holding(b"9876543210"), &request).unwrap_err();
    assert!(error.code == ErrorCode::VersionConflict && error.current_version.is_some());
}

#[test]
fn options_of_a_sandbox_are_refused_by_name() {
    let (_world, view) = example();
    let mut requests = ["a", "a", "a"].map(StatFile::new);
    requests[0].user = Some("root".into());
    requests[1].roots = vec!["/".into()];
    requests[2].read_only_roots = vec!["/".into()];
    for (request, option) in requests.iter().zip(["user ", "roots ", "read_only_roots "]) {
        assert!(stat(&view, request).unwrap_err().message.starts_with(option));
    }
}
