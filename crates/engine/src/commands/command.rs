//! What can be done to a command once it has started.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::StreamExt;
use parking_lot::Mutex;
use rustix::process::Signal;
use sandbank_api::limits::OUTPUT_TAIL_BYTES;
use sandbank_api::{CommandInfo, Error, OutputTail, Result, TerminalSize};

use super::output::{OutputItem, OutputLog, OutputReader};
use super::pipe::Pipe;
use super::terminal::TerminalLog;
use crate::machine::Processes;
use crate::{Cancel, Source, blocking, unless_cancelled};

/// What a terminal takes as the end of input, at the start of a line.
const END_OF_INPUT: &[u8] = b"\x04";

pub struct Command {
    pub id: String,
    info: CommandInfo,
    /// Takes the place of `info` once it has ended.
    end: OnceLock<CommandInfo>,
    pub(super) ended: Cancel,
    /// Its children are no longer waited for, even if they hold its output open.
    pub(super) cut_short: Cancel,
    /// A caller sent it `SIGKILL`.
    pub(super) was_killed: AtomicBool,
    pub(super) output_closed_at: OnceLock<Instant>,
    pub(super) log: OutputLog,
    pub terminal: TerminalLog,
    /// One from before a restart has none.
    pub(super) group: Option<Processes>,
    input: Mutex<Option<Arc<Pipe>>>,
    /// Keeps two senders' bytes from mixing, and holds whether their last line is unfinished.
    input_turn: tokio::sync::Mutex<bool>,
    input_bytes: AtomicU64,
}

