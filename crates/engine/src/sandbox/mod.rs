//! One sandbox: the owner of its record, its phase and its machine. Nothing else changes them.
//!
//! Locks are taken in this order: the [`Turn`], the slot's lock, the gate, `changing`. A renewal takes
//! only the last, and a file call on a running machine none but a pass of the gate.

mod cluster;
mod daemons;
mod defaults;
mod end;
mod features;
mod mounts;
mod phase;
mod ports;
mod sealing;
mod secrets;
mod settings;
mod start;
mod state;
mod timeout;

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use sandbank_api::{DEFAULT_USER, Error, ErrorCode, Result, SandboxInfo, WORKSPACE};
use sandbank_history::Stack;
use sandbank_jail::RootFs;
use sandbank_store::Snapshot;
use tokio::sync::watch;

use crate::code::Interpreter;
use crate::commands::Commands;
use crate::daemons::Daemons;
use crate::files::Files;
use crate::history::History;
use crate::lender::{Lender, Lifecycle, OwnerRef};
use crate::log::EventLog;
use crate::machine::MachineSlot;
use crate::metrics::Monitor;
use crate::mounts::Mounts;
use crate::network::Network;
use crate::record::Record;
use crate::secrets::Secrets;
use crate::services::{BaseImage, Services};
use crate::spares::Spare;
use crate::state::State;
use crate::tenant::Owner;
use crate::volumes::Volumes;
use crate::{Cancel, blocking};
use cluster::Saving;
pub use defaults::Asked;
pub use phase::Phase;
pub use state::{HookTable, Hooks, Turn};

pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    pub tenant: Owner,
    pub files: Arc<Files>,
    pub commands: Arc<Commands>,
    pub code: Interpreter,
    pub daemons: Daemons,
    pub history: Arc<History>,
    pub mounts: Arc<Mounts>,
    pub(crate) monitor: Monitor,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) slot: Arc<MachineSlot>,
    network: Arc<Network>,
    services: Arc<Services>,
    volumes: Arc<Volumes>,
    hooks: Arc<HookTable>,
    phase: watch::Sender<Phase>,
    record: Mutex<Record>,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Cancelled once a set-up that outlasts the create is over.
    late_set_up: OnceLock<Cancel>,
    /// Held while the record, the root or the machine changes.
    changing: tokio::sync::Mutex<RootState>,
    /// What the last start had to do without.
    start_warnings: Mutex<Vec<String>>,
    saving: Mutex<Saving>,
    door_states: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

/// A sandbox's root filesystem, and what keeps its parts from being removed.
#[derive(Default)]
pub struct RootState {
    pub root: Option<Arc<RootFs>>,
    /// The layers that the root stands on.
    pub stack: Option<Stack>,
    pub base_image: Option<BaseImage>,
    /// A snapshot that is likely to be close to the one that the sandbox starts from.
    pub relative: Option<Snapshot>,
}

/// What a sandbox is put together from.
pub struct Parts<'a> {
    pub record: Record,
    pub phase: Phase,
    pub root: RootState,
    /// Whose machine it is going to take.
    pub spare: Option<&'a Spare>,
}

pub fn gone(id: &str) -> Error {
    let message =
        format!("there is no sandbox {id:?}; it was deleted, timed out, or never existed");
    Error::new(ErrorCode::SandboxGone, message)
}

