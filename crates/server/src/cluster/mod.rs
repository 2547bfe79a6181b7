//! The server as a node: it serves while it has a lease, takes over what lost nodes had, and hands
//! its own over when it is told to stop.

mod aim;
mod gather;
mod peers;
mod placement;
mod route;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::iter;
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result, is_volume_id};
use sandbank_cluster::{Advert, Member};
use sandbank_engine::{Claimed, Engine, Owner, Sandbox};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use aim::Subject;
pub use peers::{Errand, Peers};

use crate::tenants::Tenants;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// For claims that an earlier sweep could not take.
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);
const AT_ONCE: usize = 8;
/// How long a drain lets calls that are under way run first.
const DRAIN_GRACE: Duration = Duration::from_secs(2);
/// How long it then stays for requests that were sent here just before their sandbox left.
const DRAIN_STRAGGLERS: Duration = Duration::from_millis(500);
/// The pauses between a drain's tries double up to this, and so add up to under two minutes.
const LONGEST_DRAIN_PAUSE: Duration = Duration::from_secs(60);

pub struct Cluster {
    pub peers: Arc<Peers>,
    engine: Arc<Engine>,
    tenants: Arc<Tenants>,
    /// The term in which its claims were checked, for as long as that holds.
    serving: watch::Sender<Option<String>>,
    is_draining: AtomicBool,
    /// The node that last answered for each. A wrong one passes the request on.
    owners: Mutex<HashMap<(Owner, Subject), String>>,
    /// By node: the count in its advert, and how many creates went there since.
    sent: Mutex<HashMap<String, (usize, usize)>>,
    /// The view of the nodes at the last sweep, and when that was.
    swept: tokio::sync::Mutex<Option<(String, Instant)>>,
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorCode::Unavailable, message)
}

impl Cluster {
    pub async fn start(
        peers: Arc<Peers>,
        engine: Arc<Engine>,
        tenants: Arc<Tenants>,
    ) -> Result<Arc<Self>> {
        let (serving, is_draining, owners, sent, swept) = Default::default();
        let cluster =
            Arc::new(Self { peers, engine, tenants, serving, is_draining, owners, sent, swept });
        cluster.resume_serving(cluster.peers.membership.term()).await?;
        let own = Arc::clone(&cluster);
        tokio::spawn(async move {
            tokio::join!(own.watch_lease(), own.come_back(), own.keep_current())
        });
        Ok(cluster)
    }

    pub fn is_ready(&self) -> bool {
        self.is_serving() && !self.is_draining.load(Ordering::Acquire)
    }

    fn is_serving(&self) -> bool {
        let term = self.peers.membership.term();
        term.is_some() && *self.serving.borrow() == term
    }

    /// Resolves when the node next loses its lease.
    pub async fn until_cut_off(&self) {
        let mut changes = self.serving.subscribe();
        while changes.changed().await.is_ok() && changes.borrow().is_some() {}
    }

    fn advert(&self) -> Advert {
        let sandboxes = self.engine.usage().sandboxes;
        let room = self.engine.settings().max_sandboxes.saturating_sub(sandboxes);
        Advert {
            address: self.peers.address.clone(),
            is_open: self.is_ready(),
            sandboxes,
            room: if placement::is_short_of_memory() { 0 } else { room },
            cached: self.engine.cached(),
        }
    }

    async fn announce(&self) {
        self.peers.membership.advertise(self.advert());
        if self.peers.membership.renew().await.is_ok() {
            self.peers.spread_news().await;
        }
    }

    async fn resume_serving(&self, term: Option<String>) -> Result<()> {
        self.refresh().await?;
        self.engine.confirm_claims().await?;
        self.serving.send_replace(term);
        tracing::info!(node = self.peers.node(), "serving as a node");
        self.announce().await;
        Ok(())
    }

    async fn refresh(&self) -> Result<()> {
        self.tenants.take_up(self.peers.secret.read().await?.tenants.as_deref())?;
        self.peers.membership.look().await
    }

    /// Apart from [`Self::come_back`], which can take long, and meanwhile the lease can lapse.
    async fn watch_lease(&self) {
        loop {
            sleep(WATCH_INTERVAL).await;
            if self.peers.membership.term().is_none() {
                self.stop_serving().await;
            }
        }
    }

    async fn stop_serving(&self) {
        if self.serving.send_if_modified(|serving| serving.take().is_some()) {
            tracing::warn!("the node has no lease, so its sandboxes are frozen");
        }
        self.engine.cut_off().await;
    }

    async fn come_back(&self) {
        loop {
            sleep(WATCH_INTERVAL).await;
            let term = self.peers.membership.term();
            if term.is_none() || (self.is_serving() && !self.engine.is_cut_off()) {
                continue;
            }
            self.stop_serving().await;
            if let Err(error) = self.resume_serving(term).await {
                tracing::warn!(%error, "cannot check the node's claims");
                sleep(self.peers.membership.period()).await;
            }
        }
    }

    async fn keep_current(&self) {
        let membership = &self.peers.membership;
        let advertise = async {
            loop {
                membership.advertise(self.advert());
                if let Ok(common) = self.peers.secret.read().await
                    && let Err(error) = self.tenants.take_up(common.tenants.as_deref())
                {
                    tracing::error!(%error, "cannot read the tenants");
                }
                sleep(membership.period()).await;
            }
        };
        let sweep = async {
            loop {
                if let Err(error) = self.sweep().await {
                    tracing::warn!(%error, "cannot look for sandboxes without a node");
                }
                sleep(membership.period()).await;
            }
        };
        tokio::join!(advertise, sweep);
    }

