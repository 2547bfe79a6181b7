//! Work on tasks of its own, which goes on when the caller goes away.
//!
//! Tokio compiles its whole task machinery for each type that is spawned. With hundreds of calls
//! that was a large part of the build, so these box the work and its result into one type.

use std::any::Any;

use futures_util::future::BoxFuture;
use sandbank_api::{Error, Result};
use tokio::task::JoinHandle;

type Boxed = Box<dyn Any + Send>;

/// Starts `work` on the blocking pool at once, and gives a future of its result.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    joined(spawn_blocking(Box::new(move || Box::new(work()))))
}

/// Starts `work` at once, and gives a future of its result.
pub fn detached<T: Send + 'static, E: From<Error> + Send + 'static>(
    work: impl Future<Output = Result<T, E>> + Send + 'static,
) -> impl Future<Output = Result<T, E>> {
    joined(spawn(Box::pin(async move { Box::new(work.await) as Boxed })))
}

fn spawn_blocking(work: Box<dyn FnOnce() -> Boxed + Send>) -> JoinHandle<Boxed> {
    tokio::task::spawn_blocking(work)
}

fn spawn(work: BoxFuture<'static, Boxed>) -> JoinHandle<Boxed> {
    tokio::spawn(work)
}

async fn joined<T: 'static, E: From<Error> + 'static>(task: JoinHandle<Boxed>) -> Result<T, E> {
    let outcome = task.await.map_err(|error| Error::internal(format!("a task failed: {error}")))?;
    *outcome.downcast().expect("the task boxed this type")
}
