//! One sandbox: its record, its root filesystem and, when it is in use, its guest.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result, SandboxInfo, SandboxState, now_ms};
use sandbank_jail::{RootFs, remove_path};

use crate::blocking;
use crate::commands::Commands;
use crate::engine::Shared;
use crate::files::Uploads;
use crate::live::Live;
use crate::settings::check_timeout;
use crate::state::Record;
use crate::watches::Watches;

pub struct Sandbox {
    pub id: String,
    pub(crate) shared: Arc<Shared>,
    pub(crate) record: Mutex<Record>,
    pub(crate) commands: Commands,
    pub(crate) uploads: Uploads,
    pub(crate) watches: Watches,
    live: Mutex<Option<Arc<Live>>>,
    /// Held while the record or the guest changes.
    lifecycle: tokio::sync::Mutex<Lifecycle>,
}

#[derive(Default)]
struct Lifecycle {
    root: Option<Arc<RootFs>>,
    deleted: bool,
}

pub fn gone(id: &str) -> Error {
    let message =
        format!("there is no sandbox {id:?}; it was deleted, timed out, or never existed");
    Error::new(ErrorCode::SandboxGone, message)
}

fn stopping() -> Error {
    Error::new(ErrorCode::Unavailable, "the server is stopping")
}

impl Sandbox {
    pub(crate) fn new(shared: Arc<Shared>, record: Record) -> Arc<Self> {
        Arc::new(Self {
            id: record.id.clone(),
            shared,
            record: Mutex::new(record),
            commands: Commands::default(),
            uploads: Uploads::default(),
            watches: Watches::default(),
            live: Mutex::default(),
            lifecycle: tokio::sync::Mutex::default(),
        })
    }

    pub fn info(&self) -> SandboxInfo {
        let record = self.record.lock();
        SandboxInfo {
            id: record.id.clone(),
            state: SandboxState::Running,
            image: record.image.clone(),
            metadata: record.metadata.clone(),
            grants: record.grants.clone(),
            limits: record.limits,
            created_at_ms: record.created_at_ms,
            expires_at_ms: record.expires_at_ms,
            snapshot: None,
            warnings: Vec::new(),
        }
    }

    pub async fn set_timeout(&self, seconds: Option<f64>) -> Result<SandboxInfo> {
        let deadline = check_timeout(seconds)?.map(|timeout| now_ms() + timeout.as_millis() as u64);
        self.update(|record| record.expires_at_ms = deadline).await?;
        Ok(self.info())
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.record.lock().expires_at_ms.is_some_and(|deadline| deadline <= now_ms())
    }

    /// Stores the change, and only then lets it show.
    pub(crate) async fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let lifecycle = self.lifecycle.lock().await;
        if lifecycle.deleted {
            return Err(gone(&self.id));
        }
        let (shared, mut record) = (Arc::clone(&self.shared), self.record.lock().clone());
        change(&mut record);
        let saved = blocking(move || shared.state.save(&record).map(|()| record)).await?;
        *self.record.lock() = saved;
        Ok(())
    }

    /// Below the data folder.
    fn folder(&self) -> PathBuf {
        ["sandboxes", &self.id].iter().collect()
    }

    fn current_guest(&self) -> Option<Arc<Live>> {
        self.live.lock().clone().filter(|live| !live.ending.is_cancelled())
    }

    pub(crate) fn has_processes(&self) -> bool {
        self.current_guest().is_some_and(|live| live.cgroup.has_processes())
    }

    /// The guest, started first if there is none.
    pub(crate) async fn live(self: &Arc<Self>) -> Result<Arc<Live>> {
        if let Some(live) = self.current_guest() {
            return Ok(live);
        }
        // On a task of its own, so that a caller who goes away cannot leave it half done.
        let sandbox = Arc::clone(self);
        crate::joined(tokio::spawn(async move { sandbox.start().await })).await
    }

    async fn start(&self) -> Result<Arc<Live>> {
        let mut lifecycle = self.lifecycle.lock().await;
        if lifecycle.deleted {
            return Err(gone(&self.id));
        } else if self.shared.stopping.is_cancelled() {
            return Err(stopping());
        } else if let Some(live) = self.current_guest() {
            return Ok(live);
        }
        self.end_guest(Error::cancelled()).await;
        let (shared, record) = (Arc::clone(&self.shared), self.record.lock().clone());
        let (folder, mounted) = (self.folder(), lifecycle.root.clone());
        let (root, live) = blocking(move || {
            let Shared { jail, settings, .. } = &*shared;
            let grants =
                record.grants.iter().map(|grant| jail.open_grant(grant, &settings.grant_rules));
            let grants = grants.collect::<Result<_>>()?;
            let root = match mounted {
                Some(root) => root,
                None => {
                    Arc::new(jail.mount_root(&folder, &record.host_layer, record.limits.disk)?)
                }
            };
            let (guest, cgroup) = jail.launch(&record.id, &root, grants, &record.limits)?;
            Ok((root, Arc::new(Live::new(guest, cgroup)?)))
        })
        .await?;
        lifecycle.root = Some(root);
        *self.live.lock() = Some(Arc::clone(&live));
        Ok(live)
    }

    async fn end_guest(&self, reason: Error) {
        let live = self.live.lock().take();
        if let Some(live) = live {
            live.end(reason).await;
            self.uploads.clear().await;
        }
    }

    /// Ends the processes and unmounts the files, for the server's stop.
    pub(crate) async fn shut_down(&self) {
        let mut lifecycle = self.lifecycle.lock().await;
        self.end_guest(stopping()).await;
        let root = lifecycle.root.take();
        let _ = tokio::task::spawn_blocking(move || drop(root)).await;
    }

    pub(crate) async fn destroy(&self) -> Result<()> {
        let mut lifecycle = self.lifecycle.lock().await;
        lifecycle.deleted = true;
        self.end_guest(gone(&self.id)).await;
        let (shared, id, root) = (Arc::clone(&self.shared), self.id.clone(), lifecycle.root.take());
        let folder = shared.settings.data_dir.join(self.folder());
        blocking(move || {
            // On a full disk the mark may fail, and deleting is then how the user makes room.
            let _ = shared.state.mark_deleted(&id);
            drop(root);
            remove_path(&folder)?;
            shared.state.forget(&id)?;
            tracing::info!(sandbox = id, "deleted a sandbox");
            Ok(())
        })
        .await
        .map_err(|error| {
            error
                .after_changing("the sandbox is gone, and a restart of the server removes the rest")
        })
    }
}
