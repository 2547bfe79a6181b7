//! Where the server is, and how to open a connection to it. No message here holds the key.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use sandbank_api::local::{KEY_VARIABLE, URL_VARIABLE, variable};
use sandbank_api::{Error, ErrorCode, Result};
use socket2::Socket;

use super::connection::{Connection, connect_tcp, connect_unix};
use crate::ClientOptions;
use crate::call::{Attempt, Call, Fault};
use crate::private_server::PrivateServer;

const CA_FILE_VARIABLE: &str = "SANDBANK_CA_FILE";

pub(crate) struct Endpoint {
    pub url: String,
    /// What a reverse proxy puts before every route.
    pub prefix: String,
    host_header: String,
    key: Option<String>,
    route: Route,
}

enum Route {
    Tcp { host: String, port: u16, tls: Option<Arc<ClientConfig>> },
    Unix(PathBuf),
    Private(PrivateServer),
}

impl Endpoint {
    pub fn new(options: ClientOptions) -> Result<Self> {
        let local = |url, key, route| {
            Ok(Self { url, prefix: String::new(), host_header: "localhost".into(), key, route })
        };
        let Some(url) = options.url.or_else(|| variable(URL_VARIABLE)) else {
            let server = PrivateServer::new(options.data_dir, options.program)?;
            return local(server.url(), None, Route::Private(server));
        };
        let url = url.trim().to_owned();
        let key = options.api_key.or_else(|| variable(KEY_VARIABLE));
        let key = key.as_deref().map(checked_key).transpose()?;
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (default_port, secure) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (80, false),
            "https" => (443, true),
            "unix" if !rest.is_empty() => return local(url.clone(), key, Route::Unix(rest.into())),
            _ => return Err(bad_url()),
        };
        let (authority, prefix) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let plain = rest.bytes().all(|byte| byte.is_ascii_graphic() && !b"@?#".contains(&byte));
        let (host, port) =
            split_port(authority, default_port).filter(|_| plain).ok_or_else(bad_url)?;
        let ca_file = options.ca_file.or_else(|| variable(CA_FILE_VARIABLE).map(PathBuf::from));
        let tls = secure.then(|| tls_config(ca_file.as_deref())).transpose()?;
        let route = Route::Tcp { host: host.to_owned(), port, tls };
        let (prefix, host_header) = (prefix.trim_end_matches('/').to_owned(), authority.to_owned());
        Ok(Self { url, prefix, host_header, key, route })
    }

    pub fn key(&self) -> Result<Option<String>> {
        match &self.route {
            Route::Private(server) => checked_key(&server.key()?).map(Some),
            _ => Ok(self.key.clone()),
        }
    }

    pub(super) fn connect(&self, call: &Call) -> Attempt<Connection> {
        self.open(call).map_err(|fault| match fault {
            Fault::Unreachable(error) | Fault::Broken(error) => {
                let message = format!(
                    "cannot reach the server at {}: {error}; check the URL, and that `sandbank serve` runs there",
                    self.url
                );
                Fault::Unreachable(Error::new(ErrorCode::Unavailable, message))
            }
            Fault::Idle(error) => Fault::Final(error.during(format_args!("connecting to {}", self.url))),
            fault => Fault::Final(fault.into_error()),
        })
    }

    fn open(&self, call: &Call) -> Attempt<Connection> {
        let connection = |socket, key: Option<&str>| {
            let authorization = key.map(|key| format!("authorization: Bearer {key}\r\n"));
            let headers =
                format!("host: {}\r\n{}", self.host_header, authorization.unwrap_or_default());
            Connection::new(socket, headers)
        };
        match &self.route {
            Route::Unix(path) => Ok(connection(connect_unix(call, path)?, self.key.as_deref())),
            Route::Private(server) => {
                let (socket, key) = server.connect(call)?;
                Ok(connection(socket, Some(&checked_key(&key)?)))
            }
            Route::Tcp { host, port, tls } => {
                let mut connection =
                    connection(connect_host(call, host, *port)?, self.key.as_deref());
                if let Some(config) = tls {
                    let name = ServerName::try_from(host.clone()).map_err(|_| bad_url())?;
                    let session =
                        ClientConnection::new(config.clone(), name).map_err(tls_failed)?;
                    connection.start_tls(call, session)?;
                }
                Ok(connection)
            }
        }
    }
}

