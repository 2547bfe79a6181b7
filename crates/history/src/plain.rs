//! A sandbox's files in a plain folder, as a server without root keeps them.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, mkdirat, renameat, statat};
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};
use sandbank_folder::{flush_tree, open_folder};

use crate::apply::{Donors, Plan, Purpose, build, remove_if_there};
use crate::attributes::{USER_ID, needs_other_ids};
use crate::capture::ROOT_NAME;
use crate::{Diff, Difference, Exclusions, Node, Owners, Scope, Standing, Stop, View};

const UNFINISHED_NAME: &[u8] = b"filling";
/// How many paths a message names.
const NAMED_PATHS: usize = 10;

pub struct Plain {
    /// Holds the sandbox's `/`.
    pub folder: OwnedFd,
    /// The folders in `/` on which the image's own are mounted.
    pub read_only: Vec<Vec<u8>>,
}

impl Plain {
    pub fn is_filled(&self) -> bool {
        statat(&self.folder, ROOT_NAME, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub(crate) fn read_only_paths(&self) -> Vec<RawPath> {
        self.read_only.iter().map(|name| RawPath::from("/").join(name)).collect()
    }

    /// Writes out all of `view` that is writable. It appears whole or not at all, and with `flush` that
    /// holds after a power cut too. Where it can, it shares blocks with the files in `relative`,
    /// which is another sandbox's [`Self::folder`].
    pub fn fill(
        &self,
        view: &View,
        relative: Option<OwnedFd>,
        flush: bool,
        stop: Stop,
    ) -> Result<()> {
        let donor = relative.and_then(|it| open_folder(it.as_fd(), ROOT_NAME).ok());
        let mut scope = Scope::new(None, Exclusions::new(&[], self.read_only_paths())?);
        let plan = Plan::new(&view.emptied(), view, &mut scope, stop)?;
        remove_if_there(self.folder.as_fd(), UNFINISHED_NAME)?;
        mkdirat(&self.folder, UNFINISHED_NAME, Mode::RWXU).typed()?;
        let top = open_folder(self.folder.as_fd(), UNFINISHED_NAME)?;
        self.read_only.iter().try_for_each(|name| mkdirat(&top, &**name, Mode::RWXU).typed())?;
        build(&plan, (view, &Donors::new(donor)), top, Purpose::Staging, stop)?;
        if flush {
            flush_tree(open_folder(self.folder.as_fd(), UNFINISHED_NAME)?.as_fd())?;
        }
        renameat(&self.folder, UNFINISHED_NAME, &self.folder, ROOT_NAME).typed()
    }

    /// Refuses a snapshot, or those `paths` of it, that changes what is read-only here. Gives a
    /// warning if it has owners that a single id cannot show.
    pub fn check(
        &self,
        view: &View,
        paths: Option<&[RawPath]>,
        stop: Stop,
    ) -> Result<Option<String>> {
        let (bare, read_only) = (view.with_root(None), self.read_only_paths());
        let scope = Scope::new(paths.map(<[_]>::to_vec), Exclusions::default());
        let has_single_id = view.image.ids.owners == Owners::Single;
        let (mut refused, mut reowned) = (Named::default(), Named::default());
        let mut diff = Diff::new(&bare, view, &scope, stop);
        while let Some(Difference { path, depth, standing, old, new }) = diff.next().transpose()? {
            if read_only.iter().any(|folder| path.is_within(folder)) {
                if standing == Standing::Changed {
                    refused.add(path);
                    diff.skip_content(depth);
                }
            } else if !has_single_id && depth > 0 {
                diff.skip_content(depth);
            } else if has_single_id
                && standing == Standing::Changed
                && new.is_some_and(|new| has_other_owners(old.as_ref(), &new))
            {
                reowned.add(path);
            }
        }
        if refused.count > 0 {
            let message = format!(
                "it changes {refused}, which a server without root keeps read-only; restore other \
                 paths of it by name, or use a server that runs as root"
            );
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        Ok((reowned.count > 0).then(|| {
            format!(
                "this server has a single id, so `user` alone owns {reowned}, with no access list \
                 or capability that needs another id"
            )
        }))
    }
}

/// Whether a capture would not give back `node`'s owners. A folder of the image keeps the image's.
fn has_other_owners(in_image: Option<&Node>, node: &Node) -> bool {
    let shown = match in_image.filter(|image| image.folder().and(node.folder()).is_some()) {
        Some(image) => (image.meta.uid, image.meta.gid),
        None => (USER_ID, USER_ID),
    };
    (node.meta.uid, node.meta.gid) != shown
        || node.meta.xattrs.iter().any(|(name, value)| needs_other_ids(name, value))
}

/// The first few of any number of paths.
#[derive(Default)]
struct Named {
    first: Vec<String>,
    count: usize,
}

impl Named {
    fn add(&mut self, path: RawPath) {
        self.count += 1;
        if self.first.len() < NAMED_PATHS {
            self.first.push(path.to_string());
        }
    }
}

impl std::fmt::Display for Named {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.first.join(", "))?;
        match self.count - self.first.len() {
            0 => Ok(()),
            more => write!(formatter, " and {more} more"),
        }
    }
}
