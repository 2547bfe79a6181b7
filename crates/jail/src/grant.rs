//! Folders of the host, shown inside a sandbox.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, fstat};
use rustix::mount::MountAttrFlags;
use sandbank_api::{Context, Error, ErrorCode, Grant, RawPath, Result};
use sandbank_folder::proc_path;
use sandbank_guest::USER_ID;

use crate::mounts::{clone_tree, empty_folder, restrict};
use crate::privilege::SINGLE_ID_VARIABLE;
use crate::{FIRST_HOST_ID, Jail, Privilege};

pub const MAX_GRANTS: usize = 100;

const NOBODY: u32 = 65_534;

/// A folder from which the server's config allows grants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GrantRule {
    pub path: PathBuf,
    pub writable: bool,
}

/// A detached mount, and where in the sandbox it goes.
pub struct OpenGrant {
    pub(crate) tree: OwnedFd,
    pub(crate) path: RawPath,
    pub(crate) role: Role,
}

/// A sandbox starts without any but the first kind, if its place is taken.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Required,
    Tool,
    /// These two are overlays.
    MaskedTool,
    Cache,
}

impl OpenGrant {
    /// An empty, read-only folder in a mount's place, so that writes meant for that fail.
    pub fn placeholder(path: &RawPath) -> Result<Self> {
        Ok(Self { tree: empty_folder()?, path: mountable_path(path)?, role: Role::Required })
    }
}

impl Jail {
    pub fn open_grant(&self, grant: &Grant, rules: &[GrantRule]) -> Result<OpenGrant> {
        let open = || {
            let path = mountable_path(&grant.path)?;
            let folder = self.open_allowed(grant, rules, OFlags::DIRECTORY)?;
            require_usable(&folder, grant.read_only)?;
            let tree = self.detached_mount(folder, grant.read_only)?;
            Ok::<_, Error>(OpenGrant { tree, path, role: Role::Required })
        };
        open().map_err(|error| error.during(format_args!("cannot grant {}", grant.host_path)))
    }

    /// The rules judge what was opened, so a link or a rename cannot get around them.
    pub(crate) fn open_allowed(
        &self,
        grant: &Grant,
        rules: &[GrantRule],
        flags: OFlags,
    ) -> Result<OwnedFd> {
        grant.host_path.check()?;
        let asked = Path::new(OsStr::from_bytes(grant.host_path.as_bytes()));
        if !asked.is_absolute() {
            return Err(Error::new(ErrorCode::InvalidPath, "the host's path must be absolute"));
        }
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        // Outside the allowed folders, even the reason for a failure would tell of the host.
        let opened = (rustix::fs::open(asked, flags, Mode::empty()).typed())
            .map_err(|error| self.judge(asked, grant, rules).err().unwrap_or(error))?;
        self.judge(&fs::read_link(proc_path(opened.as_fd()))?, grant, rules)?;
        Ok(opened)
    }

    fn judge(&self, real: &Path, grant: &Grant, rules: &[GrantRule]) -> Result<()> {
        let refusal = |reason| Err(Error::new(ErrorCode::PermissionDenied, reason));
        let covering = rules.iter().filter_map(|rule| {
            // An allowed folder that is missing must be reported as that, not as forbidden.
            let allowed = fs::canonicalize(&rule.path).unwrap_or_else(|_| rule.path.clone());
            real.starts_with(&allowed).then(|| (allowed.components().count(), rule.writable))
        });
        match covering.max() {
            None => refusal("the server's config does not allow it; add it under [[grants]]"),
            Some((_, false)) if !grant.read_only => {
                refusal("the server's config allows it only read-only; set writable = true")
            }
            _ if real.starts_with(&self.data_dir) || self.data_dir.starts_with(real) => {
                refusal("it overlaps the server's data folder")
            }
            _ => Ok(()),
        }
    }

    /// The folder's owner appears as `user`. Root inside is nobody outside.
    pub(crate) fn detached_mount(&self, folder: OwnedFd, read_only: bool) -> Result<OwnedFd> {
        let mut flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, read_only);
        if Privilege::current() != Privilege::Root {
            return unmapped_mount(folder, flags);
        }
        let map = |owner: u32| {
            let user = format!("{owner} {} 1\n", FIRST_HOST_ID + USER_ID);
            if owner == NOBODY { user } else { format!("{user}{NOBODY} {FIRST_HOST_ID} 1\n") }
        };
        let stat = fstat(&folder).typed()?;
        let ids = self.launcher.user_namespace(map(stat.st_uid), map(stat.st_gid))?;
        let tree = clone_tree(folder.as_fd(), "")?;
        match restrict(tree.as_fd(), flags, Some(ids.as_fd())) {
            Ok(()) => {}
            // Without mapped owners, what anyone may read is still readable.
            Err(_) if read_only => restrict(tree.as_fd(), flags, None)?,
            Err(error) => {
                let message =
                    format!("its filesystem cannot map owners, so only read-only works ({error})");
                return Err(Error::new(ErrorCode::Unsupported, message));
            }
        }
        Ok(tree)
    }
}

/// Only root can map owners. With a single id there is no need, since `user` is the server's user.
fn require_usable(folder: &OwnedFd, read_only: bool) -> Result<()> {
    let is_public = fstat(folder).typed()?.st_mode & 0o005 == 0o005;
    if Privilege::current() != Privilege::SubordinateIds || read_only && is_public {
        return Ok(());
    }
    let message = format!(
        "with subordinate ids, a grant must be read-only and open to all users; run the server as \
         root, or with {SINGLE_ID_VARIABLE}=1"
    );
    Err(Error::new(ErrorCode::Unsupported, message))
}

fn unmapped_mount(folder: OwnedFd, flags: MountAttrFlags) -> Result<OwnedFd> {
    let refusal = |message: &str| Error::new(ErrorCode::Unsupported, message);
    let tree = clone_tree(folder.as_fd(), "").map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => refusal("without root, a grant cannot hold a mount"),
        _ => error.into(),
    })?;
    restrict(tree.as_fd(), flags, None)?;
    Ok(tree)
}

/// `path` made absolute, if something may be mounted there.
pub fn mountable_path(path: &RawPath) -> Result<RawPath> {
    path.check()?;
    let path = path.absolute();
    let first = path.names().next();
    if first.is_none_or(|name| [&b"proc"[..], b"dev", b"sys"].contains(&name))
        || path.names().any(|name| name == b"..")
    {
        let message = format!("{path} is /, is under /proc, /dev or /sys, or has .. in it");
        return Err(Error::new(ErrorCode::InvalidPath, message));
    }
    Ok(path)
}
