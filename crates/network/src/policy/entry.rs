//! The entries of a sandbox's lists and of the server's.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use sandbank_api::{Error, Result};

use super::closed::plain_form;

#[derive(Debug)]
pub enum Entry {
    Range(IpNet),
    Name(String),
    /// Every name that ends in this, which starts with a dot.
    Below(String),
}

impl Entry {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(range) = parse_range(text) {
            return Ok(Self::Range(range));
        }
        let lower = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let name = lower.strip_prefix("*.").unwrap_or(&lower);
        // A last label of digits is a mistyped address.
        let last = name.rsplit('.').next().unwrap_or(name);
        if !is_name(name) || last.bytes().all(|byte| byte.is_ascii_digit()) {
            let shown: String = text.chars().take(300).collect();
            return Err(Error::invalid(format!(
                "{shown:?} is not an address, a CIDR, a name, or `*.` and a name; \
                 leave out any scheme, port or path, and write names in ASCII (xn--)"
            )));
        }
        Ok(if name == lower { Self::Name(lower) } else { Self::Below(format!(".{name}")) })
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        matches!(self, Self::Range(range) if range.contains(&address))
    }

    /// `name` is in lower case, with no final dot.
    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Range(_) => false,
            Self::Name(own) => own == name,
            Self::Below(suffix) => name.ends_with(suffix),
        }
    }

    pub fn is_name(&self) -> bool {
        !matches!(self, Self::Range(_))
    }

    pub fn is_everywhere(&self) -> bool {
        matches!(self, Self::Range(IpNet::V4(range)) if range.prefix_len() == 0)
    }
}

impl Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                range.addr().fmt(formatter)
            }
            Self::Range(range) => range.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
            Self::Below(suffix) => write!(formatter, "*{suffix}"),
        }
    }
}

/// Addresses that the server's config opens.
#[derive(Debug)]
pub struct Opening {
    range: IpNet,
    port: Option<u16>,
}

impl Opening {
    pub fn parse(text: &str) -> Result<Self> {
        let with_port = || {
            if let Ok(address) = text.parse::<SocketAddr>() {
                return Some((parse_range(&address.ip().to_string())?, address.port()));
            }
            let (range, port) = text.rsplit_once(':')?;
            Some((parse_range(range)?, port.parse().ok()?))
        };
        let (range, port) = match (parse_range(text), with_port()) {
            (Some(range), _) => (range, None),
            (None, Some((range, port))) if port != 0 => (range, Some(port)),
            _ => {
                return Err(Error::invalid(format!(
                    "{text:?} is not an address or a CIDR, with or without `:PORT`"
                )));
            }
        };
        if range.network().is_loopback() {
            return Err(Error::invalid(format!(
                "{text:?} cannot be opened, since a sandbox's loopback is its own; \
                 have the service listen on another of the host's addresses, and open that"
            )));
        }
        Ok(Self { range, port })
    }

    /// Even a range that spans loopback does not open it: only a connection made straight to the
    /// server's listener has such a target.
    pub fn opens(&self, address: IpAddr, port: u16) -> bool {
        !address.is_loopback()
            && !address.is_unspecified()
            && self.range.contains(&address)
            && self.port.is_none_or(|own| own == port)
    }
}

/// Whether this is safe to compare, to log, and to hand to a resolver.
pub fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// The name in a `Host` or a TLS server name, as rules compare it. An address is no name.
pub fn name_in(authority: &[u8]) -> Option<String> {
    let authority = str::from_utf8(authority).ok()?;
    let (name, port) = authority.split_once(':').unwrap_or((authority, ""));
    let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
    let is_port = port.bytes().all(|byte| byte.is_ascii_digit());
    (is_port && is_name(&name) && name.parse::<IpAddr>().is_err()).then_some(name)
}

fn parse_range(text: &str) -> Option<IpNet> {
    // The standard parser refuses leading zeros, which some programs read as octal.
    let (address, length) = text.split_once('/').map_or((text, None), |(a, l)| (a, Some(l)));
    let address: IpAddr = address.parse().ok()?;
    let range = match length {
        Some(length) => IpNet::new(address, length.parse().ok()?).ok()?.trunc(),
        None => address.into(),
    };
    match (range, plain_form(range.addr())) {
        (IpNet::V6(_), plain @ IpAddr::V4(_)) if range.prefix_len() >= 96 => {
            IpNet::new(plain, range.prefix_len() - 96).ok()
        }
        _ => Some(range),
    }
}
