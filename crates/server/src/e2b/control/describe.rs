//! A sandbox in E2B's shapes.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use sandbank_api::{Metrics, OnTimeout, SandboxState};
use sandbank_engine::{Engine, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Domain, Named, Query};
use super::reference::is_snapshot_id;
use super::time;
use crate::e2b::failure::{Failure, Outcome};
use crate::e2b::note::Remembered;
use crate::e2b::volumes::mounts;
use crate::e2b::{ACCESS_TOKEN, ENVD_VERSION};

pub const MIB: u64 = 1024 * 1024;
/// E2B's name for a machine, which the SDKs demand and do not use.
const CLIENT_ID: &str = "sandbank";
/// E2B always has an end. For a sandbox with no timeout, it is this long after the start.
const NEVER_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

/// Adds the fields of `more` that are not null.
pub fn with(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
    }
    object
}

pub fn size_fields(engine: &Engine, limits: sandbank_api::Limits) -> Value {
    let capacity = engine.capacity(limits);
    json!({
        "cpuCount": capacity.cpus.ceil() as u64,
        "memoryMB": capacity.memory / MIB,
        "diskSizeMB": capacity.disk / MIB,
        "envdVersion": ENVD_VERSION,
    })
}

fn identity(engine: &Engine, sandbox: &Sandbox, note: &Remembered) -> Value {
    let fields = json!({
        "sandboxID": sandbox.id,
        "templateID": note.template,
        "alias": (!is_snapshot_id(&note.template)).then_some(&note.template),
        "clientID": CLIENT_ID,
    });
    with(size_fields(engine, sandbox.info().limits), fields)
}

/// What a client needs to use the sandbox.
pub fn connection(engine: &Engine, sandbox: &Sandbox, domain: &str) -> Value {
    let note = Remembered::of(sandbox);
    let fields = json!({
        "domain": domain,
        "envdAccessToken": sandbox.token(ACCESS_TOKEN),
        "trafficAccessToken": note.traffic_token(sandbox),
    });
    with(identity(engine, sandbox, &note), fields)
}

/// Its entry in a listing.
pub fn summary(engine: &Engine, sandbox: &Sandbox, note: &Remembered) -> Value {
    let (info, started_at_ms) = (sandbox.info(), sandbox.started_at_ms());
    let (state, end_ms, expires_at_ms) = match info.state {
        SandboxState::Running => {
            ("running", info.expires_at_ms.unwrap_or(started_at_ms + NEVER_MS), None)
        }
        _ => ("paused", info.state_since_ms, info.expires_at_ms),
    };
    let fields = json!({
        "state": state,
        "startedAt": time(started_at_ms),
        "endAt": time(end_ms),
        "metadata": info.metadata,
        "volumeMounts": mounts::describe(&info),
        "pausedRetentionSeconds": info.lifetime.retention.map(|seconds| seconds.ceil() as u64),
        "expiresAt": expires_at_ms.map(time),
    });
    with(fields, identity(engine, sandbox, note))
}

pub async fn get(
    State(engine): State<Arc<Engine>>,
    Named(sandbox): Named,
    Domain(domain): Domain,
) -> Json<Value> {
    let (info, note) = (sandbox.info(), Remembered::of(&sandbox));
    let network = json!({
        "allowOut": note.allow_out,
        "denyOut": note.deny_out,
        "rules": note.rules,
        "maskRequestHost": note.mask_request_host,
        "httpsPorts": (!note.https_ports.is_empty()).then_some(&note.https_ports),
    });
    let on_timeout = if info.lifetime.on_timeout == OnTimeout::Delete { "kill" } else { "pause" };
    let pause_mode = match info.state {
        SandboxState::Running => None,
        SandboxState::Paused => Some("full"),
        SandboxState::Stopped => Some("filesystem"),
    };
    let details = json!({
        "domain": domain,
        "envdAccessToken": sandbox.token(ACCESS_TOKEN),
        "allowInternetAccess": note.allow_internet_access,
        "network": with(json!({ "allowPublicTraffic": note.is_public() }), network),
        "lifecycle": { "onTimeout": on_timeout, "autoResume": info.lifetime.auto_resume },
        "pauseMode": pause_mode,
    });
    Json(with(summary(&engine, &sandbox, &note), details))
}

/// In seconds since the Unix epoch, both included.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Period {
    start: Option<u64>,
    end: Option<u64>,
}

pub async fn metrics(
    Named(sandbox): Named,
    Query(period): Query<Period>,
) -> Outcome<Json<Vec<Value>>> {
    let period = period.start.unwrap_or(0)..=period.end.unwrap_or(u64::MAX);
    if period.is_empty() {
        return Err(Failure::invalid("start time cannot be after end time"));
    }
    let samples = sandbox.metrics().await?.into_iter();
    Ok(Json(samples.filter(|sample| period.contains(&(sample.at_ms / 1000))).map(metric).collect()))
}

pub fn metric(sample: Metrics) -> Value {
    json!({
        "timestamp": time(sample.at_ms),
        "timestampUnix": sample.at_ms / 1000,
        "cpuCount": sample.cpus_total.ceil() as u64,
        "cpuUsedPct": (sample.cpus_used / sample.cpus_total * 10_000.0).round().min(10_000.0) / 100.0,
        "memUsed": sample.memory_used,
        "memCache": sample.memory_cached,
        "memTotal": sample.memory_total,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    })
}
