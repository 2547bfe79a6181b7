//! What a front door must remember of a sandbox and the engine has no use for.

use std::collections::BTreeMap;

use sandbank_api::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Sandbox;

/// A stored format: a field added later needs a default.
pub trait Note: Serialize + DeserializeOwned + Default {
    const KEY: &'static str;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notes(BTreeMap<String, serde_json::Value>);

impl Notes {
    pub fn of<N: Note>(note: &N) -> Self {
        let mut notes = Self::default();
        notes.set(note);
        notes
    }

    fn get<N: Note>(&self) -> Option<N> {
        N::deserialize(self.0.get(N::KEY)?).ok()
    }

    fn set<N: Note>(&mut self, note: &N) {
        self.0.insert(N::KEY.into(), serde_json::to_value(note).unwrap_or_default());
    }
}

impl Sandbox {
    /// `None` if it came in by another door.
    pub fn door_note<N: Note>(&self) -> Option<N> {
        self.record.lock().notes.get()
    }

    pub async fn change_door_note<N: Note>(&self, change: impl FnOnce(&mut N)) -> Result<()> {
        self.update(|record| {
            let mut note = record.notes.get().unwrap_or_default();
            change(&mut note);
            record.notes.set(&note);
        })
        .await
    }
}
