//! Giving a sandbox its root and its machine.

use std::sync::Arc;

use sandbank_api::{Error, RawPath, Result};
use sandbank_jail::{OpenGrant, RootFs};

use super::phase::Phase;
use super::{RootState, Sandbox, gone};
use crate::machine::Machine;
use crate::services::mount_root;
use crate::spares::Spare;
use crate::{Cancel, blocking, detached};

impl Sandbox {
    /// The work of a create, up to a running machine. `spare` is the one that it was made with.
    pub(crate) async fn start_new(
        self: &Arc<Self>,
        spare: Option<Spare>,
        cancel: &Cancel,
    ) -> Result<()> {
        let stored = async {
            self.claim(self.services.quota(&self.tenant).sandboxes).await?;
            self.update(|_| {}).await
        };
        match (stored.await, spare) {
            (Ok(()), Some(spare)) => self.take_over_spare(spare).await?,
            (Err(error), Some(spare)) => {
                spare.discard(&self.services).await;
                return Err(error);
            }
            (stored, None) => stored?,
        }
        if !self.record.lock().mounts.is_empty() {
            let sandbox = Arc::clone(self);
            let open = move || {
                sandbox.open_mounts();
                Ok(())
            };
            blocking(open).await?;
        }
        self.start(cancel).await.map(drop)
    }

    /// Follows its set-up. No other node resumes it until its claim says so too.
    pub(crate) async fn mark_whole(self: &Arc<Self>) -> Result<()> {
        self.update(|record| record.is_half_made = false).await?;
        if self.services.cluster.is_some() {
            self.save_record().await?;
        }
        Ok(())
    }

    /// Ends its create, and lets callers find it.
    pub(crate) fn finish_create(&self) {
        self.leave_phase(|phase| phase == Phase::Creating, self.stored_phase());
    }

    async fn take_over_spare(&self, spare: Spare) -> Result<()> {
        let mut held = self.changing.lock().await;
        let Spare { machine, root, warning, .. } =
            spare.move_to(&self.services, self.folder()).await?;
        self.network.gateway.rename(&self.id);
        held.root = Some(Arc::new(root));
        self.start_warnings.lock().extend(warning);
        self.slot.put(machine);
        Ok(())
    }

    /// Their journals then go on uploading. It blocks.
    pub(crate) fn open_mounts(&self) {
        let record = self.record.lock().clone();
        self.mounts.open(&self.services, &record);
    }

    /// The root filesystem, mounted first if it is not.
    pub(super) async fn root(&self, cancel: &Cancel) -> Result<Arc<RootFs>> {
        self.mount(&mut *self.changing.lock().await, cancel).await
    }

    async fn mount(&self, held: &mut RootState, cancel: &Cancel) -> Result<Arc<RootFs>> {
        if self.slot.closing.is_cancelled() {
            return Err(gone(&self.id));
        }
        self.services.require_serving()?;
        if let Some(root) = &held.root {
            return Ok(Arc::clone(root));
        }
        let (services, mut record) = (Arc::clone(&self.services), self.record.lock().clone());
        let (folder, relative, cancel) = (self.folder(), held.relative.take(), cancel.clone());
        let (root, stack, record) = blocking(move || {
            let mut stack = None;
            let root = mount_root(
                &services,
                &folder,
                (&mut record, &mut stack),
                relative.as_ref(),
                &cancel,
            );
            Ok((root, stack, record))
        })
        .await?;
        *self.record.lock() = record;
        held.stack = stack.or(held.stack.take());
        Ok(Arc::clone(held.root.insert(Arc::new(root?))))
    }

    /// The machine, started first if there is none.
    pub(super) async fn machine(self: &Arc<Self>) -> Result<Arc<Machine>> {
        if let Some(machine) = self.slot.current() {
            return Ok(machine);
        }
        // On a task of its own, so that a caller who goes away cannot leave it half done.
        let sandbox = Arc::clone(self);
        detached(async move { sandbox.start(&sandbox.services.stopping).await }).await
    }

    async fn start(self: &Arc<Self>, cancel: &Cancel) -> Result<Arc<Machine>> {
        let mut held = self.changing.lock().await;
        self.require_staying()?;
        self.require_undeleted()?;
        let root = self.mount(&mut held, cancel).await?;
        if let Some(machine) = self.slot.current() {
            return Ok(machine);
        }
        self.end_machine(Error::cancelled()).await;
        // In a create, a grant or a mount that fails is the caller's to hear of.
        let is_new = self.phase() == Phase::Creating;
        let (sandbox, stop) = (Arc::clone(self), cancel.clone());
        let (machine, mut warnings) =
            blocking(move || sandbox.launch(&root, is_new, &stop)).await?;
        let (network, guest) = (Arc::clone(&self.network), Arc::clone(&machine));
        let rules = self.record.lock().network.rules.clone();
        let network = blocking(move || network.attach(&guest, rules, is_new));
        let mounts = self.mounts.attach(&machine, is_new).await;
        match network.await.and_then(|network| Ok(mounts?.into_iter().chain(network))) {
            Ok(lacking) => warnings.extend(lacking),
            Err(error) => {
                machine.end(error.clone()).await;
                return Err(error);
            }
        }
        let cut_short = self.files.undo_imports(&machine, !warnings.is_empty()).await;
        *self.start_warnings.lock() = [warnings, cut_short].concat();
        self.slot.put(Arc::clone(&machine));
        Ok(machine)
    }

    /// Also gives a warning for each folder that could not come back. It blocks.
    fn launch(
        &self,
        root: &RootFs,
        is_new: bool,
        cancel: &Cancel,
    ) -> Result<(Arc<Machine>, Vec<String>)> {
        let (services, record) = (&self.services, self.record.lock().clone());
        let (mut folders, mut warnings) = (Vec::new(), Vec::new());
        let rules = services.tool_rules(&record.tenant);
        for tool in &record.tools {
            match services.jail.open_tool(tool, root, &rules) {
                Ok(opened) => folders.push(opened),
                Err(error) => warnings.push(format!("{} {error}", tool.left_out())),
            }
        }
        let mut add = |path: &RawPath, opened| {
            folders.push(match opened {
                // The sandbox's own files must stay within reach.
                Err(error) if !is_new => {
                    warnings.push(format!("{path} is empty and read-only: {error}"));
                    OpenGrant::placeholder(path)?
                }
                opened => opened?,
            });
            Ok(())
        };
        for grant in &record.grants {
            add(&grant.path, services.jail.open_grant(grant, &services.settings.grant_rules))?;
        }
        let arrival = self.volumes.open(services, &record, cancel, add)?;
        let machine = services.launch(&record, root, folders, &self.slot)?;
        arrival.complete(&self.id, &self.slot, &machine);
        Ok((machine, warnings))
    }

    pub(super) async fn end_machine(&self, reason: Error) {
        self.files.end_machine(&self.slot, reason).await;
    }

    /// A stopped sandbox has a machine only while file calls need one.
    pub(crate) async fn end_idle_machine(&self) {
        if let Ok(_changing) = self.changing.try_lock()
            && self.phase() == Phase::Stopped
        {
            self.slot.end_if_unused().await;
        }
    }
}
