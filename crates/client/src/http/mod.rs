//! Just enough HTTP/1.1 for the native API.
//!
//! Written by hand on `httparse` because no blocking client does all of: Unix sockets, noticing an
//! early reply while sending, `sendfile`, waking at once on a cancel, and timeouts that count
//! idleness. An async one would cost each small call two thread switches.

mod connection;
mod endpoint;
mod pool;
mod reply;
mod request;
mod tunnel;

pub(crate) use connection::connect_unix;
pub(crate) use endpoint::Endpoint;
pub(crate) use pool::Pool;
pub(crate) use reply::{Records, Reply};
pub(crate) use request::{Patience, Payload, Request, Span, query, segment};
pub use tunnel::Tunnel;
