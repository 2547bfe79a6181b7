//! Changes to the settings of a sandbox that exists.

use std::any::Any;
use std::sync::Arc;

use sandbank_api::{Error, ErrorCode, Limits, Result, SandboxInfo, UpdateSandbox};
use sandbank_jail::LimitChange;

use super::Sandbox;
use super::phase::Phase;
use crate::blocking;
use crate::machine::require_enforceable;
use crate::record::{Note, check_lifetime};
use crate::settings::{check_environment, check_limits, with_defaults};

impl Sandbox {
    /// Makes all of the changes, or none.
    pub async fn change_settings(&self, request: UpdateSandbox) -> Result<SandboxInfo> {
        let lifetime = request.lifetime.map(check_lifetime).transpose()?;
        let set =
            request.env.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let set = set.collect();
        check_environment(&set)?;
        self.services.check_tools(&self.tenant, request.tools.as_deref().unwrap_or_default())?;
        // The log adds up to the files both where tracking ends and where it begins.
        let switch = request.track.filter(|track| *track != self.record.lock().track);
        if switch == Some(false) {
            self.history.catch_up(&self.services.stopping).await?;
        }
        let held = self.changing.lock().await;
        let changes = request.secrets.iter().map(|(name, secret)| (name, secret.as_ref()));
        let secrets = self.record.lock().secrets.clone().changed(changes, &set)?;
        let names_tools = request.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        let tools = request.tools.filter(|tools| *tools != self.record.lock().tools);
        let has_new_tools = tools.is_some();
        let limit_change = self.impose(request.limits).await?;
        self.store_change(&held, |record| {
            record.env.retain(|name, _| !request.env.contains_key(name));
            record.env.extend(set);
            record.set_secrets(secrets);
            record.limits = with_defaults(request.limits, record.limits);
            record.track = request.track.unwrap_or(record.track);
            if let Some(metadata) = request.metadata {
                record.metadata = metadata;
            }
            if let Some(tools) = tools {
                record.tools = tools;
            }
            if let Some(lifetime) = lifetime {
                record.set_lifetime(lifetime);
            }
        })
        .await?;
        limit_change.keep();
        self.secrets.enforce()?;
        if let Some(machine) = self.slot.current().filter(|_| request.limits != Limits::default()) {
            let limits = self.record.lock().limits;
            // The limits hold by now, so the update has not failed.
            if let Err(error) = machine.resize(limits).await {
                tracing::warn!(sandbox = self.id, %error, "cannot show a sandbox its new size");
            }
        }
        drop(held);
        if switch == Some(true) {
            // It fails only if the sandbox or the server is ending.
            let _ = self.history.catch_up(&self.services.stopping).await;
        }
        if has_new_tools {
            self.show_new_tools().await;
        }
        if let Some(machine) = self.slot.current().filter(|_| names_tools) {
            let refresh = move || {
                machine.tools.refresh();
                Ok(())
            };
            blocking(refresh).await?;
        }
        Ok(self.info())
    }

    /// Tools are mounted as a machine starts, so an idle one makes way for the next.
    async fn show_new_tools(&self) {
        const WARNING: &str = "its tools have changed, but it is in use; they come after a stop";
        let _no_snapshot = self.slot.lock().await;
        let no_new_command = self.slot.gate.close(&self.services.stopping).await;
        let _held = self.changing.lock().await;
        let slot = Arc::clone(&self.slot);
        if no_new_command.is_ok()
            && self.phase() != Phase::Paused
            && blocking(move || Ok(slot.has_processes())).await == Ok(false)
        {
            self.end_machine(Error::new(ErrorCode::Busy, "the sandbox's tools were changed")).await;
        }
        let mut warnings = self.start_warnings.lock();
        if self.slot.current().is_none() {
            warnings.clear();
        } else if !warnings.iter().any(|warning| warning == WARNING) {
            warnings.push(WARNING.into());
        }
    }

    async fn impose(&self, limits: Limits) -> Result<LimitChange> {
        check_limits(&limits)?;
        self.services.limits_for(&self.tenant, limits, Limits::default())?;
        if limits.disk.is_some() && limits.disk != self.record.lock().limits.disk {
            let message = "a sandbox's disk limit cannot change; start another from its snapshot";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        require_enforceable(&self.services.jail, &limits)?;
        let Some(machine) = self.slot.current().filter(|_| limits != Limits::default()) else {
            return Ok(LimitChange::default());
        };
        blocking(move || machine.set_limits(&limits)).await
    }
}

impl Sandbox {
    /// `None` if it came in by another door.
    pub fn door_note<N: Note>(&self) -> Option<N> {
        self.record.lock().notes.get()
    }

    /// What a door keeps in memory alone, for as long as the sandbox exists. It must not hold the
    /// sandbox.
    pub fn door_state<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut states = self.door_states.lock();
        states.iter().find_map(|state| Arc::clone(state).downcast().ok()).unwrap_or_else(|| {
            let state = Arc::new(T::default());
            states.push(Arc::clone(&state) as _);
            state
        })
    }

    pub async fn change_door_note<N: Note>(&self, change: impl FnOnce(&mut N)) -> Result<()> {
        self.update(|record| {
            let mut note = record.notes.get().unwrap_or_default();
            change(&mut note);
            record.notes.set(&note);
        })
        .await
    }
}
