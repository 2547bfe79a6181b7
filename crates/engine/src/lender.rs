//! What features borrow from the owner above them.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use sandbank_api::{Error, RawPath, Result};
use sandbank_jail::RootFs;
use sandbank_store::Snapshot;

use crate::Cancel;
use crate::machine::Machine;
use crate::record::Record;

/// The user and the folder of a call that names none, where they are not the usual ones.
#[derive(Default)]
pub struct Defaults {
    pub user: Option<String>,
    pub cwd: Option<RawPath>,
}

/// The owner of a machine: a sandbox, or a volume's keeper.
pub trait Lender: Send + Sync {
    /// The machine, started first if there is none.
    fn lend(self: Arc<Self>) -> BoxFuture<'static, Result<Arc<Machine>>>;

    fn defaults(&self) -> Defaults;

    /// Fails once after a loss of files, so that no caller goes on unaware.
    fn tell_of_rollback(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

pub type RecordChange<'a> = Box<dyn FnOnce(&mut Record) + Send + 'a>;

/// What commands and history need of their sandbox besides.
pub trait Lifecycle: Lender {
    fn current_record(&self) -> Record;

    /// Whether every command and file call is a step. Those that set up a new sandbox are not.
    fn is_tracked(&self) -> bool;

    fn update<'a>(&'a self, change: RecordChange<'a>) -> BoxFuture<'a, Result<()>>;

    /// The root filesystem, mounted first if it is not.
    fn root<'a>(&'a self, cancel: &'a Cancel) -> BoxFuture<'a, Result<Arc<RootFs>>>;

    /// Succeeds if the sandbox runs, or resumes by itself.
    fn ensure_running(self: Arc<Self>) -> BoxFuture<'static, Result<()>>;

    /// Follows the killing of some processes. Resolves once the services among them are back.
    fn recover_services(&self) -> BoxFuture<'_, ()>;

    fn require_running(&self) -> Result<()>;

    /// Fails if it is moving to another node.
    fn require_staying(&self) -> Result<()>;

    /// Makes `snapshot` the one that another node would resume from. It blocks.
    fn resume_from(&self, snapshot: &Snapshot) -> Result<()>;
}

/// A feature's way back to its owner, which it must not keep alive.
pub struct OwnerRef<T: ?Sized> {
    owner: Weak<T>,
    pub when_gone: Error,
    is_quiet: bool,
}

impl<T: ?Sized> OwnerRef<T> {
    pub fn new(owner: Weak<T>, when_gone: Error) -> Self {
        Self { owner, when_gone, is_quiet: false }
    }

    /// For the engine's own work, which must leave the news of a loss for a caller to hear.
    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    pub fn get(&self) -> Result<Arc<T>> {
        self.owner.upgrade().ok_or_else(|| self.when_gone.clone())
    }
}

impl<T: Lender + ?Sized> OwnerRef<T> {
    pub async fn machine(&self) -> Result<Arc<Machine>> {
        let owner = self.get()?;
        if !self.is_quiet {
            owner.tell_of_rollback().await?;
        }
        owner.lend().await
    }
}
