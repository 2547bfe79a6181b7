//! Image names, read as Docker reads them.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};

use sandbank_api::{Error, Result};

use crate::digest::{Digest, is_hex};
use crate::quoted;

pub const DOCKER_HUB: &str = "docker.io";
const OFFICIAL: &str = "library/";

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub host: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Name {
    pub fn parse(text: &str) -> Result<Self> {
        let bad =
            |why: &str| Error::invalid(format!("{} is not an image name: {why}", quoted(text)));
        if text == "host" {
            return Err(bad("it stands for the server's own system"));
        } else if text.starts_with("sha256:") || (text.len() == 64 && is_hex(text)) {
            return Err(bad("it is an id"));
        } else if text.contains("://") {
            return Err(bad("leave out the scheme"));
        }
        let (rest, digest) = text.split_once('@').unzip();
        let rest = rest.unwrap_or(text);
        let (host, rest) = match rest.split_once('/') {
            Some((first, rest)) if looks_like_host(first) => (first, rest),
            _ => (DOCKER_HUB, rest),
        };
        let host = normal_host(host).ok_or_else(|| bad("its registry is not a host and port"))?;
        let (path, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        if path.len() > 255 || !path.split('/').all(is_path_part) {
            return Err(bad("it takes lowercase letters and digits, joined by . _ - or /"));
        } else if !is_tag(tag) {
            return Err(bad("a tag has 1 to 128 letters, digits, and . _ or -"));
        }
        let version = match digest {
            Some(digest) => Version::Digest(
                Digest::try_from(digest.to_owned()).map_err(|error| bad(&error.message))?,
            ),
            None => Version::Tag(tag.into()),
        };
        let prefix = if host == DOCKER_HUB && !path.contains('/') { OFFICIAL } else { "" };
        Ok(Self { host, repository: format!("{prefix}{path}"), version })
    }
}

/// The shortest spelling that has the tag or the digest.
impl Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, repository, version } = self;
        let (first, rest) = repository.split_once('/').unwrap_or_default();
        if host != DOCKER_HUB || looks_like_host(first) || rest == "sha256" {
            write!(formatter, "{host}/{repository}")?;
        } else if repository.starts_with(OFFICIAL) && !rest.contains('/') {
            formatter.write_str(rest)?;
        } else {
            formatter.write_str(repository)?;
        }
        match version {
            Version::Tag(tag) => write!(formatter, ":{tag}"),
            Version::Digest(digest) => write!(formatter, "@{digest}"),
        }
    }
}

fn looks_like_host(text: &str) -> bool {
    text == "localhost" || text.contains(|c: char| ".:".contains(c) || c.is_ascii_uppercase())
}

fn split_port(host: &str) -> (&str, Option<&str>) {
    let split = host.rsplit_once(':').filter(|_| !host.ends_with(']'));
    split.map_or((host, None), |(name, port)| (name, Some(port)))
}

/// The one spelling of `HOST[:PORT]`, if `text` is that.
pub fn normal_host(text: &str) -> Option<String> {
    let host = text.to_ascii_lowercase();
    let (name, port) = split_port(&host);
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_valid = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => name.len() <= 253 && name.split('.').all(is_label),
    };
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok();
    let is_hub = ["index.docker.io", "registry-1.docker.io"].contains(&&*host);
    // Once it is in lowercase, a single word would read as the start of a path.
    (is_valid && port.is_none_or(is_port) && looks_like_host(&host))
        .then(|| if is_hub { DOCKER_HUB.into() } else { host })
}

pub fn is_loopback(host: &str) -> bool {
    let name = split_port(host).0.trim_matches(['[', ']']);
    let address = name.parse::<IpAddr>().map(|address| address.to_canonical());
    name == "localhost" || address.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

fn is_path_part(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_joint =
        |joint: &str| matches!(joint, "." | "_" | "__") || joint.chars().all(|c| c == '-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_joint)
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_are_read_as_docker_reads_them() {
        for (text, host, repository, shown) in [
            ("python:3.12-slim", "docker.io", "library/python", "python:3.12-slim"),
            ("index.docker.io/library/python", "docker.io", "library/python", "python:latest"),
            ("team/a__b--c", "docker.io", "team/a__b--c", "team/a__b--c:latest"),
            ("localhost/app", "localhost", "app", "localhost/app:latest"),
            ("localhost:5000", "docker.io", "library/localhost", "localhost:5000"),
            ("[::1]:5000/app:V1", "[::1]:5000", "app", "[::1]:5000/app:V1"),
            ("R.Example/a/b/c:1", "r.example", "a/b/c", "r.example/a/b/c:1"),
        ] {
            let name = Name::parse(text).unwrap();
            assert_eq!(
                (&*name.host, &*name.repository, &*name.to_string()),
                (host, repository, shown)
            );
        }
        let digest = Digest::of(b"");
        let name = Name::parse(&format!("app:1@{digest}")).unwrap();
        assert_eq!(name.to_string(), format!("app@{digest}"));
    }

    #[test]
    fn anything_else_is_refused() {
        let id = Digest::of(b"");
        let texts = ["", "host", "App", "a b", "a//b", "a/../b", "a:", "a:-x", "a@md5:00", "a?x"];
        let more = ["http://r.example/a", "r.example:99999/a", "u@r.example/a", id.hex()];
        for text in texts.into_iter().chain(more) {
            assert!(Name::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_this_machine_is_loopback() {
        assert!(["localhost:1", "127.8.0.1", "[::1]", "[::1]:5"].into_iter().all(is_loopback));
        assert!(
            !["localhost.example", "127.0.0.1.example", "10.0.0.1"].into_iter().any(is_loopback)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn a_name_reads_back_as_itself(text in "((docker\\.io|library|localhost|sha256|a\\.b|a|A|a:1)/){0,3}(a|sha256|host)(:1)?") {
            if let Ok(name) = Name::parse(&text) {
                prop_assert_eq!(Name::parse(&name.to_string()).unwrap(), name);
            }
        }
    }
}
