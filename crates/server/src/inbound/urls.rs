//! The URLs at which sandboxes' ports are reached, and the server's own.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::Uri;
use axum::http::uri::Authority;
use sandbank_api::{Context, Error, Result};
use tokio::net::TcpListener;
use tokio::sync::SetOnce;

pub struct PortUrls {
    domain: String,
    /// What the config says of a proxy in front of the server.
    front: Option<Door>,
    /// Where it listens, and whether with TLS.
    server: Option<(SocketAddr, bool)>,
    /// For a server that has no port. It serves sandboxes' ports, and the API only once asked to.
    loopback: SetOnce<TcpListener>,
    loopback_has_api: AtomicBool,
}

#[derive(Clone, Copy)]
struct Door {
    is_secure: bool,
    port: Option<u16>,
}

impl Door {
    fn scheme(self) -> &'static str {
        if self.is_secure { "https" } else { "http" }
    }

    /// `name`, with the port unless that is the scheme's own.
    fn authority(self, name: &str) -> String {
        let usual = if self.is_secure { 443 } else { 80 };
        self.port.filter(|port| *port != usual).map_or(name.into(), |port| format!("{name}:{port}"))
    }
}

impl PortUrls {
    /// `domain` is a name, or the `SCHEME://NAME[:PORT]` of a proxy in front of the server.
    pub fn new(domain: Option<&str>) -> Result<Self> {
        let text = domain.unwrap_or("localhost");
        let (domain, front) = parse(&text.to_ascii_lowercase()).ok_or_else(|| {
            Error::invalid(format!(
                "`network.domain`: {text:?} is not a name such as \"sandboxes.example.com\", \
                 nor a proxy's URL such as \"https://sandboxes.example.com:8443\""
            ))
        })?;
        Ok(Self {
            domain,
            front,
            server: None,
            loopback: SetOnce::new(),
            loopback_has_api: false.into(),
        })
    }

    pub fn served_at(self, address: Option<SocketAddr>, is_secure: bool) -> Self {
        Self { server: address.map(|address| (address, is_secure)), ..self }
    }

    pub async fn url(&self, sandbox: &str, port: u16) -> Result<String> {
        let (domain, door) = self.way_in().await?;
        Ok(format!("{}://{port}-{sandbox}.{}", door.scheme(), door.authority(domain)))
    }

    /// What follows `PORT-SANDBOX.` for a client that called the API by the name `host`.
    pub async fn domain_for(&self, host: &str) -> Result<String> {
        if let Some(domain) = host.strip_prefix("api.") {
            return Ok(domain.to_owned());
        }
        let (domain, mut door) = self.way_in().await?;
        // The client may come through a forwarded port.
        if self.front.is_none() {
            door.port = host.parse::<Authority>().ok().and_then(|it| it.port_u16()).or(door.port);
        }
        Ok(door.authority(domain))
    }

    async fn way_in(&self) -> Result<(&str, Door)> {
        let Some((address, is_secure)) = self.server else {
            return Ok(("localhost", self.open_loopback().await?));
        };
        Ok((&self.domain, self.front.unwrap_or(Door { is_secure, port: Some(address.port()) })))
    }

    pub fn is_private(&self) -> bool {
        self.server.is_none()
    }

    /// The API's URL on this machine.
    pub async fn open_api(&self) -> Result<String> {
        let Some((mut address, is_secure)) = self.server else {
            let door = self.open_loopback().await?;
            self.loopback_has_api.store(true, Ordering::Release);
            return Ok(format!("http://{}", door.authority("127.0.0.1")));
        };
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        // A certificate is for names.
        Ok(match (is_secure, &*self.domain) {
            (false, _) => format!("http://{address}"),
            (true, "localhost") => format!("https://localhost:{}", address.port()),
            (true, domain) => format!("https://api.{domain}:{}", address.port()),
        })
    }

    pub fn close_api(&self) {
        self.loopback_has_api.store(false, Ordering::Release);
    }

    pub fn loopback_has_api(&self) -> bool {
        self.loopback_has_api.load(Ordering::Acquire)
    }

    /// Waits until a URL has needed it.
    pub async fn loopback(&self) -> &TcpListener {
        self.loopback.wait().await
    }

    async fn open_loopback(&self) -> Result<Door> {
        if !self.loopback.initialized() {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
            // Of two that are opened at once, the second is closed again.
            let _ = self.loopback.set(listener.during("cannot listen on loopback")?);
        }
        Ok(Door { is_secure: false, port: Some(self.loopback().await.local_addr()?.port()) })
    }
}

fn parse(text: &str) -> Option<(String, Option<Door>)> {
    let text = text.strip_suffix('/').unwrap_or(text);
    let uri: Uri = text.parse().ok()?;
    let (name, port) = (uri.host()?, uri.port_u16());
    let (front, whole) = match uri.scheme_str() {
        None => (None, name.to_owned()),
        Some(scheme @ ("http" | "https")) => {
            let suffix = port.map(|port| format!(":{port}")).unwrap_or_default();
            let door = Door { is_secure: scheme == "https", port };
            (Some(door), format!("{scheme}://{name}{suffix}"))
        }
        Some(_) => return None,
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_name = name.split('.').all(is_label) && name.parse::<Ipv4Addr>().is_err();
    (is_name && whole == text).then(|| (name.to_owned(), front))
}
