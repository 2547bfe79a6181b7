//! Follows a command to its end: its output, its timeout and its exit.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use sandbank_api::{Error, Exit, Result, TakeSnapshot};
use sandbank_guest::protocol::{ExitStatus, Request};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::pipe::Pipe;
use super::{Command, Ending, Output};
use crate::history::Occasion;
use crate::live::Live;
use crate::{Sandbox, blocking};

/// How long after a command's exit its children may still add to its output. Waiting for them all
/// would hang on `server &`; not waiting would lose the end of `command > >(tee log)`.
const GRACE: Duration = Duration::from_millis(200);
/// A command that ends within this is written to the log once, at its end.
const BRIEF: Duration = Duration::from_millis(50);
/// The most that a pipe can hold, and so the most that the command itself can have left in it.
const PIPE_BYTES: usize = 1024 * 1024;

pub struct Supervision {
    pub sandbox: Arc<Sandbox>,
    pub command: Arc<Command>,
    pub live: Arc<Live>,
    pub exited: oneshot::Receiver<ExitStatus>,
    pub deadline: Option<Instant>,
    pub ending: Ending,
    /// The sandbox's count when the command started.
    pub memory_kills: u64,
}

impl Supervision {
    pub async fn run(mut self, outputs: Vec<(Output, Pipe)>) {
        let (sandbox, command, live) =
            (Arc::clone(&self.sandbox), Arc::clone(&self.command), Arc::clone(&self.live));
        let write_down = || {
            let (sandbox, info) = (Arc::clone(&sandbox), command.info());
            tokio::task::spawn_blocking(move || sandbox.note_command(info))
        };
        let note_start = async {
            let is_brief = tokio::time::timeout(BRIEF, command.ended.cancelled()).await.is_ok();
            (!is_brief).then(write_down)
        };
        let (ending, deadline) = (self.ending, self.deadline);
        let pumps = join_all(outputs.iter().map(|(output, pipe)| {
            pump(&command, *output, pipe, end_of_grace(&command, ending, deadline))
        }));
        let (ended, started_in_log, pumped) =
            tokio::join!(self.await_exit(), note_start, live.ending.run_until_cancelled(pumps));
        command.output_closed_at.get_or_init(std::time::Instant::now);
        command.log.close(pumped.map_or_else(|| Err(interruption(&live)), |_| ended));
        sandbox.commands.note_finished(Arc::clone(&command));
        if let Some(started_in_log) = started_in_log {
            let _ = started_in_log.await;
        }
        // The exit goes out to its reader first.
        tokio::task::yield_now().await;
        let (info, guest) = (command.info(), Arc::clone(&live));
        tokio::task::spawn_blocking(move || {
            guest.prepare_berth();
            drop(guest);
            sandbox.note_command(info);
        });

        // Children that live on would die of SIGPIPE if nothing read their output.
        join_all(outputs.iter().map(|(_, pipe)| async { while !pipe.read().await.is_empty() {} }))
            .await;
        tokio::task::spawn_blocking(move || command.group.release());
    }

    async fn await_exit(&mut self) -> Result<Exit> {
        let in_time = match self.deadline {
            Some(deadline) => timeout_at(deadline, &mut self.exited).await.ok(),
            None => Some((&mut self.exited).await),
        };
        let timed_out = in_time.is_none();
        let status = match in_time {
            Some(status) => status,
            None => {
                let command = Arc::clone(&self.command);
                let killed = match self.ending.spares_children {
                    true => {
                        let (pid, signal) = (command.info().pid, Signal::KILL.as_raw());
                        self.live.link.call(Request::Signal { pid, signal }).await
                    }
                    false => blocking(move || command.group.kill()).await,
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
        let out_of_memory = code != 0 && !timed_out && {
            let group = Arc::clone(&self.live.group);
            blocking(move || Ok(group.memory_kills()))
                .await
                .is_ok_and(|now| now > self.memory_kills)
        };
        let exit = Exit { code, signal, timed_out, out_of_memory };
        let mut tracking = self.command.info().tracking;
        if let Some(tracking) = &mut tracking {
            let cancel = &self.sandbox.shared.stopping;
            match self
                .sandbox
                .take_snapshot(TakeSnapshot::default(), Occasion::Tracking, cancel)
                .await
            {
                Ok(after) => tracking.after = Some(after.info),
                Err(error) => tracking.error = Some(error),
            }
        }
        self.command.note_exit(exit, tracking);
        status.map(|_| exit).map_err(|_| interruption(&self.live))
    }
}

fn interruption(live: &Live) -> Error {
    live.link.interruption().during("the command was cut short")
}

/// Resolves when the command's children may no longer add to its output.
async fn end_of_grace(command: &Command, ending: Ending, deadline: Option<Instant>) {
    command.ended.cancelled().await;
    match (ending.awaits_children, deadline) {
        (false, _) => {}
        (true, None) => command.cut_short.cancelled().await,
        (true, Some(deadline)) => drop(timeout_at(deadline, command.cut_short.cancelled()).await),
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
