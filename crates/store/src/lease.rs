//! Who may do what at the same time. Each party announces itself and then looks for the others, so
//! of two that conflict at least one sees the other.
//!
//! Writers exclude only a sweep. A collection excludes other collections, and sweeps at its end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use sandbank_api::{Error, ErrorCode, Result, random_hex};

use crate::backend::{Backend, Lease};
use crate::{Stop, check_stop};

const WRITE: &str = "write-";
const COLLECT: &str = "collect-";
const SWEEP: &str = "sweep-";
const INDEX: &str = "index-";

const WAIT_LIMIT: Duration = Duration::from_secs(600);
/// The longest that a sweep holds up new writers while it waits for old ones.
const MAX_PATIENCE: Duration = Duration::from_secs(4);

pub fn lapsed() -> Error {
    Error::new(ErrorCode::Unavailable, "the store was out of reach for too long; try again")
}

struct Wait<'a> {
    since: Instant,
    stop: Stop<'a>,
}

impl<'a> Wait<'a> {
    fn new(stop: Stop<'a>) -> Self {
        Self { since: Instant::now(), stop }
    }

    /// Pauses for longer as the wait goes on, and unevenly, so that two rivals fall out of step.
    fn pause(&self, rival: &str) -> Result<()> {
        check_stop(self.stop)?;
        let waited = self.since.elapsed();
        if waited > WAIT_LIMIT {
            let message = format!("the store has been busy with {rival} for ten minutes");
            return Err(Error::new(ErrorCode::Busy, message));
        }
        let pause = (waited / 4).clamp(Duration::from_millis(2), Duration::from_millis(250));
        sleep(pause.mul_f64(1.0 + fastrand::f64()));
        Ok(())
    }
}

fn announce(backend: &dyn Backend, kind: &str) -> Result<Box<dyn Lease>> {
    backend.announce(&format!("{kind}{}", random_hex(16)))
}

fn others(lease: &dyn Lease, kind: &str) -> Result<Vec<String>> {
    Ok(lease.others()?.into_iter().filter(|name| name.starts_with(kind)).collect())
}

fn yielding_to(
    rival: &str,
    backend: &dyn Backend,
    kind: &str,
    stop: Stop,
) -> Result<Box<dyn Lease>> {
    let wait = Wait::new(stop);
    loop {
        check_stop(stop)?;
        let lease = announce(backend, kind)?;
        if others(&*lease, rival)?.is_empty() {
            return Ok(lease);
        }
        drop(lease);
        wait.pause("a collection of garbage")?;
    }
}

/// While this lasts, no pack is deleted.
pub fn to_write(backend: &dyn Backend, stop: Stop) -> Result<Box<dyn Lease>> {
    yielding_to(SWEEP, backend, WRITE, stop)
}

/// While this lasts, nobody else deletes a pack.
pub fn to_collect(backend: &dyn Backend, stop: Stop) -> Result<Box<dyn Lease>> {
    yielding_to(COLLECT, backend, COLLECT, stop)
}

/// Keeps servers from all writing the same hints. `None` if another is at it.
pub fn to_index(backend: &dyn Backend) -> Result<Option<Box<dyn Lease>>> {
    let lease = announce(backend, INDEX)?;
    Ok(others(&*lease, INDEX)?.is_empty().then_some(lease))
}

/// While this lasts, no snapshot or hold appears.
pub fn to_sweep(
    backend: &dyn Backend,
    collecting: &dyn Lease,
    stop: Stop,
) -> Result<Box<dyn Lease>> {
    let wait = Wait::new(stop);
    let mut patience = Duration::from_millis(250);
    loop {
        let lease = announce(backend, SWEEP)?;
        let announced = Instant::now();
        let slow = loop {
            let writers = others(&*lease, WRITE)?;
            if writers.is_empty() {
                return Ok(lease);
            } else if announced.elapsed() > patience {
                break writers;
            }
            wait.pause("snapshots")?;
        };
        // One long snapshot must not hold up all the others, and may itself be waiting for one.
        drop(lease);
        while collecting.others()?.iter().any(|name| slow.contains(name)) {
            wait.pause("snapshots")?;
        }
        patience = MAX_PATIENCE.min(patience * 2);
    }
}
