//! The Rust client of Sandbank.
