//! One service, and what is known of it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandbank_api::limits::{READY_TIMEOUT, SERVICE_OUTPUT_BYTES};
use sandbank_api::{Exit, RawPath, Service, ServiceInfo, ServiceState, StartCommand};
use tokio::sync::watch;

use crate::Cancel;
use crate::commands::{OutputItem, OutputReader};

/// How much of its output an error repeats.
const QUOTED_BYTES: usize = 4096;

pub struct Daemon {
    pub name: String,
    pub service: Service,
    pub status: watch::Sender<Status>,
    pub output: Tail,
}

#[derive(Default)]
pub struct Status {
    /// `Stopped` exactly while it has no supervisor.
    pub state: ServiceState,
    /// Cancelled when its supervisor's machine ends, which the supervisor hears of a moment later.
    pub ending: Cancel,
    pub pid: Option<u32>,
    pub started_at_ms: Option<u64>,
    pub restarts: u64,
    pub exit: Option<Exit>,
    /// Why it has not got ready. Nobody waits for it while this is set.
    pub fault: Option<String>,
    /// The fault is that it is past its time limit.
    pub is_overdue: bool,
    /// For the supervisor to take.
    pub order: Option<Order>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    /// See that it is still ready.
    Check,
    Restart,
}

/// The end of some output.
#[derive(Default)]
pub struct Tail(Mutex<VecDeque<u8>>);

impl Tail {
    /// Resolves at the end of the output.
    pub async fn follow(&self, mut reader: OutputReader) {
        loop {
            match reader.next().await {
                OutputItem::Bytes(_, more) => {
                    let mut bytes = self.0.lock();
                    bytes.extend(&more[more.len().saturating_sub(SERVICE_OUTPUT_BYTES)..]);
                    let excess = bytes.len().saturating_sub(SERVICE_OUTPUT_BYTES);
                    bytes.drain(..excess);
                }
                OutputItem::Dropped(_) => {}
                OutputItem::Ended(_) => return,
            }
        }
    }

    fn last(&self, count: usize) -> String {
        let mut bytes = self.0.lock();
        let bytes = bytes.make_contiguous();
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(count)..]).into_owned()
    }

    pub fn quoted(&self) -> String {
        self.last(QUOTED_BYTES).trim_end().into()
    }
}

impl Daemon {
    pub fn new(name: &str, service: &Service) -> Arc<Self> {
        let (status, output) = Default::default();
        Arc::new(Self { name: name.into(), service: service.clone(), status, output })
    }

    pub fn info(&self) -> ServiceInfo {
        let status = self.status.borrow();
        ServiceInfo {
            name: self.name.clone(),
            command: self.service.command.clone().unwrap_or_else(|| self.service.argv.join(" ")),
            state: if status.ending.is_cancelled() { ServiceState::Stopped } else { status.state },
            pid: status.pid,
            started_at_ms: status.started_at_ms,
            restarts: status.restarts,
            exit: status.exit,
            error: status.fault.clone(),
            output: self.output.last(SERVICE_OUTPUT_BYTES),
        }
    }

    pub fn ready_timeout(&self) -> Duration {
        let asked = self.service.ready_timeout.map(Duration::try_from_secs_f64);
        asked.and_then(Result::ok).unwrap_or(READY_TIMEOUT)
    }

    /// Runs `check` as the service runs, or else the service itself.
    pub fn request(&self, check: Option<&str>) -> StartCommand {
        let Service { command, argv, user, cwd, env, .. } = self.service.clone();
        let mut request = StartCommand::default();
        request.script = check.or(command.as_deref()).map(RawPath::from);
        if check.is_none() {
            request.argv = argv.into_iter().map(RawPath::from).collect();
        }
        (request.user, request.cwd, request.env) = (user, cwd, env);
        request
    }

    /// Says whether the caller is now the one to supervise it.
    pub fn claim(&self) -> bool {
        self.status.send_if_modified(|status| {
            let is_free = status.state == ServiceState::Stopped;
            if is_free {
                *status = Status { state: ServiceState::Starting, ..Status::default() };
            }
            is_free
        })
    }

    pub fn order(&self, order: Order) {
        self.status.send_modify(|status| status.order = status.order.max(Some(order)));
    }

    /// Takes the next order, which makes it count as starting. Safe to drop midway.
    pub async fn next_order(&self) -> Order {
        self.until(|status| status.order.is_some()).await;
        let mut taken = None;
        self.status.send_modify(|status| {
            taken = status.order.take();
            (status.state, status.fault, status.is_overdue) = (ServiceState::Starting, None, false);
        });
        taken.unwrap_or(Order::Check)
    }

    /// Resolves once no supervisor of an ended machine is left.
    pub async fn caught_up(&self) {
        self.until(|it| it.state == ServiceState::Stopped || !it.ending.is_cancelled()).await;
    }

    pub async fn settled(&self) {
        self.until(|status| match status.state {
            ServiceState::Stopped => true,
            _ if status.order.is_some() => false,
            ServiceState::Ready | ServiceState::Finished => true,
            ServiceState::Starting | ServiceState::Restarting => status.fault.is_some(),
        })
        .await;
    }

    async fn until(&self, is_awaited: impl Fn(&Status) -> bool) {
        // This cannot fail while `self` holds the sender.
        let _ = self.status.subscribe().wait_for(is_awaited).await;
    }

    /// Why it is not ready, with its output.
    pub fn failure(&self) -> Option<String> {
        let status = self.status.borrow();
        let stopped = (status.state == ServiceState::Stopped).then_some("was stopped");
        let (name, fault) = (&self.name, status.fault.as_deref().or(stopped)?);
        Some(match self.output.quoted() {
            output if output.is_empty() => {
                format!("the service {name} {fault}; it printed nothing")
            }
            output => format!("the service {name} {fault}; its output ends with:\n{output}"),
        })
    }
}
