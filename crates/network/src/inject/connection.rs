//! One connection from a sandbox to a secret's host.

use std::future::pending;
use std::io::{self, Cursor};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, Version, client, server, upgrade};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, join};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::reply::{self, Body, Failure};
use super::scrub::Swaps;
use super::site::Site;
use super::{request, trust, tunnel};
use crate::gateway::State;
use crate::greeting::Greeting;
use crate::{limits, relay};

/// Of HTTP/2. A few replies that nobody reads must leave room for the others.
const CONNECTION_WINDOW: u32 = 6 << 20;
const STREAM_WINDOW: u32 = 2 << 20;
const FRAME_BYTES: u32 = 64 << 10;
/// Of one reply that waits to be sent to the sandbox.
const UNSENT_BYTES: usize = 128 << 10;
const HEADER_BYTES: u32 = 256 << 10;

pub struct Session {
    pub state: Arc<State>,
    /// The server name that the sandbox asked for.
    pub host: String,
    pub port: u16,
}

impl Session {
    /// `hello` is what has been read from `inside`, and `protocols` what that offers by ALPN.
    pub async fn serve(
        self,
        inside: TcpStream,
        hello: Vec<u8>,
        mut protocols: Vec<Vec<u8>>,
        outside: TcpStream,
    ) -> io::Result<()> {
        let mut http2_turn = Arc::clone(&self.state.http2_connections).try_acquire_owned().ok();
        if http2_turn.is_none() {
            if protocols == [b"h2"] {
                self.refuse("too many HTTP/2 connections to the hosts of secrets are open");
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            protocols.retain(|protocol| protocol != b"h2");
        }
        // TLS itself shows whether a stream was cut.
        relay::end_cleanly(&outside)?;
        // The site goes first, so that the sandbox is offered only what the site speaks.
        let site = Site::connect(&self.state.host.trust, &self.host, protocols, outside).await;
        let mut site = site.inspect_err(|error| {
            self.refuse(&format!("the server's own TLS connection to it failed: {error}"));
        })?;
        let protocol = site.protocol();
        http2_turn.take_if(|_| protocol.as_deref() != Some(b"h2"));
        let acceptor = self.acceptor(protocol.clone())?;
        relay::end_cleanly(&inside)?;
        let (reader, writer) = inside.into_split();
        let handshake = acceptor.accept(join(Cursor::new(hello).chain(reader), writer));
        let sandbox = async { timeout(limits::GREETING_TIME, handshake).await? }.await;
        let mut sandbox = sandbox.inspect_err(|error| {
            self.refuse(&format!("the program's TLS handshake with the server failed: {error}"));
        })?;

        let is_http = match protocol.as_deref() {
            Some(b"h2") => return self.http2(sandbox, site).await.map_err(io::Error::other),
            Some(protocol) => protocol.starts_with(b"http/1."),
            None => tokio::select! {
                biased;
                first = sandbox.fill_buf() => {
                    !matches!(Greeting::of(first?), Greeting::Other | Greeting::Http2)
                }
                () = site.speaks() => false,
            },
        };
        if is_http {
            return self.http1(sandbox, site).await.map_err(io::Error::other);
        }
        let swaps = self.state.injector.borrow().reply_swaps(&self.host);
        tunnel::carry(sandbox, site, swaps, false).await
    }

    fn acceptor(&self, protocol: Option<Vec<u8>>) -> io::Result<TlsAcceptor> {
        let authority = self.state.authority.lock().clone().ok_or(io::ErrorKind::NotFound)?;
        let certificate = authority.certificate_for(&self.host).map_err(io::Error::other)?;
        let mut config = ServerConfig::builder_with_provider(trust::provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certificate)));
        config.alpn_protocols.extend(protocol);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }

    async fn http1(
        &self,
        sandbox: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        site: Site,
    ) -> Result<(), Failure> {
        let (sender, to_site) = client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .max_headers(limits::HEADERS)
            .handshake(TokioIo::new(site))
            .await?;
        let link = Http1Link {
            sender: tokio::sync::Mutex::new(sender),
            is_upgrading: AtomicBool::new(false),
            upgrade: Mutex::new(None),
        };
        let site_left = Notify::new();
        let to_site = async {
            // A failure reaches the request that it concerns.
            let _ = to_site.with_upgrades().await;
            // A shutdown would write `Connection: close` into the reply that upgrades.
            if !link.is_upgrading.load(Ordering::Relaxed) {
                site_left.notify_one();
            }
            pending().await
        };
        let to_sandbox = async {
            let service = service_fn(|request| self.exchange_http1(&link, request));
            let mut served = pin!(
                server::conn::http1::Builder::new()
                    .preserve_header_case(true)
                    .title_case_headers(true)
                    .max_headers(limits::HEADERS)
                    .auto_date_header(false)
                    .serve_connection(TokioIo::new(sandbox), service)
                    .with_upgrades()
            );
            tokio::select! {
                biased;
                outcome = &mut served => outcome?,
                () = site_left.notified() => {
                    served.as_mut().graceful_shutdown();
                    served.await?;
                }
            }
            let Some(upgrade) = link.upgrade.lock().take() else { return Ok(()) };
            let (sandbox, site) = (upgrade.sandbox.await?, upgrade.site.await?);
            let (sandbox, site) = (TokioIo::new(sandbox), TokioIo::new(site));
            Ok(tunnel::carry(sandbox, site, upgrade.swaps, upgrade.is_websocket).await?)
        };
        tokio::select! {
            biased;
            never = to_site => never,
            outcome = to_sandbox => outcome,
        }
    }

    async fn exchange_http1(
        &self,
        link: &Http1Link,
        mut request: Request<Incoming>,
    ) -> hyper::Result<Response<Body>> {
        let (version, sandbox) = (request.version(), upgrade::on(&mut request));
        let mut sender = link.sender.lock().await;
        sender.ready().await?;
        let Some((request, swaps)) = self.prepare(request) else { return Ok(self.misdirected()) };
        link.is_upgrading.store(request.headers().contains_key(header::UPGRADE), Ordering::Relaxed);
        let mut reply = sender.send_request(request).await?;

        let upgrades = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        link.is_upgrading.store(upgrades, Ordering::Relaxed);
        if upgrades {
            let protocol = reply.headers().get(header::UPGRADE).map(HeaderValue::as_bytes);
            let is_websocket = protocol.is_some_and(|it| it.eq_ignore_ascii_case(b"websocket"));
            let (site, swaps) = (upgrade::on(&mut reply), swaps.clone());
            *link.upgrade.lock() = Some(Upgrade { sandbox, site, swaps, is_websocket });
        }
        // In HTTP/1.0, a reply with no length would look whole however it ended.
        if std::mem::replace(reply.version_mut(), version) == Version::HTTP_10 && !upgrades {
            reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(self.scrub(reply, swaps))
    }

    async fn http2(
        self,
        sandbox: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        site: Site,
    ) -> Result<(), Failure> {
        let (sender, to_site) = client::conn::http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_header_list_size(HEADER_BYTES)
            .handshake(TokioIo::new(site))
            .await?;
        let session = Arc::new(self);
        let service =
            service_fn(move |request| Arc::clone(&session).exchange_http2(sender.clone(), request));
        let mut served = pin!(
            server::conn::http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(limits::STREAMS)
                .max_send_buf_size(UNSENT_BYTES)
                .max_header_list_size(HEADER_BYTES)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(sandbox), service)
        );
        tokio::select! {
            outcome = &mut served => return Ok(outcome?),
            _ = to_site => served.as_mut().graceful_shutdown(),
        }
        Ok(served.await?)
    }

    async fn exchange_http2(
        self: Arc<Self>,
        mut sender: client::conn::http2::SendRequest<Incoming>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Failure> {
        let Some((request, swaps)) = self.prepare(request) else { return Ok(self.misdirected()) };
        match sender.try_send_request(request).await {
            Ok(reply) => Ok(self.scrub(reply, swaps)),
            // It was never sent, so the program may safely try again on a new connection.
            Err(error) if error.message().is_some() => {
                Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into())
            }
            Err(error) => Err(error.into_error().into()),
        }
    }

    /// None if it is for another host. Each request meets the secrets as they are at that moment.
    fn prepare(&self, request: Request<Incoming>) -> Option<(Request<Incoming>, Swaps)> {
        let (mut head, body) = request.into_parts();
        // The tunnel that a CONNECT opens could lead anywhere.
        if head.method == hyper::Method::CONNECT || !request::is_for(&head, &self.host) {
            return None;
        }
        let swaps = request::inject(&self.state.injector.borrow(), &self.host, &mut head);
        self.state.contact(&self.host);
        Some((Request::from_parts(head, body), swaps))
    }

    fn scrub(&self, reply: Response<Incoming>, swaps: Swaps) -> Response<Body> {
        reply::scrub(reply, swaps).unwrap_or_else(|reason| {
            self.refuse(reason);
            reply::refusal(StatusCode::BAD_GATEWAY, reason)
        })
    }

    fn misdirected(&self) -> Response<Body> {
        let reason = "a request's Host differs from its connection's TLS server name";
        self.refuse(reason);
        reply::refusal(StatusCode::MISDIRECTED_REQUEST, reason)
    }

    fn refuse(&self, reason: &str) {
        self.state.refuse(&format!("{}:{}", self.host, self.port), &self.host, reason);
    }
}

struct Http1Link {
    sender: tokio::sync::Mutex<client::conn::http1::SendRequest<Incoming>>,
    is_upgrading: AtomicBool,
    upgrade: Mutex<Option<Upgrade>>,
}

struct Upgrade {
    sandbox: upgrade::OnUpgrade,
    site: upgrade::OnUpgrade,
    swaps: Swaps,
    is_websocket: bool,
}
