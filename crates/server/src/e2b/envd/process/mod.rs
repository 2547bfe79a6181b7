//! The Process service.

mod events;
mod input;
mod table;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use rustix::process::Signal;
use sandbank_api::{ErrorCode, RawPath, StartCommand, TerminalSize};
use sandbank_engine::{Command, Ending, OutputReader};
use serde::Deserialize;
use serde_json::{Value, json};

use super::caller::Caller;
use super::connect::{Call, Events, Messages, number, streaming, unary};
use super::{Code, Failure, Result, Routes};
use table::{Config, Process, Selector};

const ENDING: Ending = Ending { awaits_children: true, spares_children: true };
/// Runs the program that follows, and makes one that cannot run an exit status of 126 or 127.
const THROUGH_SHELL: [&str; 4] = ["/bin/sh", "-c", r#"exec "$@""#, "sh"];
const BASH: &str = "/bin/bash";
/// Linux's limit for one argument.
const LONG_ARGUMENT_BYTES: usize = 128 * 1024;

pub fn routes() -> Routes {
    let methods = [
        ("Start", streaming(start, events::KEEPALIVE)),
        ("Connect", streaming(connect, events::KEEPALIVE)),
        ("List", unary(list)),
        ("SendInput", unary(input::send)),
        ("StreamInput", streaming(input::stream, "{}")),
        ("CloseStdin", unary(input::close)),
        ("SendSignal", unary(signal)),
        ("Update", unary(update)),
    ];
    methods.into_iter().fold(Routes::new(), |routes, (name, method)| {
        routes.route(&format!("/process.Process/{name}"), method)
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Size {
    #[serde(deserialize_with = "number")]
    cols: Option<u32>,
    #[serde(deserialize_with = "number")]
    rows: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Chosen {
    process: Selector,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Signalled {
    process: Selector,
    signal: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Update {
    process: Selector,
    pty: Option<Terminal>,
}

impl Terminal {
    fn size(self) -> Result<TerminalSize> {
        let cells = |count: Option<u32>| {
            let message = "a terminal has up to 65535 columns and rows";
            count.unwrap_or(0).try_into().map_err(|_| Code::InvalidArgument.with(message))
        };
        Ok(TerminalSize { columns: cells(self.size.cols)?, rows: cells(self.size.rows)? })
    }
}

async fn start(call: Call, messages: Messages) -> Result<Events> {
    let Start { process: config, pty, tag, stdin } = messages.only().await?;
    let caller = call.caller().await?;
    let cwd = caller.path(config.cwd.as_deref().unwrap_or_default())?;
    let mut request = StartCommand::default();
    request.argv = [&config.cmd].into_iter().chain(&config.args).map(|it| (&**it).into()).collect();
    (request.user, request.cwd) = (Some(caller.account.name.clone()), Some((&*cwd).into()));
    (request.env, request.stdin) = (config.envs.clone(), stdin.unwrap_or(true));
    request.pty = pty.map(Terminal::size).transpose()?;
    request.timeout = call.timeout.map(|timeout| timeout.as_secs_f64());
    let (command, reader) = spawn(&call, &caller, request, &cwd).await?;
    Ok(events::of(&Process::add(&call, command, config, tag).listed, reader, true))
}

async fn spawn(
    call: &Call,
    caller: &Caller,
    mut request: StartCommand,
    cwd: &str,
) -> Result<(Arc<Command>, OutputReader)> {
    let attempt = |request| call.sandbox.commands.start_ending(request, ENDING, &call.cancel);
    let is_long = request.argv.iter().any(|it| it.as_bytes().len() >= LONG_ARGUMENT_BYTES);
    let failed = |error| match Failure::during("error starting process", error) {
        failure if failure.code == Code::Internal || (is_long && failure.code != Code::Gone) => {
            Code::InvalidArgument.with(failure.message)
        }
        failure => failure,
    };
    match attempt(request.clone()).await {
        Err(error) if [ErrorCode::NotFound, ErrorCode::PermissionDenied].contains(&error.code) => {}
        started => return started.map_err(failed),
    }
    if caller.look_up(cwd).await?.is_none_or(|folder| folder.resolved.is_none()) {
        return Err(Code::InvalidArgument.with(format!("cwd '{cwd}' does not exist")));
    }
    // The SDKs ask for bash, which E2B adds to every image.
    if request.argv[0].as_bytes() == BASH.as_bytes() && caller.look_up(BASH).await?.is_none() {
        request.argv[0] = THROUGH_SHELL[0].into();
    }
    request.argv.splice(..0, THROUGH_SHELL.map(RawPath::from));
    attempt(request).await.map_err(failed)
}

async fn connect(call: Call, messages: Messages) -> Result<Events> {
    let process = messages.only::<Chosen>().await?.process.running_or_just_ended(&call)?;
    Ok(events::of(&process.listed, process.command.new_output()?, false))
}

async fn list(call: Call, _: serde::de::IgnoredAny) -> Result<Json<Value>> {
    let recent = Process::recent(&call);
    let running = recent.iter().filter(|process| process.is_running());
    Ok(Json(json!({"processes": running.map(|process| &*process.listed).collect::<Vec<_>>()})))
}

async fn signal(call: Call, Signalled { process, signal }: Signalled) -> Result<Json<Value>> {
    let Process { command, listed } = process.running(&call)?;
    let mut known =
        [("SIGNAL_SIGKILL", Signal::KILL), ("SIGNAL_SIGTERM", Signal::TERM)].into_iter();
    let (_, chosen) = known
        .find(|(name, number)| signal == *name || signal == number.as_raw())
        .ok_or_else(|| Code::Unimplemented.with(format!("invalid signal: {signal}")))?;
    let sent = call.sandbox.commands.signal_first_process(&command.id, chosen.as_raw()).await;
    sent.map_err(|error| Failure::during("error sending signal", error))?;
    listed.was_signalled.store(true, Ordering::Relaxed);
    if chosen == Signal::KILL {
        call.cancel.run_until_cancelled(command.wait()).await;
    }
    Ok(Json(json!({})))
}

async fn update(call: Call, Update { process, pty }: Update) -> Result<Json<Value>> {
    let process = process.running(&call)?;
    let failed = |cause: &str| Code::Internal.with(format!("error resizing tty: {cause}"));
    match pty {
        None => {}
        Some(_) if !process.listed.has_terminal => {
            return Err(failed("tty not assigned to process"));
        }
        Some(pty) => process.command.resize(pty.size()?).map_err(|error| failed(&error.message))?,
    }
    Ok(Json(json!({})))
}
