//! A command's input.

use std::io::{self, Read};
use std::os::fd::BorrowedFd;

use rustix::event::PollFlags;
use rustix::io::Errno;
use sandbank_api::{Error, ErrorCode, Result};

use crate::call::{Call, Fault};
use crate::http::{Patience, Payload, Request, Span};
use crate::{CancelToken, Command, Control};

/// What a command reads. Its input is closed at the end of this; it need not read all of it.
pub enum Stdin<'a> {
    /// Nothing is sent, and nothing is closed.
    None,
    Bytes(&'a [u8]),
    /// Read on a second thread. The call does not return while a read is under way.
    Reader(&'a mut (dyn Read + Send)),
    /// Read only when it is ready, so it may stay open and silent past the command's end.
    Descriptor(BorrowedFd<'a>),
}

struct WhenReady<'a>(&'a Call<'a>, BorrowedFd<'a>);

impl Read for WhenReady<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.0.wait(self.1, PollFlags::IN).map_err(Fault::into_error)?;
            match rustix::io::read(self.1, &mut *buffer) {
                Err(Errno::AGAIN) => {}
                // `nohup` leaves an input that cannot be read, and means an empty one.
                Err(Errno::BADF) => return Ok(0),
                result => return Ok(result?),
            }
        }
    }
}

impl Command {
    /// Returns when `data` is in the command's pipe or terminal.
    pub fn send_stdin(&self, data: &[u8], control: &Control) -> Result<()> {
        self.put_stdin(&Call::new(control), data, false)
    }

    pub fn close_stdin(&self, control: &Control) -> Result<()> {
        self.put_stdin(&Call::new(control), &[], true)
    }

    fn put_stdin(&self, call: &Call, data: &[u8], close: bool) -> Result<()> {
        let span = Span::Memory(data);
        let payload = Payload::Sized { span, done: 0, total: Some(span.len()) };
        let request =
            Request::new("POST", self.route(if close { "/stdin?close=true" } else { "/stdin" }));
        self.sandbox.client.operate(call, request.carrying(payload, Patience::NONE))
    }

    /// Sends all of `stdin`, unless the command stops listening or `caller` or `over` is cancelled first.
    pub(super) fn feed(
        &self,
        stdin: Stdin<'_>,
        caller: &Control,
        over: &CancelToken,
    ) -> Result<()> {
        // A command may take any time to read its input.
        let control =
            Control { cancel: caller.cancel.clone(), timeout: None, ..Control::default() };
        let call = Call::new(&control).also_stopped_by(over);
        let still_listening = |data: &[u8], close| match self.put_stdin(&call, data, close) {
            Err(Error { code: ErrorCode::InvalidArgument, .. }) => Ok(false),
            result => result.map(|()| !close),
        };
        let source: &mut dyn Read = match stdin {
            Stdin::None => return Ok(()),
            Stdin::Bytes(bytes) => return still_listening(bytes, true).map(drop),
            Stdin::Reader(reader) => reader,
            Stdin::Descriptor(descriptor) => &mut WhenReady(&call, descriptor),
        };
        let mut piece = vec![0; call.piece_bytes()];
        loop {
            let count = call.read_from(source, &mut piece)?;
            if !still_listening(&piece[..count], count == 0)? {
                return Ok(());
            }
        }
    }
}
