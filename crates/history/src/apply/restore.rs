//! Restores a sandbox's files in place. Nothing may change them meanwhile.
//!
//! All that is needed is first read, verified and written to a folder on the same mount that the
//! sandbox cannot see. Only renames and removals are left for the commit, and copies into the few
//! files that must keep their inodes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{Mode, OFlags, fsync, mkdirat, renameat};
use rustix::io::Errno;
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};
use sandbank_folder::{Descent, Identity, data_ranges, flush_tree, open_folder, remove_tree};

use super::plan::Action;
use super::{Displaced, Donors, Plan, Purpose, build, displaced};
use crate::attributes::Ids;
use crate::capture::ROOT_NAME;
use crate::place::open_below;
use crate::{Files, Node, Scope, Stop, View};

const STAGING_NAME: &[u8] = b"restoring";

/// A restore that is planned, and has written nothing.
pub struct Draft<'a> {
    files: &'a Files,
    now: &'a View,
    wanted: &'a View,
    scope: Scope,
    plan: Plan,
    stop: Stop<'a>,
}

/// A restore that is ready. Dropping it changes nothing.
pub struct Restore<'a> {
    merged: BorrowedFd<'a>,
    plan: Plan,
    ids: Ids,
    rewritten: Vec<RawPath>,
}

impl<'a> Draft<'a> {
    /// `now` must be what `files` hold.
    pub fn new(
        files: &'a Files,
        now: &'a View,
        wanted: &'a View,
        mut scope: Scope,
        stop: Stop<'a>,
    ) -> Result<Self> {
        for path in scope.paths.iter().flatten() {
            let (code, fault) = match (now.lookup(path)?, wanted.lookup(path)?) {
                (Some(node), _)
                    if scope.exclusions.reason(path, node.folder().is_some()).is_some() =>
                {
                    (ErrorCode::NotFound, "was left out of the snapshot")
                }
                _ if scope.exclusions.covers(path) => {
                    (ErrorCode::NotFound, "was left out of the snapshot")
                }
                (None, None) => (
                    ErrorCode::NotFound,
                    "is neither in the snapshot nor in the sandbox (links are not followed)",
                ),
                _ => continue,
            };
            return Err(Error::new(code, format!("{path} {fault}")));
        }
        let plan = Plan::new(now, wanted, &mut scope, stop)?;
        Ok(Self { files, now, wanted, scope, plan, stop })
    }

    /// Which of the sought files and folders it would replace or remove.
    pub fn displaced(&self, is_sought: &dyn Fn(&Identity) -> bool) -> Result<Vec<Displaced>> {
        displaced::find(&self.plan, self.files.open_root()?.as_fd(), is_sought, self.stop)
    }

    /// Writes the new files out of sight. Both lists name displaced files that have that remedy.
    pub fn stage(self, left: &[RawPath], rewritten: Vec<RawPath>) -> Result<Restore<'a>> {
        let Self { files, now, wanted, mut scope, mut plan, stop } = self;
        if !left.is_empty() {
            scope.exclusions.add_paths(left);
            plan = Plan::new(now, wanted, &mut scope, stop)?;
        }
        let merged = files.as_shown();
        let restore = Restore { merged, plan, ids: now.image.ids, rewritten };
        remove_if_there(merged, STAGING_NAME)?;
        mkdirat(merged, STAGING_NAME, Mode::RWXU).typed()?;
        let staging = open_folder(merged, STAGING_NAME)?;
        build(&restore.plan, (wanted, &Donors::default()), staging, Purpose::Staging, stop)?;
        flush_tree(open_folder(merged, STAGING_NAME)?.as_fd()).during("cannot flush the files")?;
        Ok(restore)
    }
}

impl Restore<'_> {
    /// Returns how many paths changed. After an error, some of them have.
    pub fn commit(self) -> Result<u64> {
        let (root, staging) =
            (open_folder(self.merged, ROOT_NAME)?, open_folder(self.merged, STAGING_NAME)?);
        let mut steps = self.plan.steps.iter().peekable();
        let root_node = match steps.next().map(|step| &step.action) {
            Some(Action::Enter(node)) => node.as_ref(),
            _ => None,
        };
        let mut live = Descent::new(root.as_fd(), root_node);
        let mut staged = Descent::new(staging.as_fd(), ());
        while let Some(step) = steps.next() {
            while live.depth() >= step.depth {
                self.leave(&mut live)?;
                staged.leave()?;
            }
            let name = &*step.name;
            let path = |live: &Descent<_>| RawPath::from("/").join(live.path_of(name));
            let done = match &step.action {
                Action::Enter(node) => open_folder(live.folder(), name)
                    .and_then(|folder| live.enter(name, folder, node.as_ref()))
                    .and_then(|()| staged.enter(name, open_folder(staged.folder(), name)?, ())),
                Action::Put(node, _) if self.rewritten.contains(&path(&live)) => {
                    self.rewrite(staged.folder(), live.folder(), name, node).map_err(Into::into)
                }
                Action::Put(..) => {
                    // A new folder moves with all its content.
                    while steps.next_if(|below| below.depth > step.depth).is_some() {}
                    move_over(staged.folder(), live.folder(), name)
                }
                Action::Remove => remove_if_there(live.folder(), name),
            };
            done.map_err(|error| Error::from(error).during(path(&live)))?;
        }
        while self.leave(&mut live)? {}
        // The journal that holds this removal holds the renames before it.
        remove_if_there(self.merged, STAGING_NAME)?;
        fsync(self.merged).typed()?;
        Ok(self.plan.changed)
    }

    /// Copies a staged file into the live one.
    fn rewrite(&self, from: BorrowedFd, to: BorrowedFd, name: &[u8], node: &Node) -> Result<()> {
        let mut source = File::from(open_below(from, name, OFlags::RDONLY).typed()?);
        let mut file = File::from(open_below(to, name, OFlags::WRONLY | OFlags::TRUNC).typed()?);
        let size = source.metadata()?.len();
        for range in data_ranges(source.as_fd(), size)? {
            source.seek(SeekFrom::Start(range.start))?;
            file.seek(SeekFrom::Start(range.start))?;
            io::copy(&mut (&source).take(range.end - range.start), &mut file)?;
        }
        file.set_len(size)?;
        self.ids.reapply(file.as_fd(), &node.meta)?;
        Ok(file.sync_all()?)
    }

    /// Gives the present folder its attributes, and goes up. False at the top.
    fn leave(&self, live: &mut Descent<Option<&Node>>) -> Result<bool> {
        if let Some(node) = *live.state() {
            self.ids
                .reapply(live.folder(), &node.meta)
                .during(RawPath::from("/").join(live.path()))?;
        }
        Ok(live.leave()?.is_some())
    }
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        // What stays after a failure here is out of sight, and the next restore removes it.
        let _ = remove_if_there(self.merged, STAGING_NAME);
    }
}

fn move_over(from: BorrowedFd, to: BorrowedFd, name: &[u8]) -> io::Result<()> {
    match renameat(from, name, to, name) {
        Err(Errno::ISDIR | Errno::NOTDIR | Errno::NOTEMPTY) => {
            remove_tree(to, name)?;
            Ok(renameat(from, name, to, name)?)
        }
        moved => Ok(moved?),
    }
}

pub fn remove_if_there(folder: BorrowedFd, name: &[u8]) -> io::Result<()> {
    match remove_tree(folder, name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
