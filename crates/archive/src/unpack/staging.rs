//! The private folder, inside the target, that holds an archive until it is committed.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags, Timespec};
use sandbank_api::{Context, Error, ImportRules, Result, TransferReport, random_hex};
use sandbank_folder::{STAGING_PREFIX, open_folder, open_own_folder, remove_own_tree};

use super::create::{Creator, USUAL_FOLDER_MODE, set_mode, set_modified, set_owner, set_xattrs};
use super::folders::{FolderId, Folders};
use super::journal;
use crate::member::Attributes;
use crate::tar_format::Owner;

pub const TREE: &[u8] = b"tree";

pub struct Staging<'a> {
    parent: BorrowedFd<'a>,
    name: String,
    private: OwnedFd,
    /// Mirrors `parent`.
    tree: OwnedFd,
    creator: Creator,
    /// The mtime that `parent` would have without us, and the one that we gave it.
    parent_modified: Timespec,
    modified_by_us: Option<Timespec>,
}

impl<'a> Staging<'a> {
    pub fn create(
        parent: BorrowedFd<'a>,
        name: Option<String>,
        rules: ImportRules,
    ) -> Result<Self> {
        const STEP: &str = "cannot write in the target folder";
        let name = name.unwrap_or_else(|| format!("{STAGING_PREFIX}{}", random_hex(8)));
        let parent_modified = modified(parent).during(STEP)?;
        rustix::fs::mkdirat(parent, &name, Mode::RWXU).during(STEP)?;
        let modified_by_us = modified(parent).ok();
        let (private, tree, creator) = furnish(parent, name.as_bytes(), rules)
            .inspect_err(|_| drop(remove_own_tree(parent, name.as_bytes())))
            .during(STEP)?;
        Ok(Self { parent, name, private, tree, creator, parent_modified, modified_by_us })
    }

    pub fn creator(&self) -> Creator {
        self.creator
    }

    pub fn tree(&self) -> BorrowedFd<'_> {
        self.tree.as_fd()
    }

    /// A folder for names that are not part of the tree.
    pub fn scratch(&self) -> BorrowedFd<'_> {
        self.private.as_fd()
    }

    /// Makes the folders that the target's path lacks, and returns the last.
    pub fn make_root(
        &self,
        missing: &[Vec<u8>],
        folders: &mut Folders,
    ) -> Result<(OwnedFd, FolderId)> {
        let (mut folder, mut id) = (self.tree.try_clone()?, Folders::TOP);
        for name in missing {
            folder = (self.creator.folder(folder.as_fd(), name, USUAL_FOLDER_MODE))
                .and_then(|()| open_folder(folder.as_fd(), name))
                .during("cannot make the target folder")?;
            id = folders.add(id, name)?;
        }
        Ok((folder, id))
    }

    pub fn unnamed_file(&self) -> Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        rustix::fs::openat(&self.private, c"spool", flags, Mode::RUSR)
            .and_then(|file| {
                rustix::fs::unlinkat(&self.private, c"spool", AtFlags::empty())
                    .map(|()| file.into())
            })
            .during("cannot make a temporary file")
    }

    /// Call it before touching the parent again, so that a failure does not hide others' changes.
    pub fn notice_changes_by_others(&mut self) {
        if let Ok(now) = modified(self.parent)
            && Some(now) != self.modified_by_us
        {
            self.parent_modified = now;
        }
    }

    /// Leaves no trace of an unpack that failed with `error`.
    pub fn discard(self, error: Error) -> Error {
        if let Err(cause) = self.remove() {
            return error.after_changing(cause);
        }
        // Only the folder's owner may set its time.
        let _ = set_modified(self.parent, b".", self.parent_modified);
        error
    }

    /// Gives up after a commit that could not be undone. The replaced files must not be lost.
    pub fn keep(self, error: Error, cause: Error) -> Error {
        error.after_changing(format_args!(
            "part of the archive is in place, because undoing it failed ({cause}); \
             the files that it replaced are in {}",
            self.name
        ))
    }

    /// Ends a committed unpack. `top` is what the archive says of a target that already existed.
    pub fn finish(self, top: Option<&Attributes>, report: &mut TransferReport) -> Result<()> {
        let unpacked = |error: Error| error.after_changing("the whole archive is in place");
        self.remove().map_err(unpacked)?;
        let Some(top) = top else { return Ok(()) };
        // Its mode means the same only with its owner.
        if top.owner.is_some() {
            let folder = open_folder(self.parent, b".");
            let set = folder.and_then(|folder| {
                set_owner(folder.as_fd(), top.owner)?;
                set_mode(folder.as_fd(), top.mode)
            });
            if let Err(cause) = set.typed() {
                report.skip(".".into(), format!("its owner and mode: {cause}"));
            }
        }
        // The folder keeps its own ACLs, which would change its mode.
        let mut xattrs = top.xattrs.clone();
        xattrs.retain(|(name, _)| !name.starts_with(b"system.posix_acl_"));
        if !xattrs.is_empty() {
            let set = open_folder(self.parent, b".")
                .and_then(|folder| set_xattrs(folder.as_fd(), b"", &xattrs, report));
            if let Err(cause) = set.typed() {
                report.skip(".".into(), format!("its extended attributes: {cause}"));
            }
        }
        // A shared folder such as `/tmp` keeps the time of the unpack.
        let _ = set_modified(self.parent, b".", top.modified);
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        // The journal goes first: replayed over half a folder, it would undo the wrong things.
        let removed = journal::remove(self.scratch())
            .and_then(|()| remove_own_tree(self.parent, self.name.as_bytes()));
        match removed {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.during(format_args!("cannot remove the temporary folder {}", self.name)),
        }
    }
}

fn furnish(
    parent: BorrowedFd,
    name: &[u8],
    rules: ImportRules,
) -> io::Result<(OwnedFd, OwnedFd, Creator)> {
    let private = open_own_folder(parent, name)?;
    // The umask can only be read by setting it, which would disturb other threads.
    rustix::fs::mkdirat(&private, TREE, Mode::RWXU | Mode::RWXG | Mode::RWXO)?;
    let status = rustix::fs::statat(&private, TREE, AtFlags::SYMLINK_NOFOLLOW)?;
    let masked = !Attributes::of(&status).mode & 0o777;
    let creator = Creator { masked, owner: Owner::of(&status), rules };
    let tree = open_own_folder(private.as_fd(), TREE)?;
    Ok((private, tree, creator))
}

fn modified(folder: BorrowedFd) -> io::Result<Timespec> {
    Ok(Attributes::of(&rustix::fs::fstat(folder)?).modified)
}
