//! Operations: calls that can be asked about, and cancelled, from another connection.

mod ended;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use sandbank_api::limits::MAX_FINISHED_OPERATIONS;
use sandbank_api::{Error, ErrorCode, OperationStatus, Result};
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{Cancel, detached};
use ended::{Amount, Ended};

/// 32 MiB of results and messages, and room for the JSON around each.
const REMEMBERED: Amount = Amount { outcomes: MAX_FINISHED_OPERATIONS, bytes: 36 << 20 };

/// The JSON of a `Result`, or [`FENCED`].
type Outcome = Bytes;
/// Cancelled before it arrived.
const FENCED: Outcome = Bytes::new();

#[derive(Clone)]
pub struct Operations {
    /// Before each id, so that no tenant meets another's.
    prefix: Arc<str>,
    registry: Arc<Mutex<Registry>>,
    stopping: Cancel,
    running: TaskTracker,
}

struct Registry {
    running: HashMap<String, (Cancel, watch::Sender<Option<Outcome>>)>,
    ended: Ended,
}

/// A running operation. Dropping it unfinished records that its outcome is not known.
pub struct Operation {
    pub cancel: Cancel,
    id: Option<String>,
    registry: Arc<Mutex<Registry>>,
    _counted: TaskTrackerToken,
}

impl Operations {
    pub(crate) fn new() -> Self {
        let registry = Registry { running: HashMap::new(), ended: Ended::new(REMEMBERED) };
        Self {
            prefix: "".into(),
            registry: Arc::new(Mutex::new(registry)),
            stopping: Cancel::new(),
            running: TaskTracker::new(),
        }
    }

    pub(crate) fn under(&self, tenant: &str) -> Self {
        Self { prefix: format!("{tenant}/").into(), ..self.clone() }
    }

    fn key_of(&self, id: &str) -> Result<String> {
        check_id(id).map(|()| format!("{}{id}", self.prefix))
    }

    /// Runs `work` to its end on a task of its own, even if the caller goes away.
    pub async fn run<T, F>(&self, id: Option<String>, work: impl FnOnce(Cancel) -> F) -> Result<T>
    where
        T: Serialize + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let operation = self.begin(id)?;
        let work = work(operation.cancel.clone());
        detached(async move {
            let outcome = work.await;
            operation.finish(outcome.as_ref());
            outcome
        })
        .await
    }

    pub fn begin(&self, id: Option<String>) -> Result<Operation> {
        let counted = self.running.token();
        if self.stopping.is_cancelled() {
            return Err(Error::new(ErrorCode::Unavailable, "the server is stopping"));
        }
        let cancel = self.stopping.child_token();
        let id = id.map(|id| self.key_of(&id)).transpose()?;
        if let Some(id) = &id {
            let mut registry = self.registry.lock();
            match registry.ended.get(id) {
                Some(outcome) if outcome == FENCED => return Err(Error::cancelled()),
                None if !registry.running.contains_key(id) => {}
                _ => {
                    let id = &id[self.prefix.len()..];
                    return Err(Error::invalid(format!("the operation id {id} was used before")));
                }
            }
            registry.running.insert(id.clone(), (cancel.clone(), watch::Sender::new(None)));
        }
        Ok(Operation { cancel, id, registry: Arc::clone(&self.registry), _counted: counted })
    }

    pub async fn status(&self, id: &str, wait: bool) -> Result<OperationStatus> {
        let id = &self.key_of(id)?;
        let mut outcome = {
            let registry = self.registry.lock();
            match registry.running.get(id) {
                Some((_, outcome)) => outcome.subscribe(),
                None => match registry.ended.get(id) {
                    Some(outcome) if outcome != FENCED => watch::channel(Some(outcome)).1,
                    _ => return Ok(registry.not_seen()),
                },
            }
        };
        if wait {
            // The sender goes only after it has sent the outcome.
            let _ = outcome.wait_for(Option::is_some).await;
        }
        let Some(json) = outcome.borrow().clone() else { return Ok(OperationStatus::Running) };
        Ok(match serde_json::from_slice(&json).map_err(std::io::Error::from)? {
            Ok(result) => OperationStatus::Succeeded { result },
            Err(error) => OperationStatus::Failed { error },
        })
    }

    /// Returns once the operation has stopped, or is sure never to start.
    pub async fn cancel(&self, id: &str) -> Result<OperationStatus> {
        let key = self.key_of(id)?;
        {
            let mut registry = self.registry.lock();
            if let Some((cancel, _)) = registry.running.get(&key) {
                cancel.cancel();
            } else if registry.ended.get(&key).is_none() {
                registry.ended.add(key, FENCED);
            }
        }
        self.status(id, true).await
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    /// Cancels every operation, refuses new ones, and waits.
    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        self.all_ended().await;
    }

    /// Resolves at the first moment when none is running.
    pub async fn all_ended(&self) {
        self.running.close();
        self.running.wait().await;
    }
}

