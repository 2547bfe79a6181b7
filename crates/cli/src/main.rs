//! The `sandbank` command.

mod arguments;
mod changes;
mod commands;
mod copies;
mod copy_back;
mod docker_config;
mod execution;
mod failure;
mod holder;
mod lease;
#[cfg(target_os = "linux")]
mod local_server;
mod output;
mod patch_view;
mod progress;
mod pull;
mod signals;
mod stdio;
mod steps;
mod summary;
mod terminal;
mod tools;
mod work;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::{
    apply, completions, cp, create, df, diff, env, exec, export, fork, forward, image, import, key,
    log, ls, mcp, merge, metrics, mount, network, restore, rm, run, shell, snapshot, state, store,
    tenant, ui, update, url, volume, watch,
};
use sandbank_api::{Result, local};
use sandbank_client::{Client, ClientOptions, Sandbox};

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
    /// Run a command or a shell in this checkout's own sandbox, with your tools; it is kept
    Work(commands::work::Arguments),
    /// Run a command in a new sandbox, say what it changed, and delete the sandbox
    Run(run::Arguments),
    /// Serve the API
    Serve(commands::serve::Arguments),
    /// Say whether a server is running, without starting one; exits with 1 if none is
    #[cfg(target_os = "linux")]
    Status(commands::status::Arguments),
    /// End a server on this machine, and wait until it is gone; sandboxes keep their files
    #[cfg(target_os = "linux")]
    Shutdown(commands::status::Arguments),
    /// Make a sandbox, and print its id
    Create(create::Arguments),
    /// List the sandboxes, or the files of a sandbox or a snapshot
    Ls(ls::Arguments),
    /// Change a sandbox's limits, variables, notes or lifetime
    Update(update::Arguments),
    /// Show what a sandbox uses of the machine
    Metrics(metrics::Arguments),
    /// Delete sandboxes
    Rm(rm::Arguments),
    /// Run a command in a sandbox
    Exec(exec::Arguments),
    /// Run code in a sandbox's Jupyter kernel, which keeps its variables; exits with 1 on an exception
    Code(commands::code::Arguments),
    /// Make, list, interrupt, restart or remove the contexts that code runs in
    #[command(subcommand)]
    Context(commands::code::Action),
    /// Show a sandbox's services and their output, or restart one
    Services(commands::services::Arguments),
    /// Open a shell in a sandbox
    Shell(shell::Arguments),
    /// Copy a file or a folder into or out of a sandbox, or out of a snapshot
    Cp(cp::Arguments),
    /// Print changes to files as they happen
    Watch(watch::Arguments),
    /// Show a bucket in a sandbox, or list, flush or remove its mounts
    Mount(mount::Arguments),
    /// Make, list or delete volumes: folders that outlive sandboxes
    #[command(subcommand)]
    Volume(volume::Action),
    /// Show or change where a sandbox may connect, and what was refused
    Network(network::Arguments),
    /// Print the URL of a port in a sandbox
    Url(url::Arguments),
    /// Lead a local port to a port in a sandbox, until interrupted
    Forward(forward::Arguments),
    /// List, pull, import or remove images
    #[command(subcommand)]
    Image(image::Action),
    /// Take a snapshot of a sandbox's files and print its id, or list, name or remove snapshots
    Snapshot(snapshot::Arguments),
    /// List a sandbox's steps, or those that changed a path
    Log(log::Arguments),
    /// Show what differs between two snapshots or sandboxes
    Diff(diff::Arguments),
    /// Make in this checkout the changes that are waiting in its sandbox; exits with 1 on a conflict
    Apply(apply::Arguments),
    /// Take back one step of a sandbox, and keep all later work
    Undo(merge::Undo),
    /// Bring into a sandbox what a fork or a snapshot has changed
    Merge(merge::Merge),
    /// Put a sandbox's files, or some of them, back as a snapshot has them
    Restore(restore::Arguments),
    /// Make a copy of a sandbox, and print its id
    Fork(fork::Arguments),
    /// Freeze the processes of sandboxes
    Pause(state::Arguments),
    /// End the processes of sandboxes, and keep their files
    Stop(state::Arguments),
    /// Let paused or stopped sandboxes run again
    Resume(state::Arguments),
    /// Write a snapshot as a tar
    Export(export::Arguments),
    /// Make a snapshot of a tar, and print its id
    Import(import::Arguments),
    /// Show what sandboxes, volumes, the store, layers and images take of the disk
    Df(df::Arguments),
    /// Remove old automatic snapshots, and data that no snapshot needs
    Gc(store::Arguments),
    /// Remove deleted sandboxes' automatic snapshots now, with every copy of their data
    Prune(store::Arguments),
    /// Read and check the whole store; exits with 1 on damage
    Verify(store::Arguments),
    /// Print the variables that point E2B's SDKs here: eval "$(sandbank env)"
    Env(env::Arguments),
    /// Open the web console
    Ui(ui::Arguments),
    /// Serve a sandbox to an agent, as an MCP server on standard input and output
    Mcp(mcp::Arguments),
    /// Make, list or revoke the keys of tenants
    #[command(subcommand)]
    Key(key::Action),
    /// List or delete tenants, or set their quotas
    #[command(subcommand)]
    Tenant(tenant::Action),
    /// Check whether this machine can run sandboxes
    Doctor(commands::doctor::Arguments),
    /// Print the completion script for a shell
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    #[cfg(all(feature = "server", target_os = "linux"))]
    if let Some(status) = sandbank_server::run_as_helper() {
        return status;
    }
    let action = Cli::parse().action;
    let status_on_failure = match action {
        Action::Work(_) | Action::Run(_) | Action::Exec(_) | Action::Code(_) | Action::Shell(_) => {
            execution::OWN_FAILURE
        }
        _ => 1,
    };
    let outcome = match action {
        Action::Work(arguments) => commands::work::main(arguments),
        Action::Run(arguments) => run::main(arguments),
        Action::Serve(arguments) => commands::serve::main(arguments),
        #[cfg(target_os = "linux")]
        Action::Status(arguments) => commands::status::status(arguments),
        #[cfg(target_os = "linux")]
        Action::Shutdown(arguments) => commands::status::shutdown(arguments),
        Action::Create(arguments) => create::main(arguments),
        Action::Ls(arguments) => ls::main(arguments),
        Action::Update(arguments) => update::main(arguments),
        Action::Metrics(arguments) => metrics::main(arguments),
        Action::Env(arguments) => env::main(arguments),
        Action::Ui(arguments) => ui::main(arguments),
        Action::Mcp(arguments) => mcp::main(arguments),
        Action::Key(action) => key::main(action),
        Action::Tenant(action) => tenant::main(action),
        Action::Rm(arguments) => rm::main(arguments),
        Action::Exec(arguments) => exec::main(arguments),
        Action::Code(arguments) => commands::code::main(arguments),
        Action::Context(action) => commands::code::context(action),
        Action::Services(arguments) => commands::services::main(arguments),
        Action::Shell(arguments) => shell::main(arguments),
        Action::Cp(arguments) => cp::main(arguments),
        Action::Watch(arguments) => watch::main(arguments),
        Action::Mount(arguments) => mount::main(arguments),
        Action::Volume(action) => volume::main(action),
        Action::Network(arguments) => network::main(arguments),
        Action::Url(arguments) => url::main(arguments),
        Action::Forward(arguments) => forward::main(arguments),
        Action::Image(action) => image::main(action),
        Action::Snapshot(arguments) => snapshot::main(arguments),
        Action::Log(arguments) => log::main(arguments),
        Action::Diff(arguments) => diff::main(arguments),
        Action::Apply(arguments) => apply::main(arguments),
        Action::Undo(arguments) => merge::undo(arguments),
        Action::Merge(arguments) => merge::merge(arguments),
        Action::Restore(arguments) => restore::main(arguments),
        Action::Fork(arguments) => fork::main(arguments),
        Action::Pause(arguments) => state::main(arguments, Sandbox::pause),
        Action::Stop(arguments) => state::main(arguments, Sandbox::stop),
        Action::Resume(arguments) => state::main(arguments, Sandbox::resume),
        Action::Export(arguments) => export::main(arguments),
        Action::Import(arguments) => import::main(arguments),
        Action::Df(arguments) => df::main(arguments),
        Action::Gc(arguments) => store::gc(arguments),
        Action::Prune(arguments) => store::prune(arguments),
        Action::Verify(arguments) => store::verify(arguments),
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
