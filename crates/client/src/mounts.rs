//! Buckets in a sandbox. A call that waits for uploads does so for as long as the server does.

use sandbank_api::{FlushMounts, Mount, MountInfo, RawPath, Result, Unmount};

use crate::client::check_finite;
use crate::{Control, Sandbox};

pub(crate) fn check_mount(mount: &Mount) -> Result<()> {
    mount.path.check()?;
    check_finite("refresh", mount.refresh)
}

impl Sandbox {
    /// Shows a bucket as a folder.
    pub fn mount(&self, mount: &Mount, control: &Control) -> Result<MountInfo> {
        check_mount(mount)?;
        self.post("/mounts", mount, control)
    }

    /// Its mounts, each with what it has still to upload.
    pub fn mounts(&self, control: &Control) -> Result<Vec<MountInfo>> {
        self.get("/mounts", control)
    }

    /// Returns when the changes are in their buckets, or fails and names the files.
    pub fn flush(&self, request: &FlushMounts, control: &Control) -> Result<()> {
        request.path.iter().try_for_each(RawPath::check)?;
        self.post("/mounts/flush", request, control)
    }

    /// Flushes a mount, unless told to discard its changes, and removes it.
    pub fn unmount(&self, request: &Unmount, control: &Control) -> Result<()> {
        request.path.check()?;
        self.post("/mounts/unmount", request, control)
    }
}