fn connect_host(call: &Call, host: &str, port: u16) -> Attempt<Socket> {
    // The system's resolver cannot be interrupted; it has timeouts of its own.
    let addresses =
        (host, port).to_socket_addrs().map_err(|error| Fault::Unreachable(error.into()))?;
    let addresses: Vec<SocketAddr> = addresses.collect();
    let mut outcome = Err(Fault::Unreachable(Error::invalid("the name has no address")));
    for address in addresses {
        outcome = connect_tcp(call, address);
        if !matches!(outcome, Err(Fault::Unreachable(_) | Fault::Idle(_))) {
            break;
        }
    }
    outcome
}

/// Leaves the URL out, because a mistaken one may hold a secret.
fn bad_url() -> Error {
    Error::invalid(format!(
        "the server's URL ({URL_VARIABLE}) must look like http://HOST:PORT, https://HOST or \
         unix:///PATH, with no user or query; the key goes in {KEY_VARIABLE}"
    ))
}

fn checked_key(key: &str) -> Result<String> {
    if key.trim().contains(char::is_control) {
        return Err(Error::invalid("the API key holds a line break or another control character"));
    }
    Ok(key.trim().to_owned())
}

fn split_port(authority: &str, default: u16) -> Option<(&str, u16)> {
    let (host, port) = match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?,
        None => authority.split_at(authority.find(':').unwrap_or(authority.len())),
    };
    let port = if port.is_empty() { default } else { port.strip_prefix(':')?.parse().ok()? };
    (!host.is_empty()).then_some((host, port))
}

pub(super) fn tls_failed(error: rustls::Error) -> Error {
    let remedy = match error {
        rustls::Error::InvalidCertificate(_) => {
            format!("to trust a private certificate, name its PEM file in {CA_FILE_VARIABLE}")
        }
        _ => "check that the server speaks https".to_owned(),
    };
    Error::new(ErrorCode::Unavailable, format!("TLS failed: {error}; {remedy}"))
}

fn tls_config(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if let Some(path) = ca_file {
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot use the CA file {}: {cause}", path.display()))
        };
        let certificates = CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|error| unusable(&error))?;
        if roots.add_parsable_certificates(certificates).0 == 0 {
            return Err(unusable(&"it holds no PEM certificate"));
        }
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(tls_failed)?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(url: &str, key: &str) -> Result<Endpoint> {
        let (url, api_key) = (Some(url.into()), Some(key.into()));
        Endpoint::new(ClientOptions { url, api_key, ..ClientOptions::default() })
    }

    #[test]
    fn a_url_gives_its_host_port_and_prefix() {
        let endpoint = endpoint(" HTTP://[::1]:81/sandbank/\n", "key").unwrap();
        assert_eq!((&*endpoint.host_header, &*endpoint.prefix), ("[::1]:81", "/sandbank"));
        assert!(matches!(endpoint.route, Route::Tcp { host, port: 81, .. } if host == "::1"));
    }

    #[test]
    fn what_could_forge_a_header_is_refused_without_showing_the_secret() {
        let urls =
            ["localhost:80", "http://u:secret@h", "http://h/\r\nx: y", "http://h:x", "http://"];
        for (url, key) in urls.map(|url| (url, "k")).into_iter().chain([("http://h", "secret\nx")])
        {
            let error = endpoint(url, key).err().unwrap();
            assert_eq!(error.code, ErrorCode::InvalidArgument, "{url}");
            assert!(!error.message.contains("secret"));
        }
    }
}
