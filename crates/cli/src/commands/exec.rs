//! `sandbank exec`

use std::ffi::OsString;

use clap::ArgGroup;
use sandbank_api::{CommandInfo, Result};

use crate::execution::{self, CommandArguments};
use crate::stdio::{print_json, print_line, print_table, printable, timestamp};
use crate::steps::{command_line, state};
use crate::{changes, signals};

const FOR_A_NEW_COMMAND: [&str; 3] = ["CommandArguments", "detach", "track"];

#[derive(clap::Args)]
#[command(group = ArgGroup::new("what").required(true).args(["argv", "attach", "kill", "list"]))]
#[command(
    override_usage = "sandbank exec [OPTIONS] <ID> -- <COMMAND>...\n       sandbank exec <ID> <--list|--attach <COMMAND_ID>|--kill <COMMAND_ID>>"
)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// A program and its arguments
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    argv: Vec<OsString>,
    /// Leave the command running in the background, and print its id
    #[arg(short, long)]
    detach: bool,
    /// Take snapshots around the command, and say on standard error what it changed
    #[arg(long)]
    track: bool,
    /// Replay a command's output, and follow it to its end
    #[arg(long, value_name = "COMMAND_ID", conflicts_with_all = FOR_A_NEW_COMMAND)]
    attach: Option<String>,
    /// Kill a command and all its children
    #[arg(long, value_name = "COMMAND_ID", conflicts_with_all = FOR_A_NEW_COMMAND)]
    kill: Option<String>,
    /// List the sandbox's commands
    #[arg(long, conflicts_with_all = FOR_A_NEW_COMMAND)]
    list: bool,
    /// Print the list as JSON
    #[arg(long, conflicts_with_all = ["argv", "attach", "kill"])]
    json: bool,
    #[command(flatten)]
    command: CommandArguments,
}

pub fn main(mut arguments: Arguments) -> Result<u8> {
    let (sandbox, control) = (crate::client()?.sandbox(&arguments.id), signals::control());
    if let Some(id) = &arguments.attach {
        return execution::attach(&sandbox, id);
    } else if let Some(id) = &arguments.kill {
        sandbox.command(id).kill(&control)?;
    } else if arguments.list {
        let commands = sandbox.commands(&control)?;
        let heading = ["ID", "STATE", "USER", "STARTED", "COMMAND"].map(String::from);
        let rows: Vec<_> = [heading].into_iter().chain(commands.iter().map(row)).collect();
        if arguments.json { print_json(&commands) } else { print_table(&rows) }?;
    } else if arguments.detach {
        arguments.command.no_tty = true;
        let mut request = arguments.command.request(&arguments.argv)?;
        (request.stdin, request.track) = (arguments.command.tty, arguments.track);
        print_line(printable(&sandbox.start(&request, &control)?.id))?;
    } else {
        let mut request = arguments.command.request(&arguments.argv)?;
        request.track = arguments.track;
        let ended = execution::run(&sandbox, &request)?;
        if let Some(command) = ended.command.filter(|_| request.track) {
            changes::tell(&command, &sandbox.info(&control)?.cwd)?;
        }
        return Ok(ended.status);
    }
    Ok(0)
}

fn row(command: &CommandInfo) -> [String; 5] {
    [
        printable(&command.id),
        state(command),
        printable(&command.user),
        timestamp(command.started_at_ms as i64),
        command_line(command),
    ]
}
