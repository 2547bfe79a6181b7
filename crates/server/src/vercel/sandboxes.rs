//! Finding, changing and deleting sandboxes.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use sandbank_api::{Error, ErrorCode, ExposePort, Result, UpdateSandbox};
use sandbank_engine::Sandbox;
use serde::Deserialize;

use super::door::{Door, name_of};
use super::extract::{Document, InProject, Last, Query};
use super::failure::{Failure, Outcome, Reply};
use super::note::Vercel;
use super::paging::Listing;
use super::settings::{Settings, seconds};
use super::{drives, sessions, snapshots};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Lookup {
    project_id: Option<String>,
    resume: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Deletion {
    project_id: Option<String>,
    delete_orphan_snapshots: bool,
}

pub async fn get(door: Door, Last(name): Last, Query(lookup): Query<Lookup>) -> Reply {
    let sandbox = door.find(lookup.project_id.as_deref(), &name).await?;
    let found = Arc::clone(&sandbox);
    let resumed = if lookup.resume {
        door.change(|door, cancel| async move { sessions::resume(&door, &found, &cancel).await })
            .await?
    } else {
        snapshots::catch_up(&door, found).await.map(|()| false)?
    };
    let mut envelope = door.envelope(&sandbox).await?;
    envelope["resumed"] = resumed.into();
    Ok(envelope)
}

pub async fn list(door: Door, Query(listing): Query<Listing>) -> Reply {
    let sandboxes = (door.sandboxes(listing.project.as_deref()).iter())
        .filter(|sandbox| listing.admits(name_of(sandbox)))
        .map(|sandbox| door.sandbox_shape(sandbox))
        .collect();
    let sorts = ["createdAt", "name", "statusUpdatedAt", "currentSnapshotId"];
    Ok(listing.page("sandboxes", sandboxes, &sorts)?)
}

pub async fn update(
    door: Door,
    Last(name): Last,
    Query(InProject { project_id }): Query<InProject>,
    Document(settings): Document<Settings>,
) -> Reply {
    settings.allow_only(&["currentSnapshotId"])?;
    let sandbox = door.find(project_id.as_deref(), &name).await?;
    let found = Arc::clone(&sandbox);
    door.change(|door, _| async move { apply(&door, &found, settings).await }).await?;
    let mut envelope = door.envelope(&sandbox).await?;
    // With one, the SDK would take on a session that its caller has not asked for.
    envelope.as_object_mut().map(|fields| fields.remove("session"));
    Ok(envelope)
}

async fn apply(door: &Door, sandbox: &Arc<Sandbox>, mut settings: Settings) -> Outcome<()> {
    let _turn = sandbox.turn().await;
    let before = Vercel::of(sandbox);
    let config = settings.laid_over(before.config.clone())?;
    if let Some(mounts) = &settings.mounts {
        drives::volumes_for(door, &before.project, mounts)?;
    }
    let mut chosen = None;
    if let Some(id) = &settings.current_snapshot_id {
        let missing = Failure::recoded(ErrorCode::NotFound, 400, "snapshot_not_found");
        chosen = Some(door.snapshot(id).await.map_err(missing)?.id);
    }
    // The engine may still refuse these two, so they come first.
    if let Some(header_rules) = settings.header_rules {
        sessions::enforce(sandbox, config.policy.clone()).await?;
        sandbox.set_header_rules(header_rules).await?;
    }
    let mut request = UpdateSandbox::default();
    if let Some(env) = settings.env {
        request.env.extend(before.config.env_names.into_iter().map(|name| (name, None)));
        request.env.extend(env.into_iter().map(|(name, value)| (name, Some(value))));
    }
    if let Some(resources) = settings.resources {
        request.limits = resources.laid_over(Default::default());
    }
    (request.metadata, request.lifetime) = (settings.tags, Some(config.lifetime()));
    sandbox.change_settings(request).await?;

    sandbox.set_run_timeout(Some(seconds(config.timeout_ms))).await?;
    publish(sandbox, &before.config.ports, &config.ports).await?;
    let changed = Vercel::change(sandbox, |note| {
        note.config = config;
        note.mounts = settings.mounts.unwrap_or(before.mounts);
        note.chosen_snapshot = chosen.or(before.chosen_snapshot);
    });
    Ok(changed.await?)
}

/// Makes the ports of `now` public, and the rest of those `before` private again.
pub async fn publish(sandbox: &Sandbox, before: &BTreeSet<u16>, now: &BTreeSet<u16>) -> Result<()> {
    for port in before.symmetric_difference(now) {
        let mut request = ExposePort::default();
        request.public = Some(now.contains(port));
        sandbox.expose_port(*port, request).await?;
    }
    Ok(())
}

pub async fn delete(door: Door, Last(name): Last, Query(deletion): Query<Deletion>) -> Reply {
    let sandbox = door.find(deletion.project_id.as_deref(), &name).await?;
    let Json(mut envelope) = door.envelope(&sandbox).await?;
    door.change(|door, cancel| async move {
        let deleted = door.engine.delete(&sandbox.id, &cancel).await;
        deleted.map_err(Failure::recoded(ErrorCode::SandboxGone, 404, "not_found"))?;
        if deletion.delete_orphan_snapshots {
            let gone = |error: Error| error.after_changing("the sandbox is deleted");
            snapshots::remove_unused(&door, &sandbox, 0).await.map_err(gone)?;
        }
        Ok(())
    })
    .await?;
    for part in ["sandbox", "session"] {
        envelope[part]["status"] = "stopped".into();
    }
    Ok(Json(envelope))
}
