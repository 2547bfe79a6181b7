//! Which hosts a sandbox has lately contacted, or been refused.

use std::collections::VecDeque;

use crate::limits;

/// A moment in the life of one gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark(u64);

#[derive(Default)]
pub struct Contacts {
    now: u64,
    contacted: Latest,
    refused: Latest,
}

impl Contacts {
    pub fn contact(&mut self, host: &str) {
        self.contacted.add(host, self.now);
    }

    pub fn refuse(&mut self, host: &str) {
        self.refused.add(host, self.now);
    }

    pub fn mark(&mut self) -> Mark {
        self.now += 1;
        Mark(self.now)
    }

    pub fn since(&self, mark: Mark) -> (Vec<String>, Vec<String>) {
        (self.contacted.since(mark), self.refused.since(mark))
    }
}

/// Each host once, with its latest time, oldest first.
#[derive(Default)]
struct Latest(VecDeque<(String, u64)>);

impl Latest {
    fn add(&mut self, host: &str, now: u64) {
        if let Some(index) = self.0.iter().rposition(|(known, _)| known == host) {
            self.0.remove(index);
        } else if self.0.len() == limits::CONTACTS {
            self.0.pop_front();
        }
        self.0.push_back((host.to_owned(), now));
    }

    fn since(&self, mark: Mark) -> Vec<String> {
        let later = self.0.iter().filter(|(_, at)| *at >= mark.0);
        let mut hosts: Vec<_> = later.map(|(host, _)| host.clone()).collect();
        hosts.sort();
        hosts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_sees_what_follows_it_up_to_the_limit() {
        let mut contacts = Contacts::default();
        let first = contacts.mark();
        contacts.contact("b.test");
        contacts.contact("a.test");
        let second = contacts.mark();
        contacts.contact("b.test");
        (0..1000).for_each(|number| contacts.refuse(&format!("{number}.test")));
        assert_eq!(contacts.since(first).0, ["a.test", "b.test"]);
        let (contacted, refused) = contacts.since(second);
        assert_eq!((contacted, refused.len()), (vec!["b.test".to_owned()], limits::CONTACTS));
    }
}
