//! Connecting, pausing, timing out and killing. E2B's one `paused` is both of our states of rest.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use sandbank_api::SandboxState::{Paused, Running, Stopped};
use sandbank_api::{ErrorCode, Limits, UpdateSandbox, now_ms};
use sandbank_engine::{Cancel, Engine, Sandbox};
use serde::Deserialize;
use serde_json::Value;

use super::describe::{MIB, connection};
use super::extract::{Body, Domain, Named};
use super::to_the_end;
use crate::e2b::failure::{Failure, Outcome};
use crate::e2b::note::Remembered;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const HOUR: i64 = 3600;
const LONGEST_TIMEOUT_HOURS: i64 = 10 * 365 * 24;
const RETENTION: std::ops::RangeInclusive<i64> = HOUR..=100 * 365 * 24 * HOUR;

type Connected = Outcome<(StatusCode, Json<Value>)>;

pub fn check_timeout(seconds: Option<i64>) -> Outcome<Duration> {
    match seconds {
        None => Ok(DEFAULT_TIMEOUT),
        Some(..=0) => Err(Failure::invalid("Timeout must be greater than 0")),
        Some(seconds) if seconds > LONGEST_TIMEOUT_HOURS * HOUR => Err(Failure::invalid(format!(
            "Timeout cannot be greater than {LONGEST_TIMEOUT_HOURS} hours"
        ))),
        Some(seconds) => Ok(Duration::from_secs(seconds.unsigned_abs())),
    }
}

pub fn check_retention(seconds: Option<i64>) -> Outcome<Option<f64>> {
    if seconds.is_some_and(|seconds| !RETENTION.contains(&seconds)) {
        let (least, most) = RETENTION.into_inner();
        return Err(Failure::invalid(format!(
            "pausedRetentionSeconds must be from {least} to {most}"
        )));
    }
    Ok(seconds.map(|seconds| seconds as f64))
}

pub fn deadline(timeout: Duration) -> u64 {
    now_ms() + timeout.as_millis() as u64
}

pub fn sizes(cpu_count: Option<u32>, memory_mb: Option<u32>) -> Limits {
    let memory = memory_mb.map(|mebibytes| u64::from(mebibytes) * MIB);
    Limits { cpus: cpu_count.map(f64::from), memory, ..Limits::default() }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    timeout: Option<i64>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

pub async fn connect(
    State(engine): State<Arc<Engine>>,
    Named(sandbox): Named,
    Domain(domain): Domain,
    Body(request): Body<Connect>,
) -> Connected {
    to_the_end(&Arc::clone(&engine), |cancel| async move {
        let has_resumed = request.apply(&sandbox, &cancel).await?;
        let status = if has_resumed { StatusCode::CREATED } else { StatusCode::OK };
        Ok((status, Json(connection(&engine, &sandbox, &domain))))
    })
    .await
}

/// The older form of [`connect`].
pub async fn resume(
    engine: State<Arc<Engine>>,
    named: Named,
    domain: Domain,
    request: Body<Connect>,
) -> Connected {
    if named.0.info().state == Running {
        return Err(Failure::conflict(format!("Sandbox {} is already running", named.0.id)));
    }
    connect(engine, named, domain, request).await
}

impl Connect {
    /// Says whether the sandbox had to be resumed.
    async fn apply(self, sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Outcome<bool> {
        let timeout = check_timeout(self.timeout)?;
        let lengthen = |present: u64| present.max(deadline(timeout));
        let mut was_due = false;
        let moved = sandbox.move_deadline(|present| {
            was_due = present <= now_ms();
            lengthen(present)
        });
        let state = match moved.await {
            // Its timeout may be pausing it at this very moment. This waits for that.
            Ok(_) if was_due => sandbox.swap_state_if(Some(Running), Running, cancel).await?,
            Ok(info) => info.state,
            Err(error) if error.code == ErrorCode::NotRunning => Paused,
            Err(error) => return Err(error.into()),
        };
        if state == Running {
            return Ok(false);
        }
        let mut resize = UpdateSandbox::default();
        resize.limits = sizes(self.cpu_count, self.memory_mb);
        if resize.limits != Limits::default() {
            sandbox.change_settings(resize).await?;
        }
        if self.memory == Some(false) {
            sandbox.swap_state_if(Some(Paused), Stopped, cancel).await?;
        }
        let has_resumed = sandbox.swap_state(Running, cancel).await? != Running;
        // The timeout of another door's sandbox is never cut short.
        let starts_afresh = has_resumed && sandbox.door_note::<Remembered>().is_some();
        let set = |present| if starts_afresh { deadline(timeout) } else { lengthen(present) };
        sandbox.move_deadline(set).await?;
        Ok(has_resumed)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    /// The guest is outside the sandbox's limits, and is never frozen with it.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
}

pub async fn pause(
    State(engine): State<Arc<Engine>>,
    Named(sandbox): Named,
    Body(request): Body<Pause>,
) -> Outcome<StatusCode> {
    to_the_end(&engine, |cancel| async move {
        let wanted = if request.memory == Some(false) { Stopped } else { Paused };
        if wanted == Stopped {
            sandbox.stay_stopped().await?;
        }
        if sandbox.swap_state_if(Some(Running), wanted, &cancel).await? == Running {
            return Ok(StatusCode::NO_CONTENT);
        }
        let id = &sandbox.id;
        Err(Failure::conflict(format!("Error pausing sandbox - sandbox '{id}' is already paused")))
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    timeout: i64,
}

/// Zero or less times the sandbox out at once.
pub async fn set_timeout(
    State(engine): State<Arc<Engine>>,
    named: Named,
    Body(SetTimeout { timeout }): Body<SetTimeout>,
) -> Outcome<StatusCode> {
    let timeout =
        if timeout > 0 { check_timeout(Some(timeout))? } else { Duration::from_millis(1) };
    let sandbox = named.running("given a timeout", Failure::not_found)?;
    to_the_end(&engine, |_| async move {
        // One that another door made may have no deadline to move.
        if sandbox.move_deadline(|_| deadline(timeout)).await?.expires_at_ms.is_none() {
            sandbox.set_timeout(Some(timeout.as_secs_f64())).await?;
        }
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetRetention {
    /// Required, though it may be null.
    #[serde(deserialize_with = "Option::deserialize")]
    paused_retention_seconds: Option<i64>,
}

pub async fn set_retention(
    State(engine): State<Arc<Engine>>,
    Named(sandbox): Named,
    Body(request): Body<SetRetention>,
) -> Outcome<StatusCode> {
    let mut update = UpdateSandbox::default();
    let lifetime = update.lifetime.insert(sandbox.info().lifetime);
    lifetime.retention = check_retention(request.paused_retention_seconds)?;
    to_the_end(&engine, |_| async move { Ok(sandbox.change_settings(update).await?) }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn kill(State(engine): State<Arc<Engine>>, Named(sandbox): Named) -> Outcome<StatusCode> {
    to_the_end(&Arc::clone(&engine), |cancel| async move {
        engine.delete(&sandbox.id, &cancel).await?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}
