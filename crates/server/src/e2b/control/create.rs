//! New sandboxes: from a template, or as forks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::{Extension, Json};
use futures_util::future::join_all;
use sandbank_api::{
    CreateSandbox, ErrorCode, ForkSandbox, Lifetime, Limits, OnTimeout, Result, SandboxInfo,
};
use sandbank_engine::{DoorOptions, Engine, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::built::Built;
use super::describe::connection;
use super::extract::{Body, Domain, Named};
use super::lifecycle::{DEFAULT_TIMEOUT, check_retention, check_timeout, deadline, sizes};
use super::network::Network;
use super::reference::Template;
use super::to_the_end;
use crate::e2b::envd::furnish;
use crate::e2b::failure::{Failure, Outcome};
use crate::e2b::note::Remembered;
use crate::e2b::volumes::mounts;

const MAX_FORKS: i64 = 100;

type Made = Outcome<(StatusCode, Json<Value>)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template_id: String,
    timeout: Option<i64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<i64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    iam: Option<Iam>,
    volume_mounts: Option<Vec<mounts::Mount>>,
    /// Every sandbox is.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The SDKs start the gateway themselves, and report a template that lacks it.
    #[serde(rename = "mcp")]
    _mcp: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Iam {
    #[serde(default)]
    tokens: BTreeMap<String, Value>,
}

/// Requests with one `Idempotency-Key` take turns. Its hash picks their lock.
pub struct Turns([Mutex<()>; 256]);

impl Default for Turns {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl NewSandbox {
    fn lifetime(&self) -> Outcome<Lifetime> {
        let mut lifetime = Lifetime::default();
        lifetime.timeout_per_run = true;
        lifetime.retention = check_retention(self.paused_retention_seconds)?;
        lifetime.auto_resume = self.auto_resume.as_ref().is_some_and(|resume| resume.enabled);
        lifetime.on_timeout = match (self.auto_pause == Some(true), self.auto_pause_memory) {
            (false, Some(false)) => {
                return Err(Failure::invalid("autoPauseMemory=false needs autoPause=true"));
            }
            (true, Some(false)) if lifetime.auto_resume => {
                return Err(Failure::invalid(
                    "autoPauseMemory=false cannot be combined with autoResume",
                ));
            }
            (true, Some(false)) => OnTimeout::Stop,
            (true, _) => OnTimeout::Pause,
            (false, _) => OnTimeout::Delete,
        };
        Ok(lifetime)
    }

    /// With `is_v2`, `allow_internet_access=true` was asked for. Older SDKs always send it.
    async fn translate(self, engine: &Engine, is_v2: bool) -> Outcome<(CreateSandbox, Remembered)> {
        if self.iam.as_ref().is_some_and(|iam| !iam.tokens.is_empty()) {
            return Err(Failure::unsupported("iam tokens", "pass credentials in envs"));
        }
        let (mut request, mut note) = (CreateSandbox::default(), Remembered::default());
        (request.lifetime, request.limits) =
            (self.lifetime()?, sizes(self.cpu_count, self.memory_mb));
        request.metadata = self.metadata.unwrap_or_default();
        request.env = self.env_vars.unwrap_or_default();
        request.volumes = mounts::translate(engine, self.volume_mounts.unwrap_or_default())?;
        let network = self.network.unwrap_or_default();
        request.network = network.translate(self.allow_internet_access, &mut note)?;
        let template = Template::find(engine, &self.template_id).await?;
        match (&request.network, template.snapshot.as_ref().and_then(|info| info.network.clone())) {
            (None, Some(_)) if is_v2 && note.allow_internet_access == Some(true) => {
                request.network = Some(Default::default());
            }
            (None, Some(rules)) => {
                note.allow_internet_access = Some(rules.enabled && rules.allow.is_none());
                note.allow_out = rules.allow.filter(|_| rules.enabled);
                note.deny_out = Some(rules.deny).filter(|deny| !deny.is_empty());
            }
            _ => {}
        }
        if let Some(Built { limits, .. }) = template.snapshot.as_ref().map(Built::of) {
            let Limits { cpus, memory, .. } = request.limits;
            request.limits =
                Limits { cpus: cpus.or(limits.cpus), memory: memory.or(limits.memory), ..limits };
        }
        (request.image, request.snapshot) = (template.image, template.snapshot.map(|info| info.id));
        note.template = template.id;
        Ok((request, note))
    }
}

pub async fn create(
    State(engine): State<Arc<Engine>>,
    Extension(turns): Extension<Arc<Turns>>,
    Domain(domain): Domain,
    uri: Uri,
    headers: HeaderMap,
    Body(body): Body<Value>,
) -> Made {
    let body = body.to_string();
    let new: NewSandbox = crate::body::parse(body.as_bytes())?;
    let timeout = check_timeout(new.timeout)?;
    let idempotency =
        idempotency_key(&headers)?.map(|key| (key, blake3::hash(body.as_bytes()).to_string()));
    to_the_end(&Arc::clone(&engine), |cancel| async move {
        let mut _turn = None;
        if let Some((key, request)) = &idempotency {
            _turn =
                Some(turns.0[usize::from(blake3::hash(key.as_bytes()).as_bytes()[0])].lock().await);
            if let Some(sandbox) = made_with(&engine, key, request)? {
                return Ok((StatusCode::CREATED, Json(connection(&engine, &sandbox, &domain))));
            }
        }
        let header_rules = new.network.as_ref().map(Network::header_rules).transpose()?;
        let (mut request, note) = new.translate(&engine, uri.path().starts_with("/v2/")).await?;
        request.timeout = Some(run_timeout(timeout));
        let is_stock = request.image.is_none() && request.snapshot.is_none();
        let mut options = Remembered { idempotency, ..note }.options();
        options.header_rules = header_rules;
        if is_stock {
            options.set_up =
                Some(Box::new(|new, cancel| Box::pin(async move { furnish(&new, &cancel).await })));
        }
        let made = engine.create_with(request, options, &cancel).await;
        Ok((StatusCode::CREATED, Json(finish(&engine, made, timeout, &domain).await?)))
    })
    .await
}

fn idempotency_key(headers: &HeaderMap) -> Outcome<Option<String>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
    let key =
        key.ok_or_else(|| Failure::invalid("an Idempotency-Key is 1 to 255 ASCII characters"))?;
    Ok(Some(key.to_owned()))
}

fn made_with(engine: &Engine, key: &str, request: &str) -> Outcome<Option<Arc<Sandbox>>> {
    let found = engine.sandboxes().into_iter().find_map(|sandbox| {
        let (its_key, its_request) = sandbox.door_note::<Remembered>()?.idempotency?;
        (its_key == key).then_some((sandbox, its_request))
    });
    match found {
        Some((_, its_request)) if its_request != request => {
            let failure = Failure::conflict("The Idempotency-Key was used for a different request");
            Err(failure.with_error_code("idempotency_request_mismatch"))
        }
        found => Ok(found.map(|(sandbox, _)| sandbox)),
    }
}

/// What a run that traffic starts will get.
fn run_timeout(timeout: Duration) -> f64 {
    timeout.max(DEFAULT_TIMEOUT).as_secs_f64()
}

/// Gives the first run the timeout that was asked for, and describes the sandbox.
async fn finish(
    engine: &Engine,
    made: Result<SandboxInfo>,
    timeout: Duration,
    domain: &str,
) -> Outcome<Value> {
    let made = made.map_err(|error| match error.code {
        ErrorCode::LimitExceeded => Failure::from(error).with_status(StatusCode::TOO_MANY_REQUESTS),
        _ => error.into(),
    });
    let sandbox = engine.sandbox(&made?.id)?;
    if timeout < DEFAULT_TIMEOUT {
        sandbox.move_deadline(|_| deadline(timeout)).await?;
    }
    Ok(connection(engine, &sandbox, domain))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    timeout: Option<i64>,
    count: Option<i64>,
}

/// All forks start from one snapshot, and each succeeds or fails by itself.
pub async fn fork(
    State(engine): State<Arc<Engine>>,
    named: Named,
    Domain(domain): Domain,
    Body(request): Body<Fork>,
) -> Made {
    let (timeout, count) = (check_timeout(request.timeout)?, request.count.unwrap_or(1));
    if count < 1 {
        return Err(Failure::invalid("Count must be at least 1"));
    } else if count > MAX_FORKS {
        return Err(Failure::invalid(format!("Count cannot be greater than {MAX_FORKS}")));
    }
    let original = named.running("forked", Failure::conflict)?;
    to_the_end(&Arc::clone(&engine), |cancel| async move {
        let note = Remembered { idempotency: None, ..Remembered::of(&original) };
        let mut request = ForkSandbox::default();
        request.snapshot = Some(original.fork_point(None, &cancel).await?);
        request.timeout = Some(run_timeout(timeout));
        let adjust = |like: &mut CreateSandbox, options: &mut DoorOptions| {
            (like.lifetime.timeout_per_run, *options) = (true, note.options());
        };
        let forks = (0..count).map(|_| async {
            let made = engine.fork_adjusted(&original.id, request.clone(), adjust, &cancel).await;
            match finish(&engine, made, timeout, &domain).await {
                Ok(sandbox) => json!({ "sandbox": sandbox }),
                Err(failure) => json!({ "error": failure.body() }),
            }
        });
        Ok((StatusCode::CREATED, Json(join_all(forks).await.into())))
    })
    .await
}
