//! The difference between two views, as a patch for `git apply`.
//!
//! Each change is either carried or named in a `#` line, which git passes over. A change that
//! depends on one that was not carried is not carried either, so the patch always applies.

mod binary;
mod carried;
mod names;
mod root;
mod text;

use std::io::{BufWriter, Write};

use sandbank_api::limits::MAX_PATH_BYTES;
use sandbank_api::{Context, ErrorCode, NoiseKind, RawPath, Result, WORKSPACE};
use sandbank_store::Meta;

use crate::browse::resolve::{Follow, resolve};
use crate::changes::Labels;
use crate::diff::same_bytes;
use crate::{Body, Diff, Difference, Exclusions, FileData, Node, Scope, Standing, Stop, View};
use carried::{Carried, blob, git_mode, is_empty_folder, unseen_by_git};
use root::{real_folder, where_the_work_was};
use text::{Blob, SYMLINK, quote, write_change};

/// Git refuses a patch of 1,023 MiB. This leaves room for one more file, and for comments.
const FULL_AT_BYTES: usize = 800 << 20;

/// Writes what changed under `root`, with paths that start there.
pub fn write_patch(
    old: &View,
    new: &View,
    root: &RawPath,
    exclusions: Exclusions,
    into: &mut dyn Write,
    stop: Stop,
) -> Result<()> {
    write_patch_in(Scope::new(None, exclusions), (old, new), Some(root), false, into, stop)
}

/// As [`write_patch`], for a part of the tree. With no `root`, paths start where the work was. A
/// brief patch is for reading: it has no noise and no binary file.
pub fn write_patch_in(
    scope: Scope,
    (old, new): (&View, &View),
    root: Option<&RawPath>,
    is_brief: bool,
    into: &mut dyn Write,
    stop: Stop,
) -> Result<()> {
    let mut out = BufWriter::new(Counted { into, bytes: 0 });
    let chosen = root.map_or_else(|| where_the_work_was(old, new, stop), |it| Ok(it.clone()))?;
    chosen.check()?;
    if root.is_none() && chosen != WORKSPACE.into() {
        writeln!(out, "# paths start at {chosen}")?;
    }
    let root = real_folder(old, new, &chosen)
        .during(format_args!("cannot make a patch of {}", chosen.absolute()))?;
    let asked = scope.paths.iter().flatten().chain([&root]).cloned().collect();
    let mut labels = Labels::new(old, new, asked);
    let mut patch =
        Patch { old, new, stop, out, waiting: None, blocked_below: None, former_link: None };
    let (start, mut outside, mut noise) = (root.join(""), 0u64, 0u64);
    let mut diff = Diff::new(old, new, &scope, stop);
    while let Some(difference) = diff.next().transpose()? {
        patch.leave_folders(difference.depth)?;
        let path = match difference.path.as_bytes().strip_prefix(start.as_bytes()) {
            _ if difference.standing == Standing::OnTheWay => continue,
            _ if difference.path == root => b".",
            Some(path) => path,
            None => {
                outside += u64::from(patch.is_change(&difference)?);
                continue;
            }
        };
        match labels.of(&difference)?.map(|noisy| noisy.kind) {
            Some(_) if is_brief => {
                patch.block_successor();
                noise += u64::from(patch.is_change(&difference)?);
            }
            Some(NoiseKind::Git) => {
                patch.leave_out(path, "it is git's own")?;
                diff.skip_content(difference.depth);
            }
            // Where the patch is applied, a cache has other bytes, and git would refuse it all.
            Some(NoiseKind::Cache) => patch.add(path, &difference, Some("a binary cache"))?,
            _ => patch.add(path, &difference, is_brief.then_some("a binary file"))?,
        }
    }
    patch.leave_folders(0)?;
    if noise > 0 {
        writeln!(patch.out, "# changes to caches, ignored paths and the like: {noise}")?;
    }
    if outside > 0 {
        writeln!(patch.out, "# changes outside {}: {outside}", quote(root.as_bytes()))?;
    }
    Ok(patch.out.flush()?)
}

/// The old and the new, where there is one.
type Sides = (Option<Blob>, Option<Blob>);

struct Patch<'a> {
    old: &'a View,
    new: &'a View,
    stop: Stop<'a>,
    out: BufWriter<Counted<'a>>,
    waiting: Option<Successor>,
    /// The depth of a new folder whose place is held by something that the patch cannot remove.
    blocked_below: Option<usize>,
    /// The depth of a new folder that takes the place of a link.
    former_link: Option<usize>,
}

/// What takes the place of a folder, if the patch can remove all that the folder held.
struct Successor {
    path: Vec<u8>,
    depth: usize,
    blob: Blob,
    is_blocked: bool,
}

