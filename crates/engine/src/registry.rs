//! Every sandbox, by its id. A name is held from the start of a create to the end of a delete.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use sandbank_api::{Error, ErrorCode, Result, is_sandbox_id};

use crate::sandbox::{Phase, Sandbox};
use crate::services::Services;
use crate::tenant::{Owner, Viewer, check_count};
use crate::{Cancel, unless_cancelled};

/// How long a create waits for a delete of the same name that may yet fail.
const NAME_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct SandboxRegistry(RwLock<HashMap<String, Arc<Sandbox>>>);

fn is_current(sandbox: &Sandbox) -> bool {
    !sandbox.phase().is_deleted() && !sandbox.has_expired()
}

fn holder<'a>(
    all: &'a HashMap<String, Arc<Sandbox>>,
    owner: &Owner,
    name: &str,
) -> Option<&'a Arc<Sandbox>> {
    let named =
        all.values().filter(|one| one.name.as_deref() == Some(name) && one.tenant == *owner);
    // A sandbox that another node has handed over may meet the last one of its name.
    named.filter(|one| one.phase() != Phase::Gone).max_by_key(|one| is_current(one))
}

impl SandboxRegistry {
    /// In any phase.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.0.read().values().cloned().collect()
    }

    /// Those that are neither being created nor being deleted.
    pub fn settled(&self) -> Vec<Arc<Sandbox>> {
        self.0.read().values().filter(|one| one.phase().is_settled()).cloned().collect()
    }

    /// Those that exist or are being created, oldest first.
    pub fn current(&self, viewer: &Viewer) -> Vec<Arc<Sandbox>> {
        let mut current = self.all();
        current.retain(|sandbox| viewer.sees(&sandbox.tenant) && is_current(sandbox));
        current.sort_by_cached_key(|one| (one.record().created_at_ms, one.id.clone()));
        current
    }

    /// In any phase.
    pub fn get(&self, viewer: &Viewer, id_or_name: &str) -> Option<Arc<Sandbox>> {
        let all = self.0.read();
        match viewer {
            _ if is_sandbox_id(id_or_name) => {
                all.get(id_or_name).filter(|one| viewer.sees(&one.tenant))
            }
            Viewer::Of(owner) => holder(&all, owner, id_or_name),
            Viewer::Anyone => None,
        }
        .cloned()
    }

    /// For a sandbox that has been admitted before, here or on another node.
    pub fn insert(&self, sandbox: Arc<Sandbox>) {
        self.0.write().insert(sandbox.id.clone(), sandbox);
    }

    /// It may have come back from another node by now, as a new value with the same id.
    pub fn remove(&self, sandbox: &Arc<Sandbox>) {
        let mut all = self.0.write();
        if all.get(&sandbox.id).is_some_and(|found| Arc::ptr_eq(found, sandbox)) {
            all.remove(&sandbox.id);
        }
    }

    /// Adds a new sandbox. If another of its name is being created or deleted, the outcome decides.
    pub async fn admit(
        &self,
        services: &Services,
        sandbox: &Arc<Sandbox>,
        cancel: &Cancel,
    ) -> Result<()> {
        while let Some(rival) = self.admit_or_find_rival(services, sandbox)? {
            let has_changed = async {
                if rival.phase() == Phase::Creating {
                    rival.until_phase(|phase| phase != Phase::Creating).await;
                    return Ok(true);
                }
                while !is_current(&rival) {
                    let gone = rival.until_phase(|phase| phase == Phase::Gone);
                    if tokio::time::timeout(NAME_WAIT, gone).await.is_ok() {
                        return Ok(true);
                    } else if !rival.slot.closing.is_cancelled() {
                        // It still has changes for a bucket, which can take any time.
                        break;
                    }
                }
                Ok(false)
            };
            if !unless_cancelled(cancel, has_changed).await? {
                let name = rival.name.as_deref().unwrap_or_default();
                let state = if is_current(&rival) { "" } else { ", which is still being deleted" };
                let message = format!("there is already a sandbox named {name:?}{state}");
                return Err(Error::new(ErrorCode::AlreadyExists, message));
            }
        }
        Ok(())
    }

    fn admit_or_find_rival(
        &self,
        services: &Services,
        sandbox: &Arc<Sandbox>,
    ) -> Result<Option<Arc<Sandbox>>> {
        let (mut all, most) = (self.0.write(), services.settings.max_sandboxes);
        services.require_open()?;
        let counted = || all.values().filter(|one| !one.phase().is_deleted());
        if all.len() >= most && counted().count() >= most {
            let message =
                format!("the server has its {most} sandboxes; delete some, or raise max_sandboxes");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        if let Some(most) = services.quota(&sandbox.tenant).sandboxes {
            let own = counted().filter(|other| other.tenant == sandbox.tenant);
            check_count("sandboxes", own.count(), Some(most))?;
        }
        let rival =
            sandbox.name.as_ref().and_then(|name| holder(&all, &sandbox.tenant, name)).cloned();
        if rival.is_none() {
            all.insert(sandbox.id.clone(), Arc::clone(sandbox));
        }
        Ok(rival)
    }
}
