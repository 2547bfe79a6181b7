//! Connections out of a sandbox and into it, made for it by the server.
//!
//! A sandbox's network namespace has a loopback device and nothing else, so no packet leaves it.
//! Its TCP connections and look-ups are turned to sockets that the server holds there. The server
//! judges each one, and makes it again from its own namespace.

mod contacts;
mod dns;
mod gateway;
mod greeting;
mod head;
mod host;
mod inject;
mod inward;
mod kernel;
mod limits;
mod names;
mod outward;
mod policy;
mod proxy;
mod reach;
mod refusals;
mod relay;

pub use contacts::Mark;
pub use gateway::{Attachment, Gateway, check_rules, probe};
pub use host::{Host, HostSettings};
pub use inject::{
    Authority, HeaderRule, HostSecret, Injection, PairMatch, RequestMatch, SetHeader, TextMatch,
    check_injection,
};
pub use inward::connect;
pub use reach::{Clients, Reach, refusal_in};

/// The parsers of what sandboxes and sites send, for the fuzzer.
pub mod parsers {
    pub use crate::greeting::Greeting;
    pub use crate::head::Head;
    pub use crate::inject::{Frames, Scrubber, Swap, Swaps};
}