impl Registry {
    fn not_seen(&self) -> OperationStatus {
        let known_for = self.ended.complete_since.elapsed();
        OperationStatus::NotSeen { known_for_ms: known_for.as_millis() as u64 }
    }
}

impl Operation {
    pub fn finish(mut self, outcome: Result<&impl Serialize, &Error>) {
        self.record(outcome);
    }

    fn record(&mut self, outcome: Result<&impl Serialize, &Error>) {
        let Some(id) = self.id.take() else { return };
        let json = serde_json::to_vec(&outcome).unwrap_or_else(|error| {
            json!({ "Err": Error::from(std::io::Error::from(error)) }).to_string().into()
        });
        let outcome = Outcome::from(json.into_boxed_slice());
        let mut registry = self.registry.lock();
        if let Some((_, waiting)) = registry.running.remove(&id) {
            waiting.send_replace(Some(outcome.clone()));
        }
        registry.ended.add(id, outcome);
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.id.is_some() {
            let error = Error::new(ErrorCode::OutcomeUnknown, "the operation ended abnormally");
            self.record(Err::<&(), _>(&error));
        }
    }
}

fn check_id(id: &str) -> Result<()> {
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_plain && (8..=64).contains(&id.len()) {
        return Ok(());
    }
    Err(Error::invalid("an operation id is 8 to 64 letters, digits, hyphens and underscores"))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const ID: &str = "operation-1";

    #[tokio::test]
    async fn a_cancel_answers_only_once_the_work_has_stopped() {
        let operations = Operations::new();
        let operation = operations.begin(Some(ID.into())).unwrap();
        let mut cancelling = Box::pin(operations.cancel(ID));
        assert!((&mut cancelling).now_or_never().is_none());
        assert!(operation.cancel.is_cancelled());
        operation.finish(Ok(&7));
        assert_eq!(cancelling.await.unwrap(), OperationStatus::Succeeded { result: 7.into() });
    }

    #[tokio::test]
    async fn a_request_that_arrives_after_its_cancel_is_refused() {
        let operations = Operations::new();
        assert!(matches!(operations.cancel(ID).await, Ok(OperationStatus::NotSeen { .. })));
        assert_eq!(operations.begin(Some(ID.into())).err(), Some(Error::cancelled()));
    }

    #[tokio::test]
    async fn an_id_stays_taken_while_it_runs_and_after_it_has_ended() {
        let operations = Operations::new();
        let again = || operations.begin(Some(ID.into())).err();
        let taken = Some(Error::invalid(format!("the operation id {ID} was used before")));
        let operation = operations.begin(Some(ID.into())).unwrap();
        assert_eq!(again(), taken);
        assert_eq!(operations.status(ID, false).await.unwrap(), OperationStatus::Running);
        let error = Error::invalid("no good");
        operation.finish(Err::<&(), _>(&error));
        assert_eq!(again(), taken);
        assert_eq!(operations.cancel(ID).await.unwrap(), OperationStatus::Failed { error });
    }

    #[tokio::test]
    async fn the_oldest_of_the_promised_outcomes_is_still_there() {
        let operations = Operations::new();
        operations.cancel("fenced-off").await.unwrap();
        drop(operations.begin(Some("abandoned".into())).unwrap());
        for number in 2..MAX_FINISHED_OPERATIONS {
            operations.begin(Some(format!("{number:08}"))).unwrap().finish(Ok(&(number, "\0")));
        }
        assert_eq!(operations.begin(Some("fenced-off".into())).err(), Some(Error::cancelled()));
        assert!(matches!(
            operations.status("abandoned", false).await,
            Ok(OperationStatus::Failed { error }) if error.code == ErrorCode::OutcomeUnknown
        ));
        let result = json!([2, "\0"]);
        let status = operations.status("00000002", false).await;
        assert_eq!(status, Ok(OperationStatus::Succeeded { result }));
    }
}
