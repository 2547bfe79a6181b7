//! Changes to a sandbox's header rules.

use std::sync::Arc;

use sandbank_api::Result;

use super::Sandbox;
use crate::blocking;
use crate::record::{HeaderRules, StoredSecrets};

impl Sandbox {
    /// Replaces all of them, those of a session too. They hold from the sandbox's next request.
    pub async fn set_header_rules(&self, rules: HeaderRules) -> Result<()> {
        self.change_header_rules(|all| (all.header_rules, all.session_rules) = (rules, None)).await
    }

    /// Puts `rules` in force in place of its own, or with `None` its own again.
    pub async fn set_session_header_rules(&self, rules: Option<HeaderRules>) -> Result<()> {
        self.change_header_rules(|all| all.session_rules = rules).await
    }

    async fn change_header_rules(&self, change: impl FnOnce(&mut StoredSecrets)) -> Result<()> {
        let held = self.changing.lock().await;
        let mut secrets = self.record.lock().secrets.clone();
        change(&mut secrets);
        if secrets == self.record.lock().secrets {
            return Ok(());
        } else if secrets.needs_vault() {
            let (services, tenant) = (Arc::clone(&self.services), self.tenant.clone());
            blocking(move || services.read_vault(&tenant)).await?;
        }
        self.store_change(&held, |record| record.set_secrets(secrets)).await?;
        self.secrets.enforce()
    }
}
