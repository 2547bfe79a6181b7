//! What a sandbox was lately refused.

use std::collections::VecDeque;

use sandbank_api::{Refusal, now_ms};

use crate::limits;

#[derive(Default)]
pub struct Refusals {
    latest: VecDeque<Refusal>,
    minute: u64,
    logged_this_minute: u32,
}

impl Refusals {
    /// Returns whether this one should go in the server's log too.
    pub fn add(&mut self, target: &str, reason: &str) -> bool {
        let at_ms = now_ms();
        let same = self.latest.iter().position(|old| old.target == target && old.reason == reason);
        let earlier = same.and_then(|index| self.latest.remove(index));
        if self.latest.len() == limits::REFUSALS {
            self.latest.pop_front();
        }
        let count = earlier.as_ref().map_or(1, |old| old.count + 1);
        self.latest.push_back(Refusal {
            at_ms,
            target: target.into(),
            reason: reason.into(),
            count,
        });

        let minute = at_ms / 60_000;
        if minute != self.minute {
            (self.minute, self.logged_this_minute) = (minute, 0);
        }
        let is_news = earlier.is_none_or(|old| old.at_ms / 60_000 != minute);
        let log = is_news && self.logged_this_minute < limits::LOGGED_REFUSALS_A_MINUTE;
        self.logged_this_minute += u32::from(log);
        log
    }

    pub fn list(&self) -> Vec<Refusal> {
        self.latest.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_counted_and_a_flood_is_bounded() {
        let mut refusals = Refusals::default();
        let logged = (0..1000).filter(|number| refusals.add(&number.to_string(), "why")).count();
        // The minute may turn once.
        assert!((1..=2 * limits::LOGGED_REFUSALS_A_MINUTE as usize).contains(&logged));
        refusals.add("950", "why");
        let list = refusals.list();
        assert_eq!((list.len(), &*list[0].target), (limits::REFUSALS, "900"));
        assert_eq!(list.last().map(|last| (&*last.target, last.count)), Some(("950", 2)));
    }
}
