//! Sandboxes that come to this node, that leave it, and that it finds it has lost.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::iter;
use futures_util::{StreamExt, TryStreamExt};
use sandbank_api::{Error, ErrorCode, Result, SandboxState, TakeSnapshot, now_ms};
use sandbank_jail::remove_path;
use sandbank_store::Snapshot;

use super::Engine;
use crate::history::Occasion;
use crate::record::Record;
use crate::sandbox::{Parts, Phase, RootState, Sandbox};
use crate::services::{Claim, Claimed, Presence, hold_of, moved};
use crate::{Cancel, blocking};

/// How long a node that is stopping waits for creates, so that it can hand them over too.
const LAST_CREATES: Duration = Duration::from_secs(10);
const CHECKS_AT_ONCE: usize = 16;
const RESCUE_SECONDS: f64 = 7.0 * 24.0 * 3600.0;
const LOST: &str = "its node was lost";

/// `None` if the claim has changed since it was read. It blocks.
fn take_over(engine: &Engine, found: Claimed, mut record: Record) -> Result<Option<Arc<Sandbox>>> {
    let services = &engine.services;
    let (Claimed { id, claim, tag }, claims) = (found, &services.cluster()?.claims);
    let (store, stop) = (&services.history.store, || services.stopping.is_cancelled());
    record.base = claim.last.clone().or(record.sealed.take()).or(record.base);
    let base_image = match record.base.as_ref().map(Snapshot::from) {
        Some(base) => {
            if claim.last.is_none() {
                store.hold(&hold_of(&id, &base.info.id), &base)?;
            }
            services.image_under(&base.info, &stop)?
        }
        None => services.image_named(&record.tenant, &record.image, &stop)?,
    };
    record.head = record.base.as_ref().map(|base| base.info.id.clone());
    (record.image_layer, record.moves) = (base_image.layer().into(), Some(claim.moves + 1));
    (record.layers, record.restoring, record.lineage) = (Vec::new(), None, None);
    if record.state == SandboxState::Paused {
        record.enter(SandboxState::Stopped);
    }
    if let Some(node) = &claim.node {
        let from =
            record.head.as_ref().map_or("its bare image".into(), |id| format!("the snapshot {id}"));
        let news =
            format!("{LOST} ({node}), so {id} has resumed from {from}, without later changes");
        record.warnings.retain(|warning| !warning.starts_with(LOST));
        record.warnings.push(news.clone());
        record.unreported_loss = Some(news);
    }
    let (node, last) = (Some(claims.node.name.clone()), record.base.clone());
    let taken = Claim { node, moves: claim.moves + 1, record: Some(record.clone()), last, ..claim };
    if !claims.swap(&id, &taken, Some(&tag))? {
        return Ok(None);
    }
    let root = RootState { base_image: Some(base_image), ..RootState::default() };
    let sandbox = engine.new_sandbox(Parts {
        record: record.clone(),
        phase: record.state.into(),
        root,
        spare: None,
    })?;
    remove_path(&services.settings.data_dir.join(sandbox.folder()))?;
    services.state.save(&record)?;
    sandbox.open_mounts();
    taken.commands.into_iter().for_each(|mut info| sandbox.commands.list_as_ended(&mut info));
    tracing::info!(sandbox = id, from = claim.node, snapshot = record.head, "took over a sandbox");
    Ok(Some(sandbox))
}

impl Engine {
    pub fn is_cut_off(&self) -> bool {
        self.services.cluster.as_ref().is_some_and(|own| !own.is_confirmed.load(Ordering::Acquire))
    }

    /// Takes what is claimed, unless the claim has changed; its files are fetched on first use. Since
    /// reading the claim, the caller must have seen that its node has no lease, or is this one.
    pub async fn adopt(&self, found: Claimed) -> Result<()> {
        let (cluster, id) = (self.services.cluster()?, found.id.clone());
        let digit = id.chars().last().and_then(|last| last.to_digit(16)).unwrap_or(0);
        let _turn = cluster.turns[digit as usize].lock().await;
        self.services.require_open()?;
        match self.presence(found.claim.record.is_none(), &None, &id) {
            Some(Presence::Disowned) => return Err(moved(&id)),
            Some(_) => return Ok(()),
            None => {}
        }
        let (engine, services) = (self.clone(), Arc::clone(&self.services));
        let taken = blocking(move || match found.claim.record.clone() {
            record if found.is_deleted() || record.as_ref().is_some_and(|it| it.is_half_made) => {
                services.cluster()?.claims.erase(&found.id, &found.claim).map(|()| None)
            }
            Some(record) => take_over(&engine, found, record),
            // The node has come back with an empty disk.
            None => services.abandon_volume(&found.id).map(|()| None),
        });
        if let Some(sandbox) =
            taken.await.map_err(|error| error.during(format_args!("cannot take over {id}")))?
        {
            self.registry.insert(sandbox);
            cluster.set(&id, Presence::Here);
        }
        Ok(())
    }

    /// When this returns, no sandbox is added any more.
    pub async fn close_to_new(&self) {
        let Some(cluster) = &self.services.cluster else { return };
        cluster.is_draining.store(true, Ordering::Release);
        for turn in &cluster.turns {
            drop(turn.lock().await);
        }
        let all = self.registry.all();
        let creates = all.iter().map(|one| one.until_phase(|phase| phase != Phase::Creating));
        let _ = tokio::time::timeout(LAST_CREATES, join_all(creates)).await;
    }

