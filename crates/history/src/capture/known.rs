//! What captures have read, and when that can be trusted.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::fs::Stat;
use sandbank_store::{Content, Meta};

use super::folder::{Inode, Item, Stamp};

/// What the files of an upper folder held at a capture, by inode.
#[derive(Default)]
pub struct KnownFiles(pub(super) HashMap<u64, Arc<KnownFile>>);

pub(super) struct KnownFile {
    pub meta: Meta,
    pub content: Content,
    /// `None` if the file could change without its stamp showing it.
    pub stamp: Option<Stamp>,
}

impl KnownFiles {
    pub(super) fn get(&self, inode: &Inode) -> Option<&Arc<KnownFile>> {
        self.0.get(&inode.number).filter(|file| file.stamp == Some(inode.stamp))
    }

    /// Whether what has this `stat` is still all that `item` says, and holds what it held.
    pub(super) fn vouch_for(&self, item: &Item, stat: &Stat) -> bool {
        match item {
            Item::File(inode) => {
                Inode { is_settled: true, ..*inode }.is_still(stat) && self.get(inode).is_some()
            }
            other => other.inode().is_some_and(|inode| inode.is_still(stat)),
        }
    }
}
