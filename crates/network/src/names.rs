//! Which names led a sandbox to which addresses.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use crate::limits;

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
