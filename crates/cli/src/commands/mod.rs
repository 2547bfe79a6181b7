//! One module for each command. Its `main` gives the status to exit with.

pub mod apply;
pub mod build;
pub mod code;
pub mod completions;
pub mod cp;
pub mod create;
pub mod df;
pub mod diff;
#[cfg(all(feature = "server", target_os = "linux"))]
pub mod doctor;
pub mod env;
pub mod exec;
pub mod export;
pub mod fork;
pub mod forward;
pub mod image;
pub mod import;
pub mod key;
pub mod log;
pub mod ls;
pub mod mcp;
pub mod merge;
pub mod metrics;
pub mod mount;
pub mod network;
#[cfg(not(all(feature = "server", target_os = "linux")))]
pub mod no_server;
pub mod restore;
pub mod rm;
pub mod run;
#[cfg(all(feature = "server", target_os = "linux"))]
pub mod serve;
pub mod services;
pub mod shell;
pub mod snapshot;
pub mod state;
#[cfg(target_os = "linux")]
pub mod status;
pub mod store;
pub mod tenant;
pub mod ui;
pub mod update;
pub mod url;
pub mod volume;
pub mod watch;
pub mod work;

#[cfg(not(all(feature = "server", target_os = "linux")))]
pub use {no_server as doctor, no_server as serve};
