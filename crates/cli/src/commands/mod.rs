//! One module for each command. Its `main` gives the status to exit with.

pub mod completions;
pub mod cp;
pub mod create;
#[cfg(target_os = "linux")]
pub mod doctor;
pub mod exec;
pub mod ls;
pub mod rm;
pub mod run;
#[cfg(target_os = "linux")]
pub mod serve;
pub mod shell;
pub mod watch;
