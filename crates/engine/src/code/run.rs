//! One run of code: its turn, its step in the log, its output, and the ways to stop it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::process::Signal;
use sandbank_api::limits::INTERRUPT_GRACE;
use sandbank_api::{
    CodeEvent, CodeException, CodeOutcome, CommandInfo, Error, ErrorCode, Exit, KERNEL_DIED,
    Result, RunCode, random_hex,
};
use serde_json::json;
use tokio::sync::mpsc;

use super::context::Context;
use super::kernel::{self, Kernel, Message};
use crate::commands::{BRIEF, Commands, abridged};
use crate::history::History;
use crate::machine::Machine;
use crate::{Cancel, unless_cancelled};

/// The bridge kills a kernel that ignores an interrupt. This is for a bridge that does not.
const LAST_RESORT: Duration = Duration::from_secs(INTERRUPT_GRACE.as_secs() + 25);
const NEW_KERNEL: &str = "The kernel had ended, so this runs in a new one, with no variables.\n";

pub struct Run {
    pub request: RunCode,
    pub timeout: Option<Duration>,
    pub context: Arc<Context>,
    pub commands: Arc<Commands>,
    pub history: Arc<History>,
    pub machine: Arc<Machine>,
    pub events: mpsc::Sender<CodeEvent>,
    pub cancel: Cancel,
}

/// What is known of the run so far.
#[derive(Default)]
struct Progress {
    has_raised: bool,
    /// An interrupt that comes while a slow caller reads the last output stops nothing.
    was_interrupted: bool,
    timed_out: bool,
    count: Option<u64>,
    death: Option<Exit>,
}

