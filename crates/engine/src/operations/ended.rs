//! The outcomes of the latest operations. Hardly any is ever asked for, so they are compressed in
//! pages: as values of their own they would be scattered over the heap, and pin much of it.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use bytes::Bytes;
use sandbank_api::Result;

/// Small enough to compress on the runtime's own threads.
const PAGE_BYTES: usize = 256 << 10;
const ZSTD_LEVEL: i32 = 1;
/// Follows each id and each outcome in a page. Neither an id nor JSON can hold it.
const END: u8 = 0;

pub struct Ended<Hasher = RandomState> {
    /// Oldest first. Only the last can be open.
    pages: VecDeque<Page>,
    held: Amount,
    enough: Amount,
    hasher: Hasher,
    /// Every operation that ended after this moment is here.
    complete_since: Instant,
}

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub outcomes: usize,
    /// Before compression.
    pub bytes: usize,
}

struct Page {
    /// The hashes of its ids, sorted, so that a new id costs no decompression.
    hashes: Vec<u32>,
    outcome_bytes: usize,
    last_ended: Instant,
    content: Content,
}

enum Content {
    Plain(Vec<u8>),
    Compressed {
        bytes: Box<[u8]>,
        size: usize,
    },
    /// One that is larger than a page.
    Single {
        id: String,
        outcome: Bytes,
    },
}

impl<Hasher: BuildHasher + Default> Ended<Hasher> {
    /// A page is forgotten once the newer ones reach either figure of `enough`.
    pub fn new(enough: Amount) -> Self {
        Self {
            pages: VecDeque::new(),
            held: Amount::default(),
            enough,
            hasher: Hasher::default(),
            complete_since: Instant::now(),
        }
    }

    pub fn complete_since(&self) -> Instant {
        self.complete_since
    }

    pub fn get(&self, id: &str) -> Result<Option<Bytes>> {
        let hash = self.hash_of(id);
        let likely = self.pages.iter().filter(|page| page.hashes.binary_search(&hash).is_ok());
        likely.rev().find_map(|page| page.content.get(id).transpose()).transpose()
    }

    pub fn add(&mut self, id: String, outcome: Bytes) {
        // Room is made first, so that even a huge outcome is there to be asked for.
        self.forget_surplus();
        let (hash, size, now) = (self.hash_of(&id), outcome.len(), Instant::now());
        self.held.outcomes += 1;
        self.held.bytes += size;
        if let Some(page) = self.pages.back_mut() {
            match &mut page.content {
                Content::Plain(text) if text.len() + size <= PAGE_BYTES => {
                    append(text, &id, &outcome);
                    page.hashes.insert(page.hashes.partition_point(|other| *other < hash), hash);
                    page.outcome_bytes += size;
                    page.last_ended = now;
                    return;
                }
                _ => page.close(),
            }
        }
        let content = Content::starting_with(id, outcome);
        self.pages.push_back(Page {
            hashes: vec![hash],
            outcome_bytes: size,
            last_ended: now,
            content,
        });
    }

    fn hash_of(&self, id: &str) -> u32 {
        self.hasher.hash_one(id) as u32
    }

    fn forget_surplus(&mut self) {
        while let Some(oldest) = self.pages.front() {
            let rest = Amount {
                outcomes: self.held.outcomes - oldest.hashes.len(),
                bytes: self.held.bytes - oldest.outcome_bytes,
            };
            if rest.outcomes < self.enough.outcomes && rest.bytes < self.enough.bytes {
                return;
            }
            (self.held, self.complete_since) = (rest, oldest.last_ended);
            self.pages.pop_front();
        }
    }
}

impl Page {
    /// If it cannot be compressed, it stays as it is.
    fn close(&mut self) {
        self.hashes.shrink_to_fit();
        if let Content::Plain(text) = &self.content
            && let Ok(bytes) = zstd::bulk::compress(text, ZSTD_LEVEL)
        {
            self.content = Content::Compressed { bytes: bytes.into(), size: text.len() };
        }
    }
}

