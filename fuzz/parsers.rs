//! Runs the target that `TARGET` names, after putting its seeds in the folder `CORPUS`.

#![no_main]

use std::sync::LazyLock;

use sandbank_fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").expect("TARGET names a target");
    TARGETS.into_iter().find(|target| target.name == name).expect("TARGET names a target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var("CORPUS").expect("CORPUS names a folder");
        for (number, seed) in (CHOSEN.seeds)().expect("seeds").iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{number}"), seed).expect("a writable corpus");
        }
    },
    |input: &[u8]| {
        (CHOSEN.run)(input).expect("the target's set-up");
    }
);
