//! Code that keeps its state between calls, and the contexts that hold that state.

use sandbank_api::{
    CodeContext, CodeEvent, CodeOutcome, CreateContext, Error, ErrorCode, Result, RunCode,
};

use crate::call::{Call, Fault};
use crate::client::check_finite;
use crate::http::{Reply, Request, segment};
use crate::{Control, Sandbox};

impl Sandbox {
    /// Runs code to its end. `sink` gets its output, its results and its exception, as they come.
    /// If the call is stopped, the code has been interrupted when it returns.
    pub fn run_code(
        &self,
        request: &RunCode,
        sink: &mut dyn FnMut(CodeEvent) -> Result<()>,
        control: &Control,
    ) -> Result<CodeOutcome> {
        check_finite("timeout", request.timeout)?;
        let call = Call::listening(control);
        let read = |reply: Reply| {
            let mut events = reply.records();
            let outcome = loop {
                match events.line(&call)? {
                    CodeEvent::Finished(outcome) => break Ok(*outcome),
                    CodeEvent::Error(error) => break Err(Fault::Final(error)),
                    CodeEvent::Started(_) | CodeEvent::Keepalive {} => {}
                    event => sink(event)?,
                }
            };
            events.finish();
            outcome
        };
        let recover = |_| {
            let lost = Error::new(ErrorCode::Unavailable, "the end of its output was lost");
            Err(call.check().err().unwrap_or(lost).after_changing("the code ran to its end"))
        };
        self.client.operate_with(&call, Request::post(self.route("/code"), request)?, read, recover)
    }

    /// Oldest first.
    pub fn contexts(&self, control: &Control) -> Result<Vec<CodeContext>> {
        self.get("/contexts", control)
    }

    pub fn create_context(
        &self,
        request: &CreateContext,
        control: &Control,
    ) -> Result<CodeContext> {
        self.post("/contexts", request, control)
    }

    /// Ends its kernel, so that its next run starts with no variables.
    pub fn restart_context(&self, id: &str, control: &Control) -> Result<CodeContext> {
        self.client.operate(&Call::new(control), self.on_context("POST", id, "/restart"))
    }

    /// Interrupts the code that runs in it, if any does, and waits until that has stopped.
    pub fn interrupt_context(&self, id: &str, control: &Control) -> Result<CodeContext> {
        self.client.operate(&Call::new(control), self.on_context("POST", id, "/interrupt"))
    }

    pub fn remove_context(&self, id: &str, control: &Control) -> Result<()> {
        self.client.operate(&Call::new(control), self.on_context("DELETE", id, ""))
    }

    fn on_context(&self, method: &'static str, id: &str, action: &str) -> Request<'static> {
        Request::new(method, self.route(&format!("/contexts/{}{action}", segment(id))))
    }
}
