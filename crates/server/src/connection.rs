//! Serves HTTP on accepted connections.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use sandbank_api::limits::IDLE_CONNECTION;
use sandbank_api::{Error, ErrorCode};
use sandbank_engine::{Cancel, Engine};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use crate::app::Doors;
use crate::e2b;
use crate::inbound::{self, Address, Upstream};
use crate::keys::Keys;
use crate::native::Failure;

/// Bounds a request's head, and is the most of a body that is read at once.
const BUFFER_BYTES: usize = 512 * 1024;
/// Closing a socket with unread bytes resets it, which can destroy a reply that came early.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connections {
    engine: Arc<Engine>,
    doors: Doors,
    keys: Keys,
    open: TaskTracker,
    accepted: AtomicU64,
    closing: Cancel,
}

/// The other end of one connection.
pub struct Peer {
    pub address: IpAddr,
    pub is_secure: bool,
    /// The keys that hold on this connection. With none, it does not reach the API.
    pub keys: Option<Keys>,
    pub upstream: Mutex<Option<Upstream>>,
    open: TaskTracker,
    closing: Cancel,
}

impl Connections {
    pub fn new(engine: Arc<Engine>, doors: Doors, keys: Keys) -> Self {
        let (open, closing) = (TaskTracker::new(), Cancel::new());
        Self { engine, doors, keys, open, accepted: 0.into(), closing }
    }

    pub fn open(&self) -> usize {
        self.open.len()
    }

    pub fn accepted(&self) -> u64 {
        self.accepted.load(Ordering::Relaxed)
    }

    pub fn serve_local(&self, stream: UnixStream) {
        let peer = self.peer(Ipv4Addr::LOCALHOST.into(), Some(self.keys));
        self.spawn(async { Some(stream) }, peer);
    }

    pub fn serve_remote(&self, stream: TcpStream, address: IpAddr, tls: Option<TlsAcceptor>) {
        let peer = self.peer(address, Some(self.keys.remote()));
        match tls {
            None => self.spawn(async { Some(stream) }, peer),
            Some(tls) => {
                let handshake = timeout(IDLE_CONNECTION, tls.accept(stream));
                self.spawn(async { handshake.await.ok()?.ok() }, Peer { is_secure: true, ..peer });
            }
        }
    }

    /// For a private server, whose clients know only the key in the data folder.
    pub fn serve_loopback(&self, stream: TcpStream, address: IpAddr, has_api: bool) {
        self.spawn(async { Some(stream) }, self.peer(address, has_api.then_some(self.keys)));
    }

    fn peer(&self, address: IpAddr, keys: Option<Keys>) -> Peer {
        Peer {
            address: address.to_canonical(),
            is_secure: false,
            keys,
            upstream: Mutex::default(),
            open: self.open.clone(),
            closing: self.closing.clone(),
        }
    }

    fn spawn<S>(&self, connecting: impl Future<Output = Option<S>> + Send + 'static, peer: Peer)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.accepted.fetch_add(1, Ordering::Relaxed);
        let (engine, doors) = (Arc::clone(&self.engine), self.doors.clone());
        let (peer, closing) = (Arc::new(peer), self.closing.clone());
        self.open.spawn(async move {
            let Some(stream) = connecting.await else { return };
            let service = service_fn(move |request: Request<Incoming>| {
                answer(Arc::clone(&engine), doors.clone(), Arc::clone(&peer), request)
            });
            let mut connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_CONNECTION)
                .max_buf_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades();
            let Some(outcome) = closing.run_until_cancelled(&mut connection).await else {
                Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
                return;
            };
            let stream = connection.into_parts().map(|parts| parts.io.into_inner());
            if let (Ok(()), Some(mut stream)) = (outcome, stream) {
                let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            }
        });
    }

    /// Each connection closes after the request that it is serving.
    pub fn close_when_idle(&self) {
        self.closing.cancel();
        self.open.close();
    }

    /// Gives the last replies a moment to go out.
    pub async fn await_closed(&self) {
        let _ = timeout(LINGER, self.open.wait()).await;
    }
}

impl Peer {
    /// Runs what follows an upgrade. It counts as an open connection, and ends with the server.
    pub fn carry_on(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.open.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }
}

async fn answer(
    engine: Arc<Engine>,
    doors: Doors,
    peer: Arc<Peer>,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    let mut request = request.map(Body::new);
    if let Some(address) = e2b::traffic::route(&mut request) {
        return Ok(e2b::traffic::serve(&engine, &peer, address, request).await);
    }
    if e2b::envd::is_meant(&request) {
        request.extensions_mut().insert(peer);
        return TowerToHyperService::new(doors.envd).call(request).await;
    }
    if let Some(address) = Address::of(&request) {
        return Ok(inbound::serve(&engine, &peer, address, request).await);
    }
    if peer.keys.is_none() {
        let message = "only sandboxes' ports are served here, by the host PORT-SANDBOX.localhost";
        return Ok(Failure(Error::new(ErrorCode::NotFound, message)).into_response());
    }
    request.extensions_mut().insert(peer);
    TowerToHyperService::new(doors.api).call(request).await
}
