//! The types, limits and errors that every part of Sandbank shares.
//!
//! Request types refuse fields that they do not know, so that no option is ever ignored. Reply
//! types accept them, so that an old client keeps working with a new server.

mod account;
mod archive;
mod build;
mod code;
mod command;
mod copy;
pub mod docker_config;
mod error;
mod file;
pub mod frame;
mod history;
mod image;
pub mod limits;
pub mod local;
mod log;
mod merge;
mod mount;
mod network;
mod operation;
mod path;
mod sandbox;
mod screen;
mod secret;
mod service;
mod storage;
mod template;
mod tenant;
pub mod text;
mod tool;
mod volume;
mod watch;

pub use account::*;
pub use archive::*;
pub use build::*;
pub use code::*;
pub use command::*;
pub use copy::*;
pub use error::*;
pub use file::*;
pub use history::*;
pub use image::*;
pub use log::*;
pub use merge::*;
pub use mount::*;
pub use network::*;
pub use operation::*;
pub use path::*;
pub use sandbox::*;
pub use screen::*;
pub use secret::*;
pub use service::*;
pub use storage::*;
pub use template::*;
pub use tenant::*;
pub use tool::*;
pub use volume::*;
pub use watch::*;

/// The version of this release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Where relative paths and commands start, unless the sandbox has another folder.
pub const WORKSPACE: &str = "/workspace";

/// Whom calls act as, unless they or their sandbox name another user.
pub const DEFAULT_USER: &str = "user";

/// The names of the headers that the native API adds to HTTP.
pub mod header {
    /// On a request: the id that the client chose for the operation.
    pub const OPERATION: &str = "sandbank-operation";
    /// On a file's content: the version that was opened.
    pub const FILE_VERSION: &str = "sandbank-file-version";
    /// On a file's content: the size of the whole file. Absent for generated files (`/proc`).
    pub const FILE_SIZE: &str = "sandbank-file-size";
    /// On a file's content: its permission bits, in decimal.
    pub const FILE_MODE: &str = "sandbank-file-mode";
    /// On a file's content: its modification time, in nanoseconds since the Unix epoch.
    pub const FILE_MODIFIED: &str = "sandbank-file-modified";
}

/// The default of a flag that is on unless a request says otherwise.
fn yes() -> bool {
    true
}

/// Whether `text` is `prefix` and sixteen lowercase hex digits.
fn is_id(prefix: &str, text: &str) -> bool {
    text.strip_prefix(prefix).is_some_and(|digits| {
        digits.len() == 16 && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    })
}

/// Returns `bytes` random bytes from the operating system, as lowercase hex.
pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("the operating system has a source of randomness");
    hex(&random)
}

/// Spells `bytes` as lowercase hex.
pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// Milliseconds since the Unix epoch.
pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// Reads a size as people write it: `1048576`, `512MB`, `2 GiB`.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = text.trim().parse::<bytesize::ByteSize>().map_err(|_| {
        Error::invalid(format!("{text:?} is not a size; write it like 512MB or \"2 GiB\""))
    })?;
    Ok(size.as_u64())
}
