//! Whether a sandbox can start here, found by starting one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Engine;
use crate::detached;

/// Anyone may ask, so an answer serves for a while.
const SUCCESS_LASTS: Duration = Duration::from_secs(30);
const FAILURE_LASTS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Readiness {
    /// The last answer, and until when it serves.
    answer: Mutex<Option<(bool, Instant)>>,
    trying: tokio::sync::Mutex<()>,
}

impl Readiness {
    /// For when a start has failed, whether through its request or through the machine.
    pub fn doubt(&self) {
        self.answer.lock().take_if(|(can_start, _)| *can_start);
    }
}

impl Engine {
    pub async fn can_start_sandboxes(self: &Arc<Self>) -> bool {
        let engine = Arc::clone(self);
        // On a task of its own, so that a caller who goes away cannot leave it half done.
        let asked = detached(async move {
            let (operation, readiness) = (engine.operations.begin(None)?, &engine.readiness);
            let _turn = readiness.trying.lock().await;
            let known = readiness.answer.lock().filter(|(_, until)| Instant::now() < *until);
            if let Some((can_start, _)) = known {
                return Ok::<_, sandbank_api::Error>(can_start);
            }
            let started = engine.start_spare(true, &operation.cancel).await;
            let can_start = started.is_ok();
            match started {
                Ok(trial) => trial.discard(&engine.services).await,
                Err(error) => tracing::error!(%error, "no sandbox can start"),
            }
            let lasts = if can_start { SUCCESS_LASTS } else { FAILURE_LASTS };
            *readiness.answer.lock() = Some((can_start, Instant::now() + lasts));
            Ok(can_start)
        });
        asked.await == Ok(true)
    }
}
