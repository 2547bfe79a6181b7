//! What an emulator needs, beside a command's output, to replay it on a terminal.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use sandbank_api::TerminalSize;
use tokio::sync::watch;

/// Older output is replayed at the oldest size that is kept.
const MAX_SIZES: usize = 256;

#[derive(Default)]
pub struct TerminalLog {
    /// Each with the offset in the output from which it held. Empty without a terminal.
    sizes: watch::Sender<VecDeque<(u64, TerminalSize)>>,
    answered_until: AtomicU64,
}

impl TerminalLog {
    pub(super) fn note_size(&self, offset: u64, size: TerminalSize) {
        self.sizes.send_modify(|sizes| {
            sizes.retain(|(from, _)| *from < offset);
            if sizes.len() == MAX_SIZES {
                sizes.pop_front();
            }
            sizes.push_back((offset, size));
        });
    }

    /// The size for which the byte at `offset` was printed, and the offset at which it changed.
    pub fn size_at(&self, offset: u64) -> Option<(TerminalSize, u64)> {
        let sizes = self.sizes.borrow();
        let next = sizes.partition_point(|(from, _)| *from <= offset).max(1);
        Some((sizes.get(next - 1)?.1, sizes.get(next).map_or(u64::MAX, |(from, _)| *from)))
    }

    /// Resolves once a size other than `shown` holds at `offset`.
    pub async fn resized(&self, offset: u64, shown: Option<TerminalSize>) {
        let mut changes = self.sizes.subscribe();
        while self.size_at(offset).map(|(size, _)| size) == shown {
            // This cannot fail while `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    /// Whether the caller is the first to answer the query that ends at `offset`.
    pub fn claim_query(&self, offset: u64) -> bool {
        self.answered_until.fetch_max(offset, Ordering::Relaxed) < offset
    }
}
