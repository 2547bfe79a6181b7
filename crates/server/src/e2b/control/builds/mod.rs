//! Builds of templates. A client asks for one, sends files, starts it, and polls its status.

mod id;
mod output;
mod plan;
mod progress;
mod run;
mod scripts;
pub mod uploads;

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
pub use id::runs_on;
use progress::Level;
pub use progress::{Builds, Status};
use sandbank_api::{Error, ErrorCode, Limits};
use sandbank_engine::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::built::Built;
use super::describe::{MIB, with};
use super::extract::{Body, Ids, Query};
use super::lifecycle::sizes;
use super::reference::{Reference, find_build, new_name};
use crate::e2b::failure::{Failure, Outcome};
use crate::keys::Caller;

const MAX_TAGS: usize = 100;
const MAX_LOG_ENTRIES: usize = 100;
const FORGOTTEN: &str =
    "the build is lost: its server was restarted before it ended, or it was removed; build again";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// These two let a sandbox grow, which every one may.
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
}

impl NewBuild {
    fn names(&self) -> Outcome<Vec<Reference>> {
        let (name, tags) = (new_name(&self.name)?, self.tags.as_deref().unwrap_or_default());
        if tags.len() > MAX_TAGS {
            return Err(Failure::invalid(format!("a build can have {MAX_TAGS} tags")));
        }
        let mut names =
            Vec::from_iter((name.tag.is_some() || tags.is_empty()).then(|| name.clone()));
        for tag in tags {
            let tagged = new_name(&format!("{}:{tag}", name.alias))?;
            if names.iter().all(|other| other.tag() != tagged.tag()) {
                names.push(tagged);
            }
        }
        Ok(names)
    }

    fn limits(&self, engine: &Engine) -> Outcome<Limits> {
        for (name, size, most) in [
            ("cpuCount", self.cpu_count, self.max_cpu_count),
            ("memoryMB", self.memory_mb, self.max_memory_mb),
        ] {
            if most.is_some() && most < size {
                return Err(Failure::invalid(format!("{name} is above its maximum")));
            }
        }
        // A disk limit counts only a sandbox's own changes, so all of it is free at the start.
        let free = self.min_free_disk_mb.map(|mebibytes| u64::from(mebibytes) * MIB);
        let disk = free.filter(|free| engine.default_limits().disk.is_some_and(|it| it < *free));
        let limits = Limits { disk, ..sizes(self.cpu_count, self.memory_mb) };
        engine.check_limits(limits)?;
        Ok(limits)
    }
}

pub async fn request(
    State(engine): State<Arc<Engine>>,
    Extension(builds): Extension<Arc<Builds>>,
    Extension(caller): Extension<Caller>,
    Body(new): Body<NewBuild>,
) -> Outcome<(StatusCode, Json<Value>)> {
    let (name, names, limits) = (new_name(&new.name)?, new.names()?, new.limits(&engine)?);
    let node = engine.settings().node.as_ref().map_or("", |node| &node.name);
    let id = id::new(node, &caller.owner, &name.alias);
    let reply = json!({
        "templateID": name.alias,
        "buildID": id,
        "public": false,
        "names": name.full_name().as_slice(),
        "aliases": [name.alias],
        "tags": Vec::from_iter(names.iter().map(Reference::tag)),
    });
    builds.add(Built { id, limits }, name.alias, names);
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

fn no_build(id: &str) -> Failure {
    Failure::not_found(format!("build '{id}' not found"))
}

fn reason_of(Error { code, message, snapshot, .. }: Error) -> String {
    match snapshot {
        _ if code == ErrorCode::Cancelled => "the server stopped during the build".into(),
        Some(id) => format!("{message}\nTo look at its files, start a sandbox from {id}"),
        None => message,
    }
}

pub async fn start(
    State(engine): State<Arc<Engine>>,
    Extension(builds): Extension<Arc<Builds>>,
    Ids(alias, id): Ids,
    Body(request): Body<plan::Request>,
) -> Outcome<StatusCode> {
    let build = builds.find(&alias, &id).ok_or_else(|| no_build(&id))?;
    let plan = request.check().inspect_err(|failure| {
        if build.status() == Status::Waiting {
            build.fail(failure.message().into());
        }
    })?;
    let operation = engine.operations.begin(None)?;
    if builds.begin(&build, &operation.cancel)? {
        tokio::spawn(async move {
            let work = run::run(engine, Arc::clone(&build), plan, operation.cancel.clone());
            match tokio::spawn(work).await {
                Ok(Ok(())) => build.succeed(),
                Ok(Err(error)) => build.fail(reason_of(error)),
                Err(_) => build.fail("the build ended abnormally".into()),
            }
            drop(operation);
        });
    }
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LogFilter {
    #[serde(default)]
    logs_offset: usize,
    limit: Option<usize>,
    level: Option<Level>,
}

pub async fn status(
    State(engine): State<Arc<Engine>>,
    Extension(builds): Extension<Arc<Builds>>,
    Extension(caller): Extension<Caller>,
    Ids(alias, id): Ids,
    Query(filter): Query<LogFilter>,
) -> Outcome<Json<Value>> {
    let progress = if let Some(build) = builds.find(&alias, &id) {
        let limit = filter.limit.unwrap_or(MAX_LOG_ENTRIES).min(MAX_LOG_ENTRIES);
        build.describe(filter.logs_offset, limit, filter.level.unwrap_or(Level::Debug))
    } else if find_build(&engine, &alias, &id).await?.is_some() {
        json!({ "status": Status::Ready.name() })
    } else if id::was_issued(&id, &caller.owner, &alias) {
        json!({ "status": Status::Error.name(), "reason": { "message": FORGOTTEN } })
    } else {
        return Err(no_build(&id));
    };
    let fields = json!({ "templateID": alias, "buildID": id, "logs": [], "logEntries": [] });
    Ok(Json(with(fields, progress)))
}
