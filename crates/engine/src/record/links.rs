//! The folders of a client that a sandbox has a linked copy of.

use sandbank_api::{CopyRules, Error, ErrorCode, RawPath, Result};
use serde::{Deserialize, Serialize};

use super::Record;

/// Retention keeps all snapshots that it names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    pub path: RawPath,
    pub rules: CopyRules,
    /// The snapshot with what both sides have: the folder as it was last brought in, and all that
    /// was applied since.
    pub base: String,
    pub last_apply: Option<Applied>,
}

/// Each pair is the snapshot from before, and the one from after.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Applied {
    pub folder: [String; 2],
    pub base: [String; 2],
    pub note: String,
}

impl Record {
    pub fn link(&self, path: &RawPath) -> Result<&Link> {
        let missing = || format!("{} has no linked folder at {path}; make it anew", self.id);
        let found = self.links.iter().find(|link| link.path == path.absolute());
        found.ok_or_else(|| Error::new(ErrorCode::NotFound, missing()))
    }

    pub fn set_link(&mut self, link: Link) {
        self.links.retain(|old| old.path != link.path);
        self.links.push(link);
    }

    pub fn linked_snapshots(&self) -> impl Iterator<Item = &String> {
        self.links.iter().flat_map(Link::snapshots)
    }

    pub fn links_holder(&self) -> String {
        format!("{}.linked", self.id)
    }
}

impl Link {
    pub fn snapshots(&self) -> impl Iterator<Item = &String> {
        let undo = self.last_apply.iter().flat_map(|last| last.folder.iter().chain(&last.base));
        undo.chain([&self.base])
    }
}
