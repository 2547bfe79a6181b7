//! A running kernel, as seen through `python/bridge.py`. All that the bridge says is untrusted.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::iter;
use sandbank_api::limits::{INTERRUPT_GRACE, MAX_RESULT_BYTES};
use sandbank_api::{
    CODE_TEMPLATE, CodeContext, CodeException, CodeResult, Error, ErrorCode, Exit, Result,
    StartCommand,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::commands::{Command, Output, OutputItem, OutputReader};
use crate::{Cancel, blocking};

pub const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The bridge comes on standard input, which keeps it out of `ps`. No file in the working folder
/// may pass for a module that it imports.
const LOADER: &str = "exec python3 -c 'import sys; sys.path[:] = filter(None, sys.path); \
                      import json; exec(json.loads(sys.stdin.buffer.readline()))' sandbank-kernel";
/// What a shell exits with when there is no such program.
const NOT_INSTALLED: i32 = 127;
const MAX_LINE_BYTES: usize = MAX_RESULT_BYTES + 4096;
const LOG_BYTES: usize = 4096;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Ready {
        takes_env: bool,
    },
    /// With the kernels that there are.
    Missing(Vec<String>),
    Stdout(String),
    Stderr(String),
    Result(Box<CodeResult>),
    Exception(CodeException),
    Done {
        count: Option<u64>,
        was_interrupted: bool,
    },
    #[serde(skip)]
    Exited(Exit),
}

pub struct Kernel {
    pub process: Arc<Command>,
    pub takes_env: bool,
    output: OutputReader,
    unread: Vec<u8>,
    /// No line ends within this many bytes of `unread`.
    searched: usize,
    log: Vec<u8>,
}

impl Kernel {
    pub fn command(context: &CodeContext) -> StartCommand {
        let mut request = StartCommand::default();
        (request.script, request.stdin) = (Some(LOADER.into()), true);
        (request.user, request.cwd) = (Some(context.user.clone()), Some(context.cwd.clone()));
        request
    }

    pub fn new((process, output): (Arc<Command>, OutputReader)) -> Self {
        Self { process, takes_env: false, output, unread: Vec::new(), searched: 0, log: Vec::new() }
    }

    /// Has the bridge start the kernel, and waits until that answers. Safe to drop midway.
    pub async fn boot(&mut self, language: &str, shows_saved_images: bool) -> Result<()> {
        let settings = json!({
            "language": language,
            "shows_saved_images": shows_saved_images,
            "grace": INTERRUPT_GRACE.as_secs(),
            "max_result_bytes": MAX_RESULT_BYTES,
            "charts": include_str!("python/charts.py"),
            "display": include_str!("python/display.py"),
        });
        send(&self.process, &include_str!("python/bridge.py").into()).await;
        send(&self.process, &settings).await;
        match self.next().await? {
            Message::Ready { takes_env } => self.takes_env = takes_env,
            Message::Missing(others) => return Err(missing(language, &others)),
            Message::Exited(exit) if exit.code == NOT_INSTALLED => {
                return Err(missing(language, &[]));
            }
            Message::Exited(exit) => {
                let (how, log) = (ending(exit), self.log());
                let message = format!("the {language} kernel {how} as it started: {log}");
                return Err(Error::new(ErrorCode::Unsupported, message));
            }
            _ => return Err(garbled("it spoke out of turn")),
        }
        Ok(())
    }

    /// Safe to drop midway.
    pub async fn next(&mut self) -> Result<Message> {
        loop {
            if let Some(end) = self.unread[self.searched..].iter().position(|byte| *byte == b'\n') {
                let length = std::mem::take(&mut self.searched) + end + 1;
                let message = serde_json::from_slice(&self.unread[..length]);
                self.unread = self.unread.split_off(length);
                return message.map_err(garbled);
            }
            self.searched = self.unread.len();
            if self.searched > MAX_LINE_BYTES {
                return Err(garbled("a line is too long"));
            }
            match self.output.next().await {
                OutputItem::Bytes(Output::Stdout, bytes) => self.unread.extend(bytes),
                OutputItem::Bytes(Output::Stderr, bytes) => {
                    self.log.extend(bytes);
                    self.log.drain(..self.log.len().saturating_sub(LOG_BYTES));
                }
                OutputItem::Dropped(_) => return Err(garbled("some of it was lost")),
                OutputItem::Ended(exit) => return exit.map(Message::Exited),
            }
        }
    }

    /// The end of what it printed outside Jupyter's protocol.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log).trim().to_owned()
    }
}

/// A bridge that takes no input has ended, which its output tells.
pub async fn send(process: &Command, request: &Value) {
    let line = iter([Ok(format!("{request}\n").into())]);
    let _ = process.send_input(line, false, &Cancel::new()).await;
}

/// Ends a bridge, its kernel, and all that the code left running.
pub async fn kill(process: Arc<Command>) {
    let id = process.id.clone();
    if let Err(error) = blocking(move || process.kill_all()).await {
        tracing::warn!(command = id, %error, "cannot end a kernel");
    }
}

pub fn ending(exit: Exit) -> String {
    match exit.code {
        _ if exit.out_of_memory => "ran out of memory".into(),
        code @ 129..=192 => format!("was killed by signal {}", code - 128),
        code => format!("exited with {code}"),
    }
}

fn missing(language: &str, others: &[String]) -> Error {
    let others = match others {
        [] => String::new(),
        _ => format!(" (it has {})", others.join(", ")),
    };
    let message = format!(
        "the sandbox has no Jupyter kernel for {language}{others}. Install one in its image, or \
         make new sandboxes from the template {CODE_TEMPLATE}, which has Python, JavaScript, \
         TypeScript, R, Java and Bash. Build it with: sandbank image build --builtin {CODE_TEMPLATE}"
    );
    Error::new(ErrorCode::Unsupported, message)
}

fn garbled(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unsupported, format!("the kernel's output cannot be read: {why}"))
}
