//! The merge of trees, held to a model and to `git merge-file`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::process::Command;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use sandbank_api::{ErrorCode, NoiseKind, OnConflict, RawPath, Result};
use sandbank_history::{Body, MergeOptions, Merged, Noise, Sides, View, merge};
use sandbank_store::{Snapshot, Under};

use crate::support::{GO_ON, Thing, Tree, World, info, meta, paths, seeded};

/// Each path's mode and content, times aside.
type State = BTreeMap<String, (u32, String)>;

fn state(view: &View) -> State {
    let (mut found, mut pending) = (State::new(), vec![(RawPath::from("/"), view.root().unwrap())]);
    while let Some((path, node)) = pending.pop() {
        let mut content = String::new();
        match &node.body {
            Body::File(data) => drop(view.reader(data).unwrap().read_to_string(&mut content)),
            Body::Folder(folder) => {
                let children = view.children(folder).unwrap().into_iter();
                pending.extend(children.map(|(name, child)| (path.join(name), child)));
                content = "a folder".into();
            }
            other => content = format!("{other:?}"),
        }
        found.insert(path.to_string(), (node.meta.mode, content));
    }
    found
}

fn merged(world: &World, trees: [&Tree; 3], on_conflict: OnConflict) -> Result<(State, Merged)> {
    let [base, ours, theirs] = trees.map(|tree| world.view(tree));
    let (sides, writer) =
        (Sides { base: &base, ours: &ours, theirs: &theirs }, world.store.writer(GO_ON)?);
    let merged = merge(
        sides,
        &MergeOptions { on_conflict, ..MergeOptions::default() },
        &|_| Ok(false),
        &writer,
        GO_ON,
    )?;
    let snapshot = writer.commit(Snapshot { info: info(), root: merged.root.clone() })?;
    Ok((state(&world.view_of(&snapshot)), merged))
}

#[derive(Clone, Debug)]
enum Edit {
    Write,
    /// A line, at about this place.
    Insert(usize),
    Chmod,
    Link,
    Folder,
    Remove,
    Move(Vec<u8>),
}

fn edits() -> impl Strategy<Value = Vec<(Vec<u8>, Edit)>> {
    let path = || paths(vec![b"a".into(), b"b".into(), b"a.b".into()]);
    let edit = prop_oneof![
        2 => Just(Edit::Write),
        4 => (0..9usize).prop_map(Edit::Insert),
        1 => Just(Edit::Chmod),
        1 => Just(Edit::Link),
        1 => Just(Edit::Folder),
        2 => Just(Edit::Remove),
        2 => path().prop_map(Edit::Move),
    ];
    prop::collection::vec((path(), edit), 0..7)
}

/// Every line that it adds is unique, and starts with `author`.
fn edited(tree: &Tree, edits: &[(Vec<u8>, Edit)], author: &str) -> Tree {
    let mut tree = tree.clone();
    for (number, (path, edit)) in edits.iter().enumerate() {
        let line = |index| format!("{author} {number} {index}\n");
        // Most random paths name nothing, so an edit goes to the next file.
        let next = tree.0.range(path.clone()..).chain(&tree.0);
        let file = next.into_iter().find_map(|(path, (meta, thing))| match thing {
            Thing::File(bytes) => Some((path.clone(), meta.clone(), bytes.clone())),
            _ => None,
        });
        let without = |mut tree: Tree, gone: &[u8]| {
            tree.0.retain(|other, _| !RawPath::from(&other[..]).is_within(&gone.into()));
            tree
        };
        tree = match (edit, file) {
            (Edit::Insert(place), Some((path, meta, bytes))) => {
                let (mut lines, new) =
                    (bytes.split_inclusive(|it| *it == b'\n').collect::<Vec<_>>(), line(0));
                lines.insert(place % (lines.len() + 1), new.as_bytes());
                tree.with(path, meta, Thing::File(lines.concat()))
            }
            (Edit::Chmod, Some((path, old, bytes))) => {
                tree.with(path, meta(old.mode ^ 0o100), Thing::File(bytes))
            }
            (Edit::Move(to), Some((path, meta, bytes))) => {
                without(tree, &path).with(to, meta, Thing::File(bytes))
            }
            (Edit::Link, _) => tree.link(path, author),
            (Edit::Folder, _) => tree.folder(path),
            (Edit::Remove, _) => without(tree, path),
            _ => tree.file(path, (0..6).map(line).collect::<String>()),
        };
    }
    tree
}

