//! Tells from a connection's first bytes which protocol it speaks, and which host it asks for.

use rustls::server::Acceptor;

use crate::head::Head;
use crate::limits;
use crate::policy::name_in;

#[derive(Debug, PartialEq, Eq)]
pub enum Greeting {
    /// Too little to tell. It names no host, so it may be passed on.
    Undecided,
    /// The start of TLS or HTTP, which must not be passed on before it is whole.
    Partial,
    Tls {
        host: Option<String>,
        /// What it offers by ALPN.
        protocols: Vec<Vec<u8>>,
    },
    Http(Head),
    /// HTTP/2 with no TLS, whose hosts are not read.
    Http2,
    Other,
    /// TLS or HTTP that cannot be read, with the reason.
    Malformed(&'static str),
}

impl Greeting {
    pub fn of(bytes: &[u8]) -> Self {
        let is_full = bytes.len() >= limits::GREETING_BYTES;
        let greeting = match bytes {
            [] | [0x14..=0x17] => Self::Undecided,
            // Any TLS record, since some servers skip others while they wait for a hello.
            [0x14..=0x17, 3, ..] => tls(bytes),
            _ => text(bytes),
        };
        match greeting {
            Self::Undecided if is_full && bytes.iter().all(is_token) => Self::Other,
            Self::Undecided | Self::Partial if is_full => {
                Self::Malformed("its greeting is too long")
            }
            greeting => greeting,
        }
    }
}

fn tls(mut bytes: &[u8]) -> Greeting {
    const MALFORMED: Greeting =
        Greeting::Malformed("its TLS handshake is malformed, or older than 1.2");
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        if !matches!(acceptor.read_tls(&mut bytes), Ok(1..)) {
            return MALFORMED;
        }
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                return Greeting::Tls {
                    host: hello.server_name().and_then(|name| name_in(name.as_bytes())),
                    protocols: hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect(),
                };
            }
            Err(_) => return MALFORMED,
        }
    }
    Greeting::Partial
}

/// Whatever a lenient web server would take for a request counts as HTTP, so that bad spelling
/// is no way around the rules.
fn text(bytes: &[u8]) -> Greeting {
    let is_space = |byte: &u8| byte.is_ascii_whitespace();
    let rest = bytes.trim_ascii_start();
    let end = memchr::memchr(b'\n', rest);
    let line = &rest[..end.unwrap_or(rest.len())];
    let mut words = line.split(is_space).filter(|word| !word.is_empty());
    let method = words.next().unwrap_or_default();
    if !method.iter().all(is_token) {
        return Greeting::Other;
    }
    if end.is_none() {
        return Greeting::Undecided;
    }
    if line.starts_with(b"PRI * HTTP/2") {
        return Greeting::Http2;
    }
    let has_version = words.clone().any(|word| starts_with(word, b"http/"));
    // HTTP/0.9 has no version, and only this method.
    let is_path = |word: &[u8]| word.starts_with(b"/") || starts_with(word, b"http://");
    if !(has_version || method == b"GET" && words.next().is_some_and(is_path)) {
        return Greeting::Other;
    }
    match Head::parse(bytes) {
        Ok(Some(head)) => Greeting::Http(head),
        Ok(None) => Greeting::Partial,
        Err(reason) => Greeting::Malformed(reason),
    }
}

fn starts_with(word: &[u8], start: &[u8]) -> bool {
    word.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start))
}

/// RFC 9110's `tchar`.
pub fn is_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_protocols_are_told_from_http_however_that_is_spelt() {
        let postgres = b"\0\0\0\x08\x04\xd2\x16\x2f";
        for other in
            [&b"SSH-2.0-OpenSSH\r\n"[..], b"*1\r\n", b"GET key\r\n", postgres, b"\x16\x01\0"]
        {
            assert_eq!(Greeting::of(other), Greeting::Other, "{other:?}");
        }
        for undecided in ["", "x", "\r\n", "GET /a HTT"] {
            assert_eq!(Greeting::of(undecided.as_bytes()), Greeting::Undecided, "{undecided:?}");
        }
        for odd in
            ["GET /\r\n", " GET / HTTP/1.1\r\n", "get\t/\thttp/1.1\n", "\x15\x03\x03\0\x02\x01\x5a"]
        {
            assert!(matches!(Greeting::of(odd.as_bytes()), Greeting::Malformed(_)), "{odd:?}");
        }
        let Greeting::Http(head) = Greeting::of(b"\r\nget / HTTP/1.1\nhOST: A.test.:81\n\n") else {
            panic!("not HTTP");
        };
        assert_eq!(head.host.as_deref(), Some("a.test"));
    }

    #[test]
    fn nothing_is_waited_on_beyond_the_limit() {
        for start in ["\r\n", "GET /", "GET / HTTP/1.1\r\nA: "] {
            let fill = start.bytes().last().unwrap();
            let endless = [start.as_bytes(), &[fill; limits::GREETING_BYTES]].concat();
            assert!(matches!(Greeting::of(&endless), Greeting::Malformed(_)), "{start:?}");
        }
        assert_eq!(Greeting::of(&[b'x'; limits::GREETING_BYTES]), Greeting::Other);
    }
}
