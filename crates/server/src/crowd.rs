//! Bounds the connections from the network, without letting strangers take them all.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandbank_engine::Cancel;

pub struct Crowd {
    most: usize,
    seats: Mutex<Seats>,
}

#[derive(Default)]
struct Seats {
    taken: usize,
    issued: u64,
    /// The connections that have shown no key and have no call under way, oldest first.
    strangers: BTreeMap<u64, Cancel>,
}

/// One connection's place.
pub struct Seat {
    /// The connection must close, to make room.
    pub evicted: Cancel,
    number: u64,
    crowd: Arc<Crowd>,
}

impl Crowd {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, seats: Mutex::default() })
    }

    /// `None` if all are taken, and none by a stranger.
    pub fn seat(self: &Arc<Self>) -> Option<Seat> {
        let mut seats = self.seats.lock();
        if seats.taken >= self.most {
            seats.strangers.pop_first()?.1.cancel();
        }
        (seats.taken, seats.issued) = (seats.taken + 1, seats.issued + 1);
        let (number, evicted) = (seats.issued, Cancel::new());
        seats.strangers.insert(number, evicted.clone());
        Some(Seat { evicted, number, crowd: Arc::clone(self) })
    }
}

impl Seat {
    pub fn set_stranger(&self, is_stranger: bool) {
        let strangers = &mut self.crowd.seats.lock().strangers;
        match is_stranger {
            true => strangers.insert(self.number, self.evicted.clone()),
            false => strangers.remove(&self.number),
        };
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.set_stranger(false);
        self.crowd.seats.lock().taken -= 1;
    }
}
