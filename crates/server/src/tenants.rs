//! The tenants and the hashes of their keys. They are one document, which is a stored format.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandbank_api::limits::{MAX_KEYS, MAX_TENANTS};
use sandbank_api::{
    Context, CreateKey, Error, ErrorCode, KeyInfo, NewKey, Quota, Result, TenantInfo, now_ms,
    random_hex,
};
use sandbank_engine::{Cancel, Engine, check_quota, write_private};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::cluster::{Errand, Peers};
use crate::keys::new_key;

const FILE: &str = "tenants.json";
const VERSION: u32 = 1;
const MAX_TEXT_BYTES: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Book {
    version: u32,
    /// Goes up with each change.
    revision: u64,
    tenants: BTreeMap<String, Quota>,
    /// By the key's BLAKE3 hash, in hex.
    keys: HashMap<String, KeyInfo>,
}

pub struct Tenants {
    engine: Arc<Engine>,
    book: watch::Sender<Arc<Book>>,
    keeper: Keeper,
    turn: Mutex<()>,
}

pub enum Keeper {
    Folder(PathBuf),
    Cluster(Arc<Peers>),
}

impl Book {
    fn parse(bytes: Option<&[u8]>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Some(bytes) = bytes else { return Ok(Self { version: VERSION, ..Self::default() }) };
        let damaged = |error| Error::new(ErrorCode::Corrupt, format!("{FILE}: {error}"));
        match serde_json::from_slice(bytes).map_err(damaged)? {
            Versioned { version: ..=VERSION } => serde_json::from_slice(bytes).map_err(damaged),
            Versioned { version } => Err(Error::new(
                ErrorCode::Unsupported,
                format!(
                    "{FILE} has version {version}, and this release knows {VERSION}; upgrade Sandbank"
                ),
            )),
        }
    }

    /// The bytes of the document once `change` is made to `bytes`.
    fn revised(bytes: Option<&[u8]>, change: impl Fn(&mut Self) -> Result<()>) -> Result<Vec<u8>> {
        let mut book = Self::parse(bytes)?;
        change(&mut book)?;
        book.revision += 1;
        Ok(serde_json::to_vec(&book).map_err(std::io::Error::from)?)
    }

    pub fn key(&self, hash: &blake3::Hash) -> Option<&KeyInfo> {
        self.keys.get(hash.to_hex().as_str())
    }

    pub fn hash_of(&self, id: &str) -> Option<blake3::Hash> {
        self.keys.iter().find(|(_, key)| key.id == id)?.0.parse().ok()
    }

    /// Oldest first.
    pub fn keys(&self) -> Vec<KeyInfo> {
        let mut keys: Vec<_> = self.keys.values().cloned().collect();
        keys.sort_by_cached_key(|key| (key.created_at_ms, key.id.clone()));
        keys
    }

    pub fn tenants(&self) -> Vec<TenantInfo> {
        self.tenants.clone().into_iter().map(|(name, quota)| TenantInfo { name, quota }).collect()
    }

    fn enrol(&mut self, name: &str) -> Result<&mut Quota> {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if !is_plain || !(1..=MAX_TEXT_BYTES).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "a tenant's name is 1 to {MAX_TEXT_BYTES} letters, digits, hyphens and underscores"
            )));
        } else if self.tenants.len() >= MAX_TENANTS && !self.tenants.contains_key(name) {
            return Err(full(MAX_TENANTS, "tenants"));
        }
        Ok(self.tenants.entry(name.to_owned()).or_default())
    }
}

fn full(most: usize, things: &str) -> Error {
    Error::new(ErrorCode::LimitExceeded, format!("the server has its {most} {things}; remove some"))
}

fn missing(what: &str, name: &str) -> Error {
    Error::new(
        ErrorCode::NotFound,
        format!("there is no {what} {name:?}; `sandbank {what} ls` lists them"),
    )
}