fn lines_by(state: &State, author: &str) -> BTreeSet<String> {
    let lines = state.values().flat_map(|(_, content)| content.lines());
    lines.filter(|line| line.starts_with(author)).map(String::from).collect()
}

fn changed<'a>(old: &'a State, new: &'a State) -> Vec<RawPath> {
    let paths = old.keys().chain(new.keys());
    paths.filter(|path| old.get(*path) != new.get(*path)).map(|path| path[..].into()).collect()
}

/// Lines repeat, as braces and blank lines do in code.
fn versions() -> impl Strategy<Value = [String; 3]> {
    let line = || prop::sample::select(&["", "}", "a", "b", "c", "d", "e", "f", "g", "h"][..]);
    let edit = (0..40usize, 0..3usize, prop::collection::vec(line(), 0..4));
    let side = || (prop::collection::vec(edit.clone(), 0..4), prop::bool::weighted(0.9));
    let base = prop::collection::vec(line(), 2..40);
    (base, side(), side(), prop::bool::weighted(0.1)).prop_map(|(base, ours, theirs, has_crlf)| {
        let newline = if has_crlf { "\r\n" } else { "\n" };
        [(Vec::new(), true), ours, theirs].map(|(edits, is_ended)| {
            let mut lines = base.clone();
            for (place, count, new) in edits {
                let start = place % (lines.len() + 1);
                lines.splice(start..lines.len().min(start + count), new);
            }
            format!("top{newline}{}{}", lines.join(newline), if is_ended { newline } else { "" })
        })
    })
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn undoing_the_latest_step_gives_the_tree_before_it(first in edits(), step in edits()) {
        // Over an image, so that some of what comes back is the image's.
        let world = World::new(&Tree::default().file("a/a", "image\n").file("b/a/b", "deep\n"));
        let before = edited(&Tree::default(), &first, "first");
        let after = edited(&before, &step, "step");
        let (undone, _) = merged(&world, [&after, &after, &before], OnConflict::Fail).unwrap();
        prop_assert_eq!(undone, state(&world.view(&before)));
    }

    #[test]
    fn disjoint_changes_commute_and_no_added_line_is_lost(
        first in edits(), one in edits(), other in edits(),
    ) {
        let (world, base) = (World::empty(), edited(&Tree::default(), &first, "base"));
        let (ours, theirs) = (edited(&base, &one, "ours"), edited(&base, &other, "theirs"));
        let [old, left, right] = [&base, &ours, &theirs].map(|tree| state(&world.view(tree)));
        let [forth, back] = [[&base, &ours, &theirs], [&base, &theirs, &ours]]
            .map(|trees| merged(&world, trees, OnConflict::Fail).map(|(state, _)| state));

        let (by_us, by_them) = (changed(&old, &left), changed(&old, &right));
        let meets = |one: &RawPath| by_them.iter().any(|it| it.is_within(one) || one.is_within(it));
        if !by_us.iter().any(meets) {
            let mut model = left.clone();
            for path in by_them.iter().map(RawPath::to_string) {
                model.remove(&path);
                model.extend(right.get(&path).map(|entry| (path, entry.clone())));
            }
            prop_assert_eq!(forth.as_ref(), Ok(&model));
        }
        match (forth, back) {
            (Ok(forth), Ok(back)) => {
                prop_assert_eq!(lines_by(&forth, "ours"), lines_by(&left, "ours"));
                prop_assert_eq!(lines_by(&forth, "theirs"), lines_by(&right, "theirs"));
                prop_assert_eq!(forth, back);
            }
            (Err(forth), Err(back)) => {
                prop_assert_eq!([forth.code, back.code], [ErrorCode::Conflict; 2]);
                for (choice, side, author) in
                    [(OnConflict::Ours, &left, "ours"), (OnConflict::Theirs, &right, "theirs")]
                {
                    let (result, report) = merged(&world, [&base, &ours, &theirs], choice).unwrap();
                    prop_assert!(!report.conflicts.is_empty());
                    prop_assert_eq!(lines_by(&result, author), lines_by(side, author));
                }
            }
            mixed => prop_assert!(false, "only one way conflicts: {mixed:?}"),
        }
    }
}

