//! `sandbank work`

use std::ffi::OsString;

use sandbank_api::{RawPath, Result, SandboxInfo};
use sandbank_client::Client;

use super::network::tell_refusals;
use super::shell::BEST_SHELL;
use crate::execution::{self, CommandArguments};
use crate::stdio::{note, print_json, print_table, printable, timestamp};
use crate::work::{self, Checkout, Wishes};
use crate::{changes, signals};

const FOR_A_COMMAND: [&str; 8] = [
    "argv",
    "CommandArguments",
    "SandboxArguments",
    "exclude",
    "include",
    "no_tools",
    "no_manifest",
    "rm",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A program and its arguments [default: a shell]
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    argv: Vec<OsString>,
    /// Which of the checkout's sandboxes, to have several side by side
    #[arg(long)]
    name: Option<String>,
    /// List the checkout's sandboxes
    #[arg(long, conflicts_with_all = FOR_A_COMMAND, conflicts_with = "name")]
    list: bool,
    /// Print the list as JSON
    #[arg(long, requires = "list")]
    json: bool,
    /// Delete the sandbox, unless changes are waiting in it
    #[arg(long, conflicts_with_all = &FOR_A_COMMAND[..7])]
    rm: bool,
    /// With --rm: give up what is waiting
    #[arg(long, requires = "rm")]
    force: bool,
    #[command(flatten)]
    wishes: Wishes,
    #[command(flatten)]
    command: CommandArguments,
}

pub fn main(mut arguments: Arguments) -> Result<u8> {
    let (client, name) = (crate::client()?, arguments.name.as_deref());
    if arguments.rm {
        return remove(&client, name, arguments.force).map(|()| 0);
    }
    let checkout = Checkout::here(&client)?;
    if arguments.list {
        return list(&checkout.sandboxes(&client)?, arguments.json).map(|()| 0);
    }
    if arguments.argv.is_empty() {
        arguments.argv = BEST_SHELL.map(Into::into).into();
    }
    let mut command = arguments.command.request(&arguments.argv)?;
    let relative = command.cwd.take_if(|cwd| !cwd.is_absolute()).unwrap_or_default();
    command.cwd.get_or_insert(RawPath::from(&*checkout.current).join(relative).absolute());
    command.track = true;
    let sandbox = work::enter(&client, &checkout, name, arguments.wishes)?;
    let ended = execution::run(&sandbox, &command);
    tell_refusals(&sandbox);
    let ended = ended?;
    let root = RawPath::from(&*checkout.root);
    if let Some(ran) = &ended.command
        && let Some(done) = changes::tell(ran, &root)?
        && done.changes.iter().any(|it| it.path.is_within(&root) && it.noise.is_none())
    {
        let option = name.map(|name| format!(" --name {name}")).unwrap_or_default();
        note(format_args!(
            "review with `sandbank diff{option}`, keep with `sandbank apply{option}`"
        ));
    }
    Ok(ended.status)
}

fn list(sandboxes: &[(Option<String>, SandboxInfo)], json: bool) -> Result<()> {
    if json {
        return print_json(&sandboxes.iter().map(|(_, info)| info).collect::<Vec<_>>());
    }
    let row = |(name, info): &(Option<String>, SandboxInfo)| {
        [
            printable(name.as_deref().unwrap_or("-")),
            printable(info.name.as_deref().unwrap_or(&info.id)),
            format!("{:?}", info.state).to_lowercase(),
            timestamp(info.created_at_ms as i64),
        ]
    };
    let heading = ["NAME", "SANDBOX", "STATE", "CREATED"].map(String::from);
    print_table(&[heading].into_iter().chain(sandboxes.iter().map(row)).collect::<Vec<_>>())
}

fn remove(client: &Client, name: Option<&str>, force: bool) -> Result<()> {
    let (root, sandbox) = work::find(client, name)?;
    if !force && crate::copy_back::Checkout::open(&root, sandbox.clone())?.has_waiting()? {
        let message = "changes or commits are waiting in it; apply them, or add --force";
        return Err(sandbank_api::Error::invalid(message));
    }
    sandbox.delete(&signals::control())
}
