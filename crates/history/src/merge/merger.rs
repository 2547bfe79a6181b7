//! Decides, path by path, what becomes of their changes.

use std::collections::BTreeSet;

use sandbank_api::limits::MAX_LINE_MERGE_BYTES;
use sandbank_api::{NoiseKind, OnConflict, RawPath, Result};
use sandbank_store::{Meta, Writer};

use super::changes::{Change, Sides, are_alike, is_folder};
use super::draft::{Draft, Obstacle, put_bytes};
use super::text;
use crate::diff::same_bytes;
use crate::{Body, FileData, Node, Noise, Stop, check_stop};

pub struct Merger<'a> {
    pub sides: Sides<'a>,
    pub on_conflict: OnConflict,
    pub merges_ignored: bool,
    pub is_log: &'a dyn Fn(&RawPath) -> Result<bool>,
    pub writer: &'a Writer,
    pub stop: Stop<'a>,
    pub draft: Draft<'a>,
    pub noise: Noise<'a>,
    pub conflicts: BTreeSet<RawPath>,
    pub kept: BTreeSet<RawPath>,
}

/// The value that one side changed, or both to the same. `None` if they conflict.
pub fn pick<T: PartialEq>(base: Option<T>, ours: T, theirs: T) -> Option<T> {
    if ours == theirs || base.as_ref() == Some(&theirs) {
        Some(ours)
    } else {
        (base == Some(ours)).then_some(theirs)
    }
}

/// Merges mode, owner and extended attributes, each whole. Also says whether any conflicted, in
/// which case `favoured` has decided.
pub fn merge_meta(
    base: Option<&Meta>,
    [ours, theirs]: [&Meta; 2],
    favoured: &Meta,
) -> (Meta, bool) {
    let owner = |meta: &Meta| (meta.uid, meta.gid);
    let mode = pick(base.map(|base| base.mode), ours.mode, theirs.mode);
    let owners = pick(base.map(owner), owner(ours), owner(theirs));
    let xattrs = pick(base.map(|base| &base.xattrs), &ours.xattrs, &theirs.xattrs);
    let has_conflict = mode.is_none() || owners.is_none() || xattrs.is_none();
    let ((uid, gid), mode) = (owners.unwrap_or(owner(favoured)), mode.unwrap_or(favoured.mode));
    let xattrs = xattrs.unwrap_or(&favoured.xattrs).clone();
    // Nothing that either side built has seen the merged file, so it is the newest of all.
    (Meta { mode, uid, gid, xattrs, modified_ns: i64::MAX }, has_conflict)
}

