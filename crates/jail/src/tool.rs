//! The host's toolchains and caches, shown inside a sandbox.
//!
//! A tool is a read-only mount. To hide paths or to take writes, it becomes the lowest layer of an
//! overlay, so nothing that a sandbox does can reach the host's files.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Uid, chownat, fstat, mknodat, statat,
};
use rustix::mount::{
    FsPickFlags, MountAttrFlags, MountFlags, UnmountFlags, fsconfig_reconfigure, fspick, mount,
    unmount,
};
use sandbank_api::{Context, Error, ErrorCode, Grant, RawPath, Result, Tool};
use sandbank_folder::{Descent, boot_id, names, open_folder};
use sandbank_guest::USER_ID;

use crate::grant::Role;
use crate::mounts::{attach, clone_tree, restrict};
use crate::privilege::SINGLE_ID_VARIABLE;
use crate::{
    FIRST_HOST_ID, GrantRule, Jail, OpenGrant, Privilege, RootFs, make_private_folder,
    mountable_path, remove_path,
};

/// The host's id for the sandbox's `user`.
const USER: u32 = FIRST_HOST_ID + USER_ID;

/// The host changes the lowest layer whenever it likes, which these features do not allow.
const OPTIONS: &str = "redirect_dir=nofollow,index=off,metacopy=off,xino=off";

/// Locks, stamps and short lists, which tools rewrite in place, are no larger.
const SMALL_FILE_BYTES: i64 = 256;

impl Jail {
    /// `rules` judge it as they would a read-only grant.
    pub fn open_tool(&self, tool: &Tool, root: &RootFs, rules: &[GrantRule]) -> Result<OpenGrant> {
        let path = mountable_path(&tool.path)?;
        let grant = Grant { host_path: path.clone(), path: path.clone(), read_only: true };
        let original = self.open_allowed(&grant, rules, OFlags::empty())?;
        let stat = fstat(&original).typed()?;
        let is_closed = has_subordinate_ids() && !is_public(&stat);
        let is_plain = !tool.cache && tool.hidden.is_empty();
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {}
            FileType::RegularFile if is_plain => {}
            _ => return Err(Error::new(ErrorCode::NotADirectory, "it is not a folder")),
        }
        // The top of an overlay is the mask's, so the folder itself may be closed.
        let is_plain = is_plain && !is_closed;
        if is_closed && !tool.cache && !has_public_entry(original.as_fd()) {
            let message = format!(
                "with subordinate ids, a tool must be open to all users; use chmod -R o+rX on it, \
                 or a data folder made with {SINGLE_ID_VARIABLE}=1"
            );
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let mut tree = self.detached_mount(original, true)?;
        if !is_plain {
            let name = blake3::hash(path.as_bytes()).to_hex();
            let folder = root.storage().join("tools").join(&name[..16]);
            tree = self.mounts.inside(|| overlay(tool, tree.as_fd(), &folder))?;
        }
        let overlay = if tool.cache { Role::Cache } else { Role::MaskedTool };
        Ok(OpenGrant { tree, path, role: if is_plain { Role::Tool } else { overlay } })
    }
}

/// Those of one running sandbox.
pub struct ToolOverlays(Vec<OpenGrant>);

impl ToolOverlays {
    pub(crate) fn among(mut mounts: Vec<OpenGrant>) -> Self {
        mounts.retain(|mount| matches!(mount.role, Role::MaskedTool | Role::Cache));
        Self(mounts)
    }

    /// Shows what the host has changed, since an overlay remembers each name that it has looked up.
    /// Any remount makes it forget those that are not in use. It blocks.
    pub fn refresh(&self) {
        for OpenGrant { tree, role, .. } in &self.0 {
            let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
            let _ = fspick(tree, "", flags).and_then(fsconfig_reconfigure);
            if *role == Role::Cache && has_subordinate_ids() {
                let _ = hand_over(tree.as_fd());
            }
        }
    }
}

fn has_subordinate_ids() -> bool {
    Privilege::current() == Privilege::SubordinateIds
}

fn is_public(stat: &Stat) -> bool {
    let needed = if FileType::from_raw_mode(stat.st_mode).is_dir() { 0o005 } else { 0o004 };
    stat.st_mode & needed == needed
}

fn has_public_entry(folder: BorrowedFd) -> bool {
    let is_open =
        |name: &Vec<u8>| statat(folder, &**name, AtFlags::empty()).is_ok_and(|it| is_public(&it));
    names(folder).is_ok_and(|names| names.iter().any(is_open))
}

