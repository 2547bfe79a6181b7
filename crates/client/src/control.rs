//! How a caller stops, paces and observes a call.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sandbank_api::Result;

use crate::call::Call;

/// How long a call may go without progress, unless its [`Control`] says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Asked on the calling thread after a signal, and about every 50 ms. An error stops the call.
pub type Interrupt = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// Told the bytes done, and the total if it is known. An error stops the call.
pub type Progress = Arc<dyn Fn(u64, Option<u64>) -> Result<()> + Send + Sync>;

/// The settings of one call.
#[derive(Clone)]
#[non_exhaustive]
pub struct Control {
    pub cancel: Option<CancelToken>,
    pub interrupt: Option<Interrupt>,
    /// The longest time without progress; `None` has no limit. A commit under way, a quiet command
    /// and a quiet watch all count as progress.
    pub timeout: Option<Duration>,
    /// The most bytes in one request of a resumable upload, or in one piece of a stream.
    pub chunk_size: Option<usize>,
    pub progress: Option<Progress>,
}

impl Default for Control {
    fn default() -> Self {
        let timeout = Some(DEFAULT_TIMEOUT);
        Self { cancel: None, interrupt: None, timeout, chunk_size: None, progress: None }
    }
}

impl Control {
    /// Fails if it would stop a call now. For the caller's own work between calls.
    pub fn check(&self) -> Result<()> {
        Call::new(self).check_now()
    }

    /// For the requests that clean up after a call: nothing stops them, but they give up soon.
    pub(crate) fn for_cleanup(&self) -> Self {
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let timeout = timeout.clamp(Duration::from_secs(2), Duration::from_secs(10));
        Self { timeout: Some(timeout), ..Self::default() }
    }
}

/// Stops, from any thread, the calls that were given a clone of it.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<TokenState>);

#[derive(Debug, Default)]
struct TokenState {
    cancelled: AtomicBool,
    /// Made by the first call that waits. Never drained, so that it wakes all of them.
    pipe: OnceLock<(PipeReader, PipeWriter)>,
}

impl CancelToken {
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns at once; the calls return when their work has stopped.
    pub fn cancel(&self) {
        let already = self.0.cancelled.swap(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        if let (false, Some((_, writer))) = (already, self.0.pipe.get()) {
            // One byte fits in an empty pipe whose reader we hold.
            let _ = (&*writer).write(&[0]);
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(Ordering::SeqCst)
    }

    /// Becomes readable on a later cancel. Ask `is_cancelled` after this and before waiting.
    pub(crate) fn waker(&self) -> io::Result<BorrowedFd<'_>> {
        let (reader, _) = match self.0.pipe.get() {
            Some(pipe) => pipe,
            None => {
                let pipe = io::pipe()?;
                self.0.pipe.get_or_init(|| pipe)
            }
        };
        // With the fence in `cancel`: either it sees the pipe, or the waiter sees the flag.
        fence(Ordering::SeqCst);
        Ok(reader.as_fd())
    }
}
