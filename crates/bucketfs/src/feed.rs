//! The requests behind the ranges of one object.
//!
//! A distant store needs many requests side by side. A near one spends more on beginning a small
//! request than on its bytes, so there ranges that follow each other are cut from one long reply.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use sandbank_api::Result;
use sandbank_bucket::{Bucket, Object};
use tokio::sync::oneshot;

/// A store is near if a reply has begun within this.
const NEAR: Duration = Duration::from_millis(12);
/// In bytes a second. One connection that is slower than this is worse than several.
const QUICK: f64 = 400e6;
/// How far a long reply may fall behind that.
const GRACE: Duration = Duration::from_millis(150);

#[derive(Default)]
struct Pace {
    is_near: bool,
    /// Of long replies. Time in which the reader wanted nothing does not count.
    bytes: u64,
    waited: Duration,
}

impl Pace {
    fn is_quick(&self) -> bool {
        self.is_near && self.waited <= GRACE + Duration::from_secs_f64(self.bytes as f64 / QUICK)
    }
}

/// What is left of a reply.
struct Rest {
    first: Bytes,
    body: BoxStream<'static, Result<Bytes>>,
}

#[derive(Default)]
pub struct Feed {
    pace: Arc<Mutex<Pace>>,
    /// The part of the latest long reply that no range has claimed. It arrives when the range
    /// before it is complete, and never if that fails or is dropped.
    unclaimed: Option<(Range<u64>, oneshot::Receiver<Rest>)>,
}

impl Feed {
    pub fn is_quick(&self) -> bool {
        self.pace.lock().is_quick()
    }

    pub fn is_open(&self) -> bool {
        self.unclaimed.is_some()
    }

    /// Fetches `wanted`, or as much of its start as an open reply has, and says where that ends.
    /// A new request asks for `ahead` bytes more.
    pub fn fetch(
        &mut self,
        bucket: Arc<dyn Bucket>,
        object: Arc<Object>,
        wanted: Range<u64>,
        ahead: u64,
    ) -> (u64, impl Future<Output = Result<Vec<Bytes>>> + use<>) {
        let (asked, earlier) = match self.unclaimed.take_if(|(left, _)| left.start == wanted.start)
        {
            Some((left, rest)) if ahead > 0 => (left, Some(rest)),
            _ => (wanted.start..object.size.min(wanted.end + ahead), None),
        };
        let end = wanted.end.min(asked.end);
        let (hand_on, later) = oneshot::channel();
        if end < asked.end {
            self.unclaimed = Some((end..asked.end, later));
        }
        let pace = self.pace.clone();
        let fetch = async move {
            let rest = if let Some(earlier) = earlier { earlier.await.ok() } else { None };
            let began = Instant::now();
            let mut rest = match rest {
                Some(rest) => rest,
                None => {
                    let body = bucket.get(&object.key, &object.version, asked).await?;
                    pace.lock().is_near |= began.elapsed() < NEAR;
                    Rest { first: Bytes::new(), body }
                }
            };
            let pieces = rest.take(end - wanted.start).await?;
            if ahead > 0 {
                let mut pace = pace.lock();
                pace.bytes += end - wanted.start;
                pace.waited += began.elapsed();
            }
            let _ = hand_on.send(rest);
            Ok(pieces)
        };
        (end, fetch)
    }
}

impl Rest {
    async fn take(&mut self, mut length: u64) -> Result<Vec<Bytes>> {
        let mut pieces = Vec::new();
        while length > 0 {
            if self.first.is_empty() {
                let Some(next) = self.body.try_next().await? else { break };
                self.first = next;
            }
            let piece = self.first.split_to(length.min(self.first.len() as u64) as usize);
            length -= piece.len() as u64;
            // A small piece would keep all of the connection's buffer alive.
            let is_small = piece.len() < 32 << 10;
            pieces.push(if is_small { Bytes::copy_from_slice(&piece) } else { piece });
        }
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_and_quick_store_gets_long_requests() {
        let is_quick = |is_near, megabytes: u64, milliseconds| {
            let (bytes, waited) = (megabytes * 1_000_000, Duration::from_millis(milliseconds));
            Pace { is_near, bytes, waited }.is_quick()
        };
        assert!(is_quick(true, 0, 0) && is_quick(true, 1, 100) && is_quick(true, 500, 1000));
        assert!(!is_quick(false, 500, 100) && !is_quick(true, 27, 300));
    }
}
