//! The sandboxes of one data folder.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::RwLock;
use sandbank_api::{
    Context, CreateSandbox, Error, ErrorCode, Result, SandboxInfo, now_ms, random_hex,
};
use sandbank_jail::{Jail, MAX_GRANTS};

use crate::sandbox::{Sandbox, gone};
use crate::settings::{
    check_environment, check_limits, check_timeout, safety_limits, with_defaults,
};
use crate::state::{Record, State};
use crate::{Cancel, Operations, Settings, blocking};

const HOST_IMAGE: &str = "host";
/// How often sandboxes and uploads are checked for expiry.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

pub struct Engine {
    pub operations: Operations,
    shared: Arc<Shared>,
    sandboxes: RwLock<HashMap<String, Arc<Sandbox>>>,
}

/// What every sandbox uses.
pub(crate) struct Shared {
    pub settings: Settings,
    pub state: State,
    pub jail: Jail,
    pub stopping: Cancel,
}

/// What the engine is doing now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub sandboxes: usize,
    pub commands: usize,
    pub uploads: usize,
    pub operations: usize,
}

impl Engine {
    /// Sandboxes from an earlier run come back without processes, and start when first used.
    pub async fn open(settings: Settings) -> Result<Arc<Self>> {
        check_limits(&settings.default_limits).during("the config's defaults")?;
        let (shared, records) = blocking(move || {
            let state = State::open(&settings.data_dir)?;
            let jail = Jail::open(&settings.data_dir, settings.cgroups)?;
            let records = state.sandboxes()?;
            let layers: Vec<_> = records.iter().map(|(record, _)| &*record.host_layer).collect();
            jail.prune_host_layers(&layers)?;
            Ok((Arc::new(Shared { settings, state, jail, stopping: Cancel::new() }), records))
        })
        .await?;
        let engine =
            Arc::new(Self { operations: Operations::new(), shared, sandboxes: RwLock::default() });
        for (record, deleted) in records {
            let sandbox = Sandbox::new(Arc::clone(&engine.shared), record);
            if deleted {
                engine.discard(sandbox);
            } else {
                engine.sandboxes.write().insert(sandbox.id.clone(), sandbox);
            }
        }
        tokio::spawn(upkeep(Arc::downgrade(&engine)));
        Ok(engine)
    }

    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub async fn create(&self, request: CreateSandbox, cancel: &Cancel) -> Result<SandboxInfo> {
        let shared = Arc::clone(&self.shared);
        let record = blocking(move || new_record(&shared, request)).await?;
        let sandbox = Sandbox::new(Arc::clone(&self.shared), record);
        {
            let (mut sandboxes, most) =
                (self.sandboxes.write(), self.shared.settings.max_sandboxes);
            if sandboxes.len() >= most {
                let message = format!(
                    "the server has its {most} sandboxes; delete some, or raise max_sandboxes"
                );
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
            sandboxes.insert(sandbox.id.clone(), Arc::clone(&sandbox));
        }
        let started = async {
            sandbox.update(|_| {}).await?;
            sandbox.live().await?;
            if cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(sandbox.info()) }
        };
        let started = started.await;
        if started.is_err() {
            self.sandboxes.write().remove(&sandbox.id);
            log_failure(&sandbox, sandbox.destroy().await);
        } else {
            tracing::info!(sandbox = sandbox.id, "created a sandbox");
        }
        started
    }

    pub fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        let found = self.sandboxes.read().get(id).cloned();
        found.filter(|sandbox| !sandbox.has_expired()).ok_or_else(|| gone(id))
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<SandboxInfo> {
        let current = self.all().into_iter().filter(|sandbox| !sandbox.has_expired());
        let mut listed: Vec<_> = current.map(|sandbox| sandbox.info()).collect();
        listed.sort_by(|one, other| {
            (one.created_at_ms, &one.id).cmp(&(other.created_at_ms, &other.id))
        });
        listed
    }