#[test]
fn lines_merge_as_git_merges_them() {
    const FILES: usize = 400;
    let mut runner = prop::test_runner::TestRunner::deterministic();
    let cases = prop::collection::vec(versions(), FILES).new_tree(&mut runner).unwrap().current();
    let world = World::empty();
    let [base, ours, theirs] = [0, 1, 2].map(|side| {
        let add = |tree: Tree, number: usize| tree.file(number.to_string(), &cases[number][side]);
        (0..FILES).fold(Tree::default(), add)
    });
    let folders = [&ours, &base, &theirs].map(|tree| {
        let folder = world.scratch();
        tree.write_to(&folder);
        folder
    });
    for (choice, flag) in [
        (OnConflict::Markers, "--no-diff3"),
        (OnConflict::Ours, "--ours"),
        (OnConflict::Theirs, "--theirs"),
    ] {
        let (result, report) = merged(&world, [&base, &ours, &theirs], choice).unwrap();
        assert!((FILES / 10..FILES / 2).contains(&report.conflicts.len()));
        for (number, case) in cases.iter().enumerate() {
            let git = Command::new("git")
                .args(["merge-file", "-p", flag, "-Lours", "-Lbase", "-Ltheirs"])
                .args(folders.iter().map(|folder| folder.join(number.to_string())))
                .current_dir(&world.folder)
                .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_SYSTEM", "/dev/null")])
                .output()
                .unwrap();
            let path = format!("/{number}");
            assert_eq!(result[&path].1, String::from_utf8_lossy(&git.stdout), "{flag} {case:?}");
            if choice == OnConflict::Markers {
                assert_eq!(report.conflicts.contains(&path.into()), !git.status.success());
            }
        }
    }
}

#[test]
fn an_edit_follows_a_file_of_the_image_that_moved() {
    let world = World::new(&Tree::default().file("app/old", "one\n"));
    let attributes = world.image.lookup(&"/app/old".into()).unwrap().unwrap().meta;
    let base = Tree::default().with("app", meta(0o755), Thing::Folder(Under::Same));
    let [same, edited] = ["one\n", "two\n"].map(|text| Thing::File(text.into()));
    let moved = base.clone().with("app/old", meta(0), Thing::Removed);
    let moved = moved.with("app/new", attributes.clone(), same);
    let edited = base.clone().with("app/old", attributes, edited);
    for trees in [[&base, &moved, &edited], [&base, &edited, &moved]] {
        let (result, _) = merged(&world, trees, OnConflict::Fail).unwrap();
        assert_eq!((&result["/app/new"].1[..], result.get("/app/old")), ("two\n", None));
    }
}

#[test]
fn noise_follows_names_and_the_nearest_gitignore() {
    let tree = Tree::default()
        .file("w/.gitignore", "\u{feff}/out\r\n*.o\r\n[z-a]\r\nbuild/\r\n")
        .file("w/keep/.gitignore", "!*.o")
        .folder("w/inner/.git")
        .folder("tmp/clone/.git");
    let world = World::empty();
    let view = world.view(&tree);
    let mut noise = Noise::new(&[&view]);
    for (path, expected) in [
        ("/w/out/deep/file", Some(("/w/out", NoiseKind::Ignored))),
        ("/w/src/a.o", Some(("/w/src/a.o", NoiseKind::Ignored))),
        ("/w/src/__pycache__/a.pyc", Some(("/w/src/__pycache__", NoiseKind::Cache))),
        ("/w/inner/.git/index", Some(("/w/inner/.git", NoiseKind::Git))),
        ("/w/server.log", Some(("/w/server.log", NoiseKind::Log))),
        ("/tmp/a/b.log", Some(("/tmp", NoiseKind::Temporary))),
        ("/w/src/out", None),
        ("/w/build", None),
        ("/w/keep/a.o", None),
        ("/w/inner/a.o", None),
        ("/tmp/clone/main.c", None),
    ] {
        let expected = expected.map(|(top, kind)| (top.into(), kind));
        assert_eq!(noise.of(&path.into(), false).unwrap(), expected, "{path}");
    }
}
