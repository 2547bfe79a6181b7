//! Trees described in memory, put in a real store and on a real disk.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use proptest::prelude::*;
use sandbank_api::{Compression, ExportSnapshot, ReadFile, Result, SnapshotInfo};
use sandbank_archive::stream::split_path;
use sandbank_history::{Image, View, archive, browse};
use sandbank_store::{
    Entry, Id, Kind, Links, Meta, Root, Snapshot, Store, Under, Writer, new_snapshot_id,
};
use tempfile::TempDir;

pub const GO_ON: &(dyn Fn() -> bool + Sync) = &|| false;
pub const TIME: i64 = 1_700_000_000_123_456_789;

#[derive(Clone, Debug, PartialEq)]
pub enum Thing {
    File(Vec<u8>),
    /// Of this size, with `x` in the 4 KiB at each offset, and holes elsewhere.
    Sparse(u64, Vec<u64>),
    Link(Vec<u8>),
    Fifo,
    Folder(Under),
    Removed,
}

/// By relative path.
#[derive(Clone, Debug, Default)]
pub struct Tree(pub BTreeMap<Vec<u8>, (Meta, Thing)>);

pub fn meta(mode: u32) -> Meta {
    Meta { mode, uid: 1000, gid: 1000, modified_ns: TIME, xattrs: Vec::new() }
}

impl Tree {
    /// Replaces whatever is in the way, and adds the folders above.
    pub fn with(mut self, path: impl AsRef<[u8]>, attributes: Meta, thing: Thing) -> Self {
        let path = path.as_ref();
        for end in (0..path.len()).filter(|end| path[*end] == b'/') {
            if !matches!(self.0.get(&path[..end]), Some((_, Thing::Folder(_)))) {
                self.0.insert(path[..end].into(), (meta(0o755), Thing::Folder(Under::Same)));
            }
        }
        if self.0.insert(path.into(), (attributes, thing)).is_some() {
            self.0.retain(|other, _| !other.starts_with(&[path, b"/"].concat()));
        }
        self
    }

    pub fn file(self, path: impl AsRef<[u8]>, bytes: impl AsRef<[u8]>) -> Self {
        self.with(path, meta(0o644), Thing::File(bytes.as_ref().into()))
    }

    pub fn link(self, path: impl AsRef<[u8]>, target: &str) -> Self {
        self.with(path, meta(0o777), Thing::Link(target.into()))
    }

    pub fn folder(self, path: impl AsRef<[u8]>) -> Self {
        self.with(path, meta(0o755), Thing::Folder(Under::Nothing))
    }

    pub fn write_to(&self, top: &Path) {
        for (path, (meta, thing)) in &self.0 {
            let path = below(top, path);
            match thing {
                Thing::File(bytes) => {
                    fs::write(&path, bytes).unwrap();
                    fs::set_permissions(&path, Permissions::from_mode(meta.mode)).unwrap();
                }
                Thing::Link(target) => symlink(OsStr::from_bytes(target), path).unwrap(),
                Thing::Fifo => {
                    rustix::fs::mkfifoat(rustix::fs::CWD, path, meta.mode.into()).unwrap()
                }
                Thing::Folder(_) => fs::create_dir(path).unwrap(),
                other => panic!("cannot write {other:?}"),
            }
        }
    }

