//! Keeps one service running for as long as one machine lasts. Its clock stands still in a pause.

use std::sync::Arc;
use std::time::Duration;

use sandbank_api::{ErrorCode, Exit, Result, ServiceState, now_ms};

use super::daemon::{Daemon, Order};
use crate::commands::{Command, Commands, Ending};
use crate::machine::Machine;

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// A service that has run this long starts again from the first back-off.
const STEADY: Duration = Duration::from_secs(10);
/// How often the children of a service that has put itself in the background are looked for.
const CHILD_CHECK: Duration = Duration::from_millis(500);
/// How long an ended service's last output is waited for.
const LAST_OUTPUT: Duration = Duration::from_secs(1);
/// How long after a machine has failed to start it is tried again.
const RETRY_MACHINE: Duration = Duration::from_secs(5);

pub struct Supervisor {
    pub daemon: Arc<Daemon>,
    pub commands: Arc<Commands>,
    pub machine: Arc<Machine>,
}

/// How one run of a service ended.
enum End {
    /// By a caller's doing, so it starts again at once.
    Ordered,
    Finished,
    /// With the reason, if it never got ready.
    Failed(Option<String>),
    /// The sandbox does not run.
    Stopped,
}

/// Follows [`Daemon::claim`].
pub async fn run(
    daemon: Arc<Daemon>,
    commands: Arc<Commands>,
    machine: impl Future<Output = Result<Arc<Machine>>>,
) {
    match machine.await {
        Ok(machine) => {
            daemon.status.send_modify(|it| it.ending = machine.ending.clone());
            let supervisor = Supervisor { daemon: Arc::clone(&daemon), commands, machine };
            // All that it drops midway ends with the machine.
            supervisor.machine.ending.run_until_cancelled(supervisor.keep_running()).await;
        }
        Err(error) => {
            daemon.status.send_modify(|it| it.fault = Some(format!("cannot start: {error}")));
            tokio::time::sleep(RETRY_MACHINE).await;
        }
    }
    daemon.status.send_modify(|it| (it.state, it.pid) = (ServiceState::Stopped, None));
}

impl Supervisor {
    pub(super) async fn sleep(&self, time: Duration) {
        self.machine.until(Some(self.machine.clock() + time)).await;
    }

    fn enter(&self, state: ServiceState, fault: Option<String>) {
        let status = &self.daemon.status;
        status.send_modify(|it| (it.state, it.fault, it.is_overdue) = (state, fault, false));
    }

    async fn keep_running(&self) {
        let mut back_off = FIRST_BACK_OFF;
        loop {
            // Nothing starts in a pause.
            self.sleep(Duration::ZERO).await;
            let began = self.machine.clock();
            match self.run_once().await {
                End::Stopped if self.machine.is_paused() => continue,
                End::Stopped => return,
                End::Ordered => back_off = FIRST_BACK_OFF,
                End::Finished => {
                    self.enter(ServiceState::Finished, None);
                    self.daemon.next_order().await;
                }
                End::Failed(fault) => {
                    if self.machine.clock() >= began + STEADY {
                        back_off = FIRST_BACK_OFF;
                    }
                    self.enter(ServiceState::Restarting, fault);
                    back_off = tokio::select! {
                        _ = self.daemon.next_order() => FIRST_BACK_OFF,
                        () = self.sleep(back_off) => LONGEST_BACK_OFF.min(back_off * 2),
                    };
                }
            }
            self.daemon.status.send_modify(|it| {
                (it.state, it.restarts) = (ServiceState::Starting, it.restarts + 1);
            });
        }
    }

    /// Leaves no process behind.
    async fn run_once(&self) -> End {
        let (daemon, ending) =
            (&self.daemon, Ending { awaits_children: true, ..Ending::default() });
        let started =
            self.commands.start_for_service(daemon.request(None), ending, &self.machine.ending);
        let (command, reader) = match started.await {
            Ok(started) => started,
            Err(error) if error.code == ErrorCode::NotRunning => return End::Stopped,
            Err(error) => return End::Failed(Some(format!("cannot start: {error}"))),
        };
        let pid = command.info().pid;
        daemon.status.send_modify(|it| (it.pid, it.started_at_ms) = (Some(pid), Some(now_ms())));
        let listener = Arc::clone(daemon);
        let output = tokio::spawn(async move { listener.output.follow(reader).await });

        let end = self.watch(&command).await;
        if let Err(error) = command.signal(None).await {
            tracing::warn!(service = daemon.name, %error, "cannot end a service's processes");
        }
        let _ = tokio::time::timeout(LAST_OUTPUT, output).await;
        daemon.status.send_modify(|it| (it.pid, it.exit) = (None, command.info().exit));
        end
    }

    async fn watch(&self, command: &Arc<Command>) -> End {
        let (mut was_ready, mut is_in_doubt) = (false, false);
        let ended = self.until_ended(command);
        tokio::pin!(ended);
        let (exit, had_children) = loop {
            let is_starting = !was_ready || is_in_doubt;
            tokio::select! {
                biased;
                ended = &mut ended => break ended,
                order = self.daemon.next_order() => match order {
                    Order::Restart => return End::Ordered,
                    Order::Check => is_in_doubt = true,
                },
                () = self.until_ready(), if is_starting => {
                    (was_ready, is_in_doubt) = (true, false);
                    self.enter(ServiceState::Ready, None);
                }
            }
        };
        if is_in_doubt {
            return End::Ordered;
        }
        let has_check = self.daemon.service.ready.is_some();
        let mut fault = match exit {
            Some(Exit { code: 0, .. }) if had_children && !has_check => "ended".into(),
            Some(Exit { code: 0, .. }) => match self.check().await {
                Ok(()) => return End::Finished,
                Err(error) => format!("exited with 0 ({error})"),
            },
            Some(Exit { out_of_memory: true, .. }) => "ran out of memory".into(),
            Some(Exit { code, .. }) => format!("exited with {code}"),
            None => "ended".to_owned(),
        };
        fault += " before it was ready";
        End::Failed((!was_ready).then_some(fault))
    }

    /// A program that exits with 0 and leaves children has put itself in the background, and lasts
    /// as long as they do. Also says whether it did that.
    async fn until_ended(&self, command: &Arc<Command>) -> (Option<Exit>, bool) {
        let (exit, mut had_children) = (command.wait().await.exit, false);
        while exit.is_some_and(|exit| exit.code == 0) && command.has_processes().await {
            had_children = true;
            self.sleep(CHILD_CHECK).await;
        }
        (exit, had_children)
    }
}
