//! Finding out whether a service is ready.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{Error, Ready, Result, StartCommand};

use super::daemon::Tail;
use super::supervisor::Supervisor;
use crate::commands::{Commands, Ending};
use crate::{Cancel, detached};

/// A service with no check is ready after this, which is enough for a mistyped command to fail.
const MOMENT: Duration = Duration::from_millis(200);
const FIRST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
/// Between the checks of a service that is past its time limit.
const OVERDUE_INTERVAL: Duration = Duration::from_secs(5);

impl Supervisor {
    /// Past the time limit it notes a fault, and goes on trying. Safe to drop midway.
    pub(super) async fn until_ready(&self) {
        // A process that was killed in a pause may keep its port open until just after the thaw.
        if self.machine.is_paused() {
            self.sleep(MOMENT).await;
        }
        if self.daemon.service.ready.is_none() {
            return self.sleep(MOMENT).await;
        }
        let (limit, mut interval) = (self.daemon.ready_timeout(), FIRST_INTERVAL);
        let mut reason = "its check has not ended".to_owned();
        let in_time = async {
            while let Err(error) = self.check().await {
                reason = error.message;
                self.sleep(interval).await;
                interval = LONGEST_INTERVAL.min(interval * 3 / 2);
            }
        };
        tokio::select! {
            () = in_time => return,
            () = self.sleep(limit) => {}
        }
        let fault = format!(
            "was not ready within its ready_timeout of {} seconds ({reason})",
            limit.as_secs_f64()
        );
        self.daemon.status.send_modify(|it| (it.fault, it.is_overdue) = (Some(fault), true));
        while self.check().await.is_err() {
            self.sleep(OVERDUE_INTERVAL).await;
        }
    }

    /// One try. Safe to drop midway.
    pub(super) async fn check(&self) -> Result<()> {
        match &self.daemon.service.ready {
            None => Ok(()),
            Some(Ready::Port(port)) => self.machine.connect_port(*port).await.map(drop),
            Some(Ready::Command(check)) => {
                let mut request = self.daemon.request(Some(check));
                request.timeout = Some(self.daemon.ready_timeout().as_secs_f64());
                let abandoned = Cancel::new();
                let _waiting = abandoned.clone().drop_guard();
                detached(run(Arc::clone(&self.commands), request, abandoned)).await
            }
        }
    }
}

async fn run(commands: Arc<Commands>, request: StartCommand, abandoned: Cancel) -> Result<()> {
    let (command, reader) =
        commands.start_for_service(request, Ending::default(), &abandoned).await?;
    let output = Tail::default();
    if abandoned.run_until_cancelled(output.follow(reader)).await.is_none() {
        return command.signal(None).await.and(Err(Error::cancelled()));
    }
    match (command.wait().await.exit.map_or(-1, |exit| exit.code), output.quoted()) {
        (0, _) => Ok(()),
        (code, said) if said.is_empty() => {
            Err(Error::invalid(format!("its check exits with {code}")))
        }
        (code, said) => Err(Error::invalid(format!("its check exits with {code}: {said}"))),
    }
}
