//! Serves HTTP on accepted connections.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sandbank_api::limits::IDLE_CONNECTION;
use sandbank_engine::Cancel;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use crate::keys::Keys;

/// Bounds a request's head, and is the most of a body that is read at once.
const BUFFER_BYTES: usize = 512 * 1024;
/// Closing a socket with unread bytes resets it, which can destroy a reply that came early.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connections {
    router: Router,
    keys: Keys,
    open: TaskTracker,
    accepted: AtomicU64,
    closing: Cancel,
}

impl Connections {
    pub fn new(router: Router, keys: Keys) -> Self {
        Self { router, keys, open: TaskTracker::new(), accepted: 0.into(), closing: Cancel::new() }
    }

    pub fn open(&self) -> usize {
        self.open.len()
    }

    pub fn accepted(&self) -> u64 {
        self.accepted.load(Ordering::Relaxed)
    }

    pub fn serve_local(&self, stream: UnixStream) {
        self.spawn(async { Some(stream) }, self.keys);
    }

    pub fn serve_remote(&self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        match tls {
            None => self.spawn(async { Some(stream) }, self.keys.remote()),
            Some(tls) => {
                let handshake = timeout(IDLE_CONNECTION, tls.accept(stream));
                self.spawn(async { handshake.await.ok()?.ok() }, self.keys.remote());
            }
        }
    }

    fn spawn<S>(&self, connecting: impl Future<Output = Option<S>> + Send + 'static, keys: Keys)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        self.accepted.fetch_add(1, Ordering::Relaxed);
        let (router, closing) =
            (TowerToHyperService::new(self.router.clone()), self.closing.clone());
        self.open.spawn(async move {
            let Some(mut stream) = connecting.await else { return };
            let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
                request.extensions_mut().insert(keys);
                router.call(request)
            });
            let ended_well = {
                let connection = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(IDLE_CONNECTION)
                    .max_buf_size(BUFFER_BYTES)
                    .serve_connection(TokioIo::new(&mut stream), service);
                tokio::pin!(connection);
                match closing.run_until_cancelled(&mut connection).await {
                    Some(outcome) => outcome.is_ok(),
                    None => {
                        connection.as_mut().graceful_shutdown();
                        let _ = connection.await;
                        false
                    }
                }
            };
            if ended_well {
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
