//! A command's output. A broken connection is mended from the offset, so no byte comes twice, and
//! any that are lost are counted.

use sandbank_api::frame::FrameKind;
use sandbank_api::{CommandEvent, CommandInfo, Error, Exit, Result};

use crate::call::{Attempt, Call, Fault};
use crate::http::{Records, Reply, Request};
use crate::retry::Retry;
use crate::{Command, Control, Sandbox};

/// One piece of what a command says.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Always first, and only once.
    Started(CommandInfo),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// This many bytes were no longer kept for replay.
    Dropped(u64),
    /// Always last.
    Exited(Exit),
}

/// The output of a command, read piece by piece. While it is open and not read, the command waits.
pub struct OutputStream {
    command: Command,
    started: Option<CommandInfo>,
    frames: Option<Records>,
    offset: u64,
    ended: bool,
}

impl Command {
    /// The output from `offset` on, which counts the bytes of both streams and those dropped.
    pub fn output(&self, offset: u64, control: &Control) -> Result<OutputStream> {
        let call = Call::new(control);
        let begin = |reply| OutputStream::begin(&self.sandbox, &call, reply, offset);
        self.sandbox.client.fetch_with(&call, self.output_request(offset), begin)
    }

    fn output_request(&self, offset: u64) -> Request<'static> {
        Request::get(self.route(&format!("/output?offset={offset}")))
    }
}

/// Gives `None` for a keep-alive, and for what a newer server has added.
fn read_output(frames: &mut Records, call: &Call) -> Attempt<Option<Output>> {
    Ok(match frames.frame(call)? {
        (Some(FrameKind::Stdout), bytes) => Some(Output::Stdout(bytes.to_vec())),
        (Some(FrameKind::Stderr), bytes) => Some(Output::Stderr(bytes.to_vec())),
        (Some(FrameKind::Event), json) => match serde_json::from_slice(json) {
            Ok(CommandEvent::Started(info)) => Some(Output::Started(info)),
            Ok(CommandEvent::Dropped { bytes }) => Some(Output::Dropped(bytes)),
            Ok(CommandEvent::Exited(exit)) => Some(Output::Exited(exit)),
            Ok(CommandEvent::Error(error)) => return Err(Fault::Final(error)),
            Ok(CommandEvent::Keepalive {}) | Err(_) => None,
        },
        (None, _) => None,
    })
}

impl OutputStream {
    pub(super) fn begin(
        sandbox: &Sandbox,
        call: &Call,
        reply: Reply,
        offset: u64,
    ) -> Attempt<Self> {
        let mut frames = reply.records();
        match read_output(&mut frames, call)? {
            Some(Output::Started(info)) => {
                Ok(Self { frames: Some(frames), offset, ..Self::detached(sandbox, info) })
            }
            _ => Err(Fault::broken("the output did not begin with the command's start")),
        }
    }

    /// A stream that connects when it is first read.
    pub(super) fn detached(sandbox: &Sandbox, info: CommandInfo) -> Self {
        Self {
            command: sandbox.command(&info.id),
            started: Some(info),
            frames: None,
            offset: 0,
            ended: false,
        }
    }

    pub(super) fn command(&self) -> &Command {
        &self.command
    }

    /// The next piece; `None` after [`Output::Exited`]. A call that is stopped loses nothing.
    pub fn next_with(&mut self, control: &Control) -> Result<Option<Output>> {
        self.next_in(&Call::listening(control))
    }

    /// Where a new stream must start to receive what this one has not handed out.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub(super) fn drain(
        mut self,
        call: &Call,
        sink: &mut dyn FnMut(Output) -> Result<()>,
    ) -> Result<Exit> {
        while let Some(output) = self.next_in(call)? {
            if let Output::Exited(exit) = output {
                return sink(output).map(|()| exit);
            }
            sink(output)?;
        }
        Err(Error::internal("the command's output was already read"))
    }

    fn next_in(&mut self, call: &Call) -> Result<Option<Output>> {
        if self.ended || self.started.is_some() {
            return Ok(self.started.take().map(Output::Started));
        }
        let mut retry = Retry::lasting();
        let output = loop {
            match self.try_next(call) {
                Ok(None | Some(Output::Started(_))) => retry.renew(),
                Ok(Some(output)) => break output,
                Err(Fault::Stopped(error)) => return Err(error),
                Err(fault) => {
                    self.frames = None;
                    retry.after(
                        call,
                        if let Fault::Idle(error) = fault { Fault::Broken(error) } else { fault },
                    )?;
                }
            }
        };
        match &output {
            Output::Stdout(bytes) | Output::Stderr(bytes) => self.offset += bytes.len() as u64,
            Output::Dropped(bytes) => self.offset += bytes,
            Output::Started(_) => {}
            Output::Exited(_) => {
                self.ended = true;
                self.frames.take().into_iter().for_each(Records::finish);
            }
        }
        Ok(Some(output))
    }

    fn try_next(&mut self, call: &Call) -> Attempt<Option<Output>> {
        let frames = match self.frames.take() {
            Some(frames) => frames,
            None => {
                let mut request = self.command.output_request(self.offset);
                self.command.sandbox.client.send(call, &mut request, None)?.records()
            }
        };
        read_output(self.frames.insert(frames), call)
    }
}
