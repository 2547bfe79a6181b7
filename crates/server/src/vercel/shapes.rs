//! Sandboxes and sessions, as the SDK reads them.

use axum::Json;
use sandbank_api::{Limits, Result, Run, SandboxState};
use sandbank_engine::Sandbox;
use serde_json::{Value, json};

use super::door::{Door, name_of};
use super::files::working_folder;
use super::note::{Setup, Vercel};
use super::sessions::{latest_run, session_id};
use super::settings::MEBIBYTE;

fn resources(limits: Limits) -> (Option<u64>, Option<u64>) {
    (limits.cpus.map(|cpus| cpus.ceil() as u64), limits.memory.map(|bytes| bytes / MEBIBYTE))
}

impl Door {
    fn status(&self, sandbox: &Sandbox, note: &Vercel, state: SandboxState) -> &'static str {
        match (&note.setup, state) {
            (Setup::Done, SandboxState::Running) => "running",
            (Setup::Done, _) => "stopped",
            // Otherwise the server was stopped in the middle of it.
            (Setup::UnderWay, _) if sandbox.is_setting_up() => "pending",
            _ => "failed",
        }
    }

    pub fn sandbox_shape(&self, sandbox: &Sandbox) -> Value {
        let (info, note) = (sandbox.info(), Vercel::of(sandbox));
        let (config, (vcpus, memory)) = (&note.config, resources(info.limits));
        let keep_last = config.keep_last.map(|keep| {
            let delete = keep.delete_evicted.unwrap_or(true);
            json!({ "count": keep.count, "expiration": keep.expiration, "deleteEvicted": delete })
        });
        json!({
            "name": name_of(sandbox),
            "projectId": note.project,
            "currentSessionId": session_id(sandbox, latest_run(sandbox)),
            "currentSnapshotId": note.current_snapshot(),
            "status": self.status(sandbox, &note, info.state),
            "cwd": working_folder(sandbox),
            "image": info.image,
            "persistent": config.persistent,
            "timeout": config.timeout_ms,
            "vcpus": vcpus,
            "memory": memory,
            "region": config.region,
            "failoverRegions": config.failover_regions,
            "networkPolicy": config.policy,
            "snapshotExpiration": config.snapshot_expiration_ms,
            "keepLastSnapshots": keep_last,
            "tags": info.metadata,
            "mounts": note.mounts,
            "createdAt": info.created_at_ms,
            "updatedAt": note.updated_at_ms.max(info.state_since_ms),
            "statusUpdatedAt": info.state_since_ms,
        })
    }

    pub fn session_shape(&self, sandbox: &Sandbox, run: Run) -> Value {
        let (info, note) = (sandbox.info(), Vercel::of(sandbox));
        let state = run.stopped_at_ms.map_or(info.state, |_| SandboxState::Stopped);
        let (vcpus, memory) = resources(info.limits);
        json!({
            "id": session_id(sandbox, run),
            "sourceSandboxName": name_of(sandbox),
            "projectId": note.project,
            "status": self.status(sandbox, &note, state),
            "cwd": working_folder(sandbox),
            "timeout": note.session_timeout_ms,
            "vcpus": vcpus,
            "memory": memory,
            "region": note.config.region,
            "networkPolicy": note.session_policy,
            "requestedAt": run.started_at_ms,
            "startedAt": run.started_at_ms,
            "stoppedAt": run.stopped_at_ms,
        })
    }

    pub async fn routes(&self, sandbox: &Sandbox) -> Result<Vec<Value>> {
        let mut routes = Vec::new();
        for port in Vercel::of(sandbox).config.ports {
            let url = self.urls.url(&sandbox.id, port).await?;
            let subdomain = format!("{port}-{}", sandbox.id);
            routes.push(json!({ "url": url, "port": port, "subdomain": subdomain }));
        }
        Ok(routes)
    }

    /// The sandbox, with its latest session and its routes.
    pub async fn envelope(&self, sandbox: &Sandbox) -> Result<Json<Value>> {
        let (routes, session) = (self.routes(sandbox).await?, latest_run(sandbox));
        // The SDK demands that the two agree, even if a resume comes in between.
        let mut shape = self.sandbox_shape(sandbox);
        shape["currentSessionId"] = session_id(sandbox, session).into();
        let session = self.session_shape(sandbox, session);
        Ok(Json(json!({ "sandbox": shape, "session": session, "routes": routes })))
    }
}
