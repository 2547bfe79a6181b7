//! Connections kept for the next request.

use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use sandbank_api::limits::IDLE_CONNECTION;

use super::connection::Connection;

const MAX_IDLE_CONNECTIONS: usize = 64;

type Idle = Vec<(Connection, Instant)>;

#[derive(Default)]
pub(crate) struct Pool(Mutex<Idle>);

impl Pool {
    /// Never blocks: after a fork the lock may be held by a thread that no longer exists.
    fn try_lock(&self) -> Option<MutexGuard<'_, Idle>> {
        (0..16).find_map(|_| self.0.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
    }

    pub(super) fn take(&self) -> Option<Connection> {
        loop {
            let (mut connection, since) = self.try_lock()?.pop()?;
            let fresh = since.elapsed() < IDLE_CONNECTION / 2;
            if fresh && connection.is_ours() && connection.is_silent() {
                return Some(connection);
            }
        }
    }

    pub(super) fn put(&self, connection: Connection) {
        if let Some(mut idle) = self.try_lock().filter(|idle| idle.len() < MAX_IDLE_CONNECTIONS) {
            idle.push((connection, Instant::now()));
        }
    }
}
