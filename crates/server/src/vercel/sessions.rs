//! Sessions: the runs of a sandbox, how they end and how the next begins.

use std::sync::Arc;

use axum::Json;
use sandbank_api::{Error, ErrorCode, RestoreSnapshot, Result, Run, SandboxState, is_sandbox_id};
use sandbank_engine::{Cancel, Sandbox, Turn};
use serde::Deserialize;
use serde_json::{Value, json};

use super::door::{Door, name_of};
use super::extract::{Document, Last, Query, Running};
use super::failure::{Failure, Outcome, Reply};
use super::note::{Setup, Vercel};
use super::paging::Listing;
use super::policy::{AskedPolicy, Policy};
use super::settings::check_duration;
use super::{PATIENCE, drives, files, snapshots};

#[derive(Clone)]
pub struct Session {
    pub id: String,
    pub sandbox: Arc<Sandbox>,
    found: Run,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extension {
    duration: u64,
}

pub fn session_id(sandbox: &Sandbox, run: Run) -> String {
    format!("sbx_{}_{}", sandbox.id, run.number)
}

pub fn latest_run(sandbox: &Sandbox) -> Run {
    sandbox.runs().pop().unwrap_or_default()
}

impl Session {
    /// `SandboxGone` means that it may have been a session once.
    pub fn find(door: &Door, id: &str) -> Result<Self> {
        let missing = |code| Error::new(code, format!("there is no session {id:?}"));
        let parts = id.strip_prefix("sbx_").and_then(|rest| rest.split_once('_'));
        let (sandbox, _) = parts
            .filter(|(sandbox, _)| is_sandbox_id(sandbox))
            .ok_or_else(|| missing(ErrorCode::NotFound))?;
        let sandbox = door.sandbox(None, sandbox).map_err(|_| missing(ErrorCode::SandboxGone))?;
        let found = sandbox.runs().into_iter().rfind(|run| session_id(&sandbox, *run) == id);
        Ok(Self { id: id.into(), sandbox, found: found.ok_or(missing(ErrorCode::SandboxGone))? })
    }

    /// As it is now.
    pub fn run(&self) -> Run {
        let mut runs = self.sandbox.runs().into_iter();
        runs.rfind(|run| run.number == self.found.number).unwrap_or(self.found)
    }

    pub fn require_running(&self) -> Result<()> {
        if self.run().stopped_at_ms.is_none() && self.sandbox.info().state == SandboxState::Running
        {
            return Ok(());
        }
        Err(Error::new(ErrorCode::NotRunning, format!("the session {} has stopped", self.id)))
    }

