//! The URLs at which sandboxes' ports are reached.

use std::net::Ipv4Addr;

use axum::http::Uri;
use sandbank_api::{Context, Error, Result};
use tokio::net::TcpListener;
use tokio::sync::SetOnce;

pub struct PortUrls {
    domain: String,
    /// What the config says of a proxy in front of the server.
    front: Option<Door>,
    server: Option<Door>,
    /// For a server that has no port. It serves sandboxes' ports, and not the API.
    loopback: SetOnce<TcpListener>,
}

#[derive(Clone, Copy)]
struct Door {
    is_secure: bool,
    port: Option<u16>,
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
        Ok(Self { domain, front, server: None, loopback: SetOnce::new() })
    }

    pub fn served_at(self, port: Option<u16>, is_secure: bool) -> Self {
        Self { server: port.map(|port| Door { is_secure, port: Some(port) }), ..self }
    }

    pub async fn url(&self, sandbox: &str, port: u16) -> Result<String> {
        let (domain, door) = match self.server {
            Some(server) => (&*self.domain, self.front.unwrap_or(server)),
            None => ("localhost", self.open_loopback().await?),
        };
        let (scheme, usual) = if door.is_secure { ("https", 443) } else { ("http", 80) };
        let suffix = door.port.filter(|port| *port != usual).map(|port| format!(":{port}"));
        Ok(format!("{scheme}://{port}-{sandbox}.{domain}{}", suffix.unwrap_or_default()))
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
