//! Questions about templates: the host, the server's images, and its snapshots.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use sandbank_api::{Limits, SnapshotInfo};
use sandbank_engine::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds::{Builds, Status};
use super::built::Built;
use super::describe::{size_fields, with};
use super::extract::{Id, Query};
use super::page::Page;
use super::reference::{BASE, DEFAULT_TAG, Reference, Template, is_image, not_found, snapshots};
use super::time;
use crate::e2b::failure::Outcome;

/// A template, with all of its builds.
pub struct Listed {
    id: String,
    names: Vec<String>,
    /// Newest first. There is always one.
    builds: Vec<Build>,
}

struct Build {
    built: Built,
    status: Status,
    /// Those that stand for it now, and since when.
    tags: Vec<(String, u64)>,
    created_at_ms: u64,
}

impl Build {
    fn sizes(&self, engine: &Engine) -> Value {
        let (own, default) = (self.built.limits, engine.default_limits());
        let (cpus, memory) = (own.cpus.or(default.cpus), own.memory.or(default.memory));
        size_fields(engine, Limits { cpus, memory, disk: own.disk.or(default.disk), ..default })
    }

    fn describe(&self, engine: &Engine) -> Value {
        let at = time(self.created_at_ms);
        let fields = json!({
            "buildID": self.built.id,
            "status": self.status.name(),
            "tags": Vec::from_iter(self.tags.iter().map(|(tag, _)| tag)),
            "createdAt": at,
            "updatedAt": at,
        });
        with(fields, self.sizes(engine))
    }
}

impl Listed {
    fn image(name: &str, created_at_ms: u64) -> Self {
        let (built, tags) = (Built::plain(name), vec![(DEFAULT_TAG.into(), created_at_ms)]);
        let build = Build { built, status: Status::Ready, tags, created_at_ms };
        Self { id: name.into(), names: vec![name.into()], builds: vec![build] }
    }

    /// One for each alias among these, which are oldest first.
    fn snapshots(snapshots: Vec<SnapshotInfo>) -> Vec<Self> {
        let (mut by_alias, mut taken) = (BTreeMap::new(), HashSet::new());
        for info in snapshots.into_iter().rev() {
            let (name, built, at_ms) = (Reference::of(&info), Built::of(&info), info.created_at_ms);
            let Self { builds, .. } = by_alias.entry(name.alias.clone()).or_insert_with(|| Self {
                id: name.alias.clone(),
                names: name.full_name().into_iter().collect(),
                builds: Vec::new(),
            });
            let tag = taken.insert(name.snapshot_name()).then(|| (name.tag().to_owned(), at_ms));
            match builds.iter_mut().find(|build| build.built.id == built.id) {
                Some(build) => {
                    build.tags.splice(..0, tag);
                    build.created_at_ms = at_ms;
                }
                None => {
                    let tags = Vec::from_iter(tag);
                    builds.push(Build { built, status: Status::Ready, tags, created_at_ms: at_ms });
                }
            }
        }
        by_alias.into_values().collect()
    }

    pub async fn find(engine: &Engine, text: &str) -> Outcome<Self> {
        if let Some(name) = Reference::parse(text)
            && !is_image(engine, text).await?
        {
            let mut found = snapshots(engine).await?;
            let every_tag = Reference { tag: None, ..name.clone() };
            found.retain(|info| every_tag.covers(info));
            if found.iter().any(|info| name.covers(info)) {
                return Self::snapshots(found).pop().ok_or_else(|| not_found(text));
            }
        }
        let template = Template::find(engine, text).await?;
        let of_snapshot = Self::snapshots(template.snapshot.into_iter().collect()).pop();
        Ok(of_snapshot.unwrap_or_else(|| Self::image(&template.id, 0)))
    }

    fn times(&self) -> impl Iterator<Item = u64> {
        self.builds.iter().map(|build| build.created_at_ms)
    }

    fn default_build(&self) -> Option<&Build> {
        self.builds.iter().find(|build| build.tags.iter().any(|(tag, _)| tag == DEFAULT_TAG))
    }

