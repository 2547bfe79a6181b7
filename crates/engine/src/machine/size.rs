//! Keeps what a sandbox's programs see of its size true, for as long as they are at work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use sandbank_api::{Limits, Result};
use sandbank_guest::protocol::Request;
use sandbank_jail::Size;
use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};

use super::Machine;
use crate::blocking;

/// How often a busy sandbox's use of memory is shown anew.
const STEP: Duration = Duration::from_millis(50);
/// Looks at a quiet sandbox grow rarer, and end after this long.
const LONGEST_QUIET: Duration = Duration::from_secs(3);
/// The time over which a sandbox's load on its cores is taken.
const WEIGHING: Duration = Duration::from_millis(500);

pub struct ShownSize {
    size: Size,
    /// The cores that the guest knows of. Held while it is told of others.
    pinned: Mutex<Vec<usize>>,
    has_run: AtomicBool,
    stirred: Notify,
}

impl ShownSize {
    pub fn new(size: Size) -> Self {
        let pinned = Mutex::new(size.cores());
        Self { size, pinned, has_run: AtomicBool::new(false), stirred: Notify::new() }
    }

    /// Whether a task holds the machine, for as long as it runs, to keep this true.
    pub fn is_followed(&self) -> bool {
        self.has_run.load(Ordering::Relaxed)
    }

    /// Says that the sandbox is at work.
    pub fn stir(&self) {
        self.stirred.notify_one();
    }
}

impl Machine {
    /// Call it before each command starts.
    pub fn freshen_size(self: &Arc<Self>) {
        if self.shown.has_run.swap(true, Ordering::Relaxed) {
            // It is two small files of the kernel's. A command is of use with older figures too.
            let _ = self.shown.size.show_memory(|| self.group.memory());
            self.shown.stir();
        } else {
            let machine = Arc::clone(self);
            tokio::spawn(
                async move { machine.ending.run_until_cancelled(machine.follow_use()).await },
            );
        }
    }

    pub async fn resize(self: &Arc<Self>, limits: Limits) -> Result<()> {
        let machine = Arc::clone(self);
        blocking(move || Ok(machine.shown.size.resize(limits, machine.group.memory())?)).await?;
        self.pin().await
    }

    /// Fills the lists of certificates, which lie beside the files that show its size. It blocks.
    pub fn show_trust(&self, lists: [Vec<u8>; 4]) -> Result<()> {
        Ok(self.shown.size.show_trust(lists)?)
    }

    async fn pin(&self) -> Result<()> {
        let mut pinned = self.shown.pinned.lock().await;
        let cores = self.shown.size.cores();
        if *pinned != cores {
            self.link.call::<()>(Request::Pin(cores.clone())).await?;
            *pinned = cores;
        }
        Ok(())
    }

    async fn follow_use(self: &Arc<Self>) {
        let (mut seen, mut worked_at) = (Duration::ZERO, Instant::now());
        let (mut weighed, mut weighed_at) = (seen, worked_at);
        loop {
            sleep(STEP).await;
            let machine = Arc::clone(self);
            let look = move || {
                let size = &machine.shown.size;
                let time = if size.follows_use() { machine.processor_time() } else { seen };
                if time != seen {
                    size.show_memory(|| machine.group.memory())?;
                }
                Ok(time)
            };
            let time = blocking(look).await.unwrap_or(seen);
            if std::mem::replace(&mut seen, time) != time {
                worked_at = Instant::now();
            }
            if weighed_at.elapsed() >= WEIGHING {
                let used = time.saturating_sub(weighed).div_duration_f64(weighed_at.elapsed());
                (weighed, weighed_at) = (time, Instant::now());
                // Either fails only as the sandbox ends.
                let _ = self.shown.size.rebalance(used);
                let _ = self.pin().await;
            }
            let (quiet, stirred) = (worked_at.elapsed(), self.shown.stirred.notified());
            if quiet > LONGEST_QUIET {
                stirred.await;
                (worked_at, weighed_at) = (Instant::now(), Instant::now());
            } else if quiet > STEP && timeout(quiet / 4, stirred).await.is_ok() {
                worked_at = Instant::now();
            }
        }
    }
}