impl Tenants {
    pub fn open(engine: Arc<Engine>, keeper: Keeper) -> Result<Arc<Self>> {
        let bytes = match &keeper {
            Keeper::Folder(folder) => read(folder)?,
            // The node reads them before it serves.
            Keeper::Cluster(_) => None,
        };
        let tenants =
            Self { engine, book: watch::Sender::default(), keeper, turn: Mutex::default() };
        tenants.take_up(bytes.as_deref())?;
        Ok(Arc::new(tenants))
    }

    /// Makes the document the current one, unless a later one is.
    pub fn take_up(&self, bytes: Option<&[u8]>) -> Result<()> {
        let new = Book::parse(bytes)?;
        self.book.send_if_modified(|book| {
            let is_later = new.revision > book.revision;
            if is_later {
                self.engine.set_quotas(new.tenants.clone().into_iter().collect());
                *book = Arc::new(new);
            }
            is_later
        });
        Ok(())
    }

    pub fn book(&self) -> Arc<Book> {
        Arc::clone(&self.book.borrow())
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Book>> {
        self.book.subscribe()
    }

    async fn change(&self, change: impl Fn(&mut Book) -> Result<()> + Sync) -> Result<()> {
        let _turn = self.turn.lock().await;
        let bytes = match &self.keeper {
            Keeper::Folder(folder) => tokio::task::block_in_place(|| {
                let bytes = Book::revised(read(folder)?.as_deref(), &change)?;
                // A key that was revoked must not come back after a power cut.
                write_private(folder, FILE, &bytes).during(FILE).map(|()| bytes)
            })?,
            Keeper::Cluster(peers) => {
                let bytes = peers.secret.change_tenants(|old| Book::revised(old, &change)).await?;
                peers.spread_news().await;
                bytes
            }
        };
        self.take_up(Some(&bytes))
    }

    /// Deletes what the tenant has, on every node.
    pub async fn clear_out(&self, tenant: &str, cancel: &Cancel) -> Result<()> {
        self.engine.clear_out(tenant, cancel).await?;
        let Keeper::Cluster(peers) = &self.keeper else { return Ok(()) };
        for member in peers.membership.members() {
            peers.ask(&member, &Errand::ClearOut { tenant: tenant.into() }).await?;
        }
        Ok(())
    }

    pub async fn create_key(&self, CreateKey { tenant, note, .. }: CreateKey) -> Result<NewKey> {
        if note.len() > MAX_TEXT_BYTES {
            return Err(Error::invalid(format!("a key's note has up to {MAX_TEXT_BYTES} bytes")));
        }
        let (key, id) = (new_key(), format!("ky{}", random_hex(8)));
        let info = KeyInfo { id, tenant, note, created_at_ms: now_ms() };
        self.change(|book| {
            book.enrol(&info.tenant)?;
            book.keys.insert(blake3::hash(key.as_bytes()).to_string(), info.clone());
            if book.keys.len() > MAX_KEYS { Err(full(MAX_KEYS, "keys")) } else { Ok(()) }
        })
        .await?;
        tracing::info!(key = info.id, tenant = info.tenant, "made a key");
        Ok(NewKey { key: key.into(), info })
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.change(|book| {
            let hash = book.hash_of(id).ok_or_else(|| missing("key", id))?;
            book.keys.remove(hash.to_hex().as_str());
            Ok(())
        })
        .await
        .inspect(|()| tracing::info!(key = id, "revoked a key"))
    }

    pub async fn set_quota(&self, name: String, quota: Quota) -> Result<TenantInfo> {
        check_quota(&quota)?;
        self.change(|book| book.enrol(&name).map(|own| *own = quota.clone())).await?;
        Ok(TenantInfo { name, quota })
    }

    pub async fn revoke_keys_of(&self, name: &str) -> Result<()> {
        self.change(|book| {
            book.keys.retain(|_, key| key.tenant != name);
            book.tenants.get(name).map(drop).ok_or_else(|| missing("tenant", name))
        })
        .await
    }

    pub async fn forget(&self, name: &str) -> Result<()> {
        self.change(|book| {
            book.keys.retain(|_, key| key.tenant != name);
            book.tenants.remove(name);
            Ok(())
        })
        .await
    }
}

fn read(folder: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(folder.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).during(FILE),
    }
}
