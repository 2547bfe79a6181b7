//! The door for E2B's SDKs.

pub mod control;
pub mod envd;
mod failure;
mod note;
pub mod traffic;
pub mod volumes;

pub use failure::Failure;

/// The purpose of a sandbox's token for [`envd`].
const ACCESS_TOKEN: &str = "e2b access";
/// The release of E2B's daemon that [`envd`] answers as.
const ENVD_VERSION: &str = "0.6.13";
