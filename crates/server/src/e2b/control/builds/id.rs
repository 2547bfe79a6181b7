//! A build's id. Its first part says which node runs it. Its last is a checksum, by which a server
//! tells a build that it has forgotten from one that never was.

use sandbank_api::{hex, random_hex};
use sandbank_engine::Owner;

fn digest(text: &str, bytes: usize) -> String {
    hex(&blake3::hash(text.as_bytes()).as_bytes()[..bytes])
}

fn checksum(start: &str, owner: &Owner, alias: &str) -> String {
    digest(&format!("{start} {} {alias}", owner.as_deref().unwrap_or_default()), 6)
}

pub fn new(node: &str, owner: &Owner, alias: &str) -> String {
    let start = [digest(node, 4), random_hex(2), random_hex(2), random_hex(2)].join("-");
    format!("{start}-{}", checksum(&start, owner, alias))
}

pub fn was_issued(id: &str, owner: &Owner, alias: &str) -> bool {
    id.rsplit_once('-').is_some_and(|(start, end)| end == checksum(start, owner, alias))
}

/// Whether the build that this path of a request names is that node's.
pub fn runs_on(path: &str, node: &str) -> bool {
    path.rsplit_once("/builds/").is_some_and(|(_, id)| id.starts_with(&digest(node, 4)))
}
