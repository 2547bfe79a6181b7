//! The `sudo` of a sandbox.
//!
//! It asks for no password, and serves root, `user` and the group `sudo`. An image may have musl,
//! an old glibc or no C library at all, so the program uses only the kernel.

/// The executable, to be installed setuid root.
pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sudo"));

#[cfg(test)]
extern crate alloc;

/// Never compiled here. It is named so that `cargo fmt` finds it.
#[cfg(false)]
#[path = "program/main.rs"]
mod program;

#[cfg(test)]
#[path = "program/options.rs"]
mod options;

#[cfg(test)]
#[path = "program/accounts.rs"]
mod accounts;
