//! Drives, which are volumes. As on Vercel, one session at a time may write to each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use sandbank_api::limits::MAX_VOLUME_BYTES;
use sandbank_api::{CreateVolume, Error, ErrorCode, Result, SandboxState, VolumeInfo, VolumeMount};
use sandbank_engine::{Cancel, Sandbox, Turn};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OwnedMutexGuard;

use super::door::{Door, PROJECT, REGION, name_of};
use super::extract::{Document, InProject, Last, Query};
use super::failure::{Failure, Outcome, Reply};
use super::note::{DEFAULT_REGION, Vercel};
use super::paging::Listing;
use super::sessions::{latest_run, session_id};

/// In a fork's metadata: the id of the first drive in its line.
const ROOT: &str = "vercel.root";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveMount {
    drive: String,
    #[serde(default)]
    mode: Mode,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    #[default]
    ReadWrite,
    Snapshot,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Asked {
    project_id: String,
    max_size_bytes: Option<u64>,
    region: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    name: String,
}

fn region_of(volume: &VolumeInfo) -> &str {
    volume.metadata.get(REGION).map_or(DEFAULT_REGION, String::as_str)
}

fn size_of(volume: &VolumeInfo) -> u64 {
    volume.size_limit.unwrap_or(MAX_VOLUME_BYTES)
}

/// The sandbox whose session may write to it.
fn writer_of(door: &Door, volume: &VolumeInfo) -> Option<Arc<Sandbox>> {
    let writes = |mount: &VolumeMount| mount.volume == volume.name && !mount.read_only;
    volume.sandboxes.iter().filter_map(|id| door.sandbox(None, id).ok()).find(|sandbox| {
        let info = sandbox.info();
        info.state != SandboxState::Stopped && info.volumes.iter().any(writes)
    })
}

fn shape(door: &Door, project: Option<&str>, volume: &VolumeInfo) -> Value {
    let writer = writer_of(door, volume);
    json!({
        "id": volume.id,
        "name": volume.name,
        "projectId": volume.metadata.get(PROJECT).map(String::as_str).or(project).unwrap_or_default(),
        "region": region_of(volume),
        "maxSizeBytes": size_of(volume),
        "parentDriveId": volume.copy_of,
        "rootDriveId": volume.metadata.get(ROOT),
        "currentSandboxName": writer.as_deref().map(name_of),
        "currentSessionId": writer.as_deref().map(|one| session_id(one, latest_run(one))),
        "createdAt": volume.created_at_ms,
        "updatedAt": volume.created_at_ms,
    })
}

fn reply(door: &Door, project: Option<&str>, volume: &VolumeInfo) -> Json<Value> {
    Json(json!({ "drive": shape(door, project, volume) }))
}

pub async fn get(door: Door, Last(name): Last, Query(query): Query<InProject>) -> Reply {
    let project = query.project_id.as_deref();
    Ok(reply(&door, project, &door.volume(project, &name)?))
}

pub async fn list(door: Door, Query(listing): Query<Listing>) -> Reply {
    let project = listing.project.as_deref();
    let drives = (door.volumes(project).iter().filter(|volume| listing.admits(&volume.name)))
        .map(|volume| shape(&door, project, volume))
        .collect();
    Ok(listing.page("drives", drives, &["createdAt", "updatedAt", "name"])?)
}

async fn make(door: &Door, request: CreateVolume) -> Outcome<VolumeInfo> {
    door.change(
        |door, cancel| async move { Ok(door.engine.create_volume(request, &cancel).await?) },
    )
    .await
}

pub async fn get_or_create(
    door: Door,
    Last(name): Last,
    Document(asked): Document<Asked>,
) -> Outcome<(StatusCode, Json<Value>)> {
    let (mut request, project) = (CreateVolume::default(), Some(&*asked.project_id));
    (request.name, request.size_limit) = (name.clone(), asked.max_size_bytes);
    request.metadata.insert(PROJECT.into(), asked.project_id.clone());
    request.metadata.extend(asked.region.clone().map(|region| (REGION.into(), region)));
    let volume = match make(&door, request).await {
        Ok(volume) => return Ok((StatusCode::CREATED, reply(&door, project, &volume))),
        Err(taken) if taken.error.code == ErrorCode::AlreadyExists => {
            door.volume(project, &name).map_err(|_| taken)?
        }
        Err(failure) => return Err(failure),
    };
    let field = if asked.max_size_bytes.is_some_and(|size| size != size_of(&volume)) {
        "maxSizeBytes"
    } else if asked.region.as_ref().is_some_and(|region| region != region_of(&volume)) {
        "region"
    } else {
        return Ok((StatusCode::OK, reply(&door, project, &volume)));
    };
    let message = format!("the drive {name:?} exists, with another {field}");
    Err(Error::new(ErrorCode::AlreadyExists, message).into())
}

pub async fn fork(
    door: Door,
    Last(name): Last,
    Query(query): Query<InProject>,
    Document(fork): Document<Fork>,
) -> Reply {
    let project = query.project_id.as_deref();
    let (original, mut request) = (door.volume(project, &name)?, CreateVolume::default());
    (request.name, request.metadata) = (fork.name, original.metadata);
    request.metadata.entry(ROOT.into()).or_insert_with(|| original.id.clone());
    request.copy_of = Some(original.id);
    Ok(reply(&door, project, &make(&door, request).await?))
}

pub async fn delete(door: Door, Last(name): Last, Query(query): Query<InProject>) -> Reply {
    let project = query.project_id.as_deref();
    let volume = door.volume(project, &name)?;
    let id = volume.id.clone();
    door.change(|door, cancel| async move {
        let deleted = door.engine.delete_volume(&id, &cancel).await;
        deleted.map_err(Failure::recoded(ErrorCode::Busy, 409, "drive_attached"))
    })
    .await?;
    Ok(reply(&door, project, &volume))
}

pub fn volumes_for(
    door: &Door,
    project: &str,
    mounts: &BTreeMap<String, DriveMount>,
) -> Result<Vec<VolumeMount>> {
    let translate = |(path, mount): (&String, &DriveMount)| {
        let (volume, frozen) =
            (door.volume(Some(project), &mount.drive)?, mount.mode == Mode::Snapshot);
        Ok(VolumeMount {
            volume: volume.name,
            path: path.as_str().into(),
            read_only: frozen,
            frozen,
        })
    };
    mounts.iter().map(translate).collect()
}

/// The volumes of a session that is about to start. Keep the locks until it has.
pub async fn claim(
    door: &Door,
    note: &Vercel,
) -> Outcome<(Vec<VolumeMount>, Vec<OwnedMutexGuard<()>>)> {
    let volumes = volumes_for(door, &note.project, &note.mounts)?;
    let written = volumes.iter().filter(|mount| !mount.read_only).map(|mount| &mount.volume);
    let mut locks = Vec::new();
    // In one order, so that two sessions cannot wait for each other.
    for name in written.collect::<BTreeSet<_>>() {
        locks.push(door.engine.reserve_volume(name).await?);
        if let Some(writer) = writer_of(door, &door.volume(None, name)?) {
            let writer = name_of(&writer);
            let message = format!("the drive {name:?} is mounted for writing in {writer:?}");
            return Err(Failure::new(409, "drive_attached", Error::new(ErrorCode::Busy, message)));
        }
    }
    Ok((volumes, locks))
}

pub async fn resume_with_mounts(
    door: &Door,
    turn: &Turn,
    note: &Vercel,
    cancel: &Cancel,
) -> Outcome<()> {
    // A 404 would say that the sandbox itself is missing.
    let (volumes, _locks) =
        claim(door, note).await.map_err(|failure| match failure.error.code {
            ErrorCode::NotFound => Failure::new(400, "drive_not_found", *failure.error),
            _ => failure,
        })?;
    if !(volumes.is_empty() && turn.sandbox.info().volumes.is_empty()) {
        turn.sandbox.set_volumes(volumes).await?;
    }
    Ok(turn.enter(SandboxState::Running, cancel).await?)
}