/// A detached overlay on `original`, whose other layers are in `folder`.
fn overlay(tool: &Tool, original: BorrowedFd, folder: &Path) -> Result<OwnedFd> {
    let [lower, mask, merged] = ["lower", "mask", "merged"].map(|name| folder.join(name));
    make_private_folder(&lower)?;
    make_private_folder(&merged)?;
    remove_path(&mask)?;
    make_mask(&mask, &tool.hidden).during("hiding paths")?;
    let mut options = format!("lowerdir={}:{},{OPTIONS}", mask.display(), lower.display());
    if tool.cache {
        options += &prepare_upper(folder)?;
    }
    if Privilege::current() != Privilege::Root {
        options += ",userxattr";
    }
    let options = CString::new(options).map_err(io::Error::from)?;
    attach(original, &lower)?;
    let mounted = mount("sandbank", &merged, "overlay", MountFlags::empty(), &*options);
    // The overlay holds its layers by itself, as the clone holds the overlay.
    let _ = unmount(&lower, UnmountFlags::DETACH);
    mounted.during("cannot mount an overlay")?;
    let tree = clone_tree(CWD, &merged);
    let _ = unmount(&merged, UnmountFlags::DETACH);
    let tree = tree?;
    let mut flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, !tool.cache);
    restrict(tree.as_fd(), flags, None)?;
    if tool.cache && has_subordinate_ids() {
        hand_over(tree.as_fd()).during("making it writable")?;
    }
    Ok(tree)
}

/// A layer with a whiteout for each path.
fn make_mask(mask: &Path, hidden: &[RawPath]) -> io::Result<()> {
    make_users_folder(mask)?;
    for path in hidden {
        let mut place = mask.to_owned();
        for name in path.names() {
            make_users_folder(&place)?;
            place.push(OsStr::from_bytes(name));
        }
        mknodat(CWD, &place, FileType::CharacterDevice, Mode::empty(), 0)?;
    }
    Ok(())
}

fn make_users_folder(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
            .and_then(|()| chown(path, Some(USER), Some(USER))),
    }
}

/// Gives the overlay's options. A cache is never flushed, so it is not trusted after a reboot.
fn prepare_upper(folder: &Path) -> Result<String> {
    let [upper, work, boot] = ["upper", "work", "boot"].map(|name| folder.join(name));
    if fs::read_to_string(&boot).ok() != Some(boot_id()) {
        remove_path(&upper)?;
        fs::write(&boot, boot_id())?;
        File::open(&boot)?.sync_all()?;
    }
    // It has the kernel's note that the last mount was volatile.
    remove_path(&work)?;
    make_private_folder(&work)?;
    make_users_folder(&upper)?;
    Ok(format!(",upperdir={},workdir={},volatile", upper.display(), work.display()))
}

/// Only root can map owners, so with subordinate ids the cache is not `user`'s. This gives `user`
/// every folder, and a copy of each file that it could not read or is likely to rewrite in place.
fn hand_over(top: BorrowedFd) -> io::Result<()> {
    let (user, group) = (Some(Uid::from_raw(USER)), Some(Gid::from_raw(USER)));
    let mut walk = Descent::new(top, names(top)?);
    loop {
        let Some(name) = walk.state().pop() else {
            match walk.leave()? {
                Some(_) => continue,
                None => return Ok(()),
            }
        };
        // The host may be using the cache, and parts of it may belong to others.
        let Ok(stat) = statat(walk.folder(), &*name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        let kind = FileType::from_raw_mode(stat.st_mode);
        let is_wanted = kind.is_dir() || kind.is_file() && needs_copy(walk.path(), &stat);
        // In the server's namespace, its user is 0.
        if stat.st_uid == 0 && is_wanted {
            let _ = chownat(walk.folder(), &*name, user, group, AtFlags::SYMLINK_NOFOLLOW);
        }
        if kind.is_dir()
            && let Ok(folder) = open_folder(walk.folder(), &name)
            && let Ok(inside) = names(folder.as_fd())
        {
            walk.enter(&name, folder, inside)?;
        }
    }
}

/// npm and cargo keep their indexes in a top folder whose name says so.
fn needs_copy(folder: &[u8], file: &Stat) -> bool {
    !is_public(file) || file.st_size <= SMALL_FILE_BYTES || folder.starts_with(b"index")
}