    fn store(&self, writer: &Writer, folder: &[u8]) -> Id {
        let inside = self.0.iter().filter(|(path, _)| split_path(path).0 == folder);
        let entries = inside.map(|(path, (meta, thing))| {
            let put = |mut bytes: &[u8], size, ranges: Vec<_>| {
                Kind::File(writer.put_stream(&mut bytes, size, &ranges, GO_ON).unwrap())
            };
            let kind = match thing.clone() {
                Thing::File(bytes) => {
                    let size = bytes.len() as u64;
                    put(&bytes, size, (size > 0).then_some(0..size).into_iter().collect())
                }
                Thing::Sparse(size, starts) => {
                    let ranges = starts.iter().map(|start| *start..start + 4096).collect();
                    put(&vec![b'x'; 4096 * starts.len()], size, ranges)
                }
                Thing::Link(target) => Kind::Symlink(target),
                Thing::Fifo => Kind::Fifo,
                Thing::Folder(under) => Kind::Folder { tree: self.store(writer, path), under },
                Thing::Removed => Kind::Removed,
            };
            Entry { name: split_path(path).1.into(), meta: meta.clone(), kind }
        });
        writer.put_tree(&entries.collect::<Vec<_>>()).unwrap()
    }
}

/// A store, an image, and room for more.
pub struct World {
    pub folder: TempDir,
    pub store: Store,
    pub image: View,
}

impl World {
    pub fn new(image: &Tree) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [top, store] = ["image", "store"].map(|name| folder.path().join(name));
        [&top, &store].iter().for_each(|path| fs::create_dir(path).unwrap());
        image.write_to(&top);
        let store = Store::open_folder(&store).unwrap();
        let image = Arc::new(Image::new(File::open(top).unwrap().into(), 0));
        Self { folder, image: View::new(store.clone(), image, None), store }
    }

    pub fn empty() -> Self {
        Self::new(&Tree::default())
    }

    pub fn snapshot(&self, tree: &Tree, links: &Links) -> Snapshot {
        let writer = self.store.writer(GO_ON).unwrap();
        let (tree, links) = (tree.store(&writer, b""), writer.put_links(links).unwrap());
        writer
            .commit(Snapshot { info: info(), root: Root { meta: meta(0o755), tree, links } })
            .unwrap()
    }

    pub fn view_of(&self, snapshot: &Snapshot) -> View {
        self.image.with_root(Some(snapshot.root.clone()))
    }

    pub fn view(&self, tree: &Tree) -> View {
        self.view_of(&self.snapshot(tree, &Links::new()))
    }

    pub fn export(
        &self,
        snapshot: &Snapshot,
        path: Option<&str>,
        compression: Compression,
    ) -> Result<Vec<u8>> {
        let (mut request, mut tar) = (ExportSnapshot::default(), Vec::new());
        (request.path, request.compression) = (path.map(Into::into), compression);
        archive::export(snapshot, &self.view_of(snapshot), &request, &mut tar, GO_ON).map(|_| tar)
    }

    pub fn import(&self, mut tar: &[u8]) -> Result<Snapshot> {
        archive::import(&self.store, &self.image, info(), &mut tar, GO_ON)
    }

    pub fn scratch(&self) -> PathBuf {
        tempfile::tempdir_in(&self.folder).unwrap().keep()
    }

    /// Runs a program on `input`, which it is given as a file, and fails on any complaint.
    pub fn feed(&self, command: &mut Command, input: &[u8]) -> Vec<u8> {
        let path = self.folder.path().join("input");
        fs::write(&path, input).unwrap();
        let output = command.arg(path).output().unwrap();
        let (complaint, start) = (output.stderr.escape_ascii(), &input[..input.len().min(4000)]);
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{complaint}\n{}",
            String::from_utf8_lossy(start)
        );
        output.stdout
    }
}

pub fn info() -> SnapshotInfo {
    let (id, image) = (new_snapshot_id(), "host".into());
    SnapshotInfo { id, image, created_at_ms: 1_700_000_000_000, ..SnapshotInfo::default() }
}

pub fn below(top: &Path, path: &[u8]) -> PathBuf {
    top.join(OsStr::from_bytes(path))
}

pub fn read(view: &View, request: &ReadFile) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    browse::open(view, request)?.range.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = prop::test_runner::RngSeed::Fixed(4);
    ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    }
}

/// Paths that often collide, made of these names.
pub fn paths(names: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop::sample::select(names), 1..4).prop_map(|names| names.join(&b'/'))
}
