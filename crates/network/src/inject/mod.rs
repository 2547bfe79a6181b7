//! Puts secrets into a sandbox's HTTPS requests, and takes them out of the replies.
//!
//! For a secret's host, the server is the TLS server to the sandbox and a TLS client to the site.
//! One connection from the sandbox has one to the site, in the same version of HTTP.

mod authority;
mod config;
mod connection;
mod matcher;
mod reply;
mod request;
mod scrub;
mod site;
mod trust;
mod tunnel;
mod websocket;

pub use authority::Authority;
pub use config::{HeaderRule, HostSecret, Injection, Injector, SetHeader, check_injection};
pub use connection::Session;
pub use matcher::{PairMatch, RequestMatch, TextMatch};
pub use scrub::{Scrubber, Swap, Swaps};
pub use site::Site;
pub use trust::Trust;
pub use websocket::Frames;
