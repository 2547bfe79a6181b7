//! The files of a `COPY`, which a client sends as a tar under a hash of its own making.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandbank_api::{Error, ErrorCode, Result, SnapshotInfo};
use sandbank_engine::Engine;
use serde_json::{Value, json};

use crate::connection::Peer;
use crate::e2b::control::extract::Ids;
use crate::e2b::control::to_the_end;
use crate::e2b::failure::{Failure, Outcome};
use crate::keys::Caller;
use crate::{body, links};

fn label(hash: &str) -> Result<String> {
    if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(format!("e2b {hash}"));
    }
    Err(Error::invalid("a hash of files is 64 hexadecimal digits"))
}

/// The sent folder that has them.
pub async fn find(engine: &Engine, hash: &str) -> Result<Option<SnapshotInfo>> {
    engine.labelled_folder(label(hash)?).await
}

pub async fn link(
    State(engine): State<Arc<Engine>>,
    Extension(peer): Extension<Arc<Peer>>,
    Extension(caller): Extension<Caller>,
    Ids(_, hash): Ids,
    uri: Uri,
    headers: HeaderMap,
) -> Outcome<(StatusCode, Json<Value>)> {
    // It must outlast the build that is about to begin.
    let lasting_ms = engine.settings().automatic_max_age.as_millis() as u64 / 2;
    let is_fresh = |info: SnapshotInfo| info.created_at_ms + lasting_ms > sandbank_api::now_ms();
    let is_present = find(&engine, &hash).await?.is_some_and(is_fresh);
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let host = header(HOST.as_str()).ok_or_else(|| Failure::invalid("the request has no Host"))?;
    let is_secure = peer.is_secure || header("x-forwarded-proto") == Some("https");
    let route = links::sign_upload(uri.path(), &caller, &peer.app.tenants.book());
    let url = format!("{}://{host}{route}", if is_secure { "https" } else { "http" });
    Ok((StatusCode::CREATED, Json(json!({ "present": is_present, "url": url }))))
}

pub async fn put(
    State(engine): State<Arc<Engine>>,
    Ids(_, hash): Ids,
    request: Request,
) -> Outcome<StatusCode> {
    let (label, no_removals) = (label(&hash)?, Bytes::from_static(b"{}\n"));
    let tar = stream::iter([Ok(no_removals)]).chain(body::chunks(request, &engine));
    to_the_end(&Arc::clone(&engine), |cancel| async move {
        let sent = match engine.send_labelled_folder(label, tar, cancel).await {
            // It is the client's archive that is damaged.
            Err(error) if error.code == ErrorCode::Corrupt => Err(Error::invalid(error.message)),
            sent => sent,
        }?;
        let Some(skipped) = sent.report.skipped.first() else { return Ok(StatusCode::OK) };
        engine.delete_snapshot(sent.snapshot.clone()).await?;
        Err(Failure::invalid(format!("cannot copy {}: {}", skipped.path, skipped.reason)))
    })
    .await
}
