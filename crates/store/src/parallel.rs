//! Spreading a batch of blocking work over threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use sandbank_api::Result;

use crate::courtesy::join_long_work;

/// For requests that mostly wait, and have small replies.
pub const SMALL_REQUESTS: usize = 16;
/// For work that holds a whole pack in memory.
pub const WHOLE_PACKS: usize = 4;

/// Maps `items`, in order, on up to `threads` threads, of which the caller's is one. The first
/// failure stops the rest.
pub fn map<T: Sync, U: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    if items.len().min(threads) <= 1 {
        return items.iter().map(work).collect();
    }
    let next = AtomicUsize::new(0);
    let run = || {
        let mut done = Vec::new();
        loop {
            let position = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(position) else { return done };
            let result = work(item).inspect_err(|_| next.store(items.len(), Relaxed));
            done.push((position, result));
        }
    };
    let help = || {
        join_long_work();
        run()
    };
    let mut done = thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads.min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, help).ok())
            .collect();
        let mut done = run();
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_by_key(|(position, _)| *position);
    done.into_iter().map(|(_, result)| result).collect()
}
