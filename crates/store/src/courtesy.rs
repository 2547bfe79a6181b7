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
/// Other long work would take every offer, so long turns get one part in this many of the time.
const SHARE: u32 = 5;
/// How far they may run ahead of that share. Without it, two threads that each met one long turn
/// would go on taking the other's pause for long work.
const CREDIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Offers {
    last_call: Instant,
    next: Instant,
    /// When the long turns given so far are within their share again.
    paid_at: Instant,
}

thread_local! {
    static OFFERS: Cell<Option<Offers>> = const { Cell::new(None) };
}

impl Offers {
    fn starting(now: Instant, after: Duration) -> Self {
        Self { last_call: now, next: now + after, paid_at: now }
    }

    fn after_turn(self, from: Instant, to: Instant) -> Self {
        let turn = to - from;
        let cost = if turn < LONG_TURN { Duration::ZERO } else { SHARE * turn };
        let paid_at = self.paid_at.max(from) + cost;
        let pause = paid_at.saturating_duration_since(to + CREDIT).max(BETWEEN_OFFERS);
        Self { last_call: to, next: to + pause, paid_at }
    }
}

/// For a new thread whose own part is short, of work that is not.
pub fn join_long_work() {
    OFFERS.set(Some(Offers::starting(Instant::now(), Duration::ZERO)));
}

pub fn give_way() {
    let now = Instant::now();
    OFFERS.set(Some(match OFFERS.get().filter(|offers| now - offers.last_call < SILENCE) {
        None => Offers::starting(now, SHORT_WORK),
        Some(offers) if now < offers.next => Offers { last_call: now, ..offers },
        Some(offers) => {
            thread::yield_now();
            offers.after_turn(now, Instant::now())
        }
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_turn_brings_no_pause() {
        let began = Instant::now();
        let back = began + 4 * LONG_TURN;
        let offers = Offers::starting(began, Duration::ZERO).after_turn(began, back);
        assert_eq!(offers.next, back + BETWEEN_OFFERS);
    }

    #[test]
    fn other_long_work_gets_no_more_than_its_share() {
        let (began, turn, turns) = (Instant::now(), 3 * LONG_TURN, 1000);
        let mut offers = Offers::starting(began, Duration::ZERO);
        for _ in 0..turns {
            offers = offers.after_turn(offers.next, offers.next + turn);
        }
        assert_eq!(offers.next - began + CREDIT, SHARE * turns * turn);
    }
}
