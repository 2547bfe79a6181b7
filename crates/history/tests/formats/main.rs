//! Patches, merges, tars and browsing. These tests need root, git, GNU tar and python3.

#![allow(clippy::unwrap_used, reason = "tests")]

mod browse;
mod export;
mod import;
mod merge;
mod patch;
mod support;
