//! Judges a connection by what it asks for, and finds where to dial for it.

use std::fmt::Display;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use futures_util::{StreamExt, stream};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::gateway::State;
use crate::policy::{Destination, Reason};
use crate::proxy::{self, Proxy};
use crate::{dns, kernel, limits, relay};

/// What the sandbox dialled.
#[derive(Clone)]
pub struct Target {
    pub address: SocketAddrV4,
    /// The names for which the sandbox was given the address, the latest first. They are kept,
    /// since a long connection may outlast the memory of its name.
    pub names: Vec<String>,
    is_the_host: bool,
}

/// What a connection says about the host that it wants.
#[derive(Clone, PartialEq, Eq)]
pub enum Claim {
    /// Its TLS server name or its `Host`.
    Name(String),
    /// TLS or HTTP with no name. A shared address could answer it for any of its sites.
    Nameless,
    /// Another protocol, for which the look-up is all that there is to go by.
    Other,
}

/// One way to carry a connection.
#[derive(Clone)]
pub struct Route {
    /// The name that vouches for it, or else the address.
    pub host: String,
    pub hop: Hop,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Hop {
    Direct(SocketAddrV4),
    Tunnel(Proxy, String, u16),
    /// Plain HTTP is given to a proxy request by request: many open tunnels only to port 443.
    Forward(Proxy, String, u16),
}

/// Why there is no route.
pub type Refused = String;

impl Target {
    pub fn new(address: SocketAddrV4, names: Vec<String>) -> io::Result<Self> {
        Ok(Self { address, names, is_the_host: kernel::is_local((*address.ip()).into())? })
    }

    /// Its latest name, or else its address.
    pub fn host(&self) -> String {
        self.names.first().cloned().unwrap_or_else(|| self.address.ip().to_string())
    }

    fn is_stand_in(&self, state: &State) -> bool {
        !state.host.proxies.is_empty()
            && self.names.iter().any(|name| proxy::stand_in(name) == *self.address.ip())
    }

    /// Refuses what no claim could make right.
    pub fn judge_address(&self, state: &State) -> Result<(), Reason> {
        if self.is_stand_in(state) {
            return Ok(());
        }
        state.rules.borrow().judge_address(&state.host.open, &self.destination(&[]))
    }

    fn judge_as(&self, state: &State, names: &[String]) -> Result<(), Reason> {
        self.judge_address(state)?;
        state.rules.borrow().judge_lists(&self.destination(names))
    }

    fn destination<'a>(&self, names: &'a [String]) -> Destination<'a> {
        Destination { address: self.address.into(), is_the_host: self.is_the_host, names }
    }
}

pub struct Router<'a> {
    pub state: &'a State,
    pub target: &'a Target,
    /// Whether this is plain HTTP that a proxy can take without a tunnel.
    pub is_plain: bool,
}