impl Content {
    fn starting_with(id: String, outcome: Bytes) -> Self {
        if outcome.len() > PAGE_BYTES {
            return Self::Single { id, outcome };
        }
        let mut text = Vec::new();
        append(&mut text, &id, &outcome);
        Self::Plain(text)
    }

    fn get(&self, wanted: &str) -> Result<Option<Bytes>> {
        Ok(match self {
            Self::Plain(text) => find(text, wanted),
            Self::Compressed { bytes, size } => {
                find(&zstd::bulk::decompress(bytes, *size)?, wanted)
            }
            Self::Single { id, outcome } => (id == wanted).then(|| outcome.clone()),
        })
    }
}

fn append(text: &mut Vec<u8>, id: &str, outcome: &[u8]) {
    for field in [id.as_bytes(), outcome] {
        text.extend_from_slice(field);
        text.push(END);
    }
}

fn find(text: &[u8], wanted: &str) -> Option<Bytes> {
    let mut fields = text.split(|byte| *byte == END);
    let mut pairs = std::iter::from_fn(|| fields.next().zip(fields.next()));
    pairs.find(|(id, _)| *id == wanted.as_bytes()).map(|(_, found)| Bytes::copy_from_slice(found))
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, DefaultHasher};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives ids only four hashes, so that most pages seem to hold most ids.
    #[derive(Default)]
    struct Colliding(DefaultHasher);

    impl std::hash::Hasher for Colliding {
        fn write(&mut self, bytes: &[u8]) {
            self.0.write(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.finish() % 4
        }
    }

    fn id(number: usize) -> String {
        format!("tenant/{number}")
    }

    /// It begins with the next one's id, which must not be taken for an id.
    fn outcome(number: usize, size: usize) -> Bytes {
        id(number + 1).repeat(size / 8).into()
    }

    fn sizes() -> impl Strategy<Value = Vec<usize>> {
        let size = prop_oneof![
            8 => 0..20usize,
            3 => 0..PAGE_BYTES / 2,
            1 => PAGE_BYTES * 3 / 4..PAGE_BYTES * 2,
        ];
        prop::collection::vec(size, 1..40)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn the_latest_are_kept_whole_and_it_owns_up_to_the_rest(
            sizes in sizes(),
            outcomes in 1..30usize,
            bytes in 1..4 * PAGE_BYTES,
        ) {
            let mut ended = Ended::<BuildHasherDefault<Colliding>>::new(Amount { outcomes, bytes });
            let mut moments = Vec::new();
            for (number, size) in sizes.iter().enumerate() {
                moments.push(Instant::now());
                ended.add(id(number), outcome(number, *size));
            }
            prop_assert_eq!(ended.get(&id(sizes.len())), Ok(None));
            let mut newer_bytes = 0;
            for (newer, (number, size)) in sizes.iter().enumerate().rev().enumerate() {
                let expected = outcome(number, *size);
                match ended.get(&id(number)).unwrap() {
                    Some(found) => prop_assert!(found == expected),
                    None => {
                        prop_assert!(newer >= outcomes || newer_bytes >= bytes);
                        prop_assert!(moments[number] <= ended.complete_since());
                    }
                }
                newer_bytes += expected.len();
            }
        }
    }

    #[test]
    fn either_limit_makes_it_forget_all_but_a_page_more() {
        let size = PAGE_BYTES / 4;
        for (outcomes, bytes) in [(10, usize::MAX), (usize::MAX, 10 * size)] {
            let mut ended: Ended = Ended::new(Amount { outcomes, bytes });
            (0..40).for_each(|number| ended.add(id(number), vec![b'x'; size].into()));
            let kept = (0..40).filter(|number| ended.get(&id(*number)).unwrap().is_some()).count();
            assert!((10..=14).contains(&kept), "{kept}");
            let is_plain = |page: &&Page| matches!(page.content, Content::Plain(_));
            assert_eq!(ended.pages.iter().filter(is_plain).count(), 1);
        }
    }
}
