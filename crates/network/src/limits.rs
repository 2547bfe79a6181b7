//! What one sandbox may use of the server. `docs/guides/network.md` states these.

use std::time::Duration;

/// Entries in an allow list, and in a deny list.
pub const RULES: usize = 4096;
pub const CONNECTIONS: usize = 2048;
/// Look-ups under way. More wait their turn.
pub const LOOKUPS: usize = 32;
/// Threads in the host's resolver, for all sandboxes together. They come from tokio's blocking
/// pool, which file transfers need too.
pub const RESOLVER_THREADS: usize = 128;
/// Pairs of a name and an address that are remembered.
pub const KNOWN_NAMES: usize = 4096;
/// Of those, how many count for one address. Each connection keeps a copy of them.
pub const NAMES_OF_AN_ADDRESS: usize = 64;
/// Names whose addresses the server keeps for its own use.
pub const RESOLVED_NAMES: usize = 2 * RULES;
/// Hosts that are remembered as contacted, and as refused.
pub const CONTACTS: usize = 256;
/// Of a TLS hello, or of a plain HTTP request's head.
pub const GREETING_BYTES: usize = 128 << 10;
/// To finish a greeting or a handshake, once it has begun.
pub const GREETING_TIME: Duration = Duration::from_secs(5);
pub const HEADERS: usize = 256;
/// Requests under way on one HTTP/2 connection to a secret's host.
pub const STREAMS: u32 = 128;
/// Such connections, each of which can hold tens of MiB of unread replies. More speak HTTP/1.1.
pub const HTTP2_CONNECTIONS: usize = 64;
/// Former values of secrets, and forms of Basic credentials, that are still scrubbed.
pub const PAST_VALUES: usize = 32;
pub const REFUSALS: usize = 100;
pub const LOGGED_REFUSALS_A_MINUTE: u32 = 20;
pub const CONNECT_TIME: Duration = Duration::from_secs(30);
