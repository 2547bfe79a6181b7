//! The fuzz targets. `scripts/trials` gives them to cargo-fuzz; the test here is their short form.
//!
//! A target panics if its parser does, or if what it accepts does not survive a round trip.

mod archives;
mod messages;
mod stored;
mod traffic;

use sandbank_api::Result;

pub struct Target {
    pub name: &'static str,
    /// Whether the input was accepted. An error is of the target's own set-up.
    pub run: fn(&[u8]) -> Result<bool>,
    pub seeds: fn() -> Result<Vec<Vec<u8>>>,
}

pub const TARGETS: [Target; 8] = [
    Target { name: "guest", run: messages::guest, seeds: messages::guest_seeds },
    Target { name: "connect", run: messages::connect, seeds: messages::connect_seeds },
    Target { name: "manifest", run: messages::manifest, seeds: messages::manifest_seeds },
    Target { name: "pack", run: stored::pack, seeds: stored::pack_seeds },
    Target { name: "tree", run: stored::tree, seeds: stored::tree_seeds },
    Target { name: "archive", run: archives::unpack, seeds: archives::seeds },
    Target { name: "greeting", run: traffic::greeting, seeds: traffic::greeting_seeds },
    Target { name: "reply", run: traffic::reply, seeds: traffic::reply_seeds },
];

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    #[test]
    fn each_parser_takes_its_seeds_and_survives_their_mutations() {
        for Target { name, run, seeds } in TARGETS {
            let seeds = seeds().unwrap();
            assert!(seeds.iter().all(|seed| run(seed).unwrap()), "{name} refuses a seed");
            let config = ProptestConfig {
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                ..ProptestConfig::default()
            };
            let mutations = (any::<Index>(), vec((any::<Index>(), any::<Option<u8>>()), 1..4));
            let outcome = TestRunner::new(config).run(&mutations, |(seed, changes)| {
                let mut input = seed.get(&seeds).clone();
                for (at, byte) in changes {
                    let at = at.index(input.len());
                    drop(input.splice(at..=at, byte));
                }
                run(&input)?;
                Ok(())
            });
            outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }
}
