//! E2B's secrets: values that a tenant keeps by name, for network rules to refer to.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use sandbank_api::limits::MAX_VAULT_SECRETS;
use sandbank_api::{Error, ErrorCode, Result, Secret, now_ms, random_hex};
use sandbank_engine::{Engine, VaultSecret, VaultSecrets, clean_secret};
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::with;
use super::extract::{Body, Id, Query};
use super::page::Page;
use super::{time, to_the_end};
use crate::e2b::failure::{Failure, Outcome};

/// How a placeholder starts. A name follows, or [`RANDOMIZED`] and random digits.
pub const PLACEHOLDER: &str = "${e2b.secrets.";
pub const RANDOMIZED: &str = "v2.";
const ID_PREFIX: &str = "sec_";
const MAX_NAME_BYTES: usize = 128;
const MAX_METADATA_BYTES: usize = 8192;

type Metadata = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSecret {
    name: String,
    value: Secret,
    metadata: Option<Metadata>,
    #[serde(default)]
    randomized_placeholder: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    value: Secret,
    metadata: Option<Metadata>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Shown {
    include_placeholder: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Listing {
    limit: Option<usize>,
    next_token: Option<String>,
}

fn describe(name: &str, secret: &VaultSecret, has_placeholder: bool) -> Value {
    let fields = json!({
        "secretID": secret.id,
        "name": name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": time(secret.created_at_ms),
        "updatedAt": time(secret.updated_at_ms),
        "randomizedPlaceholder": secret.placeholder != format!("{PLACEHOLDER}{name}}}"),
    });
    with(fields, json!({ "placeholder": has_placeholder.then_some(&secret.placeholder) }))
}

fn check_name(name: &str) -> Outcome<String> {
    let name = name.to_lowercase();
    let is_odd = name.contains(|letter: char| letter.is_control() || "{}/".contains(letter));
    let is_reserved = name.starts_with(ID_PREFIX) || name.starts_with(RANDOMIZED);
    if is_odd || is_reserved || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(Failure::invalid(format!(
            "a secret's name is 1 to {MAX_NAME_BYTES} bytes with no brace, slash or control \
             character, and cannot start with {ID_PREFIX} or {RANDOMIZED}"
        )));
    }
    Ok(name)
}

fn check_metadata(metadata: Option<&Metadata>) -> Outcome<()> {
    let sizes = metadata.into_iter().flatten().map(|(key, value)| key.len() + value.len());
    match sizes.sum::<usize>() {
        ..=MAX_METADATA_BYTES => Ok(()),
        _ => Err(Failure::invalid(format!(
            "a secret's metadata has up to {MAX_METADATA_BYTES} bytes"
        ))),
    }
}

/// By its id or its name.
fn find<'a>(all: &'a mut VaultSecrets, id: &str) -> Result<(&'a String, &'a mut VaultSecret)> {
    let lower = id.to_lowercase();
    let found = all.iter_mut().find(|(name, secret)| **name == lower || secret.id == id);
    found.ok_or_else(|| Error::new(ErrorCode::NotFound, format!("Secret {id:?} not found")))
}

async fn change<T: Send + 'static>(
    engine: Arc<Engine>,
    change: impl Fn(&mut VaultSecrets) -> Result<T> + Send + 'static,
) -> Outcome<T> {
    to_the_end(&Arc::clone(&engine), |_| async move { Ok(engine.change_vault(change).await?) })
        .await
}

pub async fn create(
    State(engine): State<Arc<Engine>>,
    Body(new): Body<NewSecret>,
) -> Outcome<(StatusCode, Json<Value>)> {
    let name = check_name(&new.name)?;
    check_metadata(new.metadata.as_ref())?;
    let random = new.randomized_placeholder.then(|| format!("{RANDOMIZED}{}", random_hex(16)));
    let now = now_ms();
    let secret = VaultSecret {
        id: format!("{ID_PREFIX}{}", random_hex(12)),
        value: clean_secret(&new.value)?,
        placeholder: format!("{PLACEHOLDER}{}}}", random.as_ref().unwrap_or(&name)),
        version: 1,
        metadata: new.metadata.unwrap_or_default(),
        created_at_ms: now,
        updated_at_ms: now,
    };
    let made = change(engine, move |all| {
        if all.contains_key(&name) {
            let message = format!("there is already a secret named {name:?}");
            return Err(Error::new(ErrorCode::AlreadyExists, message));
        } else if all.len() >= MAX_VAULT_SECRETS {
            let message = format!("a tenant can have {MAX_VAULT_SECRETS} secrets; destroy some");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        all.insert(name.clone(), secret.clone());
        Ok(describe(&name, &secret, true))
    });
    Ok((StatusCode::CREATED, Json(made.await?)))
}

pub async fn update(
    State(engine): State<Arc<Engine>>,
    Id(id): Id,
    Body(update): Body<Update>,
) -> Outcome<Json<Value>> {
    check_metadata(update.metadata.as_ref())?;
    let value = clean_secret(&update.value)?;
    let updated = change(engine, move |all| {
        let (name, secret) = find(all, &id)?;
        (secret.value, secret.updated_at_ms) = (value.clone(), now_ms());
        secret.version += 1;
        if let Some(metadata) = &update.metadata {
            secret.metadata.clone_from(metadata);
        }
        Ok(describe(name, secret, false))
    });
    updated.await.map(Json)
}

pub async fn destroy(State(engine): State<Arc<Engine>>, Id(id): Id) -> Outcome<StatusCode> {
    let destroyed = change(engine, move |all| {
        let name = find(all, &id)?.0.clone();
        all.remove(&name);
        Ok(StatusCode::NO_CONTENT)
    });
    destroyed.await
}

pub async fn get(
    State(engine): State<Arc<Engine>>,
    Id(id): Id,
    Query(shown): Query<Shown>,
) -> Outcome<Json<Value>> {
    let mut all = engine.vault().await?;
    let (name, secret) = find(&mut all, &id)?;
    Ok(Json(describe(name, secret, shown.include_placeholder != Some(false))))
}

pub async fn list(
    State(engine): State<Arc<Engine>>,
    Query(listing): Query<Listing>,
) -> Outcome<Response> {
    let all = engine.vault().await?;
    let entries = all.iter().map(|one| ((one.1.created_at_ms, one.1.id.clone()), one));
    let page = Page { limit: listing.limit, token: listing.next_token, is_oldest_first: false };
    page.of(entries.collect(), |(name, secret)| describe(name, secret, true))
}
