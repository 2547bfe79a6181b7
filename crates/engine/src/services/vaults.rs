//! The secrets that each tenant keeps by name, for its sandboxes' header rules to refer to.
//!
//! A tenant's vault is one sealed document: a file in the data folder, or in a cluster an entry of
//! the store's ledger.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::{Context, Error, ErrorCode, Result, Secret};
use sandbank_store::Tag;
use serde::{Deserialize, Serialize};

use super::Services;
use crate::state::{KEY_FILE, Seal, write_private};
use crate::tenant::Owner;

const KIND: &str = "vault";
const TRIES: usize = 50;

#[derive(Clone, Serialize, Deserialize)]
pub struct VaultSecret {
    pub id: String,
    pub value: Secret,
    /// What stands for it in a header rule.
    pub placeholder: String,
    /// Counts its values, from 1.
    pub version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created_at_ms: u64,
    pub updated_at_ms: u64,
}

/// By name.
pub type VaultSecrets = BTreeMap<String, VaultSecret>;

#[derive(Default, Serialize, Deserialize)]
pub struct Vault {
    /// Goes up with each change.
    pub revision: u64,
    pub secrets: VaultSecrets,
}

#[derive(Default)]
pub struct Vaults {
    cache: Mutex<HashMap<Owner, Arc<Vault>>>,
    /// A file has no compare-and-swap.
    changing: Mutex<()>,
}

impl Vaults {
    /// The latest that this node has read or written.
    pub fn cached(&self, owner: &Owner) -> Arc<Vault> {
        self.cache.lock().get(owner).cloned().unwrap_or_default()
    }

    fn remember(&self, owner: &Owner, vault: Vault) -> Arc<Vault> {
        let mut cache = self.cache.lock();
        let known = cache.entry(owner.clone()).or_default();
        if vault.revision > known.revision {
            *known = Arc::new(vault);
        }
        Arc::clone(known)
    }
}

fn name_of(owner: &Owner) -> String {
    owner.as_ref().map_or("main".into(), |tenant| format!("tenant-{tenant}"))
}

/// Every call blocks.
impl Services {
    pub fn read_vault(&self, owner: &Owner) -> Result<Arc<Vault>> {
        let name = name_of(owner);
        Ok(self.vaults.remember(owner, self.open_vault(&name, self.fetch_vault(&name)?.0)?))
    }

    /// `change` may run more than once.
    pub fn change_vault<T>(
        &self,
        owner: &Owner,
        change: impl Fn(&mut VaultSecrets) -> Result<T>,
    ) -> Result<T> {
        let (name, _changing) = (name_of(owner), self.vaults.changing.lock());
        for _ in 0..TRIES {
            let (bytes, tag) = self.fetch_vault(&name)?;
            let mut vault = self.open_vault(&name, bytes)?;
            let outcome = change(&mut vault.secrets)?;
            vault.revision += 1;
            if self.swap_vault(&name, self.vault_seal()?.close(&name, &vault)?, tag)? {
                self.vaults.remember(owner, vault);
                return Ok(outcome);
            }
        }
        Err(Error::new(ErrorCode::Busy, "the secrets keep changing; try again"))
    }

    fn vault_seal(&self) -> Result<Seal> {
        match &self.settings.node {
            Some(node) => Seal::new(KIND, &node.secret),
            None => self.state.key.seal(KIND),
        }
    }

    fn open_vault(&self, name: &str, bytes: Option<Vec<u8>>) -> Result<Vault> {
        let Some(bytes) = bytes else { return Ok(Vault::default()) };
        self.vault_seal()?.open(name, &bytes)?.ok_or_else(|| {
            let message = format!(
                "the vault {name} is damaged, or was sealed with another {KEY_FILE} or in another \
                 cluster; put the key back, or remove the vault"
            );
            Error::new(ErrorCode::Corrupt, message)
        })
    }

    fn fetch_vault(&self, name: &str) -> Result<(Option<Vec<u8>>, Option<Tag>)> {
        if let Some(cluster) = &self.cluster {
            return Ok(cluster.ledger().read(&format!("vaults/{name}"))?.unzip());
        }
        match std::fs::read(self.settings.data_dir.join(format!("{name}.vault"))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok((None, None)),
            read => Ok((Some(read.during("cannot read the secrets")?), None)),
        }
    }

    fn swap_vault(&self, name: &str, bytes: Vec<u8>, from: Option<Tag>) -> Result<bool> {
        let Some(cluster) = &self.cluster else {
            let written = write_private(&self.settings.data_dir, &format!("{name}.vault"), &bytes);
            return written.during("cannot store the secrets").map(|()| true);
        };
        // A swap that seems to have failed may only have lost its reply.
        Ok(cluster.ledger().swap(&format!("vaults/{name}"), bytes.clone(), from.as_ref())?
            || self.fetch_vault(name)?.0 == Some(bytes))
    }
}