    /// Ends a sandbox's processes, saves its files, and gives up its claim; `announce` then asks
    /// another node to take it. One that is pinned is only saved. After a failure it
    /// stays out of use, since the claim may be gone; call this again.
    pub async fn hand_over(
        &self,
        sandbox: &Arc<Sandbox>,
        announce: impl Future<Output = ()>,
    ) -> Result<()> {
        let never = Cancel::new();
        if sandbox.record().is_pinned() {
            return sandbox.save_files(&never).await;
        }
        if !sandbox.begin_leaving().await? {
            return Ok(());
        }
        let release = async {
            // First, so that the files are safe even if a mounted bucket is away.
            if sandbox.has_files() {
                sandbox.save_files(&never).await?;
            }
            sandbox.mounts.flush_all(false, &never).await?;
            let (record, commands) = (sandbox.record().clone(), sandbox.commands.unended());
            self.with_services(move |services| {
                let change = |claim: &mut Claim| {
                    (claim.node, claim.record) = (None, Some(record.clone()));
                    claim.commands.clone_from(&commands);
                };
                let before = services.cluster()?.claims.update(
                    &record.id,
                    record.moves.unwrap_or(0),
                    change,
                )?;
                // If it is not this node's any more, an earlier try gave it up.
                Ok(before.is_some())
            })
            .await
        };
        release.await?;
        announce.await;
        sandbox.disown().await?;
        let destroyed = sandbox.destroy().await;
        self.registry.remove(sandbox);
        destroyed
    }

    /// Freezes every process, for a node without a lease. Repeat it, since a snapshot ends in a thaw.
    pub async fn cut_off(&self) {
        self.services
            .cluster
            .iter()
            .for_each(|own| own.is_confirmed.store(false, Ordering::Release));
        let guests = self.registry.all().into_iter().filter_map(|sandbox| sandbox.slot.current());
        join_all(guests.map(|machine| async move {
            let frozen = Arc::clone(&machine);
            if let Err(error) = blocking(move || frozen.freeze()).await {
                machine.end(error).await;
            }
        }))
        .await;
    }

    /// For a node that has a lease again. It writes each of its claims anew, which defeats whoever
    /// is about to take one. What it still has runs on, and the rest is set aside.
    pub async fn confirm_claims(&self) -> Result<()> {
        let check = |sandbox| self.confirm(sandbox);
        iter(self.registry.settled())
            .map(Ok)
            .try_for_each_concurrent(CHECKS_AT_ONCE, check)
            .await?;
        let volumes = self.volumes.identities();
        self.with_services(|services| {
            let claims = &services.cluster()?.claims;
            for (id, name, owner) in volumes {
                if claims.read(&id)?.is_none() {
                    despite_its_name(&id, claims.stake((&id, Some(&name)), (&owner, None), None))?;
                }
            }
            Ok(())
        })
        .await?;
        self.services.cluster()?.is_confirmed.store(true, Ordering::Release);
        for sandbox in self.registry.all() {
            let _no_snapshot = sandbox.slot.lock().await;
            if let Some(machine) = sandbox.slot.current().filter(|_| !self.is_cut_off()) {
                machine.thaw();
            }
        }
        Ok(())
    }

    async fn confirm(&self, sandbox: Arc<Sandbox>) -> Result<()> {
        if sandbox.record().moves.is_none() {
            // It is from before the server joined a cluster.
            despite_its_name(&sandbox.id, sandbox.claim(None).await)?;
            sandbox.note_claimed().await?;
        }
        self.keep_or_disown(sandbox).await
    }

    /// Writes its record to its claim. If that is another node's, its files here are put by.
    pub(super) async fn keep_or_disown(&self, sandbox: Arc<Sandbox>) -> Result<()> {
        // One that is being deleted or handed over has lost its claim on purpose.
        if sandbox.save_record().await?
            || sandbox.presence() == Some(Presence::Leaving)
            || !sandbox.begin_delete()
        {
            return Ok(());
        }
        sandbox.disown().await?;
        // Its name is another node's to hold now.
        self.registry.remove(&sandbox);
        let Err(error) = rescue(&sandbox, &self.services.stopping).await else {
            sandbox.log_failure(sandbox.destroy().await);
            return Ok(());
        };
        sandbox.shut_down().await;
        self.with_services(move |services| {
            let data_dir = &services.settings.data_dir;
            let aside = data_dir.join(format!("unrescued-{}-{}", sandbox.id, now_ms()));
            std::fs::rename(data_dir.join(sandbox.folder()), &aside)?;
            tracing::error!(%error, folder = %aside.display(), "cannot take a snapshot of old files");
            services.state.forget(&sandbox.id)?;
            services.cluster().map(|cluster| cluster.forget(&sandbox.id))
        })
        .await
    }
}

/// Where two had one name before their servers joined, the second is still found by its id.
fn despite_its_name(id: &str, staked: Result<()>) -> Result<()> {
    match staked {
        Err(error @ Error { code: ErrorCode::AlreadyExists, .. }) => {
            tracing::warn!(id, %error, "its name is another's in the cluster");
            Ok(())
        }
        staked => staked,
    }
}

/// Keeps what the sandbox had here, which its new node never saw.
async fn rescue(sandbox: &Sandbox, cancel: &Cancel) -> Result<()> {
    let mut request = TakeSnapshot::default();
    (request.name, request.retention) =
        (Some(format!("rescued-{}", sandbox.id)), Some(RESCUE_SECONDS));
    if sandbox.has_files() {
        let snapshot =
            sandbox.history.take_snapshot(request, Occasion::Rescue, cancel).await?.info.id;
        tracing::warn!(sandbox = sandbox.id, snapshot, "another node has it; kept its old files");
    }
    sandbox.mounts.flush_all(false, cancel).await
}
