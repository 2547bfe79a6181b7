//! What a sandbox keeps from one snapshot to the next.

use std::sync::Arc;

use sandbank_api::Result;
use sandbank_history::{Files, Recollection};
use sandbank_jail::RootFs;
use sandbank_store::Snapshot;

use crate::services::files_of;

/// What the last snapshot learnt, which spares the next from looking at unchanged files.
#[derive(Default)]
pub struct ScanCache {
    pub(super) files: Recollection,
    pub(super) last: Option<Snapshot>,
    pub(super) folders: Option<Arc<Files>>,
}

impl ScanCache {
    /// To open them takes a thread, so they stay open for as long as `root` is mounted.
    pub(super) fn folders(&mut self, root: &RootFs) -> Result<Arc<Files>> {
        Ok(Arc::clone(match &mut self.folders {
            Some(open) => open,
            closed => closed.insert(Arc::new(files_of(root)?)),
        }))
    }
}