    /// Both of E2B's shapes for a template, in one.
    fn describe(&self, engine: &Engine) -> Value {
        let shown = self.default_build().or(self.builds.first());
        let sizes = shown.map(|build| build.sizes(engine)).unwrap_or_default();
        let default_build = self.default_build().map(|build| build.describe(engine));
        let fields = json!({
            "templateID": self.id,
            "names": self.names,
            "aliases": self.names.iter().map(|_| &self.id).collect::<Vec<_>>(),
            "public": self.id == BASE,
            "isDefault": self.id == BASE,
            "createdAt": time(self.times().min().unwrap_or(0)),
            "updatedAt": time(self.times().max().unwrap_or(0)),
            "createdBy": null,
            "lastSpawnedAt": null,
            "spawnCount": 0,
            "buildCount": self.builds.len(),
            "buildID": shown.map(|build| &build.built.id),
            "buildStatus": Status::Ready.name(),
        });
        with(with(fields, sizes), json!({ "defaultBuild": default_build }))
    }
}

pub async fn alias(State(engine): State<Arc<Engine>>, Id(alias): Id) -> Outcome<Json<Value>> {
    let Listed { id, .. } = Listed::find(&engine, &alias).await?;
    Ok(Json(json!({ "public": id == BASE, "templateID": id })))
}

pub async fn get(State(engine): State<Arc<Engine>>, Id(id): Id) -> Outcome<Json<Value>> {
    Ok(Json(Listed::find(&engine, &id).await?.describe(&engine)))
}

pub async fn tags(State(engine): State<Arc<Engine>>, Id(id): Id) -> Outcome<Json<Vec<Value>>> {
    let mut all = Vec::new();
    for Build { built, tags, .. } in Listed::find(&engine, &id).await?.builds {
        let describe = |(tag, at_ms): (String, u64)| json!({ "tag": tag, "buildID": built.id, "createdAt": time(at_ms) });
        all.extend(tags.into_iter().map(describe));
    }
    Ok(Json(all))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildFilter {
    /// These two may hold several, with commas between.
    statuses: Option<String>,
    tags: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

fn admits(list: Option<&str>, word: &str) -> bool {
    list.is_none_or(|list| list.split(',').any(|one| one.trim().eq_ignore_ascii_case(word)))
}

/// Those that are ready, and the others that this node remembers.
pub async fn builds(
    State(engine): State<Arc<Engine>>,
    Extension(builds): Extension<Arc<Builds>>,
    Id(id): Id,
    Query(filter): Query<BuildFilter>,
) -> Outcome<Response> {
    let others = Reference::parse(&id).into_iter().flat_map(|name| builds.of(&name.alias));
    let others = others.map(|build| Build {
        built: build.built.clone(),
        status: build.status(),
        tags: Vec::new(),
        created_at_ms: build.created_at_ms,
    });
    let mut others = Vec::from_iter(others.filter(|build| build.status != Status::Ready));
    let mut found = match Listed::find(&engine, &id).await {
        Err(failure) if failure.is_not_found() && !others.is_empty() => Vec::new(),
        listed => listed?.builds,
    };
    others.retain(|other| found.iter().all(|build| build.built.id != other.built.id));
    found.append(&mut others);
    let (statuses, tags) = (filter.statuses.as_deref(), filter.tags.as_deref());
    found.retain(|build| {
        admits(statuses, build.status.name())
            && (tags.is_none() || build.tags.iter().any(|(tag, _)| admits(tags, tag)))
    });
    let place = |build: Build| ((build.created_at_ms, build.built.id.clone()), build);
    let page = Page { limit: filter.limit, token: filter.next_token, is_oldest_first: false };
    page.of(found.into_iter().map(place).collect(), |build: &Build| build.describe(&engine))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Paging {
    limit: Option<usize>,
    next_token: Option<String>,
}

/// Snapshots with no name are left out.
pub async fn list(
    State(engine): State<Arc<Engine>>,
    Query(paging): Query<Paging>,
) -> Outcome<Response> {
    let mut all = Listed::snapshots(snapshots(&engine).await?);
    all.retain(|listed| !listed.names.is_empty());
    all.push(Listed::image(BASE, 0));
    for image in engine.list_images() {
        all.extend(image.names.iter().map(|name| Listed::image(name, image.added_at_ms)));
    }
    let place = |listed: Listed| ((listed.times().min().unwrap_or(0), listed.id.clone()), listed);
    let page = Page { limit: paging.limit, token: paging.next_token, is_oldest_first: false };
    page.of(all.into_iter().map(place).collect(), |listed| listed.describe(&engine))
}
