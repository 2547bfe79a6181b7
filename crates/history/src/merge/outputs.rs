//! Keeps what the other side compiled from looking newer than sources that it has never seen.

use sandbank_api::{NoiseKind, Result};

use super::changes::{Change, differences};
use super::merger::Merger;
use crate::{Body, Node, Scope, check_stop};

/// ELF programs and objects, and archives of them.
const COMPILED: [&[u8]; 2] = [b"\x7fELF", b"!<arch>\n"];

impl Merger<'_> {
    /// Compiled files that git ignores keep their time, or get one from before our first edit.
    pub fn backdate_outputs(&mut self, changes: &mut [Change]) -> Result<()> {
        let mut outputs = Vec::new();
        for Change { path, theirs, .. } in changes {
            check_stop(self.stop)?;
            if matches!(self.noise.of(path, false)?, Some((_, NoiseKind::Ignored)))
                && self.sides.theirs.starts_with(theirs, &COMPILED)?
            {
                outputs.extend(theirs.as_mut());
            }
        }
        if outputs.is_empty() {
            return Ok(());
        }
        let (everything, mut first_edit_ns) = (Scope::default(), i64::MAX);
        for difference in differences(self.sides.base, self.sides.ours, &everything, self.stop) {
            if let Some(Node { meta, body: Body::File(_) }) = difference?.new {
                first_edit_ns = first_edit_ns.min(meta.modified_ns);
            }
        }
        for Node { meta, body } in outputs {
            meta.modified_ns = meta.modified_ns.min(first_edit_ns.saturating_sub(1));
            if let Body::File(data) = body {
                self.draft.backdated.insert(data.clone());
            }
        }
        Ok(())
    }
}
