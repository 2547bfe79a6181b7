//! This node's Lease, and what it has seen of the others'.
//!
//! No two clocks are compared. A holder trusts its lease for two thirds of its length from when it
//! sent a renewal. Another node clears the holder once it has itself seen no renewal for the whole
//! length, by a compare-and-swap that a renewal defeats.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result, random_hex};

use crate::{Advert, Member, Settings, ask};

const CLUSTER_LABEL: &str = "sandbank/cluster";
const ADVERT: &str = "sandbank/advert";

pub struct Membership {
    pub settings: Settings,
    api: Api<Lease>,
    /// Its term, and until when it trusts it.
    own: Mutex<Option<(String, Instant)>>,
    advert: Mutex<Advert>,
    /// Held for a write to its own lease. It says whether the node has left.
    writing: tokio::sync::Mutex<bool>,
    /// Held for a look, so that no older one follows a newer.
    sightings: tokio::sync::Mutex<Sightings>,
    members: Mutex<BTreeMap<String, Arc<Member>>>,
    last_departure: Mutex<Instant>,
}

#[derive(Default)]
struct Sightings {
    /// By the lease's name: its version, and since when it has been seen to have it.
    unchanged: BTreeMap<String, (Option<String>, Instant)>,
    last_look: Option<Instant>,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

impl Membership {
    pub(crate) fn new(api: Api<Lease>, settings: Settings) -> Self {
        let (own, advert, writing, sightings, members) = Default::default();
        Self {
            settings,
            api,
            own,
            advert,
            writing,
            sightings,
            members,
            last_departure: Instant::now().into(),
        }
    }

    /// How often a node renews, and looks at the others.
    pub fn period(&self) -> Duration {
        self.settings.lease / 6
    }

    /// `None` while it has no lease that it can trust.
    pub fn term(&self) -> Option<String> {
        self.own.lock().clone().filter(|(_, until)| Instant::now() < *until).map(|(term, _)| term)
    }

    /// It goes out with the next renewal.
    pub fn advertise(&self, advert: Advert) {
        *self.advert.lock() = advert;
    }

    /// The other nodes, by name.
    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.lock().values().cloned().collect()
    }

    pub fn member(&self, name: &str) -> Option<Arc<Member>> {
        self.members.lock().get(name).cloned()
    }

    /// For how long it has known of every node that there was.
    pub fn known_for(&self) -> Duration {
        self.last_departure.lock().elapsed()
    }

    fn lease_name(&self) -> String {
        format!("{}.{}", self.settings.name, self.settings.node)
    }

    async fn write(&self, lease: &Lease) -> Result<()> {
        let (limit, options) = (self.settings.lease, PostParams::default());
        match lease.resource_version() {
            Some(_) => ask(limit, self.api.replace(&lease.name_any(), &options, lease)).await,
            None => ask(limit, self.api.create(&options, lease)).await,
        }
        .map(drop)
    }

    /// Renews its lease, or takes it if it is free or was held from this data folder.
    pub async fn renew(&self) -> Result<()> {
        let has_left = self.writing.lock().await;
        if *has_left {
            return Ok(());
        }
        let Settings { name, node, folder_id, lease: length, .. } = &self.settings;
        let mut lease =
            ask(*length, self.api.get_opt(&self.lease_name())).await?.unwrap_or_default();
        // Taken away at once if the lease is not as it was left.
        let kept = {
            let mut own = self.own.lock();
            own.take_if(|(term, _)| holder(&lease) != Some(term));
            own.clone().map(|(term, _)| term)
        };
        if holder(&lease).is_some_and(|holder| !holder.starts_with(folder_id)) {
            let message = format!("a node with another data folder has the name {node}");
            return Err(Error::new(ErrorCode::Busy, message));
        }
        let term = kept.unwrap_or_else(|| format!("{folder_id}-{}", random_hex(8)));
        let advert = serde_json::to_string(&*self.advert.lock()).map_err(std::io::Error::from)?;
        lease.metadata.name = Some(self.lease_name());
        lease.labels_mut().insert(CLUSTER_LABEL.into(), name.clone());
        lease.annotations_mut().insert(ADVERT.into(), advert);
        let spec = lease.spec.get_or_insert_default();
        (spec.holder_identity, spec.renew_time) =
            (Some(term.clone()), Some(MicroTime(Timestamp::now())));
        spec.lease_duration_seconds = Some(length.as_secs_f64().ceil() as i32);
        let sent = Instant::now();
        self.write(&lease).await?;
        *self.own.lock() = Some((term, sent + *length * 2 / 3));
        Ok(())
    }