    pub fn shape(&self, door: &Door) -> Value {
        door.session_shape(&self.sandbox, self.run())
    }
}

pub async fn get(door: Door, session: Session) -> Reply {
    let routes = door.routes(&session.sandbox).await?;
    Ok(Json(json!({ "session": session.shape(&door), "routes": routes })))
}

pub async fn list(door: Door, Query(listing): Query<Listing>) -> Reply {
    let mut sessions = Vec::new();
    for sandbox in door.sandboxes(listing.project.as_deref()) {
        if listing.admits(name_of(&sandbox)) {
            sessions.extend(sandbox.runs().iter().map(|run| door.session_shape(&sandbox, *run)));
        }
    }
    Ok(listing.page("sessions", sessions, &["requestedAt"])?)
}

pub async fn stop(door: Door, Last(id): Last) -> Reply {
    let session = match Session::find(&door, &id) {
        Err(error) if error.code == ErrorCode::SandboxGone => {
            return Ok(Json(json!({ "session": { "id": id, "status": "stopped" } })));
        }
        found => found?,
    };
    let Session { sandbox, .. } = session.clone();
    let stopping = session.clone();
    let stopped = door.change(|door, cancel| async move {
        let turn = sandbox.turn().await;
        if stopping.run().stopped_at_ms.is_none() {
            turn.enter(SandboxState::Stopped, &cancel).await?;
        }
        Ok(snapshots::save_stopped(&door, &sandbox, &cancel).await?)
    });
    tokio::pin!(stopped);
    match tokio::time::timeout(PATIENCE, &mut stopped).await {
        Ok(outcome) => outcome?,
        // Only the snapshot is still under way.
        Err(_) if session.run().stopped_at_ms.is_some() => {}
        Err(_) => stopped.await?,
    }
    let sandbox = door.sandbox_shape(&session.sandbox);
    Ok(Json(json!({ "session": session.shape(&door), "sandbox": sandbox })))
}

pub async fn extend_timeout(
    door: Door,
    Running(session): Running,
    Document(Extension { duration }): Document<Extension>,
) -> Reply {
    check_duration("duration", duration, 1000)?;
    door.change(|door, _| async move {
        let sandbox = &session.sandbox;
        let _turn = sandbox.turn().await;
        session.require_running()?;
        let total = Vercel::of(sandbox).session_timeout_ms + duration;
        check_duration("the extended timeout", total, 1)?;
        sandbox.move_deadline(|deadline| deadline + duration).await?;
        Vercel::change(sandbox, |note| note.session_timeout_ms = total).await?;
        Ok(json!({ "session": session.shape(&door) }))
    })
    .await
    .map(Json)
}

pub async fn set_policy(
    door: Door,
    Running(session): Running,
    Document(policy): Document<AskedPolicy>,
) -> Reply {
    let (policy, header_rules) = policy.check()?;
    door.change(|door, _| async move {
        let _turn = session.sandbox.turn().await;
        session.require_running()?;
        enforce(&session.sandbox, Some(policy)).await?;
        session.sandbox.set_session_header_rules(Some(header_rules)).await?;
        Ok(json!({ "session": session.shape(&door) }))
    })
    .await
    .map(Json)
}

/// Makes `policy` that of the latest session.
pub async fn enforce(sandbox: &Arc<Sandbox>, policy: Option<Policy>) -> Result<()> {
    if Vercel::of(sandbox).session_policy == policy {
        return Ok(());
    }
    sandbox.set_network(policy.as_ref().map(Policy::rules).unwrap_or_default()).await?;
    Vercel::change(sandbox, |note| note.session_policy = policy).await
}

/// Starts a session unless one runs, and says whether it did.
pub async fn resume(door: &Door, sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Outcome<bool> {
    let turn = sandbox.turn().await;
    require_set_up(sandbox)?;
    let state = sandbox.info().state;
    match state {
        SandboxState::Stopped => begin(door, &turn, cancel).await?,
        SandboxState::Paused => turn.enter(SandboxState::Running, cancel).await?,
        SandboxState::Running => {}
    }
    Ok(state != SandboxState::Running)
}

fn require_set_up(sandbox: &Sandbox) -> Outcome<()> {
    match Vercel::of(sandbox).setup {
        Setup::Done => Ok(()),
        Setup::UnderWay => Err(cannot_resume("its creation was interrupted")),
        Setup::Failed(cause) => Err(cannot_resume(&cause)),
    }
}

/// Starts the next session of a stopped sandbox.
pub async fn begin(door: &Door, turn: &Turn, cancel: &Cancel) -> Outcome<()> {
    let sandbox = &turn.sandbox;
    require_set_up(sandbox)?;
    snapshots::try_to_save_stopped(door, sandbox, cancel).await;
    rewind(sandbox, cancel).await?;
    let note = Vercel::of(sandbox);
    enforce(sandbox, note.config.policy.clone()).await?;
    sandbox.set_session_header_rules(None).await?;
    Vercel::change(sandbox, Vercel::begin_session).await?;
    drives::resume_with_mounts(door, turn, &note, cancel).await?;
    Ok(files::make_working_folder(sandbox, cancel).await?)
}

/// Gives a stopped sandbox the files that its next session is to have.
async fn rewind(sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Outcome<()> {
    let note = Vercel::of(sandbox);
    let keeps_files = note.config.persistent || note.saved_run == Some(latest_run(sandbox).number);
    if keeps_files && note.chosen_snapshot.is_none() {
        return Ok(());
    }
    let Some(snapshot) = note.current_snapshot() else {
        return Err(cannot_resume("it is not persistent, and has no snapshot"));
    };
    let mut request = RestoreSnapshot::default();
    request.snapshot.clone_from(snapshot);
    sandbox.history.restore(request, cancel).await.map_err(|error| match error.code {
        ErrorCode::NotFound => cannot_resume(&error.message),
        _ => error.into(),
    })?;
    let restored = |note: &mut Vercel| {
        (note.latest_snapshot, note.chosen_snapshot) = (Some(snapshot.clone()), None);
    };
    Ok(Vercel::change(sandbox, restored).await?)
}

/// On this, `get_or_create` deletes the sandbox and makes a new one.
fn cannot_resume(cause: &str) -> Failure {
    let error = Error::new(ErrorCode::NotFound, format!("cannot resume the sandbox: {cause}"));
    Failure::new(410, "snapshot_not_found", error)
}