    /// Returns once the sandbox's processes and files are gone.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let sandbox = self.sandboxes.write().remove(id).ok_or_else(|| gone(id))?;
        sandbox.destroy().await
    }

    /// Deletes a sandbox that nobody is waiting for.
    fn discard(&self, sandbox: Arc<Sandbox>) {
        let Ok(operation) = self.operations.begin(None) else { return };
        tokio::spawn(async move {
            log_failure(&sandbox, sandbox.destroy().await);
            drop(operation);
        });
    }

    fn all(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().values().cloned().collect()
    }

    pub fn usage(&self) -> Usage {
        let all = self.all();
        Usage {
            sandboxes: all.len(),
            commands: all.iter().map(|sandbox| sandbox.commands.running()).sum(),
            uploads: all.iter().map(|sandbox| sandbox.uploads.count()).sum(),
            operations: self.operations.count(),
        }
    }

    /// Whether stopping now would end no process and lose no work.
    pub async fn is_idle(&self) -> bool {
        let (usage, all) = (self.usage(), self.all());
        let is_quiet = move || Ok(!all.iter().any(|sandbox| sandbox.has_processes()));
        usage.commands + usage.uploads + usage.operations == 0
            && blocking(is_quiet).await == Ok(true)
    }

    /// Ends every process and leaves the files, flushed to disk.
    pub async fn stop(&self) {
        self.shared.stopping.cancel();
        self.operations.stop().await;
        let all = self.all();
        join_all(all.iter().map(|sandbox| sandbox.shut_down())).await;
        let shared = Arc::clone(&self.shared);
        let closed = blocking(move || {
            shared.jail.close();
            if all.is_empty() {
                return Ok(());
            }
            rustix::fs::syncfs(File::open(&shared.settings.data_dir)?).typed()
        });
        if let Err(error) = closed.await {
            tracing::error!(%error, "cannot flush the data folder");
        }
    }
}

fn new_record(shared: &Shared, request: CreateSandbox) -> Result<Record> {
    let image = request.image.unwrap_or_else(|| HOST_IMAGE.into());
    if image != HOST_IMAGE {
        let message =
            format!("the image {image:?} is not supported; the only image is {HOST_IMAGE:?}");
        return Err(Error::new(ErrorCode::Unsupported, message));
    }
    if request.grants.len() > MAX_GRANTS {
        return Err(Error::new(
            ErrorCode::LimitExceeded,
            format!("a sandbox can have {MAX_GRANTS} grants"),
        ));
    }
    check_environment(&request.env)?;
    check_limits(&request.limits)?;
    let timeout = check_timeout(request.timeout)?.or(shared.settings.default_timeout);
    // A limit that someone asked for must hold or be refused; only our own may be left out.
    let asked_for = with_defaults(request.limits, shared.settings.default_limits);
    let limits = with_defaults(asked_for, shared.jail.cgroups().enforceable(safety_limits()));
    let host_layer = shared.jail.current_host_layer()?;
    let created_at_ms = now_ms();
    Ok(Record {
        id: format!("sb{}", random_hex(8)),
        image,
        host_layer,
        env: request.env,
        metadata: request.metadata,
        grants: request.grants,
        limits,
        created_at_ms,
        expires_at_ms: timeout.map(|timeout| created_at_ms + timeout.as_millis() as u64),
    })
}

async fn upkeep(engine: Weak<Engine>) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        let Some(engine) = engine.upgrade() else { return };
        for sandbox in engine.all() {
            sandbox.uploads.expire(engine.shared.settings.upload_expiry);
            if sandbox.has_expired() && engine.sandboxes.write().remove(&sandbox.id).is_some() {
                tracing::info!(sandbox = sandbox.id, "a sandbox has reached its timeout");
                engine.discard(sandbox);
            }
        }
    }
}

fn log_failure(sandbox: &Sandbox, deleted: Result<()>) {
    if let Err(error) = deleted {
        tracing::error!(sandbox = sandbox.id, %error, "cannot delete a sandbox");
    }
}
