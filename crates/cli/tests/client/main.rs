//! The Rust client against a real server. Here, because only this crate can name the program.
#![allow(clippy::unwrap_used)]

mod broken_connections;
mod commands;
mod files;
mod proxy;
mod stopping;
mod support;
