//! A tenant's handle on the engine.

use std::collections::HashMap;
use std::sync::Arc;

use sandbank_api::limits::MAX_TENANT_SNAPSHOT_CALLS;
use sandbank_api::{Error, ErrorCode, Quota, Result};
use tokio::sync::Semaphore;

use super::Engine;
use crate::Cancel;
use crate::tenant::{Owner, Viewer};

impl Engine {
    /// A handle that sees only what is `owner`'s, and makes everything in that name.
    pub fn of(&self, owner: Owner) -> Arc<Self> {
        let calls =
            if owner.is_some() { MAX_TENANT_SNAPSHOT_CALLS } else { Semaphore::MAX_PERMITS };
        Arc::new(Self {
            operations: self.operations.under(owner.as_deref().unwrap_or_default()),
            viewer: Viewer::Of(owner),
            snapshot_calls: Arc::new(Semaphore::new(calls)),
            ..self.clone()
        })
    }

    pub fn set_quotas(&self, quotas: HashMap<String, Quota>) {
        *self.services.quotas.write() = quotas;
    }

    /// For what bears on every tenant.
    pub fn require_main_key(&self, action: &str) -> Result<()> {
        if self.viewer.is(&None) {
            return Ok(());
        }
        let message = format!("only the server's own key may {action}");
        Err(Error::new(ErrorCode::PermissionDenied, message))
    }

    /// Deletes the sandboxes, volumes, secrets and snapshots of `tenant`.
    pub async fn clear_out(&self, tenant: &str, cancel: &Cancel) -> Result<()> {
        let own = self.of(Some(tenant.to_owned()));
        // Also those being created, or a later tenant of this name would get them.
        for sandbox in own.registry.current(&own.viewer) {
            match own.delete(&sandbox.id, cancel).await {
                Err(error) if error.code == ErrorCode::SandboxGone => {}
                deleted => deleted?,
            }
        }
        for volume in own.list_volumes() {
            own.force_delete_volume(&volume.id, cancel).await?;
        }
        if !own.vault().await?.is_empty() {
            own.change_vault(|secrets| Ok(std::mem::take(secrets))).await?;
        }
        own.with_snapshots(|access| {
            let (store, all) = (&access.history.store, access.history.store.snapshots()?);
            let mut own = all.iter().filter(|snapshot| access.viewer.is(&snapshot.info.tenant));
            own.try_for_each(|snapshot| store.remove_snapshot(&snapshot.info.id))
        })
        .await
    }
}
