//! Questions about templates: the host, the server's images, and its snapshots.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use sandbank_api::{SnapshotInfo, hex};
use sandbank_engine::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::{size_fields, with};
use super::extract::{Id, Query};
use super::page::Page;
use super::reference::{BASE, DEFAULT_TAG, Reference, Template, current, not_found, snapshots};
use super::time;
use crate::e2b::failure::Outcome;

/// The status of every build, since each is a snapshot or an image that the server has.
const READY: &str = "ready";

/// A template, with all of its tags.
pub struct Listed {
    id: String,
    names: Vec<String>,
    /// Newest first. There is always one.
    builds: Vec<Build>,
}

struct Build {
    tag: String,
    id: String,
    created_at_ms: u64,
}

impl Build {
    fn describe(&self, sizes: &Value) -> Value {
        let at = time(self.created_at_ms);
        let fields = json!({
            "buildID": self.id,
            "status": READY,
            "tags": [self.tag],
            "createdAt": at,
            "updatedAt": at,
        });
        with(fields, sizes.clone())
    }
}

/// The SDKs demand a UUID.
pub fn build_id(of: &str) -> String {
    let hash = blake3::hash(of.as_bytes());
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex(&hash.as_bytes()[part])).join("-")
}

impl Listed {
    fn image(name: &str, created_at_ms: u64) -> Self {
        let build = Build { tag: DEFAULT_TAG.into(), id: build_id(name), created_at_ms };
        Self { id: name.into(), names: vec![name.into()], builds: vec![build] }
    }

    /// One for each alias among these.
    fn snapshots(snapshots: Vec<SnapshotInfo>) -> Vec<Self> {
        let mut by_alias = std::collections::BTreeMap::new();
        for (name, info) in current(snapshots) {
            let listed = by_alias.entry(name.alias.clone()).or_insert_with(|| Self {
                id: name.alias.clone(),
                names: name.full_name().into_iter().collect(),
                builds: Vec::new(),
            });
            let (tag, id) = (name.tag().to_owned(), build_id(&info.id));
            listed.builds.push(Build { tag, id, created_at_ms: info.created_at_ms });
        }
        by_alias.into_values().collect()
    }

    pub async fn find(engine: &Engine, text: &str) -> Outcome<Self> {
        if let Some(name) = Reference::parse(text).filter(|_| !engine.has_image(text)) {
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
        self.builds.iter().find(|build| build.tag == DEFAULT_TAG)
    }

    /// Both of E2B's shapes for a template, in one.
    fn describe(&self, engine: &Engine) -> Value {
        let sizes = size_fields(engine, engine.default_limits());
        let default_build = self.default_build().map(|build| build.describe(&sizes));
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
            "buildID": self.default_build().or(self.builds.first()).map(|build| &build.id),
            "buildStatus": READY,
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
    let describe = |Build { tag, id, created_at_ms }| json!({ "tag": tag, "buildID": id, "createdAt": time(created_at_ms) });
    Ok(Json(Listed::find(&engine, &id).await?.builds.into_iter().map(describe).collect()))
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

/// One for each tag.
pub async fn builds(
    State(engine): State<Arc<Engine>>,
    Id(id): Id,
    Query(filter): Query<BuildFilter>,
) -> Outcome<Response> {
    let mut found = Listed::find(&engine, &id).await?.builds;
    let has_ready = admits(filter.statuses.as_deref(), READY);
    found.retain(|build| has_ready && admits(filter.tags.as_deref(), &build.tag));
    let sizes = size_fields(&engine, engine.default_limits());
    let place = |build: Build| ((build.created_at_ms, build.id.clone()), build);
    let page = Page { limit: filter.limit, token: filter.next_token, is_oldest_first: false };
    page.of(found.into_iter().map(place).collect(), |build: &Build| build.describe(&sizes))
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
