//! One sandbox's way out.

use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use sandbank_api::{Context, NetworkRules, Refusal, Result};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::AbortHandle;

use crate::contacts::{Contacts, Mark};
use crate::inject::{Authority, Injection, Injector};
use crate::names::{KnownNames, Resolved};
use crate::policy::Rules;
use crate::refusals::Refusals;
use crate::{Host, dns, kernel, limits, outward};

/// Holds a sandbox's rules, secrets and refusals. It outlives the sandbox's guests.
pub struct Gateway(Arc<State>);

pub struct State {
    pub host: Arc<Host>,
    pub sandbox: Mutex<String>,
    pub rules: watch::Sender<Rules>,
    pub injector: watch::Sender<Injector>,
    pub authority: Mutex<Option<Arc<Authority>>>,
    pub names: Mutex<KnownNames>,
    pub resolved: Mutex<Resolved>,
    pub lookups: Arc<Semaphore>,
    pub http2_connections: Arc<Semaphore>,
    refusals: Mutex<Refusals>,
    contacts: Mutex<Contacts>,
}

/// Serves one guest. Dropping it closes the listeners and resets every connection.
pub struct Attachment(AbortHandle);

impl Gateway {
    pub fn new(host: Arc<Host>, sandbox: &str, rules: &NetworkRules) -> Result<Self> {
        Ok(Self(Arc::new(State {
            host,
            sandbox: Mutex::new(sandbox.to_owned()),
            rules: watch::Sender::new(Rules::parse(rules)?),
            injector: watch::Sender::default(),
            authority: Mutex::default(),
            names: Mutex::default(),
            resolved: Mutex::default(),
            lookups: Arc::new(Semaphore::new(limits::LOOKUPS)),
            http2_connections: Arc::new(Semaphore::new(limits::HTTP2_CONNECTIONS)),
            refusals: Mutex::default(),
            contacts: Mutex::default(),
        })))
    }

    /// Sets the id that the log gives for its sandbox.
    pub fn rename(&self, sandbox: &str) {
        sandbox.clone_into(&mut self.0.sandbox.lock());
    }

    /// Open connections that the new rules refuse are reset.
    pub fn set_rules(&self, rules: &NetworkRules) -> Result<()> {
        self.0.rules.send_replace(Rules::parse(rules)?);
        Ok(())
    }

    /// Replaces the secrets and the header rules, for the next request on any connection. A relayed
    /// connection to a host that now has one is reset.
    pub fn set_injection(&self, authority: &Arc<Authority>, injection: &Injection) -> Result<()> {
        let injector = Injector::new(injection, &self.0.injector.borrow())?;
        *self.0.authority.lock() = Some(Arc::clone(authority));
        self.0.injector.send_replace(injector);
        Ok(())
    }

    pub fn mark(&self) -> Mark {
        self.0.contacts.lock().mark()
    }

    /// The hosts that were contacted, and those that were refused: the latest of each, sorted.
    pub fn hosts_since(&self, mark: Mark) -> (Vec<String>, Vec<String>) {
        self.0.contacts.lock().since(mark)
    }

    /// The latest, oldest first.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.0.refusals.lock().list()
    }

    /// The body at `url`. Each redirect is judged as the first request is.
    pub async fn download(&self, url: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
        outward::download(&self.0, url).await
    }

    /// Starts to serve the network namespace of `guest`, a pidfd. It blocks, and needs a tokio
    /// runtime. The error is `unsupported` if the kernel cannot do it.
    pub fn attach(&self, guest: BorrowedFd) -> Result<Attachment> {
        let (listener, datagrams) = kernel::set_up(guest)?;
        let listener = TcpListener::from_std(listener).during("watch a sandbox's connections")?;
        let datagrams = UdpSocket::from_std(datagrams).during("watch a sandbox's look-ups")?;
        let state = Arc::clone(&self.0);
        let task = tokio::spawn(async move {
            tokio::join!(outward::serve(&state, listener), dns::serve_udp(&state, datagrams))
        });
        Ok(Attachment(task.abort_handle()))
    }
}

impl State {
    /// Whether it matters which host a connection asks for.
    pub fn heeds_names(&self) -> bool {
        let has_names = self.rules.borrow().has_names();
        has_names || !self.injector.borrow().is_empty()
    }

    pub fn contact(&self, host: &str) {
        self.contacts.lock().contact(host);
    }

    /// `host` is the name or the address in `target`, or a name for that address.
    pub fn refuse(&self, target: &str, host: &str, reason: impl Display) {
        self.contacts.lock().refuse(host);
        let reason = reason.to_string();
        if self.refusals.lock().add(target, &reason) {
            tracing::info!(sandbox = *self.sandbox.lock(), to = target, reason, "network refused");
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub fn check_rules(rules: &NetworkRules) -> Result<()> {
    Rules::parse(rules).map(drop)
}

/// Tries the set-up on a guest that has no attachment.
pub fn probe(guest: BorrowedFd) -> Result<()> {
    kernel::set_up(guest).map(drop)
}
