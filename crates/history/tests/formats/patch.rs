use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::*;
use sandbank_api::ErrorCode;
use sandbank_history::{Exclusions, View, write_patch};
use sandbank_store::{Meta, Under};

use crate::support::*;

fn patch(old: &View, new: &View, root: &str) -> Vec<u8> {
    let mut text = Vec::new();
    write_patch(old, new, &root.into(), Exclusions::default(), &mut text, GO_ON).unwrap();
    text
}

fn text(old: &Tree, new: &Tree) -> String {
    let world = World::empty();
    String::from_utf8(patch(&world.view(old), &world.view(new), "/")).unwrap()
}

/// Returns the folder that git patched, and the patch's comments.
fn apply(world: &World, old: &Tree, new: &Tree) -> (PathBuf, Vec<String>) {
    let (text, folder) = (patch(&world.view(old), &world.view(new), "/"), world.scratch());
    old.write_to(&folder);
    let mut git = Command::new("git");
    git.current_dir(&folder).env("GIT_DIR", world.folder.path().join("no repository"));
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").args([
        "apply",
        "--allow-empty",
        "--whitespace=nowarn",
    ]);
    world.feed(&mut git, &text);
    let comments = text.split(|byte| *byte == b'\n').filter(|line| line.starts_with(b"#"));
    (folder, comments.map(|line| String::from_utf8(line.into()).unwrap()).collect())
}

/// What git knows of a path: whether it is a link, whether it is executable, and its bytes.
type Seen = Option<(bool, bool, Vec<u8>)>;

fn on_disk(top: &Path, path: &[u8]) -> Seen {
    let is_folder =
        |end| below(top, &path[..end]).symlink_metadata().is_ok_and(|found| found.is_dir());
    (0..path.len()).filter(|end| path[*end] == b'/').all(is_folder).then_some(())?;
    let path = below(top, path);
    let found = path.symlink_metadata().ok()?;
    if found.is_symlink() {
        return Some((true, false, path.read_link().unwrap().as_os_str().as_bytes().into()));
    }
    found
        .is_file()
        .then(|| (false, found.permissions().mode() & 0o100 != 0, fs::read(path).unwrap()))
}

fn in_tree(tree: &Tree, path: &[u8]) -> Seen {
    match tree.0.get(path)? {
        (meta, Thing::File(bytes)) => Some((false, meta.mode & 0o100 != 0, bytes.clone())),
        (_, Thing::Link(target)) => Some((true, false, target.clone())),
        _ => None,
    }
}

fn contents() -> impl Strategy<Value = Vec<u8>> {
    let pieces: [&[u8]; 11] = [
        b"\0",
        b"a\n",
        b"a\n",
        b"b\n",
        b"c\r\n",
        b"\n",
        b"d",
        b"\r",
        b"\xff\n",
        b"-- a/x\n",
        b"1\n2\n3\n4\n5\n6\n7\n",
    ];
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..12)
        .prop_map(|pieces| pieces.concat())
}

fn carried() -> impl Strategy<Value = (Meta, Thing)> {
    prop_oneof![
        4 => (prop::sample::select(vec![0o644, 0o755]), contents()).prop_map(|(mode, bytes)| (meta(mode), Thing::File(bytes))),
        1 => "(/nowhere|x\n)".prop_map(|target| (meta(0o777), Thing::Link(target.into()))),
    ]
}

fn anything() -> impl Strategy<Value = (Meta, Thing)> {
    prop_oneof![
        3 => carried(),
        2 => "(a|b|\\.)".prop_map(|target| (meta(0o777), Thing::Link(target.into()))),
        1 => Just((meta(0o644), Thing::File(b"\0binary".into()))),
        1 => Just((meta(0o644), Thing::Fifo)),
        1 => Just((meta(0o755), Thing::Folder(Under::Nothing))),
    ]
}

fn trees(
    names: &[&[u8]],
    things: impl Strategy<Value = (Meta, Thing)>,
) -> impl Strategy<Value = Tree> {
    let paths = paths(names.iter().map(|name| name.to_vec()).collect());
    prop::collection::vec((paths, things), 0..14).prop_map(|items| {
        items
            .into_iter()
            .fold(Tree::default(), |tree, (path, (meta, thing))| tree.with(path, meta, thing))
    })
}

const PLAIN: [&[u8]; 3] = [b"a", b"b", b".git"];

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn git_turns_the_old_tree_into_the_new(old in trees(&PLAIN[..2], carried()), new in trees(&PLAIN[..2], carried())) {
        let world = World::empty();
        let (folder, comments) = apply(&world, &old, &new);
        prop_assert!(comments.is_empty(), "{comments:?}");
        for path in old.0.keys().chain(new.0.keys()) {
            prop_assert_eq!(on_disk(&folder, path), in_tree(&new, path));
        }
    }

    #[test]
    fn each_change_is_carried_or_named(old in trees(&PLAIN, anything()), new in trees(&PLAIN, anything())) {
        let world = World::empty();
        let (folder, comments) = apply(&world, &old, &new);
        for path in old.0.keys().chain(new.0.keys()) {
            // One comment stands for a whole repository.
            let end = path.windows(5).position(|part| part == b".git/").map_or(path.len(), |at| at + 4);
            let named = format!(": {} (", path[..end].escape_ascii());
            let is_named = comments.iter().any(|comment| comment.contains(&named));
            prop_assert!(is_named || on_disk(&folder, path) == in_tree(&new, path), "{named}");
        }
    }

    #[test]
    fn edits_of_long_files_apply(lines in prop::collection::vec((contents(), contents(), 0..4), 0..12)) {
        let old: Vec<u8> = lines.iter().flat_map(|(old, ..)| old.clone()).collect();
        let new: Vec<u8> = lines.into_iter().flat_map(|(old, new, dice)| if dice == 0 { new } else { old }).collect();
        let world = World::empty();
        let (folder, _) = apply(&world, &Tree::default().file("f", old), &Tree::default().file("f", &new));
        prop_assert_eq!(fs::read(folder.join("f")).unwrap(), new);
    }
}

