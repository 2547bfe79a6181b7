//! Snapshots, and their tags. They hold files, and never memory.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use sandbank_api::{ErrorCode, SnapshotInfo, TakeSnapshot};
use sandbank_engine::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds::Builds;
use super::built::Built;
use super::extract::{Body, Id, Named, Query};
use super::page::Page;
use super::reference::{
    DEFAULT_TAG, Reference, Template, current, is_image, new_name, not_found, snapshots,
};
use super::to_the_end;
use crate::e2b::failure::{Failure, Outcome};

fn describe(name: &Reference) -> Value {
    let [id, full] = [Some(name.alias.clone()), name.full_name()]
        .map(|start| start.map(|start| format!("{start}:{}", name.tag())));
    json!({ "snapshotID": full.as_ref().or(id.as_ref()), "names": full.as_slice() })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Take {
    name: Option<String>,
    #[serde(rename = "memory")]
    _memory: Option<bool>,
}

pub async fn take(
    State(engine): State<Arc<Engine>>,
    named: Named,
    Body(take): Body<Take>,
) -> Outcome<(StatusCode, Json<Value>)> {
    let mut request = TakeSnapshot::default();
    request.name = take.name.as_deref().map(new_name).transpose()?.map(|name| name.snapshot_name());
    let sandbox = named.running("snapshotted", Failure::not_found)?;
    let taken =
        to_the_end(&engine, |cancel| async move { Ok(sandbox.snapshot(request, &cancel).await?) });
    Ok((StatusCode::CREATED, Json(describe(&Reference::of(&taken.await?)))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub async fn list(
    State(engine): State<Arc<Engine>>,
    Query(filter): Query<Filter>,
) -> Outcome<Response> {
    let name = filter.name.as_deref().map(Reference::parse);
    let is_wanted = |info: &SnapshotInfo| {
        // As with sandboxes, a script that deletes all that it finds must not find another door's.
        let is_own = info.sandbox.as_ref().is_some_and(|id| id.starts_with(crate::e2b::ID_PREFIX));
        (is_own || filter.sandbox.is_some() || name.is_some())
            && (filter.sandbox.is_none() || info.sandbox == filter.sandbox)
            && name.as_ref().is_none_or(|name| name.as_ref().is_some_and(|name| name.covers(info)))
    };
    let found = current(snapshots(&engine).await?).into_iter().filter(|(_, info)| is_wanted(info));
    let found = found.map(|(name, info)| ((info.created_at_ms, info.id), name)).collect();
    Page { limit: filter.limit, token: filter.next_token, is_oldest_first: false }
        .of(found, describe)
}

/// Deletes all that `names` cover, oldest first, so that no earlier one comes back to life. Says
/// whether there was any.
async fn delete_all(engine: Arc<Engine>, names: Vec<Reference>) -> Outcome<bool> {
    to_the_end(&Arc::clone(&engine), |_| async move {
        let mut doomed = snapshots(&engine).await?;
        doomed.retain(|info| names.iter().any(|name| name.covers(info)));
        for info in &doomed {
            match engine.delete_snapshot(info.id.clone()).await {
                Err(error) if error.code != ErrorCode::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        Ok(!doomed.is_empty())
    })
    .await
}

pub async fn delete(
    State(engine): State<Arc<Engine>>,
    Extension(builds): Extension<Arc<Builds>>,
    Id(id): Id,
) -> Outcome<StatusCode> {
    let name = Reference::parse(&id);
    if is_image(&engine, &id).await? || name.as_ref().is_some_and(Reference::is_base) {
        let message = format!("template '{id}' is an image; `sandbank image rm` removes those");
        return Err(Failure::invalid(message).with_status(StatusCode::FORBIDDEN));
    }
    let had_builds = name.as_ref().is_some_and(|it| it.tag.is_none() && builds.forget(&it.alias));
    let has_deleted = delete_all(engine, name.into_iter().collect()).await? || had_builds;
    has_deleted.then_some(StatusCode::NO_CONTENT).ok_or_else(|| not_found(&id))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tags {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

impl Tags {
    fn names(&self) -> Outcome<Vec<Reference>> {
        let alias = Reference::parse(&self.target).ok_or_else(|| not_found(&self.target))?.alias;
        if self.tags.is_empty() {
            return Err(Failure::invalid("At least one tag is required"));
        }
        self.tags.iter().map(|tag| new_name(&format!("{alias}:{tag}"))).collect()
    }
}

pub async fn assign_tags(
    State(engine): State<Arc<Engine>>,
    Body(request): Body<Tags>,
) -> Outcome<(StatusCode, Json<Value>)> {
    let Some(target) = Template::find(&engine, &request.target).await?.snapshot else {
        return Err(Failure::unsupported("tags on an image", "tag a snapshot of a sandbox on it"));
    };
    let names = request.names()?;
    to_the_end(&Arc::clone(&engine), |cancel| async move {
        let built = Built::of(&target);
        for name in &names {
            let (id, name) = (target.id.clone(), name.snapshot_name());
            engine.name_snapshot_with(id, name, built.metadata(), cancel.clone()).await?;
        }
        let tags: Vec<_> = names.iter().map(Reference::tag).collect();
        Ok((StatusCode::CREATED, Json(json!({ "tags": tags, "buildID": built.id }))))
    })
    .await
}

pub async fn remove_tags(
    State(engine): State<Arc<Engine>>,
    Body(request): Body<Tags>,
) -> Outcome<StatusCode> {
    let names = request.names()?;
    if names.iter().any(|name| name.tag() == DEFAULT_TAG) {
        return Err(Failure::invalid(format!("Cannot delete the '{DEFAULT_TAG}' tag")));
    }
    super::templates::Listed::find(&engine, &request.target).await?;
    delete_all(engine, names).await.map(|_| StatusCode::NO_CONTENT)
}
