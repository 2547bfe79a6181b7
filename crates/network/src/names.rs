//! Which names led a sandbox to which addresses.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use crate::limits;

const FRESH: Duration = Duration::from_secs(30);

/// The latest answers, oldest first. They outlast their TTL, as they do in many programs' caches.
#[derive(Default)]
pub struct KnownNames(VecDeque<(Ipv4Addr, String)>);

impl KnownNames {
    pub fn learn(&mut self, name: &str, addresses: &[Ipv4Addr]) {
        self.0.retain(|(address, known)| !(addresses.contains(address) && known == name));
        self.0.extend(addresses.iter().map(|address| (*address, name.to_owned())));
        self.0.drain(..self.0.len().saturating_sub(limits::KNOWN_NAMES));
    }

    /// The latest first.
    pub fn of(&self, address: Ipv4Addr) -> Vec<String> {
        let pairs = self.0.iter().rev().filter(|(known, _)| *known == address);
        pairs.take(limits::NAMES_OF_AN_ADDRESS).map(|(_, name)| name.clone()).collect()
    }
}

/// What the server has lately found for names, whether or not the sandbox was told.
#[derive(Default)]
pub struct Resolved(HashMap<String, (Instant, Vec<Ipv4Addr>)>);

impl Resolved {
    pub fn fresh(&self, name: &str) -> Option<Vec<Ipv4Addr>> {
        let (at, addresses) = self.0.get(name)?;
        (at.elapsed() < FRESH).then(|| addresses.clone())
    }

    pub fn learn(&mut self, name: &str, addresses: &[Ipv4Addr]) {
        if self.0.len() >= limits::RESOLVED_NAMES {
            self.0.clear();
        }
        self.0.insert(name.to_owned(), (Instant::now(), addresses.to_vec()));
    }
}
