//! The file calls. The guest resolves and opens; the engine moves the bytes.

mod archive;
mod checksum;
mod members;
mod read;
mod staged;
mod uploads;
mod write;

use std::sync::Arc;

use sandbank_api::{
    ChangeMode, Error, FileInfo, ListFolder, MakeFolder, MakeSymlink, RemoveFile, RenameFile,
    Result, StatFile,
};
use sandbank_guest::protocol::Request;
use serde::de::DeserializeOwned;

pub use members::{TarMember, TarMembers};
pub use read::FileContent;
pub use uploads::{Commit, Uploads};

use crate::stream::GuestStream;
use crate::{Cancel, Outflow, Sandbox};

impl Sandbox {
    pub async fn stat(self: &Arc<Self>, request: StatFile) -> Result<FileInfo> {
        self.live().await?.link.call(Request::Stat(request)).await
    }

    /// The entries, in batches.
    pub async fn list(self: &Arc<Self>, request: ListFolder) -> Result<Outflow<Vec<FileInfo>>> {
        let stream = GuestStream::open(&*self.live().await?, Request::List(request)).await?;
        stream.into_outflow(|mut stream| async { Ok((stream.next_lines().await?, stream)) }).await
    }

    pub async fn remove(self: &Arc<Self>, request: RemoveFile, cancel: &Cancel) -> Result<()> {
        self.change(Request::Remove(request), cancel).await
    }

    pub async fn make_folder(
        self: &Arc<Self>,
        request: MakeFolder,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        check_mode(request.mode)?;
        self.change(Request::MakeFolder(request), cancel).await
    }

    pub async fn rename(
        self: &Arc<Self>,
        request: RenameFile,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        self.change(Request::Rename(request), cancel).await
    }

    pub async fn change_mode(
        self: &Arc<Self>,
        request: ChangeMode,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        check_mode(request.mode)?;
        self.change(Request::ChangeMode(request), cancel).await
    }

    pub async fn make_symlink(
        self: &Arc<Self>,
        request: MakeSymlink,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        self.change(Request::MakeSymlink(request), cancel).await
    }

    /// A change that is one step in the guest, and cannot be cancelled once sent.
    async fn change<T: DeserializeOwned>(
        self: &Arc<Self>,
        request: Request,
        cancel: &Cancel,
    ) -> Result<T> {
        let live = self.live().await?;
        let _pass = live.pass_gate(cancel).await?;
        live.link.call(request).await
    }
}

fn check_mode(mode: Option<u32>) -> Result<()> {
    match mode {
        Some(mode) if mode > 0o7777 => {
            Err(Error::invalid(format!("the mode {mode:#o} is above 0o7777")))
        }
        _ => Ok(()),
    }
}
