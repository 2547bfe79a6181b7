//! Watching files. A broken connection is mended from the cursor, so no event is lost in silence.

use std::time::{Duration, Instant};

use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{ErrorCode, FileEvent, Result, WatchFiles, WatchLine};

use crate::call::{Attempt, Call, Fault};
use crate::http::{Records, Request};
use crate::retry::Retry;
use crate::{CancelToken, Control, Sandbox};

/// The changes under a path. As an `Iterator` it acts under the control that it was made with.
pub struct Watch {
    sandbox: Sandbox,
    /// Its cursor is that of the last event handed out.
    request: WatchFiles,
    control: Control,
    lines: Option<Records>,
    heard: Instant,
    closer: CancelToken,
}

impl Sandbox {
    /// Starts watching. Every change made after this returns is reported.
    pub fn watch(&self, request: &WatchFiles, control: &Control) -> Result<Watch> {
        let call = Call::new(control);
        let get = Request::get(self.file_route("watch", request)?);
        let (lines, cursor) = self.client.fetch_with(&call, get, |reply| {
            let mut lines = reply.records();
            match lines.line(&call)? {
                WatchLine::Armed { cursor } => Ok((lines, cursor)),
                WatchLine::Error(error) => Err(Fault::Final(error)),
                _ => Err(Fault::broken("the watch was not armed")),
            }
        })?;
        let mut request = request.clone();
        // A cursor that was given stays until its replay has been handed out.
        request.cursor.get_or_insert(cursor);
        let (sandbox, control, closer) = (self.clone(), control.clone(), CancelToken::new());
        Ok(Watch { sandbox, request, control, lines: Some(lines), heard: Instant::now(), closer })
    }
}

impl Watch {
    /// The next event; `None` once the watch is closed or its folder is gone. Fails with `Timeout`
    /// if none comes within `limit`. A call that is stopped or times out loses no event.
    pub fn next_with(
        &mut self,
        limit: Option<Duration>,
        control: &Control,
    ) -> Result<Option<FileEvent>> {
        let closer = self.closer.clone();
        let call = Call::listening(control).with_limit(limit).also_stopped_by(&closer);
        let result = self.next_event(&call);
        let silent = self.heard.elapsed() > 3 * KEEPALIVE_INTERVAL;
        match result {
            Ok(None) | Err(_) if closer.is_cancelled() => {
                self.lines = None;
                Ok(None)
            }
            // Many short waits must find a dead connection, just as one long one does.
            Err(error) if error.code == ErrorCode::Timeout && silent => {
                (self.lines, self.heard) = (None, Instant::now());
                Err(error)
            }
            result => result,
        }
    }

    /// Where a new watch must start to receive what this one has not handed out.
    pub fn cursor(&self) -> &str {
        self.request.cursor.as_deref().unwrap_or_default()
    }

    /// Cancelling this token closes the watch, from any thread.
    pub fn closer(&self) -> CancelToken {
        self.closer.clone()
    }

    fn next_event(&mut self, call: &Call) -> Result<Option<FileEvent>> {
        let mut retry = Retry::lasting();
        loop {
            match self.next_line(call).inspect(|_| self.heard = Instant::now()) {
                Ok(WatchLine::Event(event)) => {
                    self.request.cursor = Some(event.cursor.clone());
                    return Ok(Some(event));
                }
                Ok(WatchLine::Armed { .. } | WatchLine::Keepalive {}) => retry.renew(),
                Ok(WatchLine::End {}) => {
                    self.closer.cancel();
                    return Ok(None);
                }
                Ok(WatchLine::Error(error)) => {
                    self.lines = None;
                    return Err(error);
                }
                Err(Fault::Broken(error) | Fault::Idle(error)) => {
                    self.lines = None;
                    retry.after(call, Fault::Broken(error))?;
                }
                Err(fault) => retry.after(call, fault)?,
            }
        }
    }

    fn next_line(&mut self, call: &Call) -> Attempt<WatchLine> {
        let lines = match self.lines.take() {
            Some(lines) => lines,
            None => {
                // Outside the limit, or a caller that polls without waiting could never reconnect.
                let call = Call::new(call.control).also_stopped_by(&self.closer);
                let mut get = Request::get(self.sandbox.file_route("watch", &self.request)?);
                self.sandbox.client.send(&call, &mut get, None)?.records()
            }
        };
        self.lines.insert(lines).line(call)
    }
}

/// Ends after the first error.
impl Iterator for Watch {
    type Item = Result<FileEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_with(None, &self.control.clone())
            .inspect_err(|_| self.closer.cancel())
            .transpose()
    }
}
