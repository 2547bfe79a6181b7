//! Follows a command to its end: its output, its timeout and its exit.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use sandbank_api::{CommandInfo, Error, Exit, Result};
use sandbank_guest::protocol::{ExitStatus, Request};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::command::Command;
use super::output::Output;
use super::pipe::Pipe;
use super::{Commands, Ending};
use crate::blocking;
use crate::history::OpenStep;
use crate::machine::{Machine, Processes};

/// How long after a command's exit its children may still add to its output. Waiting for them all
/// would hang on `server &`; not waiting would lose the end of `command > >(tee log)`.
const GRACE: Duration = Duration::from_millis(200);
/// A command that ends within this is written to the log once, at its end.
pub const BRIEF: Duration = Duration::from_millis(50);
/// The most that a pipe can hold, and so the most that the command itself can have left in it.
const PIPE_BYTES: usize = 1024 * 1024;

pub struct Supervision {
    pub commands: Arc<Commands>,
    pub command: Arc<Command>,
    pub machine: Arc<Machine>,
    pub exited: oneshot::Receiver<ExitStatus>,
    /// By the machine's clock.
    pub deadline: Option<Instant>,
    pub ending: Ending,
    /// The sandbox's count when the command started.
    pub memory_kills: u64,
    /// An unlisted command has none.
    pub step: Option<OpenStep>,
}

impl Supervision {
    pub async fn run(mut self, outputs: Vec<(Output, Pipe)>) {
        let (commands, command, machine) =
            (Arc::clone(&self.commands), Arc::clone(&self.command), Arc::clone(&self.machine));
        let write_down = || {
            let log = Arc::clone(&commands.history.log);
            tokio::task::spawn_blocking(move || log.save())
        };
        let note_start = async {
            let is_brief = tokio::time::timeout(BRIEF, command.ended.cancelled()).await.is_ok();
            (!is_brief).then(write_down)
        };
        let (ending, deadline, is_listed) = (self.ending, self.deadline, self.step.is_some());
        let pumps = join_all(outputs.iter().map(|(output, pipe)| {
            pump(&command, *output, pipe, end_of_grace(&command, ending, machine.until(deadline)))
        }));
        let (ended, started_in_log, pumped) =
            tokio::join!(self.await_exit(), note_start, machine.ending.run_until_cancelled(pumps));
        command.output_closed_at.get_or_init(std::time::Instant::now);
        command.log.close(pumped.map_or_else(|| Err(interruption(&machine)), |_| ended));
        if is_listed {
            commands.note_finished(Arc::clone(&command));
        }
        if let Some(started_in_log) = started_in_log {
            let _ = started_in_log.await;
        }
        // The exit goes out to its reader first.
        tokio::task::yield_now().await;
        let guest = Arc::clone(&machine);
        tokio::task::spawn_blocking(move || {
            guest.prepare_group();
            drop(guest);
            commands.history.log.save();
        });

        // Children that live on would die of SIGPIPE if nothing read their output.
        join_all(outputs.iter().map(|(_, pipe)| async { while !pipe.read().await.is_empty() {} }))
            .await;
        tokio::task::spawn_blocking(move || command.group.iter().for_each(Processes::release));
    }

    async fn await_exit(&mut self) -> Result<Exit> {
        let in_time = tokio::select! {
            biased;
            status = &mut self.exited => Some(status),
            () = self.machine.until(self.deadline) => None,
        };
        let timed_out = in_time.is_none();
        let status = match in_time {
            Some(status) => status,
            None => {
                let command = Arc::clone(&self.command);
                let killed = match self.ending.spares_children {
                    true => {
                        let (pid, signal) = (command.info().pid, Signal::KILL.as_raw());
                        self.machine.link.call(Request::Signal { pid, signal }).await
                    }
                    false => blocking(move || command.kill_all()).await,
                };
                if let Err(error) = killed {
                    tracing::warn!(command = self.command.id, %error, "cannot end a command");
                }
                (&mut self.exited).await
            }
        };
        // When the guest ends, the kernel kills all that was running.
        let killed = Signal::KILL.as_raw();
        let (code, signal) = match status.clone().unwrap_or(ExitStatus::Signal(killed)) {
            ExitStatus::Code(code) => (code, None),
            ExitStatus::Signal(signal) => (signal.saturating_add(128), Some(signal)),
        };
        // A shell passes its child's kill on as a code. Others, such as `make`, only fail.
        let was_killed = code == 128 + killed;
        let is_suspect = was_killed
            || (code != 0 && self.commands.running() <= usize::from(self.step.is_some()));
        let is_unexplained = !timed_out && !self.command.was_killed.load(Ordering::Acquire);
        let out_of_memory = is_suspect && is_unexplained && {
            let (machine, before) = (Arc::clone(&self.machine), self.memory_kills);
            blocking(move || Ok(machine.ran_out_of_memory(before, was_killed))).await == Ok(true)
        };
        let exit = Exit { code, signal, timed_out, out_of_memory, interrupted: status.is_err() };
        let mut info = CommandInfo { exit: Some(exit), ..self.command.info() };
        if let Some(step) = self.step.take() {
            step.end_command(&mut info).await;
        }
        self.command.note_exit(info);
        status.map(|_| exit).map_err(|_| interruption(&self.machine))
    }
}

fn interruption(machine: &Machine) -> Error {
    machine.link.interruption().during("the command was cut short")
}

/// Resolves when the command's children may no longer add to its output.
async fn end_of_grace(command: &Command, ending: Ending, timeout: impl Future<Output = ()>) {
    command.ended.cancelled().await;
    if ending.awaits_children {
        command.cut_short.run_until_cancelled(timeout).await;
    }
    tokio::time::sleep(GRACE).await;
}

async fn pump(
    command: &Command,
    output: Output,
    pipe: &Pipe,
    grace_is_over: impl Future<Output = ()>,
) {
    tokio::pin!(grace_is_over);
    loop {
        tokio::select! {
            biased;
            () = &mut grace_is_over => break,
            bytes = pipe.read() => match &bytes[..] {
                [] => return,
                bytes => command.log.push(output, bytes).await,
            },
        }
    }
    // A slow reader may have kept the command's own last bytes waiting in the pipe.
    let mut taken = 0;
    while taken < PIPE_BYTES
        && let Some(bytes) = pipe.read_now().ok().filter(|bytes| !bytes.is_empty())
    {
        taken += bytes.len();
        command.log.push(output, &bytes).await;
    }
}
