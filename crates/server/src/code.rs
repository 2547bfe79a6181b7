//! A run of code as a stream of events, for the doors that offer one.

use std::sync::Arc;

use futures_util::stream::{iter, unfold};
use futures_util::{Stream, StreamExt};
use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{CodeEvent, Error, Result, RunCode};
use sandbank_engine::{ContextStyle, Operation, Sandbox};
use tokio::sync::mpsc;

/// Dropping the stream interrupts the code. It fails here if it soon turns out that no code will run.
pub async fn events(
    sandbox: Arc<Sandbox>,
    request: RunCode,
    style: ContextStyle,
    operation: Operation,
) -> Result<impl Stream<Item = CodeEvent> + Send + 'static> {
    let (sender, receiver) = mpsc::channel(2);
    let on_hang_up = operation.cancel.clone().drop_guard();
    tokio::spawn(async move {
        let outcome = sandbox.code.run(request, &style, sender.clone(), &operation.cancel).await;
        operation.finish(outcome.as_ref().map(|_| &()));
        let last = outcome.map_or_else(CodeEvent::Error, |it| CodeEvent::Finished(Box::new(it)));
        let _ = sender.send(last).await;
    });
    let mut events = Box::pin(unfold(Some((receiver, on_hang_up)), async |state| {
        let (mut receiver, on_hang_up) = state?;
        let event = match tokio::time::timeout(KEEPALIVE_INTERVAL, receiver.recv()).await {
            Ok(Some(event)) => event,
            Ok(None) => CodeEvent::Error(Error::internal("the run ended abnormally")),
            Err(_) => CodeEvent::Keepalive {},
        };
        let is_last = matches!(event, CodeEvent::Finished(_) | CodeEvent::Error(_));
        Some((event, (!is_last).then_some((receiver, on_hang_up))))
    }));
    match events.next().await {
        Some(CodeEvent::Error(error)) => Err(error),
        first => Ok(iter(first).chain(events)),
    }
}
