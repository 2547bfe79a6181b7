//! Commands that an earlier server, or another node, was running when it let the sandbox go.

use std::sync::Arc;

use rustix::process::Signal;
use sandbank_api::limits::MAX_FINISHED_COMMANDS;
use sandbank_api::{CommandInfo, Exit, LogEvent, Result};

use super::output::OutputLog;
use super::{Command, Commands};
use crate::history::cut_short;
use crate::state::State;

impl Commands {
    /// Stores the log now, so that even a server that is killed next has its commands in it.
    pub async fn write_down(&self) {
        let log = Arc::clone(&self.history.log);
        let _ = tokio::task::spawn_blocking(move || log.save()).await;
    }

    /// The latest of those that run or were interrupted, oldest first.
    pub(crate) fn unended(&self) -> Vec<CommandInfo> {
        let mut found = self.list();
        found.retain(|info| info.exit.is_none_or(|exit| exit.interrupted));
        found.split_off(found.len().saturating_sub(MAX_FINISHED_COMMANDS))
    }

    /// For one whose process and output are gone. It gets an exit if it has none.
    pub(crate) fn list_as_ended(&self, info: &mut CommandInfo) {
        let signal = Signal::KILL.as_raw();
        let killed = Exit {
            code: 128 + signal,
            signal: Some(signal),
            timed_out: false,
            out_of_memory: false,
            interrupted: true,
        };
        if let Some(tracking) = info.tracking.as_mut().filter(|_| info.exit.is_none()) {
            (tracking.error, info.gap) = (Some(cut_short()), Some(Box::new(cut_short())));
        }
        let exit = *info.exit.get_or_insert(killed);
        let command = Command::new(info.clone(), None, None, OutputLog::new(None));
        command.note_exit(info.clone());
        command.log.close(Ok(exit));
        self.known.lock().by_id.insert(command.id.clone(), Arc::clone(&command));
        self.note_finished(command);
    }

    /// Lists the last server's as ended, here and in the log. It blocks.
    pub(crate) fn recall(&self, state: &State, sandbox: &str, created_at_ms: u64) -> Result<()> {
        let mut unended = Vec::new();
        // A fork's log begins with its parent's commands.
        let found = state.interrupted_steps(sandbox, created_at_ms, MAX_FINISHED_COMMANDS)?;
        for mut step in found.into_iter().rev() {
            let LogEvent::Command { command: info } = &mut step.entry.event else { continue };
            let was_running = info.exit.is_none();
            self.list_as_ended(info);
            (step.entry.running, step.entry.gap) = (false, info.gap.as_deref().cloned());
            unended.extend(was_running.then_some(step));
        }
        if unended.is_empty() { Ok(()) } else { state.save_steps(sandbox, unended, None) }
    }
}
