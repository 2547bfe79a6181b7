//! The server's port and its Unix socket.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use sandbank_api::limits::IDLE_WITH_PORT;
use sandbank_api::local::SOCKET_FILE;
use sandbank_api::{Context, Error, Result};
use sandbank_engine::Engine;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::connection::Connections;
use crate::inbound::PortUrls;

const IDLE_CHECK: Duration = Duration::from_millis(100);

pub struct Listeners {
    pub url: String,
    pub port_urls: Arc<PortUrls>,
    port: Option<TcpListener>,
    tls: Option<TlsAcceptor>,
    socket: UnixListener,
    socket_path: PathBuf,
}

impl Listeners {
    pub async fn bind(
        data_dir: &Path,
        address: Option<&str>,
        tls: Option<TlsAcceptor>,
        port_urls: PortUrls,
    ) -> Result<Self> {
        let port = match address {
            Some(address) => Some(TcpListener::bind(address).await.map_err(|error| {
                Error::invalid(format!("cannot listen on {address:?} (HOST:PORT): {error}"))
            })?),
            None => None,
        };
        let socket_path = data_dir.join(SOCKET_FILE);
        let socket = bind_socket(data_dir)
            .during(format_args!("cannot listen on {}", socket_path.display()))?;
        let bound = port.as_ref().map(TcpListener::local_addr).transpose()?;
        let url = match bound {
            Some(bound) => format!("{}://{bound}", if tls.is_some() { "https" } else { "http" }),
            None => format!("unix://{}", socket_path.display()),
        };
        let port_urls = Arc::new(port_urls.served_at(bound, tls.is_some()));
        Ok(Self { url, port_urls, port, tls, socket, socket_path })
    }

    pub async fn accept_all(&self, connections: &Connections) -> Infallible {
        loop {
            let from_port = async {
                match &self.port {
                    Some(port) => port.accept().await,
                    None => self.port_urls.loopback().await.accept().await,
                }
            };
            let accepted = tokio::select! {
                accepted = connections.accept_node() => accepted,
                accepted = self.socket.accept() => accepted.map(|(stream, _)| connections.serve_local(stream)),
                accepted = from_port => accepted.map(|(stream, client)| {
                    // These fail only on a connection that is already dead.
                    let _ = tune(&stream);
                    match self.port {
                        Some(_) => connections.serve_remote(stream, client.ip(), self.tls.clone()),
                        None => connections.serve_loopback(stream, client.ip(), self.port_urls.loopback_has_api()),
                    }
                }),
            };
            if let Err(error) = accepted {
                // Usually no descriptors are left, and trying again at once would spin.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// Resolves once nothing has happened for `limit`, with the socket already out of reach.
    pub async fn until_idle(
        &self,
        connections: &Connections,
        engine: &Engine,
        limit: Option<Duration>,
    ) {
        let Some(limit) = limit else { return std::future::pending().await };
        let hidden = self.socket_path.with_extension("closing");
        let (mut seen, mut since) = (connections.accepted(), Instant::now());
        loop {
            sleep(IDLE_CHECK).await;
            // Those who use its port cannot start it again.
            let has_api = self.port_urls.loopback_has_api();
            let limit = if has_api { limit.max(IDLE_WITH_PORT) } else { limit };
            if connections.open() > 0 || connections.accepted() != seen {
                (seen, since) = (connections.accepted(), Instant::now());
            } else if since.elapsed() >= limit {
                since = Instant::now();
                if !engine.is_idle().await {
                    continue;
                }
                // A client that connects at this very moment must be served, not cut off.
                let _ = fs::rename(&self.socket_path, &hidden);
                sleep(IDLE_CHECK).await;
                if connections.accepted() == seen {
                    let _ = fs::remove_file(&hidden);
                    return;
                }
                let _ = fs::rename(&hidden, &self.socket_path);
            }
        }
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket_path);
    }
}

fn bind_socket(data_dir: &Path) -> io::Result<UnixListener> {
    // A socket's path may have only 107 bytes, so the folder is named by a handle.
    let folder = File::open(data_dir)?;
    let path = format!("/proc/self/fd/{}/{SOCKET_FILE}", folder.as_raw_fd());
    // Left by a server that was killed; this one holds the folder's lock.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Small replies go out at once, and a peer that has vanished is noticed within a few minutes.
pub fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?;
    Ok(sockopt::set_tcp_keepintvl(stream, Duration::from_secs(15))?)
}
