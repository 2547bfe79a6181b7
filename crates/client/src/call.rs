//! The state of one call. All waiting happens here, so that all of it can be stopped.
//!
//! Once a call has been stopped it stays stopped, with the same error.

use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{Context, Error, ErrorCode, Result};

use crate::{CancelToken, Control};

const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);
/// A small call to a nearby server ends within this. Waking a sleeping processor can take longer
/// than the call itself, so until then the thread yields instead of sleeping.
const STAY_AWAKE: Duration = Duration::from_micros(400);
/// Small enough to stay in the processor's cache between a read and the write that follows it.
const PIECE_BYTES: usize = 256 * 1024;
const MAX_PIECE_BYTES: usize = 64 * 1024 * 1024;

/// Why an exchange with the server failed, which decides what may be done about it.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The server's own answer, or a failure before anything was sent.
    Final(Error),
    /// No connection could be made, so nothing was sent.
    Unreachable(Error),
    /// The connection broke; the request may have arrived.
    Broken(Error),
    /// Nothing moved for the whole timeout.
    Idle(Error),
    /// The caller, or the caller's stream, ended the call.
    Stopped(Error),
}

pub(crate) type Attempt<T> = Result<T, Fault>;

impl Fault {
    pub fn broken(cause: impl std::fmt::Display) -> Self {
        let message = format!("the connection to the server broke: {cause}");
        Self::Broken(Error::new(ErrorCode::Unavailable, message))
    }

    pub fn into_error(self) -> Error {
        let (Self::Final(error)
        | Self::Unreachable(error)
        | Self::Broken(error)
        | Self::Idle(error)
        | Self::Stopped(error)) = self;
        error
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Stopped(error)
    }
}

pub(crate) struct Call<'a> {
    pub control: &'a Control,
    timeout: Option<Duration>,
    /// How long the whole call may wait, progress or not.
    limit: Option<Duration>,
    second_token: Option<&'a CancelToken>,
    started: Instant,
    thread: ThreadId,
    interrupt_asked_ms: AtomicU64,
    reported: AtomicU64,
    stopped: OnceLock<Error>,
}

impl<'a> Call<'a> {
    pub fn new(control: &'a Control) -> Self {
        Self {
            control,
            timeout: control.timeout,
            limit: None,
            second_token: None,
            started: Instant::now(),
            thread: thread::current().id(),
            interrupt_asked_ms: AtomicU64::new(0),
            reported: AtomicU64::new(0),
            stopped: OnceLock::new(),
        }
    }

    /// For a stream with keep-alives, where silence means a dead connection only if some are missed.
    pub fn listening(control: &'a Control) -> Self {
        let timeout = control.timeout.map(|timeout| timeout.max(3 * KEEPALIVE_INTERVAL));
        Self { timeout, ..Self::new(control) }
    }

    pub fn with_limit(self, limit: Option<Duration>) -> Self {
        Self { limit, ..self }
    }

    pub fn also_stopped_by(self, token: &'a CancelToken) -> Self {
        Self { second_token: Some(token), ..self }
    }

    fn tokens(&self) -> impl Iterator<Item = &CancelToken> {
        self.control.cancel.iter().chain(self.second_token)
    }

    fn stop(&self, error: Error) -> Error {
        self.stopped.get_or_init(|| error).clone()
    }

    /// Fails if the call has been stopped. Cheap enough for every piece of a transfer.
    pub fn check(&self) -> Result<()> {
        let now_ms = self.started.elapsed().as_millis() as u64;
        let since = now_ms.saturating_sub(self.interrupt_asked_ms.load(Relaxed));
        self.check_asking(Duration::from_millis(since) >= INTERRUPT_INTERVAL)
    }

    /// Like `check`, but always asks the interrupt hook.
    pub fn check_now(&self) -> Result<()> {
        self.check_asking(true)
    }

