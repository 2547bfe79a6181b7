//! Replaces texts, in a whole header or in a stream that arrives in pieces.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem::Finder;

pub struct Swap {
    from: Finder<'static>,
    to: Vec<u8>,
}

impl Swap {
    /// None if there is nothing to look for.
    pub fn new(from: &[u8], to: &[u8]) -> Option<Arc<Self>> {
        let swap = || Self { from: Finder::new(from).into_owned(), to: to.to_vec() };
        (!from.is_empty()).then(|| Arc::new(swap()))
    }

    pub fn needle(&self) -> &[u8] {
        self.from.needle()
    }

    fn find(&self, data: &[u8], start: usize) -> Option<usize> {
        self.from.find(&data[start..]).map(|at| start + at)
    }

    /// The first place, from `start`, where the rest of `data` is an unfinished needle.
    fn unfinished(&self, data: &[u8], start: usize) -> Option<usize> {
        let needle = self.needle();
        let start = start.max((data.len() + 1).saturating_sub(needle.len()));
        let mut places = memchr::memchr_iter(needle[0], &data[start..]).map(|at| start + at);
        places.find(|at| needle.starts_with(&data[*at..]))
    }
}

/// The leftmost match wins, then the longest. What was put in is not searched again.
#[derive(Clone, Default)]
pub struct Swaps(pub Vec<Arc<Swap>>);

impl Swaps {
    /// None if nothing matches.
    pub fn apply(&self, data: &[u8]) -> Option<Vec<u8>> {
        self.replace(data, true).0
    }

    /// Returns how much of `data` is settled, and what that becomes unless it stays as it is.
    fn replace(&self, data: &[u8], is_whole: bool) -> (Option<Vec<u8>>, usize) {
        let settled_from = |start| {
            let tails = self.0.iter().filter(|_| !is_whole);
            tails.filter_map(|swap| swap.unfinished(data, start)).min().unwrap_or(data.len())
        };
        let mut matches: Vec<_> =
            self.0.iter().filter_map(|swap| Some((swap.find(data, 0)?, swap))).collect();
        let (mut output, mut done, mut settled) = (Vec::new(), 0, settled_from(0));
        while let Some(&(at, swap)) =
            matches.iter().min_by_key(|(at, swap)| (*at, Reverse(swap.needle().len())))
            && at < settled
        {
            output.extend_from_slice(&data[done..at]);
            output.extend_from_slice(&swap.to);
            done = at + swap.needle().len();
            if done > settled {
                settled = settled_from(done);
            }
            matches.retain_mut(|(at, swap)| {
                *at >= done || swap.find(data, done).map(|next| *at = next).is_some()
            });
        }
        if done == 0 {
            return (None, settled);
        }
        output.extend_from_slice(&data[done..settled]);
        (Some(output), settled)
    }
}

/// Applies swaps to a stream. It holds back only a tail that could be the start of a match.
pub struct Scrubber {
    pub swaps: Swaps,
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(swaps: Swaps) -> Self {
        Self { swaps, held: Vec::new() }
    }

    pub fn push(&mut self, mut piece: Bytes) -> Bytes {
        if !self.held.is_empty() {
            piece = [&self.held[..], &piece].concat().into();
        }
        let (output, settled) = self.swaps.replace(&piece, false);
        self.held = piece[settled..].to_vec();
        output.map_or_else(|| piece.slice(..settled), Bytes::from)
    }

    /// Ends the stream. The next push starts another.
    pub fn finish(&mut self) -> Bytes {
        let held = std::mem::take(&mut self.held);
        self.swaps.apply(&held).unwrap_or(held).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn swaps(needles: &[String]) -> Swaps {
        let swap = |text: &String| Swap::new(text.as_bytes(), text.to_uppercase().as_bytes());
        Swaps(needles.iter().filter_map(swap).collect())
    }

    fn slowly(needles: &[String], mut rest: &str) -> String {
        let mut output = String::new();
        while !rest.is_empty() {
            let found = needles.iter().filter(|text| rest.starts_with(*text)).max();
            let next = found.map_or(rest[..1].to_owned(), |text| text.to_uppercase());
            rest = &rest[next.len()..];
            output += &next;
        }
        output
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn however_a_stream_is_cut_only_a_possible_start_is_held(
            needles in vec("[ab]{1,5}", 1..4),
            pieces in vec("[abc]{0,6}", 0..8),
        ) {
            let mut scrubber = Scrubber::new(swaps(&needles));
            let mut output = Vec::new();
            for piece in &pieces {
                output.extend(scrubber.push(piece.clone().into()));
                let held = &scrubber.held;
                let is_start =
                    |text: &String| text.len() > held.len() && text.as_bytes().starts_with(held);
                prop_assert!(needles.iter().any(is_start));
            }
            output.extend(scrubber.finish());
            prop_assert_eq!(String::from_utf8(output).unwrap(), slowly(&needles, &pieces.concat()));
        }
    }
}