impl Run {
    pub async fn perform(self) -> Result<CodeOutcome> {
        let context = self.context.info();
        let mut slot = unless_cancelled(&self.cancel, self.take_turn()).await?;
        let mut info = CommandInfo {
            id: format!("st{}", random_hex(8)),
            pid: 0,
            argv: Vec::new(),
            script: Some(abridged(self.request.code.as_str().into())),
            language: Some(context.language.clone()),
            user: context.user.clone(),
            cwd: context.cwd.clone(),
            pty: false,
            started_at_ms: 0,
            exit: None,
            tracking: None,
            gap: None,
        };
        let step = self.history.begin_command(&mut info, self.request.track, &self.cancel).await?;
        let alive = slot.take().filter(|it| self.context.holds(it) && it.process.takes_input());
        let is_new = alive.is_none();
        let kernel = slot.insert(match alive {
            Some(kernel) => kernel,
            None => self.context.start_kernel(&self.commands, &self.machine, &self.cancel).await?,
        });
        if !self.request.env.is_empty() && !kernel.takes_env {
            let message = format!("env cannot be set for one run of {}", context.language);
            return Err(Error::new(ErrorCode::Unsupported, message));
        } else if self.cancel.is_cancelled() {
            return Err(Error::cancelled());
        }
        info.pid = kernel.process.info().pid;
        step.show_command(&info);
        let (interrupt, over) = (self.cancel.child_token(), Cancel::new());
        *self.context.running.lock() = Some((interrupt.clone(), over.clone()));
        let _over = over.drop_guard();
        self.emit(CodeEvent::Started(Box::new(info.clone()))).await;
        if self.context.has_state.swap(true, Ordering::AcqRel) && is_new {
            self.emit(CodeEvent::Stderr(NEW_KERNEL.into())).await;
        }

        let mut progress = Progress::default();
        let followed = self.follow(kernel, &interrupt, &mut progress).await;
        if followed.is_err() || progress.death.is_some() {
            *slot = None;
            self.context.kill_kernel().await;
            // Unless this caller hears of it, the next one must.
            let is_heard = followed.is_ok() && !self.cancel.is_cancelled();
            self.context.has_state.fetch_and(!is_heard, Ordering::AcqRel);
        }
        let Progress { has_raised, timed_out, count, death, .. } = progress;
        info.exit = Some(Exit {
            code: (has_raised || followed.is_err()).into(),
            signal: followed.is_err().then_some(Signal::KILL.as_raw()),
            timed_out,
            out_of_memory: death.is_some_and(|exit| exit.out_of_memory),
            interrupted: followed.is_err(),
        });
        step.end_command(&mut info).await;
        let log = Arc::clone(&self.history.log);
        tokio::task::spawn_blocking(move || log.save());
        let heard = if self.cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) };
        followed.and(heard).map_err(|error| error.after_changing("the code had begun to run"))?;
        Ok(CodeOutcome { command: info, context: context.id.clone(), count })
    }

    async fn take_turn(&self) -> Result<tokio::sync::MutexGuard<'_, Option<Kernel>>> {
        let deadline = self.timeout.map(|timeout| self.machine.clock() + timeout);
        tokio::select! {
            biased;
            turn = self.context.kernel.lock() => Ok(turn),
            () = self.machine.until(deadline) => {
                let message = "the code did not run: its context was busy until its timeout";
                Err(Error::new(ErrorCode::Timeout, message))
            }
        }
    }

    /// Waits for a slow caller, but not for one that has gone.
    async fn emit(&self, event: CodeEvent) {
        self.cancel.run_until_cancelled(self.events.send(event)).await;
    }

    async fn follow(
        &self,
        kernel: &mut Kernel,
        interrupt: &Cancel,
        progress: &mut Progress,
    ) -> Result<()> {
        let (process, machine) = (Arc::clone(&kernel.process), &self.machine);
        let deadline = self.timeout.map(|timeout| machine.clock() + timeout);
        let mut timed_out = false;
        let feed = async {
            let RunCode { code, env, .. } = &self.request;
            kernel::send(&process, &json!({ "code": code, "env": env })).await;
            interrupt.cancelled().await;
            kernel::send(&process, &"interrupt".into()).await;
        };
        let watch = async {
            timed_out = interrupt.run_until_cancelled(machine.until(deadline)).await.is_some();
            interrupt.cancel();
            loop {
                machine.until(Some(machine.clock() + LAST_RESORT)).await;
                let is_caller_behind = self.events.capacity() == 0 && !self.cancel.is_cancelled();
                if !is_caller_behind {
                    break;
                }
            }
            kernel::kill(Arc::clone(&process)).await;
        };
        let write_down = async {
            tokio::time::sleep(BRIEF).await;
            self.commands.write_down().await;
        };
        let beside = async {
            tokio::join!(feed, watch, write_down);
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.pass_on(kernel, progress) => outcome,
            never = beside => never,
        };
        progress.timed_out = timed_out && (progress.was_interrupted || progress.death.is_some());
        outcome?;
        let (name, value) = match progress.death {
            Some(_) if !self.context.holds(kernel) => {
                (KERNEL_DIED, "was restarted or removed".into())
            }
            Some(_) if interrupt.is_cancelled() => {
                (KERNEL_DIED, "was ended, since the code went on after an interrupt".into())
            }
            Some(exit) => (KERNEL_DIED, kernel::ending(exit)),
            // Not every kernel reports it.
            None if progress.was_interrupted && !progress.has_raised => {
                ("KeyboardInterrupt", String::new())
            }
            None => return Ok(()),
        };
        let (value, traceback) = match progress.death {
            Some(_) => (format!("the kernel {value}, and its variables are gone"), kernel.log()),
            None => (value, String::new()),
        };
        progress.has_raised = true;
        self.emit(CodeEvent::Exception(CodeException { name: name.into(), value, traceback }))
            .await;
        Ok(())
    }

    async fn pass_on(&self, kernel: &mut Kernel, progress: &mut Progress) -> Result<()> {
        loop {
            let event = match kernel.next().await? {
                Message::Stdout(text) => CodeEvent::Stdout(text),
                Message::Stderr(text) => CodeEvent::Stderr(text),
                Message::Result(result) => CodeEvent::Result(result),
                Message::Exception(exception) if !progress.has_raised => {
                    progress.has_raised = true;
                    CodeEvent::Exception(exception)
                }
                Message::Done { count, was_interrupted } => {
                    (progress.count, progress.was_interrupted) = (count, was_interrupted);
                    return Ok(());
                }
                Message::Exited(exit) => {
                    progress.death = Some(exit);
                    return Ok(());
                }
                _ => continue,
            };
            self.emit(event).await;
        }
    }
}
