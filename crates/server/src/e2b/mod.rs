//! The door for E2B's SDKs.

pub mod control;
pub mod envd;
mod failure;
pub mod interpreter;
mod note;
pub mod traffic;
pub mod volumes;

pub use failure::Failure;

/// Only this door's sandboxes have ids that start so. It can then tell them even once they are gone,
/// when it must still answer for their ports in its own way.
const ID_PREFIX: &str = "sbe2b";
/// The purpose of a sandbox's token for [`envd`].
const ACCESS_TOKEN: &str = "e2b access";
/// The release of E2B's daemon that [`envd`] answers as.
const ENVD_VERSION: &str = "0.6.13";
