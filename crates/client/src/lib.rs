//! The Rust client of Sandbank.
//!
//! ```no_run
//! use sandbank_client::api::{CreateSandbox, ReadFile, WriteFile};
//! use sandbank_client::{Client, Control};
//!
//! let control = Control::default();
//! let sandbox = Client::from_env()?.create(&CreateSandbox::default(), &control)?;
//! sandbox.write(&WriteFile::new("note.txt"), b"hello", &control)?;
//! assert_eq!(sandbox.read(&ReadFile::new("note.txt"), &control)?, b"hello");
//! sandbox.delete(&control)?;
//! # Ok::<(), sandbank_client::api::Error>(())
//! ```
//!
//! Every call blocks, and does its own I/O on the calling thread. A call that is stopped (by its
//! [`Control`], or by an error from the caller's stream) first waits for the server to stop too. It
//! then returns the error that stopped it, or `Ok` if it had passed its commit point. After a lost
//! reply the client asks the server what happened; it never repeats a change blindly.

mod accounts;
mod builds;
mod call;
mod client;
mod code;
mod commands;
mod control;
mod copies;
mod files;
mod history;
mod http;
mod images;
mod mounts;
mod network;
mod operation;
mod private_server;
mod retry;
mod sandbox;
pub mod sent;
mod services;
mod storage;
mod tenants;
mod volumes;

pub use builds::read_dockerfile;
pub use client::{Client, ClientOptions};
pub use commands::{Command, Output, OutputStream, Stdin};
pub use control::{CancelToken, Control, DEFAULT_TIMEOUT, Interrupt, Progress};
pub use files::{DownloadOptions, FileReader, FileWriter, Files, UploadOptions, Watch};
pub use history::{Changes, Snapshot};
pub use http::Tunnel;
pub use sandbank_api as api;
pub use sandbox::Sandbox;
pub use volumes::Volume;
