//! The secrets of one sandbox: what its gateway puts into requests, and what its commands are given.
//!
//! A sandbox has no process until a command starts, so nothing is set up before that.

mod bundle;
mod injection;
mod trust;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_api::Result;
use sandbank_network::{Authority, Injection};

use crate::blocking;
use crate::files::Files;
use crate::lender::{Lifecycle, OwnerRef};
use crate::machine::Machine;
use crate::network::Network;
use crate::record::Record;
use crate::services::Services;
use trust::Trust;

pub struct Secrets {
    owner: OwnerRef<dyn Lifecycle>,
    services: Arc<Services>,
    network: Arc<Network>,
    files: Arc<Files>,
    /// What the gateway has. Locked from reading the record until the gateway agrees with it.
    enforced: Mutex<Injection>,
    authority: Mutex<Option<Arc<Authority>>>,
    trust: tokio::sync::Mutex<Trust>,
}

impl Secrets {
    pub fn new(
        owner: OwnerRef<dyn Lifecycle>,
        services: &Arc<Services>,
        network: &Arc<Network>,
        files: &Arc<Files>,
    ) -> Arc<Self> {
        let (services, network, files) =
            (Arc::clone(services), Arc::clone(network), Arc::clone(files));
        let (enforced, authority, trust) = Default::default();
        Arc::new(Self { owner, services, network, files, enforced, authority, trust })
    }

    /// Each sandbox has its own, which stays the same for as long as it exists.
    fn authority(&self, record: &Record) -> Result<Arc<Authority>> {
        let mut known = self.authority.lock();
        if let Some(authority) = &*known {
            return Ok(Arc::clone(authority));
        }
        let seed = blake3::hash(record.token("certificate authority").as_bytes());
        Ok(Arc::clone(known.insert(Authority::from_seed(seed.as_bytes())?)))
    }

    /// Makes the gateway agree with the record, and with the vault as it was last read.
    pub fn enforce(&self) -> Result<()> {
        let mut enforced = self.enforced.lock();
        let record = self.owner.get()?.current_record();
        let wanted = injection::of(&record.secrets, &self.services.vaults.cached(&record.tenant));
        if *enforced != wanted {
            self.network.gateway.set_injection(&self.authority(&record)?, &wanted)?;
            *enforced = wanted;
        }
        Ok(())
    }

    /// Readies `machine` for a command that has the variables `own`, and gives all of its variables.
    pub async fn prepare(
        &self,
        machine: &Arc<Machine>,
        record: &Record,
        own: BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>> {
        let mut env = record.environment();
        if !record.secrets.needs_trust() {
            env.extend(own);
            return Ok(env);
        }
        let mut trust = self.trust.lock().await;
        if record.secrets.needs_vault() && !trust.is_for(machine) {
            let (services, tenant) = (Arc::clone(&self.services), record.tenant.clone());
            blocking(move || services.read_vault(&tenant)).await?;
        }
        self.enforce()?;
        let authority = self.authority(record)?.der().to_vec().into();
        trust.refresh((machine, &*self.files), authority, &env).await?;
        env.extend(own.clone());
        trust::name_lists(&mut env, &own);
        Ok(env)
    }
}
