//! Sandboxes, their files, commands and history, with no HTTP.
//!
//! Nothing here blocks the runtime: file and kernel work goes to the blocking pool or to a guest.
//! A call that changes something must be polled to its end, which [`Operations::run`] ensures; it is
//! stopped through its token, and returns only once its work has stopped.
//!
//! Modules import only from the layers before theirs:
//!
//! 1. `record`, `settings`, `room` and `state`: what is stored, and where. `tasks` spawns work.
//! 2. `machine`: one guest and its processes.
//! 3. `services`: what the server has one of.
//! 4. `files`, `commands`, `code`, `daemons`, `history`, `mounts`, `network`, `secrets` and
//!    `metrics`: the features of one sandbox.
//!    They borrow its machine through `lender`. `volumes` and `spares` run machines of their own.
//! 5. `sandbox`: the owner of a record, a phase and a machine.
//! 6. `registry`, and `engine`.
//! 7. `build`.

mod build;
mod code;
mod commands;
mod daemons;
mod engine;
mod files;
mod history;
mod lender;
mod log;
mod machine;
mod metrics;
mod mounts;
mod network;
mod operations;
mod outlet;
mod record;
mod registry;
mod room;
mod sandbox;
mod secrets;
mod services;
mod settings;
mod spares;
mod state;
mod tasks;
mod tenant;
mod volumes;

use std::os::fd::OwnedFd;
use std::path::Path;

use bytes::Bytes;
use futures_util::Stream;
use futures_util::stream::BoxStream;
use sandbank_api::{Check, Error, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use build::{BuildOptions, Builder, CopyStep, Origin, RunStep, Stage, expand_variables};
pub use code::{ContextStyle, Interpreter};
pub use commands::{Command, Commands, Ending, Output, OutputItem, OutputReader};
pub use daemons::Daemons;
pub use engine::{DoorOptions, Engine, SetUp, Usage};
pub use files::{Commit, FileContent, Files, Listener, TarMember, TarMembers};
pub use history::History;
pub use lender::Defaults;
pub use metrics::Capacity;
pub use mounts::Mounts;
pub use operations::{Operation, Operations};
pub use record::{HeaderRules, Note, Notes, Port, Presets, clean_secret};
pub use sandbank_guest::Account;
pub use sandbank_image::{Registries, Registry};
pub use sandbank_jail::{
    CgroupChoice, GrantRule, available_memory, machine_memory, make_private_folder, obtain_cgroup,
    run_as_helper,
};
pub use sandbank_network::{
    HeaderRule, HostSettings, PairMatch, RequestMatch, SetHeader, TextMatch,
};
pub use sandbank_store::is_snapshot_id;
pub use sandbox::{Hooks, Sandbox, Turn};
pub use services::{Claimed, Presence, Scans, VaultSecret, VaultSecrets};
pub use settings::{
    BucketSettings, Node, Profile, Secrets, Settings, check_quota, looks_like_credential,
};
pub use state::write_private;
pub use tasks::detached;
pub use tenant::Owner;
pub use tokio_util::sync::CancellationToken as Cancel;

use tasks::blocking;

/// What this machine allows, found by starting a throwaway sandbox under `data_dir`.
pub fn examine(data_dir: &Path) -> Vec<Check> {
    sandbank_jail::examine(data_dir, sandbank_network::probe, services::try_journal)
}

/// Bytes on their way into a sandbox. An error means that the sender broke off.
pub trait Source: Stream<Item = Result<Bytes>> + Send + Unpin {}
impl<T: Stream<Item = Result<Bytes>> + Send + Unpin> Source for T {}

/// Values on their way out of a sandbox. Dropping it stops the work behind it.
pub type Outflow<T> = BoxStream<'static, Result<T>>;

/// `work`'s result, unless `cancel` comes first. Only for work that is safe to drop.
async fn unless_cancelled<T>(cancel: &Cancel, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = cancel.cancelled() => Err(Error::cancelled()),
        outcome = work => outcome,
    }
}

/// Lets the runtime wait on a descriptor.
fn register(descriptor: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, for as long as its holder lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}