impl Merger<'_> {
    /// Each folder must come before its content.
    pub fn apply(&mut self, changes: Vec<Change>) -> Result<()> {
        let mut leaving = Vec::new();
        for mut change in changes {
            check_stop(self.stop)?;
            if is_folder(&change.base) && !is_folder(&change.theirs) {
                if is_folder(&change.ours) {
                    leaving.push(change);
                    continue;
                }
                // Both did away with the folder, so what they put in its place is new.
                change.base = None;
            }
            self.apply_one(change)?;
        }
        // A folder that they removed stays for as long as it holds something of ours.
        for Change { path, theirs, .. } in leaving.into_iter().rev() {
            if self.draft.is_empty(&path)?
                || (theirs.is_some() && !self.keeps_noise(&path, true)? && self.conflict(&path))
            {
                self.take(&path, theirs)?;
            }
        }
        Ok(())
    }

    fn apply_one(&mut self, Change { path, base, ours, theirs }: Change) -> Result<()> {
        let alike = |one, other| are_alike(self.sides.ours, one, other, self.stop);
        if alike(&ours, &theirs)? {
            return Ok(());
        } else if alike(&base, &ours)? {
            return self.take(&path, theirs);
        }
        match (&ours, &theirs) {
            // Both did away with what was there, and one put something of another kind.
            (Some(_), None) if is_folder(&ours) || base.is_none() => Ok(()),
            (None, Some(_)) if is_folder(&theirs) && !is_folder(&base) => self.take(&path, theirs),
            _ if self.keeps_noise(&path, is_folder(&ours) || is_folder(&theirs))? => Ok(()),
            (Some(ours), Some(theirs)) if ours.kind() == theirs.kind() => {
                let base = base.filter(|base| base.kind() == ours.kind());
                self.combine(&path, base.as_ref(), [ours, theirs])
            }
            // With markers, an edit outlives a removal, so that the user can choose.
            _ if self.conflict(&path)
                || (ours.is_none() && self.on_conflict == OnConflict::Markers) =>
            {
                self.take(&path, theirs)
            }
            _ => Ok(()),
        }
    }

    /// For two things of one kind that both sides changed.
    fn combine(&mut self, path: &RawPath, base: Option<&Node>, sides: [&Node; 2]) -> Result<()> {
        let [ours, theirs] = sides;
        let favoured = if self.on_conflict == OnConflict::Theirs { theirs } else { ours };
        let (meta, mut has_conflict) =
            merge_meta(base.map(|base| &base.meta), sides.map(|it| &it.meta), &favoured.meta);
        let view = self.sides.ours;
        let same = |one: Option<&Node>, other: &Node| match (one.map(|it| &it.body), &other.body) {
            (Some(Body::File(one)), Body::File(other)) => {
                same_bytes([view; 2], one, other, self.stop)
            }
            (_, Body::Folder(_)) => Ok(true),
            (one, other) => Ok(one == Some(other)),
        };
        let body = if same(Some(theirs), ours)? || same(base, theirs)? {
            ours.body.clone()
        } else if same(base, ours)? {
            theirs.body.clone()
        } else if let Some([base, our_text, their_text]) = self.texts(base, sides)? {
            let (merged, lines_conflict) =
                text::merge([&base, &our_text, &their_text], self.on_conflict);
            has_conflict |= lines_conflict;
            match merged == our_text {
                true => ours.body.clone(),
                false => Body::File(FileData::Stored(put_bytes(self.writer, &merged, self.stop)?)),
            }
        } else {
            has_conflict = true;
            favoured.body.clone()
        };
        if has_conflict {
            self.conflict(path);
        }
        if body == ours.body
            && meta == (Meta { modified_ns: meta.modified_ns, ..ours.meta.clone() })
        {
            return Ok(());
        }
        self.take(path, Some(Node { meta, body }))
    }

    /// `None` unless all are text. With no base, both sides added to an empty file.
    fn texts(&self, base: Option<&Node>, sides: [&Node; 2]) -> Result<Option<[Vec<u8>; 3]>> {
        let mut texts = [const { Vec::new() }; 3];
        for (text, node) in texts.iter_mut().zip([base, Some(sides[0]), Some(sides[1])]) {
            match self.sides.ours.read_whole(node, MAX_LINE_MERGE_BYTES)? {
                Some(bytes) if text::is_text(&bytes) => *text = bytes,
                None if node.is_none() => {}
                _ => return Ok(None),
            }
        }
        Ok(Some(texts))
    }

    /// Puts `node` at `path`, unless we did away with a folder above it in a way that conflicts.
    pub fn take(&mut self, path: &RawPath, node: Option<Node>) -> Result<()> {
        match self.draft.obstacle(path)? {
            Some(_) if node.is_none() || self.keeps_noise(path, is_folder(&node))? => return Ok(()),
            Some(Obstacle::NotAFolder(above)) if !self.conflict(&above) => return Ok(()),
            _ => {}
        }
        let theirs = self.sides.theirs;
        self.draft.put(path, node, &|above| {
            Ok(theirs.lookup(above)?.map(|folder| folder.meta).unwrap_or_default())
        })
    }

    pub fn keeps_noise(&mut self, path: &RawPath, is_folder: bool) -> Result<bool> {
        let kind = self.noise.of(path, is_folder)?.map(|(_, kind)| kind);
        let is_noise = kind.is_some_and(|it| it != NoiseKind::Ignored || !self.merges_ignored)
            || (self.is_log)(path)?;
        self.kept.extend(is_noise.then(|| path.clone()));
        Ok(is_noise)
    }

    /// Notes a conflict, and says whether their side wins it.
    pub fn conflict(&mut self, path: &RawPath) -> bool {
        self.conflicts.insert(path.clone());
        self.on_conflict == OnConflict::Theirs
    }
}
