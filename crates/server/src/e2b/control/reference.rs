//! E2B's names for templates, `[NAMESPACE/]ALIAS[:TAG]`, and what they stand for here.
//!
//! A snapshot named `ALIAS` is the default tag, and one named `ALIAS:TAG` another. One with no such
//! name goes by its id. A build's id serves as a tag too. There is one team, so the namespace says
//! nothing.

use sandbank_api::{CODE_TEMPLATE, ListSnapshots, SnapshotInfo};
use sandbank_engine::Engine;
pub use sandbank_engine::is_snapshot_id;

use super::built::{Built, is_uuid};
use crate::e2b::failure::{Failure, Outcome};

pub const NAMESPACE: &str = "sandbank";
pub const DEFAULT_TAG: &str = "default";
/// The host image.
pub const BASE: &str = "base";

#[derive(Clone)]
pub struct Reference {
    pub alias: String,
    pub tag: Option<String>,
}

impl Reference {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let (name, tag) =
            text.split_once(':').map_or((&*text, None), |(name, tag)| (name, Some(tag)));
        let (namespace, alias) = name.split_once('/').unwrap_or((NAMESPACE, name));
        let is_plain = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let is_valid = [namespace, alias].into_iter().chain(tag).all(is_plain);
        is_valid.then(|| Self { alias: alias.to_owned(), tag: tag.map(str::to_owned) })
    }

    /// The one that a snapshot goes by.
    pub fn of(snapshot: &SnapshotInfo) -> Self {
        let name = snapshot.name.as_deref().unwrap_or_default();
        let named =
            Self::parse(name).filter(|named| named.snapshot_name() == name && !named.is_base());
        named.unwrap_or_else(|| Self { alias: snapshot.id.clone(), tag: None })
    }

    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    pub fn is_base(&self) -> bool {
        [BASE, "host"].contains(&&*self.alias)
    }

    pub fn snapshot_name(&self) -> String {
        match self.tag() {
            DEFAULT_TAG => self.alias.clone(),
            tag => format!("{}:{tag}", self.alias),
        }
    }

    /// With the namespace, unless it is an id.
    pub fn full_name(&self) -> Option<String> {
        (!is_snapshot_id(&self.alias)).then(|| format!("{NAMESPACE}/{}", self.alias))
    }

    /// With no tag, it means every tag.
    pub fn covers(&self, snapshot: &SnapshotInfo) -> bool {
        let other = Self::of(snapshot);
        (self.alias == other.alias && self.tag.as_ref().is_none_or(|tag| tag == other.tag()))
            || (self.alias == snapshot.id && self.tag() == DEFAULT_TAG)
    }
}

/// A name that a snapshot may be given.
pub fn new_name(text: &str) -> Outcome<Reference> {
    match Reference::parse(text) {
        Some(name) if name.is_base() || is_snapshot_id(&name.alias) => {
            Err(Failure::invalid(format!("Invalid name: {} is reserved", name.alias)))
        }
        Some(name) => Ok(name),
        None => Err(Failure::invalid(format!(
            "Invalid name: {text:?} is not NAME or NAME:TAG, of letters, digits, dots, hyphens and underscores"
        ))),
    }
}

/// All that were asked for by someone, oldest first.
pub async fn snapshots(engine: &Engine) -> Outcome<Vec<SnapshotInfo>> {
    Ok(engine.list_snapshots(ListSnapshots::default()).await?)
}

/// Less those whose name a newer one has taken. Newest first.
pub fn current(snapshots: Vec<SnapshotInfo>) -> Vec<(Reference, SnapshotInfo)> {
    let mut seen = std::collections::HashSet::new();
    let named = snapshots.into_iter().rev().map(|info| (Reference::of(&info), info));
    named.filter(|(name, _)| seen.insert(name.snapshot_name())).collect()
}

pub async fn find_build(engine: &Engine, alias: &str, id: &str) -> Outcome<Option<SnapshotInfo>> {
    let mut newest_first = snapshots(engine).await?.into_iter().rev();
    Ok(newest_first.find(|info| Reference::of(info).alias == alias && Built::of(info).id == id))
}

/// A built template hides an image of its name, since it is often named after its base.
pub async fn is_image(engine: &Engine, text: &str) -> Outcome<bool> {
    let has_image = engine.has_image(text);
    let Some(name) = Reference::parse(text).filter(|_| has_image && !text.contains('/')) else {
        return Ok(has_image);
    };
    Ok(!snapshots(engine).await?.iter().any(|info| name.covers(info) && Built::is_noted_in(info)))
}

/// What a sandbox can start from. With neither an image nor a snapshot, it is the host.
pub struct Template {
    pub id: String,
    pub image: Option<String>,
    pub snapshot: Option<SnapshotInfo>,
}

impl Template {
    /// Only among what the server has: a misspelt name must not fetch a stranger's image.
    pub async fn find(engine: &Engine, text: &str) -> Outcome<Self> {
        let reference = Reference::parse(text);
        if reference.as_ref().is_some_and(|name| name.is_base() && name.tag() == DEFAULT_TAG) {
            return Ok(Self { id: BASE.into(), image: None, snapshot: None });
        } else if is_image(engine, text).await? {
            return Ok(Self { id: text.into(), image: Some(text.into()), snapshot: None });
        }
        if let Some(name) = reference.as_ref().filter(|name| is_uuid(name.tag()))
            && let Some(info) = find_build(engine, &name.alias, name.tag()).await?
        {
            return Ok(Self { id: name.alias.clone(), image: None, snapshot: Some(info) });
        }
        let names = reference.map(|name| name.snapshot_name()).into_iter();
        for name in names.chain([text.to_owned()]) {
            match engine.snapshot_info(name).await {
                Ok(info) => {
                    return Ok(Self {
                        id: Reference::of(&info).alias,
                        image: None,
                        snapshot: Some(info),
                    });
                }
                Err(error) if error.code == sandbank_api::ErrorCode::NotFound => {}
                Err(error) => return Err(error.into()),
            }
        }
        match text {
            CODE_TEMPLATE => Ok(Self { id: text.into(), image: None, snapshot: None }),
            _ => Err(not_found(text)),
        }
    }
}

pub fn not_found(template: &str) -> Failure {
    Failure::not_found(format!(
        "template '{template}' not found; build it, or use {BASE}, a snapshot, or an image from `sandbank image ls`"
    ))
}
