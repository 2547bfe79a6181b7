//! What a front door must remember of a sandbox and the engine has no use for.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use sandbank_api::{Result, random_hex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Sandbox;

/// A stored format: a field added later needs a default.
pub trait Note: Serialize + DeserializeOwned + Default {
    const KEY: &'static str;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notes(BTreeMap<String, serde_json::Value>);

/// Only an id from a [`Badge`] starts so. E2B's door can then tell its sandboxes even once they are
/// gone, when it must still answer for their ports in its own way.
pub const MARKED_ID_PREFIX: &str = "sbe2b";

/// The one note that the engine reads. Like every note, a fork does not inherit it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Badge {
    id: Option<String>,
    /// Given to every command, unless the sandbox's own variables say otherwise.
    pub env: BTreeMap<String, String>,
    /// Each port starts public.
    pub has_public_ports: bool,
}

impl Note for Badge {
    const KEY: &'static str = "badge";
}

impl Badge {
    /// Picks the id that the sandbox will have.
    pub fn mark_id(&mut self) -> String {
        self.id.insert(format!("{MARKED_ID_PREFIX}{}", &random_hex(7)[1..])).clone()
    }

    pub(crate) fn has_id(&self) -> bool {
        self.id.is_some()
    }

    pub(crate) fn into_id(mut self) -> String {
        while self.id.is_none() {
            let id = format!("sb{}", random_hex(8));
            self.id = (!id.starts_with(MARKED_ID_PREFIX)).then_some(id);
        }
        self.id.unwrap_or_default()
    }
}

impl Notes {
    pub fn of<N: Note>(note: &N) -> Self {
        Self::default().and(note)
    }

    pub fn and<N: Note>(mut self, note: &N) -> Self {
        self.set(note);
        self
    }

    pub(crate) fn badge(&self) -> Badge {
        self.get().unwrap_or_default()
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

    /// What a door keeps in memory alone, for as long as the sandbox exists. It must not hold the
    /// sandbox.
    pub fn door_state<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut states = self.door_states.lock();
        states.iter().find_map(|state| Arc::clone(state).downcast().ok()).unwrap_or_else(|| {
            let state = Arc::new(T::default());
            states.push(Arc::clone(&state) as _);
            state
        })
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
