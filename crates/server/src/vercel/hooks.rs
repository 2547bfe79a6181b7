//! What happens to this door's sandboxes when another door, or a timeout, stops or resumes them.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use sandbank_api::{Error, Result};
use sandbank_engine::{Cancel, Engine, Hooks, Turn};

use super::door::Door;
use super::note::Vercel;
use super::{sessions, snapshots};
use crate::inbound::PortUrls;

struct SessionHooks {
    engine: Weak<Engine>,
    urls: Arc<PortUrls>,
}

pub fn add_hooks(engine: &Arc<Engine>, urls: Arc<PortUrls>) {
    engine.add_hooks::<Vercel>(Arc::new(SessionHooks { engine: Arc::downgrade(engine), urls }));
}

impl SessionHooks {
    fn door(&self, turn: &Turn) -> Option<Door> {
        let engine = self.engine.upgrade()?.of(turn.sandbox.tenant.clone());
        Some(Door { engine, urls: Arc::clone(&self.urls) })
    }
}

impl Hooks for SessionHooks {
    fn resume<'a>(&'a self, turn: &'a Turn, cancel: &'a Cancel) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let door = self.door(turn).ok_or_else(Error::cancelled)?;
            sessions::begin(&door, turn, cancel).await.map_err(|failure| *failure.error)
        })
    }

    fn after_stop<'a>(&'a self, turn: &'a Turn, cancel: &'a Cancel) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if let Some(door) = self.door(turn) {
                snapshots::try_to_save_stopped(&door, &turn.sandbox, cancel).await;
            }
        })
    }
}
