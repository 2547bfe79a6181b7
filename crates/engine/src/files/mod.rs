//! The file calls. The guest resolves and opens; the engine moves the bytes.

mod archive;
mod checksum;
mod imports;
mod members;
mod read;
mod ring;
mod staged;
mod tree;
mod uploads;
mod watches;
mod write;

use std::sync::Arc;

use sandbank_api::{
    Access, ChangeMode, Error, FileCall, FileInfo, FileRequest, ListFolder, MakeFolder,
    MakeSymlink, RawPath, RemoveFile, RenameFile, Result, StatFile, is_volume_id,
};
use sandbank_guest::Account;
use sandbank_guest::protocol::Request;
use serde::de::DeserializeOwned;

use crate::history::{History, OpenStep};
use crate::lender::{Defaults, Lender, OwnerRef};
use crate::machine::{GuestStream, MachineSlot};
use crate::services::Services;
use crate::{Cancel, Outflow};
pub(crate) use checksum::Checksum;
pub use members::{TarMember, TarMembers};
pub use read::FileContent;
pub use uploads::Commit;
use uploads::Uploads;
pub use watches::Listener;
use watches::Watches;

/// The files of one sandbox or volume.
pub struct Files {
    pub(crate) uploads: Uploads,
    id: String,
    owner: OwnerRef<dyn Lender>,
    services: Arc<Services>,
    watches: Watches,
    /// A volume has none.
    history: Option<Arc<History>>,
}

impl Files {
    pub(crate) fn new(
        id: &str,
        owner: OwnerRef<dyn Lender>,
        services: Arc<Services>,
        history: Option<Arc<History>>,
    ) -> Arc<Self> {
        let (uploads, watches) = Default::default();
        Arc::new(Self { uploads, id: id.to_owned(), owner, services, watches, history })
    }

    /// Ends the machine in `slot`, and the uploads that it had.
    pub(crate) async fn end_machine(&self, slot: &MachineSlot, reason: Error) {
        if let Some(machine) = slot.take() {
            machine.end(reason).await;
            self.uploads.clear().await;
        }
    }

    fn is_volume(&self) -> bool {
        is_volume_id(&self.id)
    }

    fn defaults(&self) -> Defaults {
        self.owner.get().map(|owner| owner.defaults()).unwrap_or_default()
    }

    /// Fills in the owner's user and folder.
    fn anchored<R: FileRequest>(&self, mut request: R) -> R {
        let Defaults { user, cwd } = self.defaults();
        let anchor = |path: &mut RawPath| *path = std::mem::take(path).starting_at(cwd.as_ref());
        anchor(request.path_mut());
        let mut access = request.access();
        let Access { roots, read_only_roots, .. } = &mut access;
        roots.iter_mut().chain(read_only_roots).for_each(anchor);
        access.user = access.user.or(user);
        request.set_access(access);
        request
    }

    /// The user with this name or number. `InvalidArgument` if there is none.
    pub async fn account(&self, name: &str) -> Result<Account> {
        self.owner.machine().await?.link.call(Request::Account(name.to_owned())).await
    }

    /// The name of another account that has the id of `user`.
    pub(crate) async fn second_name(&self) -> Result<Option<String>> {
        self.owner.machine().await?.link.call(Request::SecondName).await
    }

    pub async fn stat(&self, request: StatFile) -> Result<FileInfo> {
        self.owner.machine().await?.link.call(Request::Stat(self.anchored(request))).await
    }

    /// The entries, in batches.
    pub async fn list(&self, request: ListFolder) -> Result<Outflow<Vec<FileInfo>>> {
        let stream =
            GuestStream::open(&*self.owner.machine().await?, Request::List(self.anchored(request)))
                .await?;
        stream.into_outflow(|mut stream| async { Ok((stream.next_lines().await?, stream)) }).await
    }

    pub async fn remove(&self, request: RemoveFile, cancel: &Cancel) -> Result<()> {
        self.change(FileCall::Remove, Request::Remove(self.anchored(request)), cancel).await
    }

    pub async fn make_folder(&self, request: MakeFolder, cancel: &Cancel) -> Result<FileInfo> {
        check_mode(request.mode)?;
        self.change(FileCall::MakeDir, Request::MakeFolder(self.anchored(request)), cancel).await
    }

    pub async fn rename(&self, mut request: RenameFile, cancel: &Cancel) -> Result<FileInfo> {
        request.target = request.target.starting_at(self.defaults().cwd.as_ref());
        self.change(FileCall::Rename, Request::Rename(self.anchored(request)), cancel).await
    }

    pub async fn change_mode(&self, request: ChangeMode, cancel: &Cancel) -> Result<FileInfo> {
        check_mode(request.mode)?;
        self.change(FileCall::Chmod, Request::ChangeMode(self.anchored(request)), cancel).await
    }

    pub async fn make_symlink(&self, request: MakeSymlink, cancel: &Cancel) -> Result<FileInfo> {
        self.change(FileCall::Symlink, Request::MakeSymlink(self.anchored(request)), cancel).await
    }

    pub async fn change_owner(
        &self,
        request: sandbank_api::ChangeOwner,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        self.change(FileCall::Chown, Request::ChangeOwner(self.anchored(request)), cancel).await
    }

    pub async fn add_user(&self, request: sandbank_api::AddUser, cancel: &Cancel) -> Result<u32> {
        self.change(FileCall::AddUser, Request::AddUser(request), cancel).await
    }

    pub async fn add_group(&self, request: sandbank_api::AddGroup, cancel: &Cancel) -> Result<u32> {
        self.change(FileCall::AddGroup, Request::AddGroup(request), cancel).await
    }

    /// A change that is one request to the guest, and cannot be cancelled once sent.
    async fn change<T: DeserializeOwned>(
        &self,
        call: FileCall,
        request: Request,
        cancel: &Cancel,
    ) -> Result<T> {
        let machine = self.owner.machine().await?;
        let step = self.begin_step(call, &paths_of(&request), cancel).await?;
        let outcome = async {
            let _pass = machine.pass_gate(cancel).await?;
            machine.link.call(request).await
        };
        end_step(step, outcome.await).await
    }

    /// In a tracked sandbox, begins a step. Its snapshots close the gate, so hold no pass.
    async fn begin_step(
        &self,
        call: FileCall,
        paths: &[&RawPath],
        cancel: &Cancel,
    ) -> Result<Option<OpenStep>> {
        match &self.history {
            Some(history) => history.begin_call(call, paths, cancel).await,
            None => Ok(None),
        }
    }
}

async fn end_step<T>(step: Option<OpenStep>, outcome: Result<T>) -> Result<T> {
    if let Some(step) = step {
        step.end_call(outcome.as_ref().err().cloned()).await;
    }
    outcome
}

fn paths_of(request: &Request) -> Vec<&RawPath> {
    match request {
        Request::Remove(request) => vec![&request.path],
        Request::MakeFolder(request) => vec![&request.path],
        Request::Rename(request) => vec![&request.path, &request.target],
        Request::ChangeMode(request) => vec![&request.path],
        Request::MakeSymlink(request) => vec![&request.path],
        Request::ChangeOwner(request) => vec![&request.path],
        _ => Vec::new(),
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
