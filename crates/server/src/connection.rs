//! Serves HTTP on accepted connections.

use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::Request;
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use sandbank_api::Result;
use sandbank_api::limits::IDLE_CONNECTION;
use sandbank_engine::Cancel;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use crate::app::{App, as_download};
use crate::crowd::{Crowd, Seat};
use crate::inbound::Upstream;
use crate::keys::{Caller, Keys};
use crate::websocket;

/// Bounds a request's head, and is the most of a body that is read at once.
const BUFFER_BYTES: usize = 512 * 1024;
/// Closing a socket with unread bytes resets it, which can destroy a reply that came early.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connections {
    app: Arc<App>,
    keys: Keys,
    crowd: Arc<Crowd>,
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
    /// The hash of the key of its latest request, if that was a tenant's.
    tenant_key: Mutex<Option<blake3::Hash>>,
    seat: Option<Seat>,
    /// It is another node, which has shown that it knows the cluster's secret.
    pub is_node: bool,
    pub app: Arc<App>,
    open: TaskTracker,
    closing: Cancel,
}

impl Connections {
    pub fn new(app: Arc<App>, keys: Keys, most: usize) -> Self {
        let (open, closing) = (TaskTracker::new(), Cancel::new());
        Self { app, keys, crowd: Crowd::new(most), open, accepted: 0.into(), closing }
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
        let Some(seat) = self.crowd.seat() else { return turn_away(stream, tls.is_some()) };
        let peer = Peer { seat: Some(seat), ..self.peer(address, Some(self.keys.remote())) };
        match tls {
            None => self.spawn(async { Some(stream) }, peer),
            Some(tls) => {
                let handshake = timeout(IDLE_CONNECTION, tls.accept(stream));
                self.spawn(async { handshake.await.ok()?.ok() }, Peer { is_secure: true, ..peer });
            }
        }
    }

    /// Accepts one connection from another node. Outside a cluster it never resolves.
    pub async fn accept_node(&self) -> std::io::Result<()> {
        let Some(cluster) = &self.app.cluster else { return std::future::pending().await };
        let ((stream, from), peers) =
            (cluster.peers.listener.accept().await?, Arc::clone(&cluster.peers));
        let peer = Peer { is_node: true, ..self.peer(from.ip(), Some(self.keys.remote())) };
        self.spawn(async move { peers.wire.admit(stream, peers.node()).await }, peer);
        Ok(())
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
            tenant_key: Mutex::default(),
            seat: None,
            is_node: false,
            app: Arc::clone(&self.app),
            open: self.open.clone(),
            closing: self.closing.clone(),
        }
    }

    fn spawn<S>(&self, connecting: impl Future<Output = Option<S>> + Send + 'static, peer: Peer)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.accepted.fetch_add(1, Ordering::Relaxed);
        let (peer, closing) = (Arc::new(peer), self.closing.clone());
        self.open.spawn(Arc::clone(&peer).unless_cut(async move {
            let Some(stream) = connecting.await else { return };
            let service = service_fn(move |request| answer(Arc::clone(&peer), request));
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
        }));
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
    /// The client of a request that another node has passed on.
    pub fn standing_for(&self, address: IpAddr, is_secure: bool) -> Self {
        let (upstream, tenant_key) = Default::default();
        let (app, open, closing) = (Arc::clone(&self.app), self.open.clone(), self.closing.clone());
        let keys = self.keys;
        Self {
            address,
            is_secure,
            keys,
            upstream,
            tenant_key,
            seat: None,
            is_node: false,
            app,
            open,
            closing,
        }
    }

    /// Runs what follows an upgrade. It counts as an open connection, and ends with the server.
    pub fn carry_on(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let work = Arc::clone(self).unless_cut(work);
        self.open.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    async fn unless_cut(self: Arc<Self>, work: impl Future<Output = ()>) {
        let mut books = self.app.tenants.changes();
        let revoked = books
            .wait_for(|book| self.tenant_key.lock().is_some_and(|hash| book.key(&hash).is_none()));
        let evicted = self.seat.as_ref().map(|seat| seat.evicted.clone()).unwrap_or_default();
        // A node without a lease must acknowledge nothing more.
        let cut_off = async {
            match &self.app.cluster {
                Some(cluster) => cluster.until_cut_off().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = work => {}
            () = async { drop(revoked.await) } => {}
            () = evicted.cancelled() => {}
            () = cut_off => {}
        }
    }
}

fn turn_away(stream: TcpStream, is_secure: bool) {
    const BODY: &str = r#"{"code":"unavailable","message":"the server has its max_connections"}"#;
    if !is_secure {
        let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/json";
        let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{BODY}", BODY.len());
        // A new socket has room for it.
        let _ = rustix::io::write(&stream, reply.as_bytes());
    }
}

/// An error breaks the connection, with no reply.
async fn answer(peer: Arc<Peer>, request: Request<Incoming>) -> Result<Response> {
    let request = request.map(Body::new);
    if !websocket::is_meant(&request) {
        return answer_plainly(peer, request).await;
    }
    let upgraded = Arc::clone(&peer);
    let answer = move |request| answer_plainly(peer, request);
    Ok(Box::pin(websocket::serve(request, answer, move |work| upgraded.carry_on(work))).await)
}

async fn answer_plainly(peer: Arc<Peer>, mut request: Request<Body>) -> Result<Response> {
    let app = &peer.app;
    let is_link = !peer.is_node && app.identify(&peer, &mut request);
    let caller = request.extensions().get::<Caller>().cloned();
    let of_tenant = caller.as_ref().filter(|caller| caller.owner.is_some());
    *peer.tenant_key.lock() = of_tenant.map(|caller| caller.key.into());
    peer.seat.iter().for_each(|seat| seat.set_stranger(false));

    let mut response = match &app.cluster {
        // Boxed, so that a server on its own does not carry its size.
        Some(cluster) => Box::pin(cluster.dispatch(Arc::clone(&peer), request)).await?,
        None => app.serve(Arc::clone(&peer), request).await,
    };
    if is_link {
        as_download(&mut response);
    }
    let is_over =
        response.body().size_hint().exact().is_some() && !response.status().is_informational();
    peer.seat.iter().for_each(|seat| seat.set_stranger(caller.is_none() && is_over));
    Ok(response)
}
