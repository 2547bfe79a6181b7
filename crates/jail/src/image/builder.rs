//! Writes the files of a generated layer, with the owners that a sandbox's ids have on the host.

use std::cell::RefCell;
use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags, setxattr, utimensat};
use sandbank_api::{Context, Result};

use crate::{FIRST_HOST_ID, Privilege};

/// Large, and of no use without the host's kernel.
const NEVER_COPIED: [&str; 2] = ["lib/modules", "lib/firmware"];

/// Paths are relative to the sandbox's `/`.
pub struct Builder {
    top: PathBuf,
    /// Each entry's modification time, set last because adding to a folder changes the folder's.
    times: RefCell<Vec<(PathBuf, i64)>>,
}

impl Builder {
    pub fn new(top: PathBuf) -> Result<Self> {
        let builder = Self { top, times: RefCell::default() };
        builder.folder("", 0o755, 0)?;
        Ok(builder)
    }

    pub fn folder(&self, path: impl AsRef<Path>, mode: u32, owner: u32) -> Result<()> {
        fs::create_dir(self.top.join(&path))?;
        self.settle(path.as_ref(), Some(mode), owner, 0)
    }

    pub fn file(&self, path: &str, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        fs::write(self.top.join(path), content)?;
        self.settle(path.as_ref(), Some(mode), 0, 0)
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        symlink(target, self.top.join(&path))?;
        self.settle(path.as_ref(), None, 0, 0)
    }

    /// A folder of `usr` through which the overlay shows the host's. The layer below has the host's
    /// `/usr` as its top, so `usr/bin` is `/bin` there.
    pub fn window_on_usr(&self, path: &Path, host: &Metadata) -> Result<()> {
        fs::create_dir(self.top.join(path))?;
        let below = Path::new("/").join(path.file_name().unwrap_or_default());
        let below = below.as_os_str().as_encoded_bytes();
        setxattr(self.top.join(path), "trusted.overlay.redirect", below, XattrFlags::empty())
            .during("the data folder's filesystem must support extended attributes")?;
        self.settle(path, Some(host.mode() & 0o777), 0, host.mtime())
    }

    /// Copies what the host has at `path`, if anything, less all that some user may not read.
    pub fn copy_from_host(&self, path: &Path) -> Result<()> {
        let source = Path::new("/").join(path);
        let Ok(host) = fs::symlink_metadata(&source) else { return Ok(()) };
        let public = if host.is_dir() { 0o005 } else { 0o004 };
        if host.mode() & public != public
            || NEVER_COPIED.iter().any(|never| path == Path::new(never))
        {
            return Ok(());
        }
        let missing = path.ancestors().skip(1).take_while(|above| !self.top.join(above).exists());
        missing
            .collect::<Vec<_>>()
            .iter()
            .rev()
            .try_for_each(|above| self.folder(above, 0o755, 0))?;
        if host.is_symlink() {
            return self.link(path, fs::read_link(&source)?);
        } else if host.is_file() {
            fs::copy(&source, self.top.join(path)).during(source.display())?;
        } else if host.is_dir() {
            fs::create_dir(self.top.join(path))?;
            for entry in fs::read_dir(&source)? {
                self.copy_from_host(&path.join(entry?.file_name()))?;
            }
        } else {
            return Ok(());
        }
        self.settle(path, Some(host.mode() & 0o777), 0, host.mtime())
    }

    fn settle(&self, path: &Path, mode: Option<u32>, owner: u32, modified: i64) -> Result<()> {
        let path = self.top.join(path);
        let stays_the_servers = match Privilege::current() {
            Privilege::Root => false,
            // So that the user can remove the layer with `rm -r`.
            Privilege::SubordinateIds => owner == 0 && fs::symlink_metadata(&path)?.is_dir(),
            Privilege::SingleId => true,
        };
        if !stays_the_servers {
            lchown(&path, Some(FIRST_HOST_ID + owner), Some(FIRST_HOST_ID + owner))?;
        }
        if let Some(mode) = mode {
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
        self.times.borrow_mut().push((path, modified));
        Ok(())
    }

    /// Gives each entry a time that does not depend on when the layer was made, so that two layers
    /// of one host are alike.
    pub fn finish(&self) -> Result<()> {
        // The first day that a zip archive can record.
        const EARLIEST: i64 = 315_619_200;
        self.times.borrow().iter().try_for_each(|(path, seconds)| {
            let time = Timespec { tv_sec: EARLIEST.max(*seconds), tv_nsec: 0 };
            let times = Timestamps { last_access: time, last_modification: time };
            utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).typed()
        })?;
        // Sandboxes keep their layer after a power cut, when these files could otherwise be empty.
        for (path, _) in self.times.borrow().iter() {
            if fs::symlink_metadata(path)?.is_file() {
                fs::File::open(path)?.sync_data()?;
            }
        }
        Ok(())
    }
}