impl Router<'_> {
    /// The routes to try, in order. There is at least one.
    pub async fn find(&self, claim: &Claim) -> Result<Vec<Route>, Refused> {
        let (state, target) = (self.state, self.target);
        let Claim::Name(name) = claim else {
            self.judge_unnamed(claim).await?;
            let is_allowed = |name: &&String| self.judge_for(target, name).is_ok();
            return match target.names.iter().find(is_allowed) {
                Some(name) => self.by_name(name).await,
                None => self.by_address(),
            };
        };
        state.rules.borrow().judge_name(name).map_err(text)?;
        if !target.names.contains(name) {
            // A program may pair any name with an address that is open to it anyway.
            let has_secret = state.injector.borrow().covers(name);
            if !has_secret
                && !target.is_stand_in(state)
                && self.judge_unnamed(&Claim::Nameless).await.is_ok()
            {
                return self.by_address();
            }
            state.rules.borrow().judge_lookup(name).map_err(text)?;
        }
        self.by_name(name).await
    }

    async fn judge_unnamed(&self, claim: &Claim) -> Result<(), Refused> {
        let (state, target) = (self.state, self.target);
        target.judge_as(state, &target.names).map_err(text)?;
        if *claim == Claim::Nameless && target.judge_as(state, &[]).is_err() {
            return Err("it names no host in TLS or HTTP/1, and its address is not allowed".into());
        }
        // The sandbox cannot look up a denied name, but it may know the address.
        let denied = state.rules.borrow().denied_names();
        let look_up = |name: String| async move {
            dns::addresses_of(state, &name).await.contains(target.address.ip()).then_some(name)
        };
        let found = stream::iter(denied).map(look_up).buffer_unordered(limits::LOOKUPS / 2);
        let mut names: Vec<String> = found.filter_map(std::future::ready).collect().await;
        names.extend_from_slice(&target.names);
        target.judge_as(state, &names).map_err(text)
    }

    fn by_address(&self) -> Result<Vec<Route>, Refused> {
        let address = self.target.address;
        let literal = address.ip().to_string();
        let hop = self.through_proxy(&literal)?.unwrap_or(Hop::Direct(address));
        Ok(vec![Route { host: self.target.host(), hop }])
    }

    /// Only to addresses that the server itself found for `name`.
    pub async fn by_name(&self, name: &String) -> Result<Vec<Route>, Refused> {
        let (state, target) = (self.state, self.target);
        let route = |hop| Route { host: name.clone(), hop };
        let proxied = self.through_proxy(name)?;
        if proxied.is_none() && target.names.contains(name) && !target.is_stand_in(state) {
            self.judge_for(target, name)?;
            return Ok(vec![route(Hop::Direct(target.address))]);
        }
        let addresses = dns::addresses_of(state, name).await;
        if addresses.is_empty() {
            state.rules.borrow().judge_lookup(name).map_err(text)?;
            let proxied = proxied.filter(|_| proxy::is_outside_name(name));
            return Ok(vec![route(proxied.ok_or("the server finds no address for it")?)]);
        }
        let (mut routes, mut refusal) = (Vec::new(), None);
        for address in addresses.iter().map(|ip| SocketAddrV4::new(*ip, target.address.port())) {
            match self.judge_for(&Target::new(address, Vec::new()).map_err(text)?, name) {
                Ok(()) => routes.push(route(Hop::Direct(address))),
                Err(reason) => refusal = Some(reason),
            }
        }
        let is_exception =
            |ip: &Ipv4Addr| state.host.proxies.for_host(&ip.to_string(), self.is_plain).is_none();
        match (proxied.filter(|_| !addresses.iter().any(is_exception)), refusal) {
            (Some(hop), None) => Ok(vec![route(hop)]),
            // The proxy might choose the address that is refused.
            (Some(_), Some(reason)) => Err(reason),
            (None, Some(reason)) if routes.is_empty() => Err(reason),
            (None, _) => Ok(routes),
        }
    }

    fn judge_for(&self, target: &Target, name: &String) -> Result<(), Refused> {
        target.judge_as(self.state, std::slice::from_ref(name)).map_err(text)
    }

    fn through_proxy(&self, host: &str) -> Result<Option<Hop>, Refused> {
        let proxy = self.state.host.proxies.for_host(host, self.is_plain).cloned();
        let hop = if self.is_plain { Hop::Forward } else { Hop::Tunnel };
        let port = self.target.address.port();
        Ok(proxy.transpose().map_err(text)?.map(|proxy| hop(proxy, host.to_owned(), port)))
    }
}

impl Hop {
    pub async fn dial(&self) -> io::Result<TcpStream> {
        let dial = async {
            match self {
                Self::Direct(address) => TcpStream::connect(address).await,
                Self::Tunnel(proxy, host, port) => proxy.tunnel(host, *port).await,
                Self::Forward(proxy, ..) => proxy.connect().await,
            }
        };
        let socket = timeout(limits::CONNECT_TIME, dial).await??;
        relay::prepare(&socket).map(|()| socket)
    }
}

fn text(reason: impl Display) -> Refused {
    reason.to_string()
}
