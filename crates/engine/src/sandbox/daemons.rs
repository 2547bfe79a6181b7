//! When a sandbox's services run.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{ErrorCode, Result, ServiceInfo, StartServices};

use super::{Phase, Sandbox};
use crate::Cancel;

/// How long a command or a connection waits for services that are on their way.
const BRIEF_WAIT: Duration = Duration::from_secs(10);

impl Sandbox {
    /// Starts the services that should run and do not, and waits for none.
    pub(crate) fn keep_services(self: &Arc<Self>) {
        if self.phase() == Phase::Running && self.require_staying().is_ok() {
            self.daemons.supervise(self);
        }
    }

    /// The last step of a create. A fork is made even if a service fails, since its files may be
    /// wanted to mend that.
    pub(crate) async fn start_first_services(
        self: &Arc<Self>,
        is_deferred: bool,
        is_fork: bool,
        cancel: &Cancel,
    ) -> Result<()> {
        self.daemons.defer(is_deferred);
        if is_deferred {
            return Ok(());
        }
        self.daemons.supervise(self);
        match self.require_services(cancel).await {
            Err(error) if is_fork && error.code == ErrorCode::ServiceFailed => {
                self.start_warnings.lock().push(error.message);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// A failure names the variables that the template left out, which are a likely cause.
    async fn require_services(&self, cancel: &Cancel) -> Result<()> {
        self.daemons.require_ready(cancel).await.map_err(|mut error| {
            let record = self.record();
            let withheld = record.base.iter().flat_map(|base| &base.info.settings.withheld);
            for name in withheld.filter(|name| !record.env.contains_key(*name)) {
                error.message += &format!("\nthe template did not keep {name}; set it again");
            }
            error
        })
    }

    /// Starts those that a create deferred, or restarts one, and returns once they are ready.
    pub async fn start_services(
        self: &Arc<Self>,
        request: StartServices,
        cancel: &Cancel,
    ) -> Result<Vec<ServiceInfo>> {
        self.wake().await?;
        self.daemons.defer(false);
        self.keep_services();
        match &request.restart {
            Some(name) => self.daemons.restart(name, cancel).await?,
            None => self.require_services(cancel).await?,
        }
        Ok(self.daemons.list())
    }

    /// Resolves once each service is ready or has failed, or the sandbox no longer runs.
    pub(super) async fn await_services(self: &Arc<Self>) {
        self.daemons.caught_up().await;
        self.keep_services();
        self.while_running(self.daemons.settled()).await;
    }

    pub(super) async fn while_running(&self, wait: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = wait => {}
            () = self.until_not_running() => {}
        }
    }

    /// A command that comes right after a restart of the server, or a move, finds them up.
    pub(super) async fn await_first_start(self: &Arc<Self>) {
        self.keep_services();
        if self.daemons.is_first_starting() {
            self.await_services_briefly().await;
        }
    }

    pub(super) async fn await_services_briefly(self: &Arc<Self>) {
        let _ = tokio::time::timeout(BRIEF_WAIT, self.await_services()).await;
    }
}