#[test]
fn odd_names_survive_every_kind_of_change() {
    let names: [&[u8]; 12] = [
        b"a b",
        b" lead",
        b"trail ",
        b"q\"uote",
        b"back\\slash",
        b"new\nline",
        b"tab\t x",
        b"\xff\x1b[2J",
        "é".as_bytes(),
        b"x b",
        b"-dash",
        b"x 2020-01-01 00:00:00 +0000",
    ];
    let (mut old, mut new) = (Tree::default(), Tree::default());
    for name in names {
        let at = |case: &str| [name, b"/", case.as_bytes(), b"/", name].concat();
        old = old.file(at("edited"), "1\n").file(at("gone"), "1\n").file(at("gone empty"), "");
        new = new.file(at("edited"), "2\n").file(at("new"), "1\n").file(at("new empty"), "");
        old = old.file(at("mode"), "\0");
        new = new.with(at("mode"), meta(0o755), Thing::File(b"\0".into()));
    }
    let world = World::empty();
    let (folder, comments) = apply(&world, &old, &new);
    assert_eq!(comments, [""; 0]);
    for path in old.0.keys().chain(new.0.keys()) {
        assert_eq!(on_disk(&folder, path), in_tree(&new, path), "{}", path.escape_ascii());
    }
}

#[test]
fn what_git_cannot_take_is_named_and_the_rest_applies() {
    let old = Tree::default().file("emptied/f", "1").file("private", "1");
    let new = (Tree::default().file("ok", "1").folder("emptied").file("bin\ndiff --git", "\0"))
        .with("private", meta(0o600), Thing::File(b"1".into()))
        .with("huge", meta(0o644), Thing::Sparse(1 << 40, vec![0]))
        .with("pipe", meta(0o644), Thing::Fifo)
        .file(".GIT/config", "1")
        .file(".git. /x", "1")
        .file("a\\.git", "1")
        .file("git~1", "1")
        .link(".gitmodules", "x")
        .link("GITMOD~1", "x");
    let world = World::empty();
    let (folder, comments) = apply(&world, &old, &new);
    let expected = [
        ".GIT/config (it is git's own)",
        ".git. /x (it is git's own)",
        ".gitmodules (git refuses its path)",
        "GITMOD~1 (git refuses its path)",
        r#""a\\.git" (it is git's own)"#,
        "emptied (an empty folder)",
        "git~1 (it is git's own)",
        "huge (a file over 64 MiB)",
        "pipe (a FIFO)",
        "private (its new permissions)",
    ];
    assert_eq!(comments, expected.map(|line| format!("# not in this patch: {line}")));
    assert_eq!(fs::read(folder.join("ok")).unwrap(), b"1");
}

#[test]
fn a_folder_in_the_place_of_a_tangled_link_does_not_stop_git() {
    let old = Tree::default().link("here", ".").link("loop", "loop");
    let new = Tree::default().file("here/ok", "1").file("here/here/f", "1").file("loop/f", "1");
    let world = World::empty();
    let (folder, comments) = apply(&world, &old, &new);
    assert!(
        comments.len() == 2
            && comments[0].contains("here/here/f")
            && comments[1].contains("loop/f")
    );
    assert_eq!(on_disk(&folder, b"here/ok"), in_tree(&new, b"here/ok"));
}

#[test]
fn a_new_time_is_no_change() {
    let touched = Tree::default().with(
        "f",
        Meta { modified_ns: 1, ..meta(0o644) },
        Thing::File(b"\0".into()),
    );
    assert_eq!(text(&Tree::default().file("f", "\0"), &touched), "");
}

#[test]
fn paths_start_at_the_root_and_the_rest_is_counted() {
    let world = World::new(&Tree::default().file("workspace/f", "1\n2\n").file("etc/motd", "hi"));
    let new =
        Tree::default().file("workspace/f", "1\n3").file("workspace2", "").link("ws", "workspace");
    let (old, new) = (world.view(&Tree::default()), world.view(&new));
    let text = String::from_utf8(patch(&old, &new, "/ws")).unwrap();
    let hunk = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n 1\n-2\n+3\n\\ No newline at end of file\n";
    assert!(text.ends_with(&format!("{hunk}# changes outside /workspace: 2\n")), "{text}");

    let code = |root: &str, stop| {
        write_patch(&old, &new, &root.into(), Exclusions::default(), &mut Vec::new(), stop)
            .unwrap_err()
            .code
    };
    assert_eq!(code("/missing", GO_ON), ErrorCode::NotFound);
    assert_eq!(code("/etc/motd", GO_ON), ErrorCode::NotADirectory);
    assert_eq!(code("/", &|| true), ErrorCode::Cancelled);
}

#[test]
fn an_excluded_file_is_not_deleted() {
    let world = World::empty();
    let (old, new) =
        (world.view(&Tree::default().file("a.log", "1")), world.view(&Tree::default()));
    let (exclusions, mut text) =
        (Exclusions::new(&[&["*.log".into()]], Vec::new()).unwrap(), Vec::new());
    write_patch(&old, &new, &"/".into(), exclusions, &mut text, GO_ON).unwrap();
    assert_eq!(text, b"# not in this patch: a.log (it is excluded)\n");
}