impl Sandbox {
    pub(crate) fn new(
        services: &Arc<Services>,
        volumes: &Arc<Volumes>,
        hooks: &Arc<HookTable>,
        Parts { record, phase, root, spare }: Parts,
    ) -> Result<Arc<Self>> {
        let (slot, network) = match spare {
            Some(spare) => (Arc::clone(&spare.slot), Arc::clone(&spare.network)),
            None => (Arc::default(), Network::new(services, &record)?),
        };
        let (id, data_dir) = (record.id.clone(), &services.settings.data_dir);
        let (log, mounts) = (
            EventLog::new(&id, Arc::clone(services), Arc::clone(&network)),
            Mounts::new(Arc::clone(&slot)),
        );
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let lender = || OwnerRef::<dyn Lender>::new(Weak::<Self>::clone(this), gone(&id));
            let owner = || OwnerRef::<dyn Lifecycle>::new(Weak::<Self>::clone(this), gone(&id));
            let history = History::new(owner(), Arc::clone(services), Arc::clone(&slot), log);
            let files = Files::new(&id, lender(), Arc::clone(services), Some(Arc::clone(&history)));
            let own_files = Files::new(&id, lender().quiet(), Arc::clone(services), None);
            let secrets = Secrets::new(owner(), services, &network, &own_files);
            let (machine, own) = (Arc::clone(&slot), Arc::clone(&secrets));
            let commands = Commands::new(owner(), services, machine, Arc::clone(&history), own);
            let (steps, stopping) = (Arc::clone(&history), services.stopping.clone());
            Self {
                code: Interpreter::new(owner(), &record, Arc::clone(&commands), steps, stopping),
                name: record.name.clone(),
                tenant: record.tenant.clone(),
                files,
                daemons: Daemons::new(&record.settings.services, Arc::clone(&commands)),
                commands,
                monitor: Monitor::new(
                    data_dir,
                    &record.folder(),
                    Arc::clone(&slot),
                    Arc::clone(&mounts),
                ),
                id,
                history,
                mounts,
                secrets,
                slot,
                network,
                services: Arc::clone(services),
                volumes: Arc::clone(volumes),
                hooks: Arc::clone(hooks),
                phase: watch::Sender::new(phase),
                record: Mutex::new(record),
                turn: Arc::default(),
                late_set_up: OnceLock::new(),
                changing: root.into(),
                start_warnings: Mutex::default(),
                saving: Mutex::default(),
                door_states: Mutex::default(),
            }
        }))
    }

    /// To be read, and not kept across a wait.
    pub(crate) fn record(&self) -> impl Deref<Target = Record> {
        self.record.lock()
    }

    /// Below the data folder.
    pub(crate) fn folder(&self) -> PathBuf {
        self.record.lock().folder()
    }

    pub fn info(&self) -> SandboxInfo {
        let record = self.record.lock();
        SandboxInfo {
            id: record.id.clone(),
            name: record.name.clone(),
            state: record.state,
            state_since_ms: record.state_since_ms(),
            lifetime: record.clock.lifetime,
            image: record.image.clone(),
            user: record.settings.user.clone().unwrap_or_else(|| DEFAULT_USER.into()),
            cwd: record.settings.cwd.clone().unwrap_or_else(|| WORKSPACE.into()),
            sudo: record.has_sudo(),
            metadata: record.metadata.clone(),
            grants: record.grants.clone(),
            volumes: record.volumes.shown(),
            secrets: record.secrets.shown(),
            limits: record.limits,
            nested: record.nested,
            durable: record.durable,
            track: record.track,
            created_at_ms: record.created_at_ms,
            expires_at_ms: record.expires_at_ms,
            snapshot: record.base.as_ref().map(|base| base.info.id.clone()),
            forked_from: record.forked_from.clone(),
            family: record.family.clone(),
            node: self.services.settings.node.as_ref().map(|node| node.name.clone()),
            warnings: [&record.warnings[..], &self.start_warnings.lock()].concat(),
        }
    }

    /// What every command is given.
    pub fn environment(&self) -> BTreeMap<String, String> {
        self.record.lock().environment()
    }

    /// Stores the change, and only then lets it show.
    async fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.store_change(&*self.changing.lock().await, change).await
    }

    /// [`Self::update`], for a caller that holds the lock already.
    async fn store_change(&self, held: &RootState, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.change_record(held, change, State::save).await
    }

    async fn change_record(
        &self,
        _held: &RootState,
        change: impl FnOnce(&mut Record),
        save: fn(&State, &Record) -> Result<()>,
    ) -> Result<()> {
        // Until then a delete may yet fail, and a restore that it waits for must record its end.
        if self.slot.closing.is_cancelled() {
            return Err(gone(&self.id));
        }
        self.require_staying()?;
        self.write_record(change, save).await
    }

    async fn write_record(
        &self,
        change: impl FnOnce(&mut Record),
        save: fn(&State, &Record) -> Result<()>,
    ) -> Result<()> {
        let (services, mut record) = (Arc::clone(&self.services), self.record.lock().clone());
        change(&mut record);
        let saved = blocking(move || save(&services.state, &record).map(|()| record)).await?;
        *self.record.lock() = saved;
        self.saving.lock().is_record_behind = true;
        self.leave_phase(Phase::is_settled, self.stored_phase());
        Ok(())
    }
}
