//! A sandbox's services: programs that it keeps running.
//!
//! Each has a supervisor, a task that lasts as long as the sandbox's machine. The sandbox's owner
//! calls [`Daemons::supervise`] whenever a running sandbox lacks one, so a resume, a restart of the
//! server and a move between nodes are all the same case.

mod daemon;
mod ready;
mod supervisor;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use sandbank_api::{Error, ErrorCode, Result, Service, ServiceInfo, ServiceState};

use crate::commands::Commands;
use crate::lender::Lender;
use crate::{Cancel, unless_cancelled};
use daemon::{Daemon, Order, Status};

pub struct Daemons {
    all: Vec<Arc<Daemon>>,
    commands: Arc<Commands>,
    /// They wait for a caller's word, since the files that they need are still to come.
    is_deferred: AtomicBool,
}

impl Daemons {
    pub(crate) fn new(services: &BTreeMap<String, Service>, commands: Arc<Commands>) -> Self {
        let all = services.iter().map(|(name, service)| Daemon::new(name, service)).collect();
        Self { all, commands, is_deferred: false.into() }
    }

    /// By name.
    pub fn list(&self) -> Vec<ServiceInfo> {
        self.all.iter().map(|daemon| daemon.info()).collect()
    }

    pub(crate) fn defer(&self, is_deferred: bool) {
        self.is_deferred.store(is_deferred, Ordering::Release);
    }

    /// Whether one is about to have a process.
    pub(crate) fn is_restarting(&self) -> bool {
        let coming = [ServiceState::Starting, ServiceState::Restarting];
        self.all.iter().any(|daemon| coming.contains(&daemon.status.borrow().state))
    }

    pub(crate) fn is_first_starting(&self) -> bool {
        let is_first = |it: &Status| it.state == ServiceState::Starting && it.restarts == 0;
        self.all.iter().any(|daemon| is_first(&daemon.status.borrow()))
    }

    /// Starts those that have no supervisor.
    pub(crate) fn supervise(&self, owner: &Arc<impl Lender + 'static>) {
        if self.is_deferred.load(Ordering::Acquire) {
            return;
        }
        for daemon in self.all.iter().filter(|daemon| daemon.claim()) {
            let (daemon, commands) = (Arc::clone(daemon), Arc::clone(&self.commands));
            tokio::spawn(supervisor::run(daemon, commands, Arc::clone(owner).lend()));
        }
    }

    /// Comes before [`Self::supervise`] where the last machine may have only just ended.
    pub(crate) async fn caught_up(&self) {
        join_all(self.all.iter().map(|daemon| daemon.caught_up())).await;
    }

    /// Resolves once each is ready, or has failed to get ready.
    pub(crate) async fn settled(&self) {
        join_all(self.all.iter().map(|daemon| daemon.settled())).await;
    }

    /// Fails with the output of those that do not get ready.
    pub(crate) async fn require_ready(&self, cancel: &Cancel) -> Result<()> {
        let settle = async {
            // One may have ended for want of another, so it gets a new try whenever others came up.
            let mut failed_before = self.all.len();
            loop {
                self.settled().await;
                let failed: Vec<_> = self.all.iter().filter(|it| it.failure().is_some()).collect();
                let has_ended = |daemon: &&Arc<Daemon>| !daemon.status.borrow().is_overdue;
                if !(1..failed_before).contains(&failed.len()) || !failed.iter().all(has_ended) {
                    return failure_of(failed);
                }
                failed_before = failed.len();
                failed.iter().for_each(|daemon| daemon.order(Order::Restart));
            }
        };
        unless_cancelled(cancel, settle).await
    }

    /// Ends one, and returns once it is ready again.
    pub(crate) async fn restart(&self, name: &str, cancel: &Cancel) -> Result<()> {
        let daemon = self.all.iter().find(|daemon| daemon.name == name).ok_or_else(|| {
            Error::new(ErrorCode::NotFound, format!("the sandbox has no service {name:?}"))
        })?;
        daemon.order(Order::Restart);
        cancel.run_until_cancelled(daemon.settled()).await.ok_or_else(Error::cancelled)?;
        failure_of([daemon])
    }

    /// For after some processes were killed. Resolves once those that they belonged to are back.
    pub(crate) async fn recover(&self) {
        let live = self.all.iter().filter(|it| it.status.borrow().state != ServiceState::Finished);
        live.for_each(|daemon| daemon.order(Order::Check));
        self.settled().await;
    }
}

fn failure_of<'a>(daemons: impl IntoIterator<Item = &'a Arc<Daemon>>) -> Result<()> {
    let failures: Vec<_> = daemons.into_iter().filter_map(|daemon| daemon.failure()).collect();
    match failures.is_empty() {
        true => Ok(()),
        false => Err(Error::new(ErrorCode::ServiceFailed, failures.join("\n"))),
    }
}
