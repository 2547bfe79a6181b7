//! Writes a snapshot, or one folder of it, as a tar.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::io::Write;

use sandbank_api::{Context, ExportSnapshot, RawPath, Result, SnapshotInfo, TransferReport};
use sandbank_archive::stream::{self, Extras, Layout, Member, Owner, TarWriter};
use sandbank_store::{Kind, Meta, Snapshot};

use super::attributes::attributes_of;
use super::note::{Backdrop, Description, Note};
use crate::browse::resolve::{Follow, as_folder, resolve};
use crate::browse::walk::Walk;
use crate::{Body, FileData, Folder, Node, Stop, View};

/// Keeps a note far below the limit on a member's headers, whatever the names.
const REMOVALS_IN_A_NOTE: usize = 1000;

/// `view` shows `snapshot`. After a failure, the stream has no end marker.
pub fn export(
    snapshot: &Snapshot,
    view: &View,
    request: &ExportSnapshot,
    into: &mut dyn Write,
    stop: Stop,
) -> Result<TransferReport> {
    let path = request.path.clone().unwrap_or_else(|| "/".into());
    path.check()?;
    let top = resolve(view, &path, Follow::Yes)
        .and_then(|top| as_folder(&top.node).cloned().map(|_| top));
    let top = top.during(format_args!("cannot export {}", path.absolute()))?;
    let links = view.links()?;
    let groups = links.iter().enumerate();
    let mut exporter = Exporter {
        view,
        stop,
        is_whole: request.path.is_none(),
        tar: TarWriter::new(into, request.compression, stop)?,
        report: TransferReport::default(),
        groups: groups
            .flat_map(|(number, group)| group.iter().map(move |path| (path, number)))
            .collect(),
        first_names: HashMap::new(),
        top: top.real,
    };
    let SnapshotInfo { name, image, image_fingerprint, exclude, network, settings, .. } =
        snapshot.info.clone();
    let description = Description { name, image, image_fingerprint, exclude, network, settings };
    let note = Note { snapshot: exporter.is_whole.then_some(description), ..Note::default() };
    let folder = as_folder(&top.node)?;
    let mut walk =
        Walk::new(exporter.add_folder(&RawPath::default(), &top.node.meta, folder, note)?);
    while let Some((path, (node, under))) = walk.advance() {
        exporter.report.entries += 1;
        match node.folder() {
            Some(folder) => {
                let note = Note { under, ..Note::default() };
                walk.enter(exporter.add_folder(&path, &node.meta, folder, note)?);
            }
            None => exporter.add_leaf(path, &node)?,
        }
    }
    exporter.tar.finish()?;
    Ok(exporter.report)
}

type Children = Vec<(Vec<u8>, (Node, Option<Backdrop>))>;

/// What all the hard links of one file share.
#[derive(PartialEq, Eq, Hash)]
enum Inode {
    Group(usize),
    Image(u64),
}

struct Exporter<'a> {
    view: &'a View,
    stop: Stop<'a>,
    /// The snapshot's own entries with notes, rather than all that a folder shows.
    is_whole: bool,
    tar: TarWriter<'a>,
    report: TransferReport,
    top: RawPath,
    groups: HashMap<&'a RawPath, usize>,
    first_names: HashMap<Inode, RawPath>,
}

impl Exporter<'_> {
    fn add_folder(
        &mut self,
        path: &RawPath,
        meta: &Meta,
        folder: &Folder,
        mut note: Note,
    ) -> Result<Children> {
        let stored = self.view.stored(folder)?;
        let (mut children, mut removed, mut contents) = (Children::new(), Vec::new(), Vec::new());
        for entry in stored.iter() {
            let mut backdrop = None;
            match &entry.kind {
                Kind::File(content) => contents.push(content),
                Kind::Folder { under, .. } => backdrop = Backdrop::of(under),
                _ => {}
            }
            match self.is_whole.then(|| folder.node_of(entry)) {
                Some(Some(node)) => children.push((entry.name.clone(), (node, backdrop))),
                Some(None) => removed.push(RawPath::from(&entry.name[..])),
                None => {}
            }
        }
        if !self.is_whole {
            let shown = self.view.children(folder)?.into_iter();
            children.extend(shown.map(|(name, node)| (name, (node, None))));
        }
        self.view.store.prefetch(&contents, self.stop)?;

        let (path, attributes) = (path.as_bytes().to_vec(), attributes_of(meta));
        let member = Member { path, kind: stream::Kind::Folder, attributes };
        let mut batches = removed.chunks(REMOVALS_IN_A_NOTE);
        loop {
            note.removed = batches.next().unwrap_or_default().to_vec();
            self.write_header(&member, meta, &note.to_comment()?)?;
            if batches.len() == 0 {
                return Ok(children);
            }
            note.snapshot = None;
        }
    }

    fn add_leaf(&mut self, path: RawPath, node: &Node) -> Result<()> {
        let mut attributes = attributes_of(&node.meta);
        let kind = match (self.earlier_name(&path, node), &node.body) {
            (Some(first), _) => {
                attributes.xattrs.clear();
                stream::Kind::HardLink(first.into_bytes())
            }
            (None, Body::File(file)) => {
                stream::Kind::File(Layout::holding(file.size(), self.view.data_ranges(file)?))
            }
            (None, Body::Symlink(target)) => stream::Kind::Symlink(target.clone()),
            (None, _) => stream::Kind::Fifo,
        };
        let member = Member { path: path.into_bytes(), kind, attributes };
        self.write_header(&member, &node.meta, b"")?;
        if let (stream::Kind::File(layout), Body::File(file)) = (&member.kind, &node.body) {
            self.tar.content(&member.path, layout, self.view.reader(file)?)?;
            self.report.bytes = self.report.bytes.saturating_add(layout.size);
        }
        Ok(())
    }

    fn write_header(&mut self, member: &Member, meta: &Meta, comment: &[u8]) -> Result<()> {
        let owner = Owner { user: meta.uid, group: meta.gid };
        self.tar.header(member, &Extras { owner, comment, mark_binary_names: !self.is_whole })
    }

    /// The name under which this file is already in the archive, if it is.
    fn earlier_name(&mut self, path: &RawPath, node: &Node) -> Option<RawPath> {
        let inode = match &node.body {
            Body::File(FileData::Image { shared_inode, .. }) => Inode::Image((*shared_inode)?),
            _ => Inode::Group(*self.groups.get(&self.top.join(path))?),
        };
        match self.first_names.entry(inode) {
            Slot::Occupied(first) => Some(first.get().clone()),
            Slot::Vacant(slot) => {
                slot.insert(path.clone());
                None
            }
        }
    }
}
