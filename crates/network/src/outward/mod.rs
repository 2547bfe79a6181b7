//! Takes a sandbox's TCP connections, judges them, and makes them again from the host.

mod download;
mod link;
mod opening;
mod plain;
mod route;

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::gateway::State;
use crate::greeting::Greeting;
use crate::inject::Session;
use crate::relay::{self, Relay};
use crate::{dns, kernel, limits};
pub use download::download;
use link::Link;
use opening::Opened;
use route::Target;

pub async fn serve(state: &Arc<State>, listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok((inside, _)) = accepted else {
            // Out of descriptors, most likely. The connection waits in the backlog.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let target = relay::prepare(&inside).and_then(|()| Ok(sockopt::ip_original_dst(&inside)?));
        let Ok(target) = target else { continue };
        if connections.len() >= limits::CONNECTIONS {
            let reason = format!("{} connections are open already", limits::CONNECTIONS);
            state.refuse(&target.to_string(), &target.ip().to_string(), reason);
            continue;
        }
        let state = Arc::clone(state);
        connections.spawn(async move {
            let outcome = match target {
                kernel::NAME_SERVER => dns::serve_tcp(&state, inside).await,
                _ => carry(&state, inside, target).await,
            };
            if let Err(error) = outcome {
                tracing::debug!(sandbox = *state.sandbox.lock(), to = %target, %error, "connection broke");
            }
        });
    }
}

async fn carry(state: &Arc<State>, inside: TcpStream, address: SocketAddrV4) -> io::Result<()> {
    let names = state.names.lock().of(*address.ip());
    let link = Link::new(Arc::clone(state), Target::new(address, names)?);
    // The rules are polled first, so nothing is dialled before they have been asked.
    tokio::select! {
        biased;
        error = link.until_refused() => Err(error),
        outcome = open_and_carry(&link, inside) => outcome,
    }
}

async fn open_and_carry(link: &Link, inside: TcpStream) -> io::Result<()> {
    let Opened { greeting, unsent, outside } = opening::open(link, &inside).await?;
    let is_http = matches!(greeting, Greeting::Http(_));
    if let Greeting::Tls { host: Some(host), protocols } = greeting {
        if link.state.injector.borrow().covers(&host) {
            let (state, port) = (Arc::clone(&link.state), link.target.address.port());
            let session = Session { state, host, port };
            return Box::pin(session.serve(inside, unsent, protocols, outside)).await;
        }
        link.relay_tls();
    }
    let relay = Relay::new(inside, outside);
    let mut flow = relay.outward(unsent);
    let outward = async {
        let outcome = if is_http { plain::send_requests(link, &mut flow).await } else { Ok(()) };
        flow.finish(outcome).await
    };
    relay.run(outward).await
}
