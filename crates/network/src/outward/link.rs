//! Where one connection leads, and whether it still may.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::route::{Claim, Hop, Refused, Route, Router, Target};
use crate::gateway::State;

pub struct Link {
    pub state: Arc<State>,
    pub target: Target,
    current: Mutex<Option<Current>>,
}

/// All that it takes to judge the connection again.
#[derive(Clone)]
struct Current {
    claim: Claim,
    is_plain: bool,
    route: Route,
    is_relayed_tls: bool,
}

impl Link {
    pub fn new(state: Arc<State>, target: Target) -> Self {
        Self { state, target, current: Mutex::default() }
    }

    pub async fn find(&self, claim: &Claim, is_plain: bool) -> Result<Vec<Route>, Refused> {
        Router { state: &self.state, target: &self.target, is_plain }.find(claim).await
    }

    /// The route that is being dialled, or has been.
    pub fn route(&self) -> Option<Route> {
        self.current.lock().as_ref().map(|current| current.route.clone())
    }

    /// Keeps the present hop for `claim`, if it is among `routes`.
    pub fn keep(&self, claim: &Claim, is_plain: bool, routes: &[Route]) -> bool {
        let hop = self.route().map(|route| route.hop);
        let same = routes.iter().find(|route| Some(&route.hop) == hop.as_ref());
        same.map(|route| self.follow(claim, is_plain, route)).is_some()
    }

    pub async fn dial(
        &self,
        claim: &Claim,
        is_plain: bool,
        routes: &[Route],
    ) -> io::Result<TcpStream> {
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for route in routes {
            self.follow(claim, is_plain, route);
            outcome = route.hop.dial().await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn follow(&self, claim: &Claim, is_plain: bool, route: &Route) {
        let (claim, route) = (claim.clone(), route.clone());
        *self.current.lock() = Some(Current { claim, is_plain, route, is_relayed_tls: false });
    }

    /// From now on, a secret for its host ends the connection, so that the program makes another.
    pub fn relay_tls(&self) {
        self.current.lock().iter_mut().for_each(|current| current.is_relayed_tls = true);
    }

    /// Lets the open connection go on under another claim, if that leads to the same place.
    pub async fn change_claim(&self, claim: &Claim) -> io::Result<()> {
        let current = self.current.lock().clone().ok_or(io::ErrorKind::NotConnected)?;
        if current.claim != *claim {
            let routes = self.find_again(&current, claim).await;
            let routes = routes.map_err(|reason| self.refuse(claim, reason))?;
            if !self.keep(claim, current.is_plain, &routes) {
                return Err(self.refuse(claim, "the connection leads to another host"));
            }
        }
        self.note_contact();
        Ok(())
    }

    /// Judges again whenever the rules or the secrets change.
    pub async fn until_refused(&self) -> io::Error {
        let (mut rules, mut injector) =
            (self.state.rules.subscribe(), self.state.injector.subscribe());
        loop {
            if let Err(reason) = self.target.judge_address(&self.state) {
                return self.refuse(&Claim::Other, reason);
            }
            let current = self.current.lock().clone();
            if let Some(current) = current {
                let routes = match self.find_again(&current, &current.claim).await {
                    Ok(routes) => routes,
                    Err(reason) => return self.refuse(&current.claim, reason),
                };
                let has_secret =
                    matches!(&current.claim, Claim::Name(name) if injector.borrow().covers(name));
                let is_moved = !routes.iter().any(|route| route.hop == current.route.hop);
                if is_moved || (current.is_relayed_tls && has_secret) {
                    return io::ErrorKind::ConnectionAborted.into();
                }
            }
            // The senders live as long as the state does.
            tokio::select! {
                _ = rules.changed() => {}
                _ = injector.changed() => {}
            }
        }
    }

    async fn find_again(&self, current: &Current, claim: &Claim) -> Result<Vec<Route>, Refused> {
        let mut target = self.target.clone();
        // An address that the server found for a name stays good, though the name may have moved.
        if let Hop::Direct(address) = current.route.hop
            && address != target.address
        {
            let names = vec![current.route.host.clone()];
            target = Target::new(address, names).map_err(|error| error.to_string())?;
        }
        Router { state: &self.state, target: &target, is_plain: current.is_plain }.find(claim).await
    }

    pub fn note_contact(&self) {
        if let Some(route) = self.route() {
            self.state.contact(&route.host);
        }
    }

    /// Lists the refusal. The error resets the connection.
    pub fn refuse(&self, claim: &Claim, reason: impl Display) -> io::Error {
        let address = self.target.address;
        match (claim, self.target.names.first()) {
            (Claim::Name(name), _) => {
                self.state.refuse(&format!("{name}:{}", address.port()), name, reason);
            }
            (_, Some(name)) => {
                let reason = format_args!("{reason} (the address of {name})");
                self.state.refuse(&address.to_string(), name, reason);
            }
            (_, None) => self.state.refuse(&address.to_string(), &self.target.host(), reason),
        }
        io::ErrorKind::PermissionDenied.into()
    }

    /// Lists a failure to dial, if it was the proxy's: nobody else would say so.
    pub fn note_failure(&self, claim: &Claim, error: io::Error) -> io::Error {
        match self.route() {
            Some(Route { hop: Hop::Tunnel(..) | Hop::Forward(..), .. }) => {
                self.refuse(claim, format_args!("the outbound proxy did not connect: {error}"))
            }
            _ => error,
        }
    }
}
