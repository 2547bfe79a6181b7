//! Spreads work over the machine's cores. The first error ends it.

use std::thread;

use parking_lot::{Condvar, Mutex};
use sandbank_api::{Error, Result};

/// More than this mostly wait on the filesystem's locks.
const MAX_THREADS: usize = 8;

struct Queue<T> {
    /// The last is taken first.
    jobs: Vec<T>,
    active: usize,
    failure: Option<Error>,
}

/// Runs `work` on each job, last first, and on each further job that it returns.
pub fn run<T: Send>(jobs: Vec<T>, work: impl Fn(T) -> Result<Vec<T>> + Sync) -> Result<()> {
    let (queue, changed) = (Mutex::new(Queue { jobs, active: 0, failure: None }), Condvar::new());
    // With `until_crowded`, it returns once there is enough to do for other threads too.
    let serve = |until_crowded: bool| {
        let mut queue = queue.lock();
        while queue.failure.is_none() && !(until_crowded && queue.jobs.len() > 1) {
            match queue.jobs.pop() {
                None if queue.active == 0 => break,
                None => changed.wait(&mut queue),
                Some(job) => {
                    queue.active += 1;
                    let guarded =
                        || std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(job)));
                    let outcome = parking_lot::MutexGuard::unlocked(&mut queue, guarded);
                    queue.active -= 1;
                    match outcome.unwrap_or_else(|_| Err(Error::internal("a worker hit a bug"))) {
                        Ok(more) => queue.jobs.extend(more),
                        Err(error) => drop(queue.failure.get_or_insert(error)),
                    }
                    changed.notify_all();
                }
            }
        }
    };
    serve(true);
    if !queue.lock().jobs.is_empty() {
        thread::scope(|scope| {
            for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
                // With fewer threads the work still gets done.
                let _ = thread::Builder::new().spawn_scoped(scope, || serve(false));
            }
            serve(false);
        });
    }
    queue.into_inner().failure.map_or(Ok(()), Err)
}

/// Runs `work` on batches of neighbouring items. A large item is a batch alone, and goes first, so
/// that it is not left for one thread at the end.
pub fn in_batches<T: Sync>(
    items: &[T],
    size: impl Fn(&T) -> u64,
    work: impl Fn(&[T]) -> Result<()> + Sync,
) -> Result<()> {
    const BATCH_ITEMS: usize = 128;
    const LARGE_BYTES: u64 = 4 * 1024 * 1024;
    let small_runs = items.chunk_by(|one, other| size(one).max(size(other)) < LARGE_BYTES);
    let mut batches: Vec<_> = small_runs.flat_map(|run| run.chunks(BATCH_ITEMS)).rev().collect();
    batches.sort_by_key(|batch| Some(size(&batch[0])).filter(|bytes| *bytes >= LARGE_BYTES));
    run(batches, |batch| work(batch).map(|()| Vec::new()))
}
