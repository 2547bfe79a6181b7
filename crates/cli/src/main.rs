//! The `sandbank` command.

mod arguments;
mod commands;
mod execution;
mod failure;
mod lease;
mod progress;
mod signals;
mod stdio;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::{completions, cp, create, exec, ls, rm, run, shell, watch};
use sandbank_api::{Result, local};
use sandbank_client::{Client, ClientOptions};

const ENVIRONMENT_HELP: &str = "\
Environment:
  SANDBANK_URL       The server. Without it, a private one starts and ends by itself
  SANDBANK_API_KEY   The server's key
  SANDBANK_DATA_DIR  The data folder of a local server
  SANDBANK_CA_FILE   More certificates to trust, as PEM";

/// Sandboxes for AI agents, on your own machine
#[derive(Parser)]
#[command(name = "sandbank", version, after_help = ENVIRONMENT_HELP)]
struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command in a new sandbox, then delete the sandbox
    Run(run::Arguments),
    /// Serve the API
    #[cfg(target_os = "linux")]
    Serve(commands::serve::Arguments),
    /// Make a sandbox, and print its id
    Create(create::Arguments),
    /// List the sandboxes, or the files at ID:PATH
    Ls(ls::Arguments),
    /// Delete sandboxes
    Rm(rm::Arguments),
    /// Run a command in a sandbox
    Exec(exec::Arguments),
    /// Open a shell in a sandbox
    Shell(shell::Arguments),
    /// Copy a file or a folder into or out of a sandbox
    Cp(cp::Arguments),
    /// Print changes to files as they happen
    Watch(watch::Arguments),
    /// Check whether this machine can run sandboxes
    #[cfg(target_os = "linux")]
    Doctor(commands::doctor::Arguments),
    /// Print the completion script for a shell
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(status) = sandbank_server::run_as_helper() {
        return status;
    }
    let action = Cli::parse().action;
    let status_on_failure = match action {
        Action::Run(_) | Action::Exec(_) | Action::Shell(_) => execution::OWN_FAILURE,
        _ => 1,
    };
    let outcome = match action {
        Action::Run(arguments) => run::main(arguments),
        #[cfg(target_os = "linux")]
        Action::Serve(arguments) => commands::serve::main(arguments),
        Action::Create(arguments) => create::main(arguments),
        Action::Ls(arguments) => ls::main(arguments),
        Action::Rm(arguments) => rm::main(arguments),
        Action::Exec(arguments) => exec::main(arguments),
        Action::Shell(arguments) => shell::main(arguments),
        Action::Cp(arguments) => cp::main(arguments),
        Action::Watch(arguments) => watch::main(arguments),
        #[cfg(target_os = "linux")]
        Action::Doctor(arguments) => commands::doctor::main(arguments),
        Action::Completions(arguments) => completions::main(arguments),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        failure::report(&error);
        signals::exit_status().unwrap_or(status_on_failure)
    }))
}

/// The client that the environment describes. From here on, a signal stops calls in good order.
fn client() -> Result<Client> {
    signals::install();
    let mut options = ClientOptions::default();
    if local::variable("SANDBANK_PROGRAM").is_none() {
        options.program = std::env::current_exe().ok();
    }
    Client::new(options)
}

#[test]
fn the_arguments_are_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