    /// The same on nodes that know of the same nodes.
    fn view(&self) -> String {
        let members = self.peers.membership.members();
        let mut all: Vec<_> =
            members.iter().map(|one| (one.term.clone(), one.advert.is_open)).collect();
        all.extend(self.peers.membership.term().map(|term| (term, self.is_ready())));
        all.sort();
        blake3::hash(format!("{all:?}").as_bytes()).to_hex()[..16].to_owned()
    }

    /// Who is to take `id` if it has no node: by rendezvous hashing, on which all nodes agree.
    /// `None` is this one, also if no node is open.
    fn heir_of(&self, id: &str) -> Option<Arc<Member>> {
        let weight = |name: &str| *blake3::hash(format!("{name} {id}").as_bytes()).as_bytes();
        let others = self.peers.membership.members().into_iter().filter(|one| one.advert.is_open);
        let best = others.max_by_key(|one| weight(&one.name));
        best.filter(|best| !self.is_ready() || weight(&best.name) > weight(self.peers.node()))
    }

    /// Whether its node, as last seen, is this one or has no lease.
    fn is_vacant(&self, found: &Claimed) -> bool {
        found.node().is_none_or(|node| self.peers.membership.member(node).is_none())
    }

    /// Takes over its share of what has no node, unless it has since the nodes last changed.
    async fn sweep(&self) -> Result<()> {
        let (mut swept, view) = (self.swept.lock().await, self.view());
        let is_fresh =
            |(seen, at): &(String, Instant)| *seen == view && at.elapsed() < SWEEP_INTERVAL;
        if !self.is_ready() || swept.as_ref().is_some_and(is_fresh) {
            return Ok(());
        }
        let mut ids = self.engine.claimed_elsewhere().await?;
        // Nobody else takes what is claimed in this node's name, though its disk may be a new one.
        let reads_all = swept.is_none() && self.peers.has_new_folder;
        ids.retain(|id| reads_all || (!is_volume_id(id) && self.heir_of(id).is_none()));
        let read = iter(ids).map(|id| async move { self.engine.locate(false, &None, &id).await });
        let mut found = Vec::new();
        for read in read.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            match read {
                Err(error) if error.code == ErrorCode::Unavailable => return Err(error),
                Err(error) => tracing::error!(%error, "cannot read a claim"),
                Ok(claim) => found.extend(claim),
            }
        }
        self.peers.membership.look().await?;
        found.retain(|one| one.is_deleted() || (self.is_vacant(one) && self.may_take(one)));
        found
            .retain(|one| one.node() == Some(self.peers.node()) || self.heir_of(&one.id).is_none());
        let adopt = |one| async move {
            let _ = self
                .adopt(one)
                .await
                .inspect_err(|error| tracing::error!(%error, "a sandbox has no node"));
        };
        iter(found).for_each_concurrent(AT_ONCE, adopt).await;
        *swept = Some((view, Instant::now()));
        Ok(())
    }

    fn may_take(&self, found: &Claimed) -> bool {
        !found.is_pinned() || found.node() == Some(self.peers.node())
    }

    async fn adopt(&self, found: Claimed) -> Result<()> {
        let engine = Arc::clone(&self.engine);
        self.engine.operations.run(None, |_| async move { engine.adopt(found).await }).await
    }

    async fn run_errand(&self, errand: Errand) -> Result<()> {
        match errand {
            Errand::Refresh => self.refresh().await,
            Errand::Adopt { sandbox } => match self.engine.locate(false, &None, &sandbox).await? {
                Some(found) if found.node().is_none() && self.is_ready() => self.adopt(found).await,
                _ => Ok(()),
            },
            Errand::ClearOut { tenant } => {
                let engine = Arc::clone(&self.engine);
                let clear = |cancel| async move { engine.clear_out(&tenant, &cancel).await };
                self.engine.operations.run(None, clear).await
            }
        }
    }

    /// Hands every sandbox over. One that cannot be counts as lost with its node.
    pub async fn drain(&self) {
        self.is_draining.store(true, Ordering::Release);
        self.announce().await;
        let _ = timeout(DRAIN_GRACE, self.engine.operations.all_ended()).await;
        self.engine.close_to_new().await;
        let (mut left, mut pause) = (self.engine.sandboxes(), WATCH_INTERVAL);
        while !left.is_empty() && pause < LONGEST_DRAIN_PAUSE {
            let tries = iter(left).map(|sandbox| self.hand_over(sandbox)).buffer_unordered(AT_ONCE);
            left = tries.collect::<Vec<_>>().await.into_iter().flatten().collect();
            if !left.is_empty() {
                sleep(pause).await;
                pause *= 2;
            }
        }
        sleep(DRAIN_STRAGGLERS).await;
    }

    /// Gives the sandbox back after a failure.
    async fn hand_over(&self, sandbox: Arc<Sandbox>) -> Option<Arc<Sandbox>> {
        let announce = async {
            if let Some(heir) = self.heir_of(&sandbox.id) {
                // If this fails, a sweep or the next request has it taken.
                let _ = self.peers.ask(&heir, &Errand::Adopt { sandbox: sandbox.id.clone() }).await;
            }
        };
        let error = self.engine.hand_over(&sandbox, announce).await.err()?;
        tracing::error!(sandbox = sandbox.id, %error, "cannot hand a sandbox over");
        self.engine.sandbox(&sandbox.id).ok()
    }

    /// For when no process of a sandbox is left.
    pub async fn leave(&self) {
        match self.peers.membership.leave().await {
            Ok(()) => self.peers.spread_news().await,
            Err(error) => tracing::warn!(%error, "the node's lease is left to run out"),
        }
    }
}