impl Command {
    pub(super) fn new(
        info: CommandInfo,
        group: Option<Processes>,
        input: Option<Pipe>,
        log: OutputLog,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: info.id.clone(),
            info,
            end: OnceLock::new(),
            ended: Cancel::new(),
            cut_short: Cancel::new(),
            was_killed: AtomicBool::new(false),
            output_closed_at: OnceLock::new(),
            log,
            terminal: TerminalLog::default(),
            group,
            input: Mutex::new(input.map(Arc::new)),
            input_turn: tokio::sync::Mutex::default(),
            input_bytes: AtomicU64::new(0),
        })
    }

    pub(super) fn note_exit(&self, ended: CommandInfo) {
        self.end.get_or_init(|| ended);
        self.input.lock().take();
        self.ended.cancel();
    }

    pub fn info(&self) -> CommandInfo {
        self.end.get().unwrap_or(&self.info).clone()
    }

    pub async fn wait(&self) -> CommandInfo {
        self.ended.cancelled().await;
        self.info()
    }

    /// Follows the output from `offset`. While the reader lives, the command waits for it.
    pub fn output(&self, offset: u64) -> Result<OutputReader> {
        self.log.attach(offset)
    }

    /// Follows only what it prints from now on.
    pub fn new_output(&self) -> Result<OutputReader> {
        self.log.attach(self.log.length())
    }

    /// It waits for no more output.
    pub async fn tail(&self) -> Result<OutputTail> {
        let end = self.log.length();
        let (mut omitted, mut bytes) = (end.saturating_sub(OUTPUT_TAIL_BYTES), Vec::new());
        let mut reader = self.log.attach(omitted)?;
        while omitted + (bytes.len() as u64) < end {
            match reader.next().await {
                OutputItem::Bytes(_, more) => bytes.extend(more),
                OutputItem::Dropped(count) => {
                    omitted += std::mem::take(&mut bytes).len() as u64 + count;
                }
                OutputItem::Ended(ended) => {
                    ended?;
                    break;
                }
            }
        }
        Ok(OutputTail { text: String::from_utf8_lossy(&bytes).into_owned(), omitted })
    }

    /// How many bytes it has printed in all.
    pub fn output_bytes(&self) -> u64 {
        self.log.length()
    }

    /// When its output ended, which its children can put off long past its exit.
    pub fn output_closed_at(&self) -> Option<Instant> {
        self.output_closed_at.get().copied()
    }

    pub(crate) async fn signal(self: &Arc<Self>, number: Option<i32>) -> Result<CommandInfo> {
        let signal = number.map_or(Ok(Signal::KILL), super::signal_of)?;
        let command = Arc::clone(self);
        if signal != Signal::KILL {
            let _ = tokio::task::spawn_blocking(move || {
                command.group.iter().for_each(|it| it.signal(signal))
            })
            .await;
            return Ok(self.info());
        }
        self.was_killed.store(true, Ordering::Release);
        blocking(move || command.kill_all()).await?;
        Ok(self.wait().await)
    }

    /// It blocks.
    pub(crate) fn kill_all(&self) -> Result<()> {
        self.group.iter().try_for_each(Processes::kill)
    }

    /// Whether it, or any of its children, still runs.
    pub(crate) async fn has_processes(self: &Arc<Self>) -> bool {
        let command = Arc::clone(self);
        blocking(move || Ok(command.group.iter().any(Processes::has_processes))).await == Ok(true)
    }

    /// Whether its standard input is open. The first write that finds no reader closes it.
    pub fn takes_input(&self) -> bool {
        self.input.lock().is_some()
    }

    /// How many bytes have gone into its standard input.
    pub fn input_bytes(&self) -> u64 {
        self.input_bytes.load(Ordering::Relaxed)
    }

    /// Returns once the bytes are in the command's pipe or terminal.
    pub async fn send_input(
        &self,
        source: impl Source,
        close: bool,
        cancel: &Cancel,
    ) -> Result<()> {
        self.send_input_at(None, source, close, cancel).await
    }

    /// With an `offset` in the whole input, bytes that have gone in before are passed over, so a
    /// call can be repeated.
    pub async fn send_input_at(
        &self,
        offset: Option<u64>,
        mut source: impl Source,
        close: bool,
        cancel: &Cancel,
    ) -> Result<()> {
        let mut sent = 0;
        let closed = || Error::invalid("the command's standard input is not open");
        let send = async {
            let mut mid_line = self.input_turn.lock().await;
            let input = self.input.lock().clone();
            let end = self.input_bytes();
            let mut repeated = end.checked_sub(offset.unwrap_or(end)).ok_or_else(|| {
                Error::invalid(format!("the offset is past the input's end, {end}"))
            })?;
            while let Some(chunk) = source.next().await.transpose()? {
                let passed_over = repeated.min(chunk.len() as u64);
                repeated -= passed_over;
                let mut rest = &chunk[passed_over as usize..];
                while !rest.is_empty() {
                    let count = self.write(input.as_deref(), rest).await.ok_or_else(closed)?;
                    *mid_line = !matches!(rest[..count], [.., b'\n' | b'\r' | b'\x04']);
                    self.input_bytes.fetch_add(count as u64, Ordering::Relaxed);
                    (rest, sent) = (&rest[count..], sent + count);
                }
            }
            if close && self.info.pty {
                // In the middle of a line, the first one only hands that line over.
                if std::mem::take(&mut *mid_line) {
                    self.write(input.as_deref(), END_OF_INPUT).await;
                }
                self.write(input.as_deref(), END_OF_INPUT).await;
            } else if close {
                self.input.lock().take();
            }
            Ok(())
        };
        let outcome = unless_cancelled(cancel, send).await;
        outcome.map_err(|error| match sent {
            0 => error,
            _ => error.after_changing(format_args!("{sent} bytes had gone in")),
        })
    }

    /// `None` if nothing reads the input any more.
    async fn write(&self, input: Option<&Pipe>, bytes: &[u8]) -> Option<usize> {
        let written = self.ended.run_until_cancelled(input?.write(bytes)).await?.ok();
        if written.is_none() && !self.info.pty {
            self.input.lock().take();
        }
        written
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        match (self.info.pty, &*self.input.lock()) {
            (false, _) => Err(Error::invalid("the command has no terminal")),
            (true, Some(terminal)) => {
                // First, so that what it prints for the new size comes after the note.
                self.terminal.note_size(self.log.length(), size);
                Ok(terminal.resize(size)?)
            }
            (true, None) => Err(Error::invalid("the command has ended")),
        }
    }
}
