//! A tenant's named secrets, whose changes reach the sandboxes that refer to them.

use std::collections::BTreeSet;
use std::sync::Weak;
use std::time::Duration;

use sandbank_api::Result;

use super::Engine;
use crate::services::VaultSecrets;
use crate::tenant::Owner;

/// How often a node looks for changes that came by another.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

impl Engine {
    pub async fn vault(&self) -> Result<VaultSecrets> {
        let owner = self.viewer.owner();
        self.with_services(move |services| Ok(services.read_vault(&owner)?.secrets.clone())).await
    }

    /// The change holds on this node when it returns. `change` may run more than once.
    pub async fn change_vault<T: Send + 'static>(
        &self,
        change: impl Fn(&mut VaultSecrets) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let owner = self.viewer.owner();
        let outcome = self.with_services(move |services| services.change_vault(&owner, change));
        outcome.await.inspect(|_| self.enforce_vault(&self.viewer.owner()))
    }

    fn enforce_vault(&self, owner: &Owner) {
        for sandbox in self.registry.all().iter().filter(|one| one.tenant == *owner) {
            if let Err(error) = sandbox.secrets.enforce() {
                tracing::warn!(sandbox = sandbox.id, %error, "cannot give a sandbox its secrets");
            }
        }
    }
}

pub async fn follow_vaults(engine: Weak<Engine>) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let Some(engine) = engine.upgrade().filter(|it| !it.services.stopping.is_cancelled())
        else {
            return;
        };
        let mut users = engine.registry.all();
        users.retain(|one| one.slot.current().is_some() && one.record().secrets.needs_vault());
        for owner in users.iter().map(|one| one.tenant.clone()).collect::<BTreeSet<_>>() {
            let read = owner.clone();
            match engine.with_services(move |services| services.read_vault(&read)).await {
                Ok(_) => engine.enforce_vault(&owner),
                Err(error) => tracing::warn!(tenant = owner, %error, "cannot read the secrets"),
            }
        }
    }
}
