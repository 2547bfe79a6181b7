//! Lets requests past a thread that computes for a long time.
//!
//! A thread that wakes on a busy core can wait out the other's whole time slice, and a small call
//! wakes four. So long work offers its core often. A lower priority would not shorten that wait,
//! and would starve a snapshot, with its sandbox frozen, whenever other sandboxes are busy.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

/// Work that ends within this never gives way.
const SHORT_WORK: Duration = Duration::from_millis(5);
/// A call after such a silence starts new work.
const SILENCE: Duration = Duration::from_millis(50);
const BETWEEN_OFFERS: Duration = Duration::from_micros(150);
/// Whoever keeps the core for this long is no request.
const LONG_TURN: Duration = Duration::from_millis(1);

thread_local! {
    /// When the thread last came by, and when it next offers its core.
    static TIMES: Cell<Option<(Instant, Instant)>> = const { Cell::new(None) };
}

pub fn give_way() {
    let now = Instant::now();
    TIMES.set(Some(match TIMES.get().filter(|(last, _)| now - *last < SILENCE) {
        None => (now, now + SHORT_WORK),
        Some((_, due)) if now < due => (now, due),
        Some(_) => {
            thread::yield_now();
            let back = Instant::now();
            (back, back + pause_after(back - now))
        }
    }));
}

/// Other long work would take every offer, so it gets a fifth of the time this way at most.
fn pause_after(turn: Duration) -> Duration {
    if turn < LONG_TURN { BETWEEN_OFFERS } else { 4 * turn }
}
