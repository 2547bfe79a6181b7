//! The file calls. Those that are one request are here; each kind of transfer has its own module.

mod download;
mod local;
mod reader;
mod tar;
mod upload;
mod watch;
mod writer;

use std::sync::Arc;

pub use download::DownloadOptions;
pub(crate) use local::descriptor_path;
pub(crate) use local::{Polled, at_local};
pub use reader::FileReader;
use sandbank_api::limits::{MAX_BATCH_BYTES, MAX_BATCH_FILES};
use sandbank_api::{
    ChangeMode, ChangeOwner, Error, ErrorCode, FileInfo, FileRequest, FingerprintFolder,
    ListFolder, ListLine, MakeFolder, MakeSymlink, RawPath, RealPath, RemoveFile, RenameFile,
    Result, StatFile, WriteBatch,
};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
pub(crate) use tar::passing_on;
pub use upload::UploadOptions;
pub(crate) use upload::combined;
pub use watch::Watch;
pub use writer::FileWriter;

use crate::call::{Call, Fault};
use crate::client::SANDBOXES;
use crate::history::SNAPSHOTS;
use crate::http::{Request, query, segment};
use crate::volumes::VOLUMES;
use crate::{Client, Control, Sandbox};

/// The calls that read files, which sandboxes, snapshots and volumes share.
#[derive(Clone, Debug)]
pub struct Files {
    pub(crate) client: Client,
    owner: Owner,
    root: Arc<str>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Owner {
    Sandbox,
    Snapshot,
    Volume,
}

impl Files {
    pub(crate) fn new(client: Client, owner: Owner, id: &str) -> Self {
        let collection = match owner {
            Owner::Sandbox => SANDBOXES,
            Owner::Snapshot => SNAPSHOTS,
            Owner::Volume => VOLUMES,
        };
        Self { client, owner, root: format!("{collection}/{}", segment(id)).into() }
    }

    /// A route of its owner.
    pub(crate) fn route(&self, below: &str) -> String {
        [&self.root, below].concat()
    }

    /// The route `/files/{name}`, with `request` as its query.
    fn file_route(&self, name: &str, request: &(impl FileRequest + Serialize)) -> Result<String> {
        request.path().check()?;
        query(self.route("/files/") + name, request)
    }

    pub fn stat(&self, request: &StatFile, control: &Control) -> Result<FileInfo> {
        self.client.fetch(&Call::new(control), Request::get(self.file_route("stat", request)?))
    }

    /// False only if nothing is at the path. A path that may not be looked at is an error.
    pub fn exists(&self, request: &StatFile, control: &Control) -> Result<bool> {
        match self.stat(request, control) {
            // A snapshot or a volume that is missing has the same code as a path that is.
            Err(Error { code: ErrorCode::NotFound, .. })
                if !matches!(self.owner, Owner::Sandbox) =>
            {
                let request = Request::get(self.route(""));
                self.client.fetch::<IgnoredAny>(&Call::new(control), request).map(|_| false)
            }
            Err(Error { code: ErrorCode::NotFound | ErrorCode::NotADirectory, .. }) => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub fn list(&self, request: &ListFolder, control: &Control) -> Result<Vec<FileInfo>> {
        self.list_first(request, usize::MAX, control)
    }

    /// As [`Self::list`], but stops after `most` entries.
    pub fn list_first(
        &self,
        request: &ListFolder,
        most: usize,
        control: &Control,
    ) -> Result<Vec<FileInfo>> {
        let call = Call::new(control);
        self.client.fetch_with(&call, Request::get(self.file_route("list", request)?), |reply| {
            let (mut lines, mut entries) = (reply.records(), Vec::new());
            loop {
                match lines.line(&call)? {
                    ListLine::Entry(_) if entries.len() == most => return Ok(entries),
                    ListLine::Entry(entry) => entries.push(entry),
                    ListLine::Error(error) => return Err(Fault::Final(error)),
                    ListLine::End {} => break,
                }
            }
            lines.finish();
            Ok(entries)
        })
    }
}

impl Sandbox {
    fn change<T: DeserializeOwned>(
        &self,
        name: &str,
        request: &(impl FileRequest + Serialize),
        control: &Control,
    ) -> Result<T> {
        request.path().check()?;
        self.post(&format!("/files/{name}"), request, control)
    }

    pub fn remove(&self, request: &RemoveFile, control: &Control) -> Result<()> {
        self.change("remove", request, control)
    }

    pub fn make_dir(&self, request: &MakeFolder, control: &Control) -> Result<FileInfo> {
        self.change("make-dir", request, control)
    }

    pub fn rename(&self, request: &RenameFile, control: &Control) -> Result<FileInfo> {
        request.target.check()?;
        self.change("rename", request, control)
    }

    pub fn chmod(&self, request: &ChangeMode, control: &Control) -> Result<FileInfo> {
        self.change("chmod", request, control)
    }

    pub fn chown(&self, request: &ChangeOwner, control: &Control) -> Result<FileInfo> {
        self.change("chown", request, control)
    }

    pub fn real_path(&self, request: &RealPath, control: &Control) -> Result<RawPath> {
        let route = self.file_route("real-path", request)?;
        self.client.fetch(&Call::new(control), Request::get(route))
    }

    /// A hash of a folder's names, bytes, links, modes, owners and xattrs.
    pub fn fingerprint(&self, request: &FingerprintFolder, control: &Control) -> Result<String> {
        self.change("fingerprint", request, control)
    }

    pub fn symlink(&self, request: &MakeSymlink, control: &Control) -> Result<FileInfo> {
        self.change("symlink", request, control)
    }

    /// Writes many small files, in order. On a failure, `Error::completed` counts those written.
    pub fn write_batch(&self, batch: &WriteBatch, control: &Control) -> Result<Vec<FileInfo>> {
        let files = batch.files.len();
        let bytes: usize = batch.files.iter().map(|file| file.data.len()).sum();
        if files > MAX_BATCH_FILES || bytes > MAX_BATCH_BYTES {
            let message = format!(
                "the batch has {files} files and {bytes} bytes; the limits are {MAX_BATCH_FILES} \
                 and {MAX_BATCH_BYTES}, so split it or upload a folder"
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let call = Call::new(control);
        call.report(0, Some(bytes as u64))?;
        let written =
            self.client.operate(&call, Request::post_large(self.route("/files/batch"), batch)?)?;
        // The files are written, so an error from the callback has nothing left to stop.
        let _ = call.report(bytes as u64, Some(bytes as u64));
        Ok(written)
    }
}
