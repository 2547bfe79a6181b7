//! Sandboxes and mounts as people describe them: in manifests, URLs and named fields.
//!
//! All of it runs on the client. No error quotes a value that could be a key.

mod credentials;
mod document;
mod fields;
mod fill;
mod git;
mod manifest;
mod mount;
mod mount_url;
mod service;
#[cfg(test)]
mod tests;
mod yaml;

pub use credentials::{CredentialScreen, Withheld, is_credential};
pub use fill::{chown_to_user, give_to_user};
pub use git::{ask_git, git};
pub use manifest::Manifest;
pub use mount::MountFields;
pub use mount_url::parse_mount_argument;
