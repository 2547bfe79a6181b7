//! Layers against a model of what they mean, and against attempts to leave the tree.

use std::collections::BTreeMap;
use std::io::{Cursor, Seek, Write};
use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandbank_api::Compression;
use sandbank_archive::stream::{Extras, Kind, Layout, Member, Owner, TarWriter};

use super::*;
use crate::digest::Digest;

/// A path and what is there: `/` for a folder, `->TARGET`, `=>TARGET` for a hard link, or content.
type Entry = (String, String);

fn apply(tree: &mut Tree, entries: &[Entry]) -> Result<()> {
    let mut bytes = Vec::new();
    let mut tar = TarWriter::new(&mut bytes, Compression::None, &|| false).unwrap();
    let extras =
        Extras { owner: Owner { user: 0, group: 0 }, comment: b"", mark_binary_names: false };
    for (path, what) in entries {
        let kind = match what.split_at_checked(2) {
            Some(("->", target)) => Kind::Symlink(target.into()),
            Some(("=>", target)) => Kind::HardLink(target.into()),
            _ if what == "/" => Kind::Folder,
            _ => Kind::File(Layout::dense(what.len() as u64)),
        };
        let member =
            Member { path: path.clone().into(), kind, attributes: Looks::own(0o500, 0).attributes };
        tar.header(&member, &extras).unwrap();
        if let Kind::File(layout) = &member.kind {
            tar.content(&member.path, layout, Cursor::new(what)).unwrap();
        }
    }
    tar.finish().unwrap();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&bytes).unwrap();
    file.rewind().unwrap();
    tree.apply(file, &Digest::of(&bytes), &|| false)
}

fn tree_in(folder: &Path) -> Tree {
    Tree::create(&folder.join("fs"), Owners { first_id: 0, is_single: true }).unwrap()
}

fn listing(top: &Path, folder: &Path, into: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let what = fs::read_to_string(&path).unwrap_or("/".into());
        if what == "/" {
            listing(top, &path, into);
        }
        into.insert(path.strip_prefix(top).unwrap().to_str().unwrap().into(), what);
    }
}

/// Whiteouts first, wherever they stand in the layer; then the rest in order.
fn apply_to_model(model: &mut BTreeMap<String, String>, entries: &[Entry]) {
    let (whiteouts, others): (Vec<_>, Vec<_>) =
        entries.iter().partition(|(path, _)| path.contains(".wh."));
    for (path, _) in whiteouts {
        let hidden = path.replace(".wh..wh..opq", "").replace(".wh.", "");
        model.retain(|path, _| !path.starts_with(&hidden));
    }
    for (path, what) in others {
        model.extend(path.match_indices('/').map(|(at, _)| (path[..at].into(), "/".into())));
        model.retain(|other, _| what == "/" || !other.starts_with(path));
        model.insert(path.clone(), what.clone());
    }
}

fn layers(entry: impl Strategy<Value = Entry>) -> impl Strategy<Value = Vec<Vec<Entry>>> {
    prop::collection::vec(prop::collection::vec(entry, 0..8), 1..4)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(128) })]

    #[test]
    fn whiteouts_hide_only_what_lower_layers_made(layers in layers(prop_oneof![
        2 => ("([ab]/){0,2}[ab]", "/|[0-9]"),
        1 => ("([ab]/){0,2}\\.wh\\.([ab]|\\.wh\\.\\.opq)", ""),
    ])) {
        let folder = tempfile::tempdir().unwrap();
        let (mut tree, mut model, mut found) = (tree_in(folder.path()), BTreeMap::new(), BTreeMap::new());
        for layer in &layers {
            apply(&mut tree, layer).unwrap();
            apply_to_model(&mut model, layer);
        }
        listing(&folder.path().join("fs"), &folder.path().join("fs"), &mut found);
        prop_assert_eq!(found, model);
    }

    #[test]
    fn no_layer_reaches_outside(layers in layers((
        "((a|etc|usr|kept)/){0,2}(a|etc|usr|kept|passwd|\\.wh\\.kept|\\.wh\\.\\.wh\\.\\.opq)",
        "/|new|->(\\.\\.|TOP|\\.\\./kept|TOP/kept|a/\\.\\./\\.\\.)|=>(a|etc)/kept",
    ))) {
        let folder = tempfile::tempdir().unwrap();
        let (top, kept) = (folder.path().to_str().unwrap(), folder.path().join("kept"));
        fs::write(&kept, "secret").unwrap();
        let stamp = || fs::metadata(&kept).map(|now| (now.ino(), now.nlink(), now.mode(), now.mtime())).unwrap();
        let (before, mut tree) = (stamp(), tree_in(folder.path()));
        for entry in layers.concat() {
            let _ = apply(&mut tree, &[(entry.0, entry.1.replace("TOP", top))]);
        }
        if tree.adapt().is_ok() {
            let etc = tree.make_way(b"etc").unwrap();
            let passwd = sandbank_folder::proc_path(etc.handle.as_fd()) + "/passwd";
            prop_assert!(!fs::read_to_string(passwd).unwrap().contains("secret"));
        }
        tree.finish(&|| false).unwrap();
        prop_assert_eq!(stamp(), before);
        prop_assert_eq!(fs::read_to_string(&kept).unwrap(), "secret");
        prop_assert_eq!(fs::read_dir(top).unwrap().count(), 2);
    }
}
