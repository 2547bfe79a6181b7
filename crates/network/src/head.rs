//! The head of a plain HTTP/1 request.
//!
//! A head is written out anew, and one that a site could read in two ways is refused. So the site
//! sees the same hosts, and the same borders between requests, as the rules did.

use std::net::IpAddr;

use hyper::Uri;
use hyper::http::uri::Authority;

use crate::limits;
use crate::policy::name_in;

pub const MALFORMED: &str = "its HTTP request is malformed";

#[derive(Debug, PartialEq, Eq)]
pub struct Head {
    /// None for an address, or for no `Host` at all.
    pub host: Option<String>,
    pub body: Framing,
    /// Whether another protocol may follow, if the site agrees.
    pub upgrades: bool,
    /// How many bytes it took up.
    pub length: usize,
    method: String,
    target: String,
    version: u8,
    headers: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
}

impl Head {
    /// None if it is not whole yet.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, &'static str> {
        let mut headers = [httparse::EMPTY_HEADER; limits::HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = request.parse(bytes).map_err(|_| MALFORMED)?
        else {
            return Ok(None);
        };
        let pairs = request.headers.iter().map(|it| (it.name.to_owned(), it.value.to_vec()));
        let mut head = Self {
            host: None,
            body: Framing::Length(0),
            upgrades: false,
            length,
            method: request.method.ok_or(MALFORMED)?.to_owned(),
            target: request.path.ok_or(MALFORMED)?.to_owned(),
            version: request.version.ok_or(MALFORMED)?,
            headers: pairs.collect(),
        };
        // In HTTP/2, later requests could name any host unseen. Clients do without it.
        head.headers.retain(|(name, value)| {
            !name.eq_ignore_ascii_case("upgrade")
                || !value.windows(2).any(|pair| pair.eq_ignore_ascii_case(b"h2"))
        });
        head.upgrades = head.method == "CONNECT" || head.values("upgrade").next().is_some();
        head.host = head.find_host()?;
        head.body = head.find_framing().ok_or(MALFORMED)?;
        Ok(Some(head))
    }

    /// Whether an outbound proxy can be given it as a request, with no tunnel. A proxy may answer
    /// a TRACE itself, with its own credentials in the reply.
    pub fn is_forwardable(&self) -> bool {
        self.target.starts_with('/') && !self.upgrades && !self.method.eq_ignore_ascii_case("TRACE")
    }

    pub fn for_site(&self) -> Vec<u8> {
        self.write("", self.headers.iter().map(|(name, value)| (&name[..], &value[..])))
    }

    /// `origin` is `http://` and an authority.
    pub fn for_proxy(&self, origin: &str, credentials: Option<&[u8]>) -> Vec<u8> {
        const NAME: &str = "Proxy-Authorization";
        let own = self.headers.iter().map(|(name, value)| (&name[..], &value[..]));
        let own = own.filter(|(name, _)| !name.eq_ignore_ascii_case(NAME));
        self.write(origin, own.chain(credentials.map(|value| (NAME, value))))
    }

    fn write<'a>(
        &self,
        origin: &str,
        headers: impl Iterator<Item = (&'a str, &'a [u8])>,
    ) -> Vec<u8> {
        let Self { method, target, version, .. } = self;
        let line = format!("{method} {origin}{target} HTTP/1.{version}\r\n");
        [line.as_bytes(), &write_fields(headers)].concat()
    }

    fn values(&self, wanted: &str) -> impl Iterator<Item = &[u8]> {
        let own = self.headers.iter().filter(move |(name, _)| name.eq_ignore_ascii_case(wanted));
        own.map(|(_, value)| value.trim_ascii())
    }

    fn find_host(&self) -> Result<Option<String>, &'static str> {
        let in_target = match self.target.as_bytes() {
            [b'/', ..] | b"*" => None,
            _ => self.target.parse::<Uri>().map_err(|_| MALFORMED)?.into_parts().authority,
        };
        let in_target = in_target.as_ref().map(|authority| authority.as_str().as_bytes());
        let mut hosts = in_target.into_iter().chain(self.values("host")).map(|text| {
            let name = name_in(text);
            if name.is_some() || text.is_empty() || is_address(text) {
                Ok(name)
            } else {
                Err(MALFORMED)
            }
        });
        let first = hosts.next().transpose()?.flatten();
        if !hosts.all(|other| other.as_ref() == Ok(&first)) {
            return Err("its HTTP request names two hosts");
        }
        Ok(first)
    }

    fn find_framing(&self) -> Option<Framing> {
        let lengths: Vec<_> = self.values("content-length").collect();
        let codings: Vec<_> = self.values("transfer-encoding").collect();
        match (&lengths[..], &codings[..]) {
            ([], []) => Some(Framing::Length(0)),
            ([length], []) if length.iter().all(u8::is_ascii_digit) => {
                str::from_utf8(length).ok()?.parse().ok().map(Framing::Length)
            }
            ([], [coding]) if self.version == 1 && coding.eq_ignore_ascii_case(b"chunked") => {
                Some(Framing::Chunked)
            }
            _ => None,
        }
    }
}

/// Headers or trailers, and the empty line after them.
pub fn write_fields<'a>(fields: impl Iterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let lines = fields.flat_map(|(name, value)| [name.as_bytes(), b": ", value, b"\r\n"]);
    lines.chain([&b"\r\n"[..]]).collect::<Vec<_>>().concat()
}

fn is_address(text: &[u8]) -> bool {
    let is_address = |it: Authority| it.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    !text.contains(&b'@') && Authority::try_from(text).is_ok_and(is_address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, headers: &str) -> Result<Head, &'static str> {
        Head::parse(format!("{line}\r\n{headers}\r\n\r\n").as_bytes()).map(Option::unwrap)
    }

    #[test]
    fn a_head_that_can_be_read_in_two_ways_is_refused() {
        for (line, headers) in [
            ("GET http://b.test/ HTTP/1.1", "Host: a.test"),
            ("GET / HTTP/1.1", "Host: a.test\r\nHost: b.test"),
            ("GET / HTTP/1.1", "Host: b.test@a.test"),
            ("GET / HTTP/1.1", "Host: a.test:80@b.test"),
            ("GET / HTTP/1.1", "Host: a.test\r\n b.test"),
            ("GET / HTTP/1.1", "Host : b.test"),
            ("PUT / HTTP/1.1", "Content-Length: 1\r\nTransfer-Encoding: chunked"),
            ("PUT / HTTP/1.1", "Content-Length: 1\r\nContent-Length: 2"),
            ("PUT / HTTP/1.1", "Content-Length: +1"),
            ("PUT / HTTP/1.1", "Transfer-Encoding: xchunked"),
            ("PUT / HTTP/1.0", "Transfer-Encoding: chunked"),
        ] {
            assert!(parse(line, headers).is_err(), "{line} {headers}");
        }
    }

    #[test]
    fn an_address_is_no_name_and_http2_is_not_offered() {
        let head = parse("GET /a HTTP/1.1", "Host: 11.0.0.1:81\r\nUpgrade: h2c").unwrap();
        assert_eq!((&head.host, head.upgrades), (&None, false));
        assert_eq!(head.for_site(), b"GET /a HTTP/1.1\r\nHost: 11.0.0.1:81\r\n\r\n");
    }
}
