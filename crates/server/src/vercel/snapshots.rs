//! Snapshots. As on Vercel, each is of a session that has stopped.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use sandbank_api::{Error, ErrorCode, Result, SandboxState, SnapshotInfo, TakeSnapshot, now_ms};
use sandbank_engine::{Cancel, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use super::door::{Door, PROJECT, REGION, is_in, name_of};
use super::extract::{Document, Last, Query, Running};
use super::failure::{Outcome, Reply};
use super::note::{DEFAULT_REGION, Setup, Vercel};
use super::paging::Listing;
use super::sessions::{latest_run, session_id};
use super::settings::{check_duration, seconds};

/// In a snapshot's metadata.
const SANDBOX: &str = "vercel.sandbox";
const SESSION: &str = "vercel.session";
const METHOD: &str = "vercel.method";

const AUTOMATIC: &str = "automatic";
const AUTOMATIC_EXPIRATION_MS: u64 = 30 * 24 * 3600 * 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Asked {
    /// In milliseconds. Zero means never.
    expiration: Option<u64>,
}

fn shape(info: &SnapshotInfo) -> Value {
    let noted = |key, default| info.metadata.get(key).map_or(default, String::as_str);
    json!({
        "id": info.id,
        "sourceSessionId": noted(SESSION, ""),
        "region": noted(REGION, DEFAULT_REGION),
        "creationMethod": noted(METHOD, "manual"),
        "status": "created",
        "sizeBytes": info.stored_bytes,
        "parentId": info.parent,
        "createdAt": info.created_at_ms,
        "updatedAt": info.created_at_ms,
        "expiresAt": info.expires_at_ms,
    })
}

pub async fn take(
    door: Door,
    Running(session): Running,
    Document(Asked { expiration }): Document<Asked>,
) -> Outcome<(StatusCode, Json<Value>)> {
    check_duration("expiration", expiration.unwrap_or(0), 0)?;
    let taken = door.change(|door, cancel| async move {
        let sandbox = &session.sandbox;
        let turn = sandbox.turn().await;
        session.require_running()?;
        turn.enter(SandboxState::Stopped, &cancel).await?;
        let info = save(&door, sandbox, "manual", expiration, &cancel).await?;
        Ok(json!({ "snapshot": shape(&info), "session": session.shape(&door) }))
    });
    Ok((StatusCode::CREATED, Json(taken.await?)))
}

pub async fn get(door: Door, Last(id): Last) -> Reply {
    Ok(Json(json!({ "snapshot": shape(&door.snapshot(&id).await?) })))
}

pub async fn list(door: Door, Query(listing): Query<Listing>) -> Reply {
    if let Some(Ok(sandbox)) = listing.name.as_ref().map(|name| door.sandbox(None, name)) {
        catch_up(&door, sandbox).await?;
    }
    let is_wanted = |info: &&SnapshotInfo| {
        let noted = info.metadata.get(PROJECT).zip(info.metadata.get(SANDBOX));
        noted.is_some_and(|(own, name)| {
            is_in(listing.project.as_deref(), own) && listing.admits(name)
        })
    };
    let snapshots = door.snapshots().await?.iter().filter(is_wanted).map(shape).collect();
    Ok(listing.page("snapshots", snapshots, &["createdAt"])?)
}

/// Programs delete snapshots that went with their sandbox, so one that is missing is no error.
pub async fn delete(door: Door, Last(id): Last) -> Reply {
    door.change(|door, _| async move {
        let info = match door.snapshot(&id).await {
            Err(error) if error.code == ErrorCode::NotFound => {
                SnapshotInfo { id, ..SnapshotInfo::default() }
            }
            found => found?,
        };
        remove(&door, &info).await?;
        let mut snapshot = shape(&info);
        (snapshot["status"], snapshot["updatedAt"]) = ("deleted".into(), now_ms().into());
        Ok(json!({ "snapshot": snapshot }))
    })
    .await
    .map(Json)
}

async fn remove(door: &Door, info: &SnapshotInfo) -> Result<()> {
    match door.engine.delete_snapshot(info.id.clone()).await {
        Err(error) if error.code == ErrorCode::NotFound => Ok(()),
        removed => removed,
    }
}

fn is_unsaved(sandbox: &Sandbox) -> bool {
    let (note, run) = (Vercel::of(sandbox), latest_run(sandbox));
    let has_ended = note.setup == Setup::Done && run.stopped_at_ms.is_some();
    has_ended && note.config.persistent && note.saved_run != Some(run.number)
}

/// Takes the snapshot that follows a persistent sandbox's stop, unless it has been taken. The
/// caller has the sandbox's turn.
pub async fn save_stopped(door: &Door, sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
    if is_unsaved(sandbox) {
        save(door, sandbox, AUTOMATIC, None, cancel).await?;
    }
    Ok(())
}

/// For a call that does not need the snapshot, since the files are still in the sandbox.
pub async fn try_to_save_stopped(door: &Door, sandbox: &Arc<Sandbox>, cancel: &Cancel) {
    if let Err(error) = save_stopped(door, sandbox, cancel).await {
        tracing::warn!(sandbox = sandbox.id, %error, "cannot take a stopped sandbox's snapshot");
    }
}

/// Waits for the snapshot that follows a stop, and takes it if it failed or a restart came first.
pub async fn catch_up(door: &Door, sandbox: Arc<Sandbox>) -> Outcome<()> {
    if !is_unsaved(&sandbox) {
        return Ok(());
    }
    door.change(|door, cancel| async move {
        let _turn = sandbox.turn().await;
        try_to_save_stopped(&door, &sandbox, &cancel).await;
        Ok(())
    })
    .await
}

async fn save(
    door: &Door,
    sandbox: &Arc<Sandbox>,
    method: &str,
    expiration: Option<u64>,
    cancel: &Cancel,
) -> Result<SnapshotInfo> {
    let (Vercel { project, config, .. }, run) = (Vercel::of(sandbox), latest_run(sandbox));
    let expiration = expiration
        .or(config.keep_last.and_then(|keep| keep.expiration))
        .or(config.snapshot_expiration_ms)
        .or((method == AUTOMATIC).then_some(AUTOMATIC_EXPIRATION_MS));
    let mut request = TakeSnapshot::default();
    request.retention = expiration.filter(|length| *length > 0).map(seconds);
    let metadata = [
        (PROJECT, project),
        (SANDBOX, name_of(sandbox).into()),
        (SESSION, session_id(sandbox, run)),
        (REGION, config.region),
        (METHOD, method.into()),
    ];
    request.metadata = metadata.map(|(key, value)| (key.to_owned(), value)).into();
    let stopped =
        |error: Error| error.after_changing("the session is stopped, with its files kept");
    let info = sandbox.snapshot(request, cancel).await.map_err(stopped)?;
    let saved = |note: &mut Vercel| {
        (note.latest_snapshot, note.saved_run) = (Some(info.id.clone()), Some(run.number));
        note.chosen_snapshot.take_if(|_| method != AUTOMATIC);
    };
    Vercel::change(sandbox, saved).await?;
    if let Some(keep) = config.keep_last.filter(|keep| keep.delete_evicted != Some(false)) {
        let taken = |error: Error| error.after_changing(format_args!("{} was taken", info.id));
        remove_unused(door, sandbox, keep.count).await.map_err(taken)?;
    }
    Ok(info)
}

/// Deletes those of a sandbox's snapshots that no sandbox uses, but for the `keep` newest.
pub async fn remove_unused(door: &Door, sandbox: &Sandbox, keep: usize) -> Result<()> {
    let mut own = door.snapshots().await?;
    own.retain(|info| {
        info.sandbox.as_ref() == Some(&sandbox.id) && info.metadata.contains_key(SESSION)
    });
    own.truncate(own.len().saturating_sub(keep));
    let used_by = |one: Arc<Sandbox>| {
        [one.info().snapshot, Vercel::of(&one).current_snapshot().cloned()].into_iter().flatten()
    };
    let used: HashSet<_> = door.sandboxes(None).into_iter().flat_map(used_by).collect();
    for info in own.iter().filter(|info| !used.contains(&info.id)) {
        remove(door, info).await?;
    }
    Ok(())
}
