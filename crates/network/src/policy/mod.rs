//! Where a sandbox may connect, and what it may look up. Nothing here touches the system.

mod closed;
mod entry;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};
use std::net::SocketAddr;

use sandbank_api::{Error, NetworkRules, Result};

use crate::limits;
pub use closed::plain_form;
pub use entry::{Entry, Opening, is_name, name_in};

/// A sandbox's rules, parsed.
#[derive(Debug)]
pub struct Rules {
    enabled: bool,
    allow: Option<Vec<Entry>>,
    deny: Vec<Entry>,
}

/// What is known of the place that a connection is for.
pub struct Destination<'a> {
    pub address: SocketAddr,
    pub is_the_host: bool,
    /// The names for which this sandbox was given the address.
    pub names: &'a [String],
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reason {
    Off,
    /// With the kind of address.
    Closed(&'static str),
    /// With the entry that matched.
    Denied(String),
    NotAllowed,
}

impl Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => write!(formatter, "the sandbox's network is off"),
            Self::Closed(kind) => {
                write!(formatter, "{kind} is closed unless the server's `network.open` lists it")
            }
            Self::Denied(entry) => write!(formatter, "the deny list has {entry}"),
            Self::NotAllowed => write!(formatter, "it is not on the allow list"),
        }
    }
}

impl Rules {
    pub fn parse(rules: &NetworkRules) -> Result<Self> {
        Ok(Self {
            enabled: rules.enabled,
            allow: rules.allow.as_deref().map(|list| parse_list("allow", list)).transpose()?,
            deny: parse_list("deny", &rules.deny)?,
        })
    }

    /// Whether an entry is a name, so that it matters which host a connection asks for.
    pub fn has_names(&self) -> bool {
        self.allow.iter().flatten().chain(&self.deny).any(Entry::is_name)
    }

    /// Those that can be looked up, which leaves out the entries with `*.`.
    pub fn denied_names(&self) -> Vec<String> {
        let exact = self.deny.iter().filter(|entry| matches!(entry, Entry::Name(_)));
        exact.map(Entry::to_string).collect()
    }

    /// The half of a connection's verdict that no name can change.
    pub fn judge_address(&self, open: &[Opening], to: &Destination) -> Result<(), Reason> {
        self.judge_denied(|entry| entry.has_address(plain_form(to.address.ip())))?;
        closed_kind(open, to).map_or(Ok(()), |kind| Err(Reason::Closed(kind)))
    }

    /// The other half.
    pub fn judge_lists(&self, to: &Destination) -> Result<(), Reason> {
        let address = plain_form(to.address.ip());
        self.judge(|entry| {
            entry.has_address(address) || to.names.iter().any(|name| entry.has_name(name))
        })
    }

    /// Refuses a name that no address could make right.
    pub fn judge_name(&self, name: &str) -> Result<(), Reason> {
        self.judge_denied(|entry| entry.has_name(name))
    }

    /// A look-up carries its name to a stranger's server, so it is judged like a connection.
    pub fn judge_lookup(&self, name: &str) -> Result<(), Reason> {
        self.judge(|entry| entry.has_name(name) || entry.is_everywhere())
    }

    fn judge(&self, matches: impl Fn(&Entry) -> bool) -> Result<(), Reason> {
        self.judge_denied(&matches)?;
        match &self.allow {
            Some(allow) if !allow.iter().any(matches) => Err(Reason::NotAllowed),
            _ => Ok(()),
        }
    }

    fn judge_denied(&self, matches: impl Fn(&Entry) -> bool) -> Result<(), Reason> {
        if !self.enabled {
            return Err(Reason::Off);
        }
        let denied = self.deny.iter().find(|entry| matches(entry));
        denied.map_or(Ok(()), |entry| Err(Reason::Denied(entry.to_string())))
    }
}

/// What kind of closed address `to` is, unless it is none or the config opens it.
pub fn closed_kind(open: &[Opening], to: &Destination) -> Option<&'static str> {
    let address = plain_form(to.address.ip());
    let kind = closed::kind(address).or(to.is_the_host.then_some("the host's own address"));
    kind.filter(|_| !open.iter().any(|entry| entry.opens(address, to.address.port())))
}

fn parse_list(list: &str, entries: &[String]) -> Result<Vec<Entry>> {
    if entries.len() > limits::RULES {
        let (count, most) = (entries.len(), limits::RULES);
        return Err(Error::invalid(format!("`{list}` has {count} entries; the limit is {most}")));
    }
    let parse = |text: &String| Entry::parse(text).map_err(|e| e.during(format_args!("`{list}`")));
    entries.iter().map(parse).collect()
}
