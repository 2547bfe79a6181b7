//! Large files, read in order and out of it.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::rig::Rig;
use crate::feed::Feed;

const MIB: u64 = 1 << 20;
const SIZE: u64 = 24 * MIB + 123;

/// Its period is a prime, so bytes from a wrong place show.
static CONTENT: LazyLock<Bytes> = LazyLock::new(|| {
    let period: Vec<_> = (0..65_521_u32).map(|n| (n.wrapping_mul(n) >> 5) as u8).collect();
    Bytes::from(period.repeat(SIZE as usize / period.len() + 1)).slice(..SIZE as usize)
});

#[test]
fn ranges_in_order_share_a_reply_and_outlive_each_other() {
    let rig = Rig::with(&[]);
    let object = Arc::new(rig.bucket.0.lock().write("a", "0123456789abcdef", Default::default()));
    let mut feed = Feed::default();
    let mut fetch = |range| feed.fetch(rig.bucket.clone(), object.clone(), range, 10);
    let [first, second, dropped, cut, next] = [0..2, 2..7, 7..9, 9..14, 12..16].map(&mut fetch);
    assert_eq!((cut.0, next.0), (12, 16));
    drop(dropped);
    let texts = [first, second, cut, next].map(|(_, pieces)| rig.run(pieces).unwrap().concat());
    assert_eq!(texts, [&b"01"[..], b"23456", b"9ab", b"cdef"]);
    assert_eq!(rig.bucket.take_requests("get").len(), 3);
    assert!(!feed.is_open());
}

proptest! {
    #![proptest_config(Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_runs_of_reads_give_the_objects_bytes(
        runs in prop::collection::vec((0..SIZE, 100_000..=MIB, 1..30_u64), 1..6),
    ) {
        let rig = Rig::with(&[]);
        rig.bucket.0.lock().write("a", CONTENT.clone(), Default::default());
        let file = rig.open("a", libc::O_RDONLY).unwrap();
        for (start, length, count) in runs {
            for offset in (0..count).map(|number| start + number * length) {
                let expected = offset.min(SIZE) as usize..(offset + length).min(SIZE) as usize;
                prop_assert!(rig.read_at(file, offset, length).unwrap() == CONTENT[expected]);
            }
        }
    }
}