    /// Gives its lease up, so that the others need not wait for its end.
    pub async fn leave(&self) -> Result<()> {
        let mut has_left = self.writing.lock().await;
        *has_left = true;
        let Some((term, _)) = self.own.lock().take() else { return Ok(()) };
        let lease = ask(self.settings.lease, self.api.get(&self.lease_name())).await?;
        if holder(&lease) == Some(&term) { self.clear(lease).await } else { Ok(()) }
    }

    async fn clear(&self, mut lease: Lease) -> Result<()> {
        lease.spec.get_or_insert_default().holder_identity = None;
        self.write(&lease).await
    }

    /// Reads the leases afresh, and clears those that have run out.
    pub async fn look(&self) -> Result<()> {
        let mut sightings = self.sightings.lock().await;
        let Settings { name, node, lease: length, .. } = &self.settings;
        let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={name}"));
        let leases = ask(*length, self.api.list(&ours)).await?.items;
        let now = Instant::now();
        let mut before = std::mem::take(&mut sightings.unchanged);
        // While the API server was away nobody could renew, so each gets its whole time again.
        if sightings.last_look.replace(now).is_some_and(|last| now - last > *length / 2) {
            before.clear();
        }
        let mut members = BTreeMap::new();
        for lease in leases {
            let Some(term) = holder(&lease).map(str::to_owned) else { continue };
            let (lease_name, version) = (lease.name_any(), lease.resource_version());
            let seen = before.remove(&lease_name).filter(|(seen, _)| *seen == version);
            let since = seen.map_or(now, |(_, since)| since);
            let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
            let limit = seconds
                .map_or(*length, |seconds| Duration::from_secs(seconds.unsigned_abs().into()));
            if now - since > limit && self.clear(lease.clone()).await.is_ok() {
                tracing::warn!(lease = lease_name, "a node is lost");
                continue;
            }
            sightings.unchanged.insert(lease_name.clone(), (version, since));
            let advert =
                lease.annotations().get(ADVERT).and_then(|json| serde_json::from_str(json).ok());
            let other = lease_name.strip_prefix(&format!("{name}.")).filter(|other| other != node);
            let Some(name) = other.map(str::to_owned) else { continue };
            let known = self.member(&name).filter(|known| known.term == term);
            let gone = known.map(|known| known.gone.clone()).unwrap_or_default();
            members.insert(
                name.clone(),
                Arc::new(Member { name, term, advert: advert.unwrap_or_default(), gone }),
            );
        }
        let mut current = self.members.lock();
        for old in current.values() {
            if members.get(&old.name).is_none_or(|new| new.term != old.term) {
                *self.last_departure.lock() = Instant::now();
                old.gone.cancel();
            }
        }
        *current = members;
        Ok(())
    }

    /// Renews and looks, for as long as it is polled. A slow look holds up no renewal.
    pub async fn keep_up(&self) {
        tokio::join!(
            self.repeat("renew the lease", || self.renew()),
            self.repeat("list the nodes", || self.look())
        );
    }

    async fn repeat<F: Future<Output = Result<()>>>(&self, step: &str, work: impl Fn() -> F) {
        loop {
            let next = tokio::time::Instant::now() + self.period();
            if let Err(error) = work().await {
                tracing::warn!(%error, "cannot {step}");
            }
            tokio::time::sleep_until(next).await;
        }
    }
}
