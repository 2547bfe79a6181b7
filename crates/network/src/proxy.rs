//! The outbound proxy of a company's network.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::Ipv4Addr;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use sandbank_api::{Error, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::limits;

/// The proxies for tunnels and for plain HTTP, and the hosts that use neither.
pub struct Proxies {
    /// An error from the environment fails each connection, not the server's start.
    tunnel: Option<Result<Proxy>>,
    plain: Option<Result<Proxy>>,
    exceptions: Matcher,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Proxy {
    host: String,
    port: u16,
    pub credentials: Option<HeaderValue>,
}

impl Proxies {
    /// What is not given comes from the environment. An empty `url` means no proxy.
    pub fn new(url: Option<&str>, exceptions: Option<&[String]>) -> Result<Self> {
        let from_variable = |name| {
            let proxy = Proxy::parse(&variable(name)?);
            Some(proxy.map_err(|error| error.during(format_args!("the server's {name}"))))
        };
        let (tunnel, plain) = match url.map(str::trim) {
            Some("") => (None, None),
            Some(url) => (Some(Ok(Proxy::parse(url)?)), None),
            None => (from_variable("HTTPS_PROXY"), from_variable("HTTP_PROXY")),
        };
        let exceptions = exceptions.map(|list| list.join(",")).or_else(|| variable("NO_PROXY"));
        // People write `*.example.com`, which the matcher knows as `.example.com`.
        let exceptions = exceptions.unwrap_or_default().replace("*.", ".").to_ascii_lowercase();
        let exceptions = Matcher::builder().all("proxy").no(exceptions).build();
        Ok(Self { tunnel, plain, exceptions })
    }

    pub fn is_empty(&self) -> bool {
        self.tunnel.is_none() && self.plain.is_none()
    }

    /// `host` is a name or an address.
    pub fn for_host(&self, host: &str, is_plain: bool) -> Option<&Result<Proxy>> {
        let proxy = self.plain.as_ref().filter(|_| is_plain).or(self.tunnel.as_ref())?;
        let uri = format!("http://{host}").parse().ok()?;
        self.exceptions.intercept(&uri).map(|_| proxy)
    }
}

fn variable(name: &str) -> Option<String> {
    let read = |name: String| Some(std::env::var(name).ok()?.trim().to_owned());
    [name.to_ascii_lowercase(), name.into()].into_iter().filter_map(read).find(|it| !it.is_empty())
}

impl Proxy {
    fn parse(url: &str) -> Result<Self> {
        // The URL is not shown, since it may hold a password.
        let wrong = || {
            Error::invalid(
                "a proxy must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, \
                 with signs in the password percent-encoded",
            )
        };
        let any_site = Uri::from_static("http://site");
        let found = Matcher::builder().all(url).build().intercept(&any_site).ok_or_else(wrong)?;
        let authority = found.uri().authority().ok_or_else(wrong)?;
        let port = authority.port_u16().or((authority.as_str() == authority.host()).then_some(80));
        if found.uri().scheme_str() != Some("http") || authority.as_str().contains('@') {
            return Err(wrong());
        }
        Ok(Self {
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: port.ok_or_else(wrong)?,
            credentials: found.basic_auth().cloned(),
        })
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        TcpStream::connect((self.host.as_str(), self.port)).await
    }

    pub async fn tunnel(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let mut stream = self.connect().await?;
        let mut request = format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n");
        if let Some(Ok(credentials)) = self.credentials.as_ref().map(HeaderValue::to_str) {
            request += &format!("Proxy-Authorization: {credentials}\r\n");
        }
        stream.write_all(format!("{request}\r\n").as_bytes()).await?;
        // Byte by byte, since what follows the head is the site's.
        let mut head = Vec::new();
        while !(head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n"))
            && head.len() < limits::GREETING_BYTES
        {
            head.push(stream.read_u8().await?);
        }
        let mut headers = vec![httparse::EMPTY_HEADER; limits::HEADERS];
        let mut reply = httparse::Response::new(&mut headers);
        match (reply.parse(&head), reply.code) {
            (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(stream),
            (_, Some(code)) => Err(io::Error::other(format!("it answered {code}"))),
            _ => Err(io::Error::other("it does not speak HTTP")),
        }
    }
}

/// The address that a sandbox is given for a name that only the proxy can resolve. It lies in
/// 198.18.0.0/15, which is reserved, and is never dialled.
pub fn stand_in(name: &str) -> Ipv4Addr {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    Ipv4Addr::from(Ipv4Addr::new(198, 18, 0, 0).to_bits() | (hasher.finish() as u32 & 0x1_ffff))
}

/// Whether the proxy may be left to resolve this name. It must not be one that by custom leads
/// into the proxy's own network, nor one that a resolver reads as an address (`127.1`).
pub fn is_outside_name(name: &str) -> bool {
    const INSIDE: [&str; 8] =
        ["localhost", "localdomain", "local", "internal", "arpa", "lan", "corp", "svc"];
    name.rsplit_once('.').is_some_and(|(_, last)| {
        last.starts_with(|first: char| first.is_ascii_alphabetic()) && !INSIDE.contains(&last)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_are_names_suffixes_and_ranges() {
        let exceptions = ["A.test", "*.b.test", "10.0.0.0/8"].map(String::from);
        let proxies = Proxies::new(Some("me:p%40ss@proxy.test:3128"), Some(&exceptions)).unwrap();
        for host in ["a.test", "x.a.test", "x.b.test", "10.1.2.3"] {
            assert!(proxies.for_host(host, false).is_none(), "{host}");
        }
        let proxy = proxies.for_host("xa.test", true).unwrap().clone().unwrap();
        assert_eq!((&proxy.host[..], proxy.port), ("proxy.test", 3128));
        assert_eq!(proxy.credentials.unwrap(), "Basic bWU6cEBzcw==");
    }

    #[test]
    fn a_wrong_url_is_refused_and_not_shown() {
        for url in ["socks5://a:1", "https://a", "http://me:hunter2#@a:1", "a:b@hunter2@c", "a b"] {
            assert!(!Proxy::parse(url).err().unwrap().message.contains("hunter2"), "{url}");
        }
    }

    #[test]
    fn names_that_lead_inside_are_not_left_to_the_proxy() {
        assert!(is_outside_name("api.example.com"));
        for name in ["wiki", "a.localhost", "metadata.google.internal", "127.1", "1.0x7f", "0x7f"] {
            assert!(!is_outside_name(name), "{name}");
        }
    }
}
