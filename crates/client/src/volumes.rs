//! Volumes, and the handle on one.

use std::io::Read;
use std::ops::Deref;
use std::path::Path;

use sandbank_api::{
    ChangeMode, CreateVolume, DeleteVolume, FileInfo, ImportTar, MakeFolder, MakeSymlink, RawPath,
    RemoveFile, RenameFile, Result, SandboxInfo, SetVolumes, TransferReport, VolumeInfo,
    WatchFiles, WriteBatch, WriteFile,
};

use crate::call::Call;
use crate::files::Owner;
use crate::http::{Request, query};
use crate::{Client, Control, FileWriter, Files, Sandbox, UploadOptions, Watch};

pub(crate) const VOLUMES: &str = "/api/v1/volumes";

/// A volume. It has the calls of [`Files`] too, and its paths start at its top.
#[derive(Clone, Debug)]
pub struct Volume(Sandbox);

impl Deref for Volume {
    type Target = Files;

    fn deref(&self) -> &Files {
        &self.0
    }
}

impl Client {
    pub fn create_volume(&self, request: &CreateVolume, control: &Control) -> Result<VolumeInfo> {
        self.operate(&Call::new(control), Request::post(VOLUMES.into(), request)?)
    }

    /// Oldest first.
    pub fn volumes(&self, control: &Control) -> Result<Vec<VolumeInfo>> {
        self.fetch(&Call::new(control), Request::get(VOLUMES.into()))
    }

    /// The handle on a volume, without asking the server whether it exists.
    pub fn volume(&self, id_or_name: &str) -> Volume {
        Volume(Sandbox::owned_by(self.clone(), Owner::Volume, id_or_name))
    }
}

impl Sandbox {
    /// Replaces its volumes: at once if it is stopped, and otherwise when it next stops.
    pub fn set_volumes(&self, request: &SetVolumes, control: &Control) -> Result<SandboxInfo> {
        self.post("/volumes", request, control)
    }
}

macro_rules! as_in_a_sandbox {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $reply:ty;)*) => {$(
        #[doc = concat!("As [`Sandbox::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $kind,)* control: &Control) -> Result<$reply> {
            self.0.$name($($argument,)* control)
        }
    )*};
}

impl Volume {
    pub fn info(&self, control: &Control) -> Result<VolumeInfo> {
        self.0.get("", control)
    }

    /// Removes it and its files.
    pub fn delete(&self, request: &DeleteVolume, control: &Control) -> Result<()> {
        let route = query(self.route(""), request)?;
        self.client.operate(&Call::new(control), Request::new("DELETE", route))
    }

    /// For bindings that share their file calls with a sandbox's. No other call works on it.
    #[doc(hidden)]
    pub fn into_file_calls(self) -> Sandbox {
        self.0
    }

    as_in_a_sandbox! {
        write(request: &WriteFile, data: &[u8]) -> FileInfo;
        write_from(request: &WriteFile, source: &mut dyn Read) -> FileInfo;
        write_batch(batch: &WriteBatch) -> Vec<FileInfo>;
        open_writer(request: &WriteFile) -> FileWriter;
        upload(local: &Path, remote: &RawPath, options: &UploadOptions) -> TransferReport;
        import_tar(request: &ImportTar, source: &mut dyn Read) -> TransferReport;
        remove(request: &RemoveFile) -> ();
        make_dir(request: &MakeFolder) -> FileInfo;
        rename(request: &RenameFile) -> FileInfo;
        chmod(request: &ChangeMode) -> FileInfo;
        symlink(request: &MakeSymlink) -> FileInfo;
        watch(request: &WatchFiles) -> Watch;
    }
}
