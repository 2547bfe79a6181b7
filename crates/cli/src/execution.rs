//! Joins a command in a sandbox to this process's streams, terminal and exit status.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::sync::{Arc, OnceLock};

use clap::Args;
use sandbank_api::{ErrorCode, Exit, FileKind, RawPath, Result, StartCommand, StatFile};
use sandbank_client::{Command, Control, Output, Sandbox, Stdin};

use crate::arguments::{environment, parse_seconds, raw};
use crate::signals;
use crate::stdio::{STDERR, STDOUT, note, printable};
use crate::terminal::{self, RawMode};

// The statuses that `timeout` and `env` use.
pub const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// How a command runs.
#[derive(Args)]
#[command(next_help_heading = "Command")]
pub struct CommandArguments {
    /// Whom to run as [default: the sandbox's user]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// The folder to start in
    #[arg(long, value_name = "PATH")]
    cwd: Option<OsString>,
    /// Set a variable; a bare NAME passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Kill the command after this long, like 90s or 10m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
    /// Run on a terminal [default: when input and output are terminals]
    #[arg(short, long, overrides_with = "no_tty")]
    pub tty: bool,
    /// Never run on a terminal
    #[arg(short = 'T', long)]
    pub no_tty: bool,
}

impl CommandArguments {
    pub fn request(&self, argv: &[OsString]) -> Result<StartCommand> {
        let mut request = StartCommand::default();
        request.argv = argv.iter().map(|word| raw(word)).collect();
        request.user = self.user.clone();
        request.cwd = self.cwd.as_deref().map(raw);
        request.env = environment(&self.env)?;
        request.timeout = self.timeout;
        // A terminal merges the two outputs, which would defeat a redirection of either.
        let interactive =
            io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
        if self.tty || (interactive && !self.no_tty) {
            request.pty = Some(terminal::size());
            if let Ok(kind) = std::env::var("TERM") {
                request.env.entry("TERM".into()).or_insert(kind);
            }
        }
        Ok(request)
    }
}

pub struct Ended {
    /// The status to exit with.
    pub status: u8,
    /// Absent if the program could not be started.
    pub command: Option<Command>,
}

/// Runs a command to its end. A signal kills it.
pub fn run(sandbox: &Sandbox, request: &StartCommand) -> Result<Ended> {
    let mut started = None;
    let result = relay(sandbox, &mut started, |stdin, sink, control| {
        sandbox.run(request, stdin, sink, control)
    });
    let status = result.or_else(|error| {
        let status = match error.code {
            _ if started.is_some() => return Err(error),
            ErrorCode::NotFound | ErrorCode::NotADirectory => NOT_FOUND,
            ErrorCode::PermissionDenied | ErrorCode::IsADirectory | ErrorCode::NotAFile => {
                CANNOT_RUN
            }
            _ => return Err(error),
        };
        // A folder that cannot be entered gives the same codes as a program that cannot be run.
        if !can_enter(sandbox, request.cwd.as_ref().unwrap_or(&".".into()), &request.user) {
            return Err(error);
        }
        note(printable(&error.message));
        note("name a program that the sandbox can run; for shell syntax, use: sh -c '...'");
        Ok(status)
    })?;
    Ok(Ended { status, command: started })
}

fn can_enter(sandbox: &Sandbox, folder: &RawPath, user: &Option<String>) -> bool {
    let look_at = |path| {
        let mut request = StatFile::new(path);
        (request.user, request.follow_symlinks) = (user.clone(), true);
        sandbox.stat(&request, &signals::control()).map_err(|error| error.code)
    };
    // Looking for any name in a folder takes the same right as entering it.
    look_at(folder.clone()).is_ok_and(|info| info.kind == FileKind::Directory)
        && look_at(folder.join("any")) != Err(ErrorCode::PermissionDenied)
}

/// Follows a command that is already running. A signal leaves it running.
pub fn attach(sandbox: &Sandbox, id: &str) -> Result<u8> {
    relay(sandbox, &mut None, |stdin, sink, control| {
        sandbox.command(id).attach(0, stdin, sink, control)
    })
}

type Sink<'a> = &'a mut dyn FnMut(Output) -> Result<()>;

fn relay(
    sandbox: &Sandbox,
    started: &mut Option<Command>,
    follow: impl FnOnce(Stdin, Sink, &Control) -> Result<Exit>,
) -> Result<u8> {
    let on_terminal = Arc::new(OnceLock::<Command>::new());
    let mut control = Control::default();
    let resizable = on_terminal.clone();
    control.interrupt = Some(Arc::new(move || {
        if let Some(command) = resizable.get().filter(|_| signals::take_resize()) {
            // The command may have just ended; its output tells of any real failure.
            let _ = command.resize(terminal::size(), &signals::control());
        }
        signals::check()
    }));
    let mut raw_mode = None;
    let mut sink = |output| {
        match output {
            Output::Started(info) => {
                *started = Some(sandbox.command(&info.id));
                if info.pty {
                    raw_mode = RawMode::enter();
                    on_terminal.get_or_init(|| sandbox.command(&info.id));
                }
            }
            Output::Stdout(bytes) => STDOUT.send(&bytes)?,
            Output::Stderr(bytes) => STDERR.send(&bytes)?,
            Output::Dropped(bytes) => {
                note(format_args!("{bytes} bytes of output are no longer kept"))
            }
            Output::Exited(_) => {}
        }
        Ok(())
    };
    let exit = follow(Stdin::Descriptor(rustix::stdio::stdin()), &mut sink, &control)?;
    drop(raw_mode);
    if exit.timed_out {
        note("the command was killed at its timeout; allow it more with --timeout");
        return Ok(TIMED_OUT);
    }
    if exit.out_of_memory {
        note("the command ran out of memory; make the sandbox with a larger --memory");
    }
    if exit.interrupted {
        note("the command was interrupted: the sandbox or its server stopped");
    }
    Ok(exit.code as u8)
}