impl Patch<'_> {
    /// Ends what held only for the content of folders at `depth` or deeper.
    fn leave_folders(&mut self, depth: usize) -> Result<()> {
        self.blocked_below.take_if(|blocked| *blocked >= depth);
        self.former_link.take_if(|link| *link >= depth);
        match self.waiting.take_if(|successor| successor.depth >= depth) {
            Some(Successor { path, is_blocked: true, .. }) => {
                self.leave_out(&path, "it replaces a folder that this patch cannot empty")
            }
            Some(Successor { path, blob, .. }) => {
                Ok(write_change(&mut self.out, &path, None, Some(&blob))?)
            }
            None => Ok(()),
        }
    }

    /// `no_binary` is the reason, if there is one, for which a binary file is only named.
    fn add(
        &mut self,
        path: &[u8],
        difference: &Difference,
        no_binary: Option<&'static str>,
    ) -> Result<()> {
        let (old, new) = (difference.old.as_ref(), difference.new.as_ref());
        if matches!(difference.standing, Standing::Excluded | Standing::HalfExcluded) {
            return self.leave_out(path, "it is excluded");
        }
        // Git knows a folder only by what it holds, and removes one that a patch empties.
        let [was_empty, is_empty] =
            [is_empty_folder(self.old, old)?, is_empty_folder(self.new, new)?];
        if path != b"." && ((is_empty && !was_empty) || (was_empty && new.is_none())) {
            self.leave_out(path, "an empty folder")?;
        }
        if !self.is_change(difference)? {
            return Ok(());
        }
        if let (Some(old), Some(new)) = (old, new)
            && old.kind() == new.kind()
            && let Some(reason) = unseen_by_git(old, new)
        {
            self.leave_out(path, reason)?;
        }
        let [was_folder, is_folder] =
            [old, new].map(|node| node.is_some_and(|node| node.folder().is_some()));
        let [old, new] = [old, new].map(|node| node.filter(|node| node.folder().is_none()));
        if old.is_none() && new.is_none() {
            if is_folder
                && self.former_link.is_some()
                && self.misleads_git(difference, Follow::No)?
            {
                self.blocked_below.get_or_insert(difference.depth);
            }
            return Ok(());
        }
        let (old, new) = match self.blobs(path, old, new, no_binary)? {
            Ok(blobs) => blobs,
            Err(reason) => {
                if is_folder {
                    self.blocked_below.get_or_insert(difference.depth);
                }
                return self.leave_out(path, reason);
            }
        };
        if is_folder && old.as_ref().is_some_and(|blob| blob.mode == SYMLINK) {
            self.former_link = Some(difference.depth);
            if self.misleads_git(difference, Follow::Yes)? {
                self.blocked_below = Some(difference.depth);
            }
        }
        match new {
            Some(blob) if was_folder => {
                let (path, depth) = (path.to_vec(), difference.depth);
                self.waiting = Some(Successor { path, depth, blob, is_blocked: false });
                Ok(())
            }
            new => Ok(write_change(&mut self.out, path, old.as_ref(), new.as_ref())?),
        }
    }

    /// Git checks a new path before it removes the link on its way, and gives up if it finds a loop
    /// or another link there.
    fn misleads_git(&self, difference: &Difference, follow: Follow) -> Result<bool> {
        if difference.path.as_bytes().len() > 2 * MAX_PATH_BYTES {
            return Ok(false); // Nothing so deep is carried.
        }
        match resolve(self.old, &difference.path, follow) {
            Ok(found) => Ok(matches!(found.node.body, Body::Symlink(_))),
            Err(error) => match error.code {
                ErrorCode::InvalidPath => Ok(true),
                ErrorCode::NotFound | ErrorCode::NotADirectory => Ok(false),
                _ => Err(error),
            },
        }
    }

    fn blobs(
        &self,
        path: &[u8],
        old: Option<&Node>,
        new: Option<&Node>,
        no_binary: Option<&'static str>,
    ) -> Result<Carried<Sides>> {
        let is_link = [old, new].iter().flatten().any(|node| matches!(node.body, Body::Symlink(_)));
        if names::is_gits_own(path) {
            return Ok(Err("it is git's own"));
        } else if path == b"."
            || path.len() > MAX_PATH_BYTES
            || (is_link && names::is_refused_link(path))
        {
            return Ok(Err("git refuses its path"));
        } else if self.blocked_below.is_some() {
            return Ok(Err("git cannot make its folder in the place of what was there"));
        } else if self.out.get_ref().bytes > FULL_AT_BYTES {
            return Ok(Err("the patch is too large"));
        }
        // A new mode needs no content, so even a binary file can have one.
        if let (Some(old), Some(new)) = (old, new)
            && let (Body::File(before), Body::File(after)) = (&old.body, &new.body)
            && self.have_same_bytes(before, after)?
        {
            let bare = |node: &Node| Some(Blob { mode: git_mode(&node.meta), bytes: Vec::new() });
            return Ok(Ok((bare(old), bare(new))));
        }
        let old = old.map(|node| blob(self.old, node, no_binary)).transpose()?.transpose();
        let new = new.map(|node| blob(self.new, node, no_binary)).transpose()?.transpose();
        Ok(old.and_then(|old| Ok((old, new?))))
    }

    /// Whether anything but a time differs.
    fn is_change(&self, difference: &Difference) -> Result<bool> {
        let (old, new) = match (&difference.old, &difference.new) {
            _ if difference.standing != Standing::Changed => return Ok(false),
            (Some(old), Some(new)) => (old, new),
            _ => return Ok(true),
        };
        Ok(match (&old.body, &new.body) {
            _ if old.meta != (Meta { modified_ns: old.meta.modified_ns, ..new.meta.clone() }) => {
                true
            }
            (Body::File(old), Body::File(new)) => !self.have_same_bytes(old, new)?,
            (old, new) => old != new,
        })
    }

    fn have_same_bytes(&self, old: &FileData, new: &FileData) -> Result<bool> {
        // Reading two large files is not worth it: they could differ in their holes alone.
        if let (FileData::Stored(old), FileData::Stored(new)) = (old, new) {
            return Ok(old == new);
        }
        same_bytes([self.old, self.new], old, new, self.stop)
    }

    fn block_successor(&mut self) {
        if let Some(successor) = &mut self.waiting {
            successor.is_blocked = true;
        }
    }

    fn leave_out(&mut self, path: &[u8], reason: &str) -> Result<()> {
        self.block_successor();
        Ok(writeln!(self.out, "# not in this patch: {} ({reason})", quote(path))?)
    }
}

struct Counted<'a> {
    into: &'a mut dyn Write,
    bytes: usize,
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.into.write(bytes).inspect(|length| self.bytes += length)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.into.flush()
    }
}
