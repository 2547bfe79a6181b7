//! Calls that change something, and how their outcome is learnt when no reply comes.
//!
//! A request is sent again only once the server has said that it did nothing and never will.

use std::time::{Duration, Instant};

use sandbank_api::{Error, ErrorCode, OperationQuery, OperationStatus, Result, random_hex};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Client;
use crate::call::{Attempt, Call, Fault};
use crate::http::{Reply, Request, query};
use crate::retry::Retry;

pub(crate) struct Operation<'a> {
    client: &'a Client,
    id: String,
    sent_at: Instant,
    pub sent_whole: bool,
}

pub(crate) fn from_result<T: DeserializeOwned>(result: Value) -> Result<T> {
    serde_json::from_value(result)
        .map_err(|error| Error::internal(format!("cannot read the operation's result: {error}")))
}

pub(crate) fn outcome_unknown(cause: &Error, why: impl std::fmt::Display) -> Error {
    let message =
        format!("{cause}, and the outcome is unknown ({why}); check before repeating the call");
    Error::new(ErrorCode::OutcomeUnknown, message)
}

/// Whether the server's error says only that it was stopped, or that the body broke.
pub(crate) fn was_cut_short(error: &Error) -> bool {
    matches!(error.code, ErrorCode::Cancelled | ErrorCode::Unavailable)
}

impl<'a> Operation<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, id: random_hex(16), sent_at: Instant::now(), sent_whole: false }
    }

    /// Starts the clock of the request's age, and gives the id.
    pub fn begin_sending(&mut self) -> &str {
        self.sent_at = Instant::now();
        &self.id
    }

    fn ask(
        &self,
        call: &Call,
        method: &'static str,
        action: &str,
        wait: bool,
    ) -> Attempt<OperationStatus> {
        let path = format!("/api/v1/operations/{}{action}", self.id);
        let mut request = Request::new(method, query(path, &OperationQuery { wait })?);
        self.client.send(call, &mut request, None)?.json(call)
    }

    pub fn is_running(&self, call: &Call) -> bool {
        matches!(self.ask(call, "GET", "", false), Ok(OperationStatus::Running))
    }

    /// Waits, for as long as `call` allows, until the operation has ended.
    pub fn ended(&self, call: &Call) -> Attempt<OperationStatus> {
        self.ask(call, "GET", "", true)
    }

    /// Cancels and waits. Nothing stops this but a server that no longer answers.
    pub fn cancel(&self, call: &Call) -> Result<OperationStatus> {
        let control = call.control.for_cleanup();
        let call = Call::new(&control);
        let mut heard = Instant::now();
        let mut pause = Duration::from_millis(5);
        loop {
            match self.ask(&call, "POST", "/cancel", false) {
                Ok(status) => return Ok(status),
                Err(Fault::Idle(_)) if self.ask(&call, "GET", "", false).is_ok() => {
                    heard = Instant::now()
                }
                Err(Fault::Broken(_) | Fault::Unreachable(_))
                    if Some(heard.elapsed()) < control.timeout =>
                {
                    call.pause(pause)?;
                    pause = (pause * 2).min(Duration::from_millis(500));
                }
                Err(fault) => return Err(fault.into_error()),
            }
        }
    }

    /// Learns what came of a request that ended in `fault`. `Broken` means: safe to send again.
    fn settle(&self, call: &Call, fault: Fault) -> Attempt<Value> {
        let (cause, lost) = match fault {
            Fault::Final(_) | Fault::Unreachable(_) => return Err(fault),
            Fault::Broken(error) => (error, true),
            Fault::Idle(error) | Fault::Stopped(error) => (error, false),
        };
        let status = match (lost && self.sent_whole).then(|| self.ended(call)) {
            Some(Ok(
                status @ (OperationStatus::Succeeded { .. } | OperationStatus::Failed { .. }),
            )) => status,
            _ => self.cancel(call).map_err(|error| Fault::Final(outcome_unknown(&cause, error)))?,
        };
        // The age is taken after the answer, so a server that started in between cannot pass for
        // the one that the request went to.
        let age = self.sent_at.elapsed();
        let had_no_effect =
            || if lost { Fault::Broken(cause.clone()) } else { Fault::Final(cause.clone()) };
        match status {
            OperationStatus::Succeeded { result } => Ok(result),
            OperationStatus::Failed { mut error } if error.partial => {
                if was_cut_short(&error) {
                    error.code = cause.code;
                }
                Err(Fault::Final(error))
            }
            OperationStatus::Failed { error } if lost && !was_cut_short(&error) => {
                Err(Fault::Final(error))
            }
            OperationStatus::Failed { .. } => Err(had_no_effect()),
            OperationStatus::NotSeen { known_for_ms }
                if Duration::from_millis(known_for_ms) > age =>
            {
                Err(had_no_effect())
            }
            OperationStatus::Running | OperationStatus::NotSeen { .. } => Err(Fault::Final(
                outcome_unknown(&cause, "the server has restarted or forgotten it"),
            )),
        }
    }
}

impl Client {
    /// A request that changes something, and whose reply is JSON.
    pub(crate) fn operate<T: DeserializeOwned>(&self, call: &Call, request: Request) -> Result<T> {
        self.operate_with(call, request, |reply| reply.json(call), from_result)
    }

    /// `read` takes the reply. If that is lost, `recover` takes the operation's result instead.
    pub(crate) fn operate_with<T>(
        &self,
        call: &Call,
        mut request: Request,
        mut read: impl FnMut(Reply) -> Attempt<T>,
        recover: impl FnOnce(Value) -> Result<T>,
    ) -> Result<T> {
        let mut retry = Retry::brief();
        loop {
            let mut operation = Operation::new(self);
            let fault =
                match self.send(call, &mut request, Some(&mut operation)).and_then(&mut read) {
                    Ok(value) => return Ok(value),
                    Err(fault) => fault,
                };
            match operation.settle(call, fault) {
                Ok(result) => return recover(result),
                Err(fault) if request.is_repeatable() => retry.after(call, fault)?,
                Err(fault) => return Err(fault.into_error()),
            }
        }
    }

    /// A request that is safe to repeat, and whose reply is JSON.
    pub(crate) fn fetch<T: DeserializeOwned>(&self, call: &Call, request: Request) -> Result<T> {
        self.fetch_with(call, request, |reply| reply.json(call))
    }

    /// A request that is safe to repeat. It is, if `read` meets a broken connection.
    pub(crate) fn fetch_with<T>(
        &self,
        call: &Call,
        mut request: Request,
        mut read: impl FnMut(Reply) -> Attempt<T>,
    ) -> Result<T> {
        let mut retry = Retry::brief();
        loop {
            match self.send(call, &mut request, None).and_then(&mut read) {
                Ok(value) => return Ok(value),
                Err(fault) => retry.after(call, fault)?,
            }
        }
    }
}
