//! OCI images.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use futures_util::StreamExt;
use sandbank_api::{
    BuildEvent, BuildImage, ImageInfo, ImportImage, PullEvent, PullImage, RemoveImage,
};
use sandbank_engine::Engine;
use utoipa_axum::routes;

use super::extract::{Document, Incoming, Query, Tracked};
use super::reply::{BYTES, Failure, LINES, Reply, json_lines, streamed};
use crate::routes::{Listing, Node, Routes};

type WithEngine = State<Arc<Engine>>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::AllListing(Listing::Ascending(["names", "id"])), routes!(list_images))
        .routes(Node::AllRemoving, routes!(remove_image))
        .routes(Node::Any, routes!(pull_image))
        .routes(Node::Any, routes!(import_image))
        .routes(Node::Any, routes!(build_image))
}

/// Lists the OCI images that the server has, and the caller's builds.
#[utoipa::path(get, path = "/images", responses((status = OK, body = Vec<ImageInfo>)))]
async fn list_images(State(engine): WithEngine) -> Reply<Vec<ImageInfo>> {
    Ok(Json(engine.list_images_and_builds().await?))
}

/// Pulls an image from its registry, with one line of JSON for each event.
#[utoipa::path(post, path = "/images/pull", request_body = PullImage, responses((status = OK, body = PullEvent, content_type = LINES)))]
async fn pull_image(
    State(engine): WithEngine,
    tracked: Tracked,
    Document(request): Document<PullImage>,
) -> Result<Response, Failure> {
    let events = engine.pull_image(request, tracked.begin()?)?;
    Ok(streamed(LINES, events.map(|event| json_lines([event?]))))
}

/// Builds a Dockerfile, with one line of JSON for each event. Send its context first, to `/folders`.
/// Closing the reply cancels the build.
#[utoipa::path(post, path = "/images/build", request_body = BuildImage, responses((status = OK, body = BuildEvent, content_type = LINES)))]
async fn build_image(
    State(engine): WithEngine,
    tracked: Tracked,
    Document(request): Document<BuildImage>,
) -> Result<Response, Failure> {
    let events = engine.build_image(request, tracked.begin()?);
    Ok(streamed(LINES, events.map(|event| json_lines([event?]))))
}

/// Adds the images in the body: a tar of an OCI layout or a root filesystem, or from `docker save`.
#[utoipa::path(post, path = "/images/import", params(ImportImage), request_body(content_type = BYTES), responses((status = OK, body = Vec<ImageInfo>)))]
async fn import_image(
    State(engine): WithEngine,
    Query(request): Query<ImportImage>,
    tracked: Tracked,
    Incoming(body): Incoming,
) -> Reply<Vec<ImageInfo>> {
    tracked.run(|cancel| async move { engine.import_image(request, body, cancel).await }).await
}

/// Removes an image's name, and with its last name the image.
#[utoipa::path(delete, path = "/images", params(RemoveImage), responses((status = OK)))]
async fn remove_image(
    State(engine): WithEngine,
    Query(request): Query<RemoveImage>,
    tracked: Tracked,
) -> Reply<()> {
    tracked.run(|_| async move { engine.remove_image(request).await }).await
}
