//! One module for each command. Its `main` gives the status to exit with.

pub mod completions;
pub mod cp;
pub mod create;
pub mod diff;
#[cfg(target_os = "linux")]
pub mod doctor;
pub mod exec;
pub mod export;
pub mod fork;
pub mod import;
pub mod log;
pub mod ls;
pub mod mount;
pub mod restore;
pub mod rm;
pub mod run;
#[cfg(target_os = "linux")]
pub mod serve;
pub mod shell;
pub mod snapshot;
pub mod state;
pub mod store;
pub mod watch;
