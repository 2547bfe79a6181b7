//! Makes a snapshot of a tar.
//!
//! The bytes are a stranger's and this runs as root, so no name in them reaches a filesystem here,
//! and each is checked before it enters a tree.

use std::io::Read;

use sandbank_api::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};
use sandbank_api::{Error, ErrorCode, RawPath, Result, SnapshotInfo, TransferReport, WORKSPACE};
use sandbank_archive::Exclude;
use sandbank_archive::stream::{self, Member, Owner, Receiver, Remarks, corrupt, read_tar, shown};
use sandbank_store::{Entry, Kind, Meta, Root, Snapshot, Store, Under, Writer};

use super::attributes::{checked_id, meta_of};
use super::draft::Draft;
use super::note::{Backdrop, Description, Note};
use crate::{Stop, View};

const DEFAULT_OWNER: Owner = Owner { user: 1000, group: 1000 };
const MAX_DESCRIPTION_FIELD_BYTES: usize = 4096;

/// Stores `source` as a snapshot: an export as it was, and any other tar as the content of
/// `/workspace` over `image`.
///
/// `info` has the id, the time, the image, and the name if one was asked for. An export brings its
/// own image. The snapshot exists only once `source` has been read to its end.
pub fn import(
    store: &Store,
    image: &View,
    mut info: SnapshotInfo,
    source: &mut dyn Read,
    stop: Stop,
) -> Result<Snapshot> {
    let writer = store.writer(stop)?;
    let modified_ns = i64::try_from(info.created_at_ms).unwrap_or(0).saturating_mul(1_000_000);
    let Owner { user: uid, group: gid } = DEFAULT_OWNER;
    let implied = Meta { mode: 0o755, uid, gid, modified_ns, xattrs: Vec::new() };
    let draft = Draft::new(implied.clone());
    let mut importer = Importer { writer: &writer, stop, draft, exported: None, started: false };
    let report = read_tar(source, &mut importer, stop)?;

    let Importer { draft, exported, .. } = importer;
    let top = if exported.is_some() { "/" } else { WORKSPACE };
    let (tree, links) = draft.store(&writer, top, stop)?;
    let (meta, tree) = match exported {
        Some((description, meta)) => {
            let Description { name, image, image_fingerprint, exclude, network, settings } =
                description;
            info = SnapshotInfo {
                name: info.name.or(name),
                image,
                image_fingerprint,
                exclude,
                network,
                settings,
                ..info
            };
            (meta, tree)
        }
        None => {
            let kind = Kind::Folder { tree, under: Under::Nothing };
            let workspace = Entry { name: WORKSPACE[1..].into(), meta: implied, kind };
            (image.root()?.meta, writer.put_tree(&[workspace])?)
        }
    };
    (info.skipped, info.skipped_count) = (report.skipped, report.skipped_count);
    for skipped in &mut info.skipped {
        skipped.path = match skipped.path.as_bytes() {
            b"." => top.into(),
            path => RawPath::from(top).join(path),
        };
    }
    let root = Root { meta, tree, links: writer.put_links(&links)? };
    writer.commit_unless(Snapshot { info, root }, stop)
}

struct Importer<'a> {
    writer: &'a Writer,
    stop: Stop<'a>,
    draft: Draft,
    /// If the tar is a whole snapshot: what its first member says, of it and of `/`.
    exported: Option<(Description, Meta)>,
    started: bool,
}

impl Receiver for Importer<'_> {
    fn keeps_privileges(&self) -> bool {
        self.exported.is_some()
    }

    fn receive(
        &mut self,
        member: Member,
        remarks: Remarks,
        content: &mut dyn Read,
        report: &mut TransferReport,
    ) -> Result<()> {
        let path = &member.path[..];
        path.split(|byte| *byte == b'/').try_for_each(|name| check_length(name, path))?;
        let is_first = !std::mem::replace(&mut self.started, true);
        let mut note = match is_first || self.exported.is_some() {
            true => Note::from_comment(&remarks.comment)?,
            false => Note::default(),
        };
        let description = note.snapshot.take().filter(|_| is_first && path.is_empty());
        let owner = if description.is_some() || self.exported.is_some() {
            Owner { user: checked_id(remarks.user, path)?, group: checked_id(remarks.group, path)? }
        } else if note == Note::default() {
            DEFAULT_OWNER
        } else {
            return Err(corrupt("it is part of a snapshot, but lacks the snapshot's first member"));
        };
        let mut meta = meta_of(&member, owner, report)?;
        if let Some(description) = description {
            check_description(&description)?;
            self.exported = Some((description, meta.clone()));
        }
        let kind = match &member.kind {
            stream::Kind::Folder => return self.add_folder(path, meta, note),
            stream::Kind::HardLink(first) => return self.draft.add_hard_link(path, first),
            stream::Kind::File(layout) => {
                let ranges: Vec<_> = layout.ranges().filter(|range| !range.is_empty()).collect();
                Kind::File(self.writer.put_stream(content, layout.size, &ranges, self.stop)?)
            }
            stream::Kind::Symlink(target) if target.len() > MAX_PATH_BYTES => {
                return Err(too_long(path, "its target", MAX_PATH_BYTES));
            }
            stream::Kind::Symlink(target) => {
                meta.mode = 0o777;
                Kind::Symlink(target.clone())
            }
            stream::Kind::Fifo => Kind::Fifo,
        };
        self.draft.add_leaf(path, meta, kind)
    }
}

impl Importer<'_> {
    fn add_folder(&mut self, path: &[u8], meta: Meta, note: Note) -> Result<()> {
        let malformed = || corrupt(format_args!("the note on {} has an invalid path", shown(path)));
        let under = match note.under {
            None => Under::Nothing,
            Some(Backdrop::Same) => Under::Same,
            Some(Backdrop::At(folder)) if is_real_path(&folder) => Under::At(folder),
            Some(Backdrop::At(_)) => return Err(malformed()),
        };
        if !path.is_empty() {
            self.draft.add_folder(path, meta, under)?;
        }
        for name in note.removed {
            if !is_name(name.as_bytes()) {
                return Err(malformed());
            }
            let removed = RawPath::from(path).join(name);
            self.draft.add_leaf(removed.as_bytes(), Meta::default(), Kind::Removed)?;
        }
        Ok(())
    }
}

fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME_BYTES
        && !name.iter().any(|byte| matches!(byte, 0 | b'/'))
}

/// Whether the path is absolute, and spelt with names alone.
fn is_real_path(path: &RawPath) -> bool {
    let names = path.as_bytes().strip_prefix(b"/");
    names.is_some_and(|names| names.is_empty() || names.split(|byte| *byte == b'/').all(is_name))
}

fn check_length(name: &[u8], path: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME_BYTES { Err(too_long(path, "a name", MAX_NAME_BYTES)) } else { Ok(()) }
}

fn too_long(path: &[u8], what: &str, limit: usize) -> Error {
    let message = format!("cannot unpack {}: {what} is longer than {limit} bytes", shown(path));
    Error::new(ErrorCode::InvalidPath, message)
}

fn check_description(description: &Description) -> Result<()> {
    let Description { name, image, image_fingerprint, exclude, .. } = description;
    for text in name.iter().chain([image, image_fingerprint]) {
        if text.len() > MAX_DESCRIPTION_FIELD_BYTES || text.contains(char::is_control) {
            return Err(corrupt("the snapshot's name or image is not a short line of text"));
        }
    }
    Exclude::new(exclude).map(drop).map_err(corrupt)
}
