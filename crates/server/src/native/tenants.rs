//! Tenants and their keys, and links and tokens that stand in for a key.

use std::sync::Arc;

use axum::{Extension, Json};
use sandbank_api::{
    CreateKey, CreateLink, CreateVercelToken, Error, KeyInfo, Link, NewKey, Quota, TenantInfo,
    VercelToken,
};
use utoipa_axum::routes;

use super::extract::{Admin, Document, Id, Tracked};
use super::reply::Reply;
use crate::connection::Peer;
use crate::keys::Caller;
use crate::routes::{Node, Routes};
use crate::tenants::Tenants;
use crate::{links, vercel};

pub fn routes() -> Routes {
    Routes::new()
        .routes(Node::Any, routes!(create_key, list_keys))
        .routes(Node::Any, routes!(revoke_key))
        .routes(Node::Any, routes!(list_tenants))
        .routes(Node::Any, routes!(set_quota, delete_tenant))
        .routes(Node::Any, routes!(create_link))
        .routes(Node::Any, routes!(create_vercel_token))
}

/// Makes a key for a tenant. This and the calls below need the server's own key.
#[utoipa::path(post, path = "/keys", request_body = CreateKey, responses((status = OK, body = NewKey)))]
async fn create_key(
    Admin(tenants): Admin,
    tracked: Tracked,
    Document(request): Document<CreateKey>,
) -> Reply<NewKey> {
    tracked.run(|_| async move { tenants.create_key(request).await }).await
}

/// Lists the tenants' keys, oldest first.
#[utoipa::path(get, path = "/keys", responses((status = OK, body = Vec<KeyInfo>)))]
async fn list_keys(Admin(tenants): Admin) -> Json<Vec<KeyInfo>> {
    Json(tenants.book().keys())
}

/// Revokes a key, and breaks off the calls that are using it. What its tenant has stays.
#[utoipa::path(delete, path = "/keys/{key}", responses((status = OK)))]
async fn revoke_key(Admin(tenants): Admin, Id(id): Id, tracked: Tracked) -> Reply<()> {
    tracked.run(|_| async move { tenants.revoke_key(&id).await }).await
}

/// Lists the tenants, by name.
#[utoipa::path(get, path = "/tenants", responses((status = OK, body = Vec<TenantInfo>)))]
async fn list_tenants(Admin(tenants): Admin) -> Json<Vec<TenantInfo>> {
    Json(tenants.book().tenants())
}

/// Replaces a tenant's quota, and makes the tenant if need be. What it has already stays.
#[utoipa::path(put, path = "/tenants/{tenant}", request_body = Quota, responses((status = OK, body = TenantInfo)))]
async fn set_quota(
    Admin(tenants): Admin,
    Id(name): Id,
    tracked: Tracked,
    Document(quota): Document<Quota>,
) -> Reply<TenantInfo> {
    tracked.run(|_| async move { tenants.set_quota(name, quota).await }).await
}

/// Deletes a tenant, with its keys, sandboxes, volumes and snapshots.
#[utoipa::path(delete, path = "/tenants/{tenant}", responses((status = OK)))]
async fn delete_tenant(Admin(tenants): Admin, Id(name): Id, tracked: Tracked) -> Reply<()> {
    let delete = |cancel| async move {
        tenants.revoke_keys_of(&name).await?;
        let rest = async {
            tenants.clear_out(&name, &cancel).await?;
            tenants.forget(&name).await
        };
        rest.await.map_err(|error| error.after_changing("its keys are revoked; delete it again"))
    };
    tracked.run(delete).await
}

/// Signs the route of a download, so that it can be fetched with no key.
#[utoipa::path(post, path = "/links", request_body = CreateLink, responses((status = OK, body = Link)))]
async fn create_link(
    Extension(tenants): Extension<Arc<Tenants>>,
    Extension(caller): Extension<Caller>,
    Document(request): Document<CreateLink>,
) -> Reply<Link> {
    Ok(Json(Link { route: links::sign(request, &caller, &tenants.book())? }))
}

/// Makes a token that stands for the caller's key under `/vercel`, and nowhere else.
#[utoipa::path(post, path = "/vercel-tokens", request_body = CreateVercelToken, responses((status = OK, body = VercelToken)))]
async fn create_vercel_token(
    Extension(tenants): Extension<Arc<Tenants>>,
    Extension(peer): Extension<Arc<Peer>>,
    Extension(caller): Extension<Caller>,
    Document(request): Document<CreateVercelToken>,
) -> Reply<VercelToken> {
    let keys = peer.keys.as_ref().ok_or_else(|| Error::internal("this port has no keys"))?;
    Ok(Json(vercel::token::issue(&request, &caller, keys, &tenants.book())?))
}