    fn check_asking(&self, ask: bool) -> Result<()> {
        if let Some(error) = self.stopped.get() {
            return Err(error.clone());
        }
        if self.tokens().any(CancelToken::is_cancelled) {
            return Err(self.stop(Error::cancelled()));
        }
        if self.control.chunk_size == Some(0) {
            return Err(Error::invalid("chunk_size must be at least 1"));
        }
        match &self.control.interrupt {
            Some(interrupt) if ask && thread::current().id() == self.thread => {
                self.interrupt_asked_ms.store(self.started.elapsed().as_millis() as u64, Relaxed);
                interrupt().map_err(|error| self.stop(error))
            }
            _ => Ok(()),
        }
    }

    /// Tells the caller of progress. Bytes sent again after a break are not told twice.
    pub fn report(&self, done: u64, total: Option<u64>) -> Result<()> {
        match &self.control.progress {
            Some(progress) if self.reported.fetch_max(done, Relaxed) <= done => {
                progress(done, total).map_err(|error| self.stop(error))
            }
            _ => Ok(()),
        }
    }

    /// How many bytes to move between two checks.
    pub fn piece_bytes(&self) -> usize {
        self.control.chunk_size.unwrap_or(PIECE_BYTES).clamp(1, MAX_PIECE_BYTES)
    }

    /// One read from the caller's stream.
    pub fn read_from(&self, source: &mut dyn Read, buffer: &mut [u8]) -> Result<usize> {
        self.check()?;
        loop {
            match source.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => self.check_now()?,
                result => return result.typed(),
            }
        }
    }

    /// Waits until `descriptor` is ready for one of `events`, and says for which.
    pub fn wait(&self, descriptor: BorrowedFd<'_>, events: PollFlags) -> Attempt<PollFlags> {
        self.poll(Some(PollFd::from_borrowed_fd(descriptor, events)), self.timeout)?.ok_or_else(
            || {
                let message = format!("no progress for {:?}", self.timeout.unwrap_or_default());
                Fault::Idle(Error::new(ErrorCode::Timeout, message))
            },
        )
    }

    pub fn pause(&self, duration: Duration) -> Result<()> {
        self.poll(None, Some(duration)).map(drop)
    }

    fn poll(&self, watched: Option<PollFd>, within: Option<Duration>) -> Result<Option<PollFlags>> {
        let began = Instant::now();
        let watching = watched.is_some();
        let mut all = Vec::from_iter(watched);
        for token in self.tokens() {
            all.push(PollFd::from_borrowed_fd(token.waker()?, PollFlags::IN));
        }
        let time_left = || within.map(|within| within.saturating_sub(began.elapsed()));
        let limit_left = || self.limit.map(|limit| limit.saturating_sub(self.started.elapsed()));
        loop {
            self.check()?;
            let tick = self.control.interrupt.as_ref().map(|_| INTERRUPT_INTERVAL);
            let nap = [time_left(), limit_left(), tick].into_iter().flatten();
            let nap = nap.fold(Duration::from_secs(3600), Duration::min);
            let stays_awake = watching && self.started.elapsed() < STAY_AWAKE;
            if stays_awake {
                thread::yield_now();
            }
            let nap = if stays_awake { Duration::ZERO } else { nap };
            match poll(&mut all, Timespec::try_from(nap).ok().as_ref()) {
                Err(Errno::INTR) => self.check_now()?,
                Err(error) => return Err(error).during("waiting for the server"),
                Ok(_) if watching && !all[0].revents().is_empty() => {
                    return Ok(Some(all[0].revents()));
                }
                Ok(_) if limit_left() == Some(Duration::ZERO) => {
                    let message = format!("gave up after {:?}", self.limit.unwrap_or_default());
                    return Err(self.stop(Error::new(ErrorCode::Timeout, message)));
                }
                Ok(_) if time_left() == Some(Duration::ZERO) => return Ok(None),
                Ok(_) => {}
            }
        }
    }
}
