//! These tests need root, GNU tar, bsdtar, python3, git, gzip and zstd.

#![allow(clippy::unwrap_used, reason = "tests")]

mod bad_input;
mod merging;
mod packing;
mod peers;
mod round_trip;
mod support;
