//! Running commands.

mod output;
mod stdin;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use output::{Output, OutputStream};
use sandbank_api::{
    CommandInfo, Error, ErrorCode, Exit, Result, SignalCommand, StartCommand, TerminalSize,
};
pub use stdin::Stdin;

use crate::call::{Call, Fault};
use crate::client::check_finite;
use crate::http::{Request, segment};
use crate::operation::{from_result, outcome_unknown};
use crate::{CancelToken, Control, Sandbox};

const BETWEEN_WAITS: Duration = Duration::from_millis(100);

/// A command in a sandbox. Dropping the handle kills nothing.
#[derive(Clone, Debug)]
pub struct Command {
    pub(crate) sandbox: Sandbox,
    id: Arc<str>,
}

impl Sandbox {
    /// Runs a command to its end. `sink` gets every [`Output`], and a slow one slows the command.
    /// If the call is stopped, the command and all its children are gone when it returns.
    pub fn run(
        &self,
        request: &StartCommand,
        stdin: Stdin<'_>,
        sink: &mut dyn FnMut(Output) -> Result<()>,
        control: &Control,
    ) -> Result<Exit> {
        check_finite("timeout", request.timeout)?;
        let mut request = request.clone();
        request.stdin |= !matches!(stdin, Stdin::None);
        let call = Call::new(control);
        let stream = self.client.operate_with(
            &call,
            Request::post(self.route("/commands/run"), &request)?,
            |reply| OutputStream::begin(self, &call, reply, 0),
            |result| Ok(OutputStream::detached(self, from_result(result)?)),
        )?;
        let command = stream.command().clone();
        let kill = |cause| command.kill_because(cause, control);
        call.check().map_err(kill)?;
        follow(stream, stdin, sink, control, &kill)
    }

    /// Starts a command in the background. If the call is stopped, none is left running.
    pub fn start(&self, request: &StartCommand, control: &Control) -> Result<CommandInfo> {
        check_finite("timeout", request.timeout)?;
        let call = Call::new(control);
        let info: CommandInfo =
            self.client.operate(&call, Request::post(self.route("/commands"), request)?)?;
        call.check_now().map_err(|cause| self.command(&info.id).kill_because(cause, control))?;
        Ok(info)
    }

    /// The handle on a command, without asking the server whether it exists.
    pub fn command(&self, id: &str) -> Command {
        Command { sandbox: self.clone(), id: id.into() }
    }

    /// The commands that are running, and the latest of those that have ended.
    pub fn commands(&self, control: &Control) -> Result<Vec<CommandInfo>> {
        self.get("/commands", control)
    }
}

impl Command {
    pub fn id(&self) -> &str {
        &self.id
    }

    fn route(&self, below: &str) -> String {
        self.sandbox.route(&format!("/commands/{}{below}", segment(&self.id)))
    }

    pub fn info(&self, control: &Control) -> Result<CommandInfo> {
        self.sandbox.client.fetch(&Call::new(control), Request::get(self.route("")))
    }

    /// Waits for the end. Fails with `Timeout` after `limit`, and the command goes on.
    pub fn wait(&self, limit: Option<Duration>, control: &Control) -> Result<Exit> {
        let call = Call::new(control).with_limit(limit);
        loop {
            // A quick answer first, which also shows that a silent server is alive.
            if let Some(exit) = self.info(control)?.exit {
                return Ok(exit);
            }
            let reply =
                self.sandbox.client.send(&call, &mut Request::get(self.route("?wait=true")), None);
            match reply.and_then(|reply| reply.json(&call)) {
                Ok(CommandInfo { exit: Some(exit), .. }) => return Ok(exit),
                Ok(_) | Err(Fault::Idle(_)) => {}
                // A proxy's time limit can end any number of waits.
                Err(Fault::Broken(_) | Fault::Unreachable(_)) => call.pause(BETWEEN_WAITS)?,
                Err(fault) => return Err(fault.into_error()),
            }
        }
    }

    /// Like [`Sandbox::run`] from `offset` on, but stopping the call leaves the command running.
    pub fn attach(
        &self,
        offset: u64,
        stdin: Stdin<'_>,
        sink: &mut dyn FnMut(Output) -> Result<()>,
        control: &Control,
    ) -> Result<Exit> {
        follow(self.output(offset, control)?, stdin, sink, control, &|cause| cause)
    }

    pub fn resize(&self, size: TerminalSize, control: &Control) -> Result<()> {
        self.sandbox.client.fetch(&Call::new(control), Request::post(self.route("/resize"), &size)?)
    }

    /// Signals the command and all its children.
    pub fn signal(&self, signal: i32, control: &Control) -> Result<CommandInfo> {
        let request =
            Request::post(self.route("/signal"), &SignalCommand { signal: Some(signal) })?;
        // As an operation, a kill may wait long for a tracked command's last snapshot.
        self.sandbox.client.operate(&Call::new(control), request)
    }

    /// Returns when the command and all its children are gone.
    pub fn kill(&self, control: &Control) -> Result<CommandInfo> {
        self.signal(libc::SIGKILL, control)
    }

    /// Kills the command, and gives the error that the stopped call ends with.
    fn kill_because(&self, cause: Error, control: &Control) -> Error {
        match self.kill(&control.for_cleanup()) {
            Ok(_) | Err(Error { code: ErrorCode::SandboxGone | ErrorCode::NotFound, .. }) => cause,
            Err(error) => outcome_unknown(
                &cause,
                format_args!("the command {} may still run: {error}", self.id),
            ),
        }
    }
}

/// Cancels its token when dropped, so that even a panic in the sink ends the feeder.
struct CancelOnDrop<'a>(&'a CancelToken);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Passes output to `sink` while a second thread feeds the input; neither can block the other.
fn follow(
    stream: OutputStream,
    stdin: Stdin<'_>,
    sink: &mut dyn FnMut(Output) -> Result<()>,
    control: &Control,
    on_failure: &dyn Fn(Error) -> Error,
) -> Result<Exit> {
    if let Stdin::None = stdin {
        return stream.drain(&Call::listening(control), sink).map_err(on_failure);
    }
    let (command, over) = (stream.command().clone(), CancelToken::new());
    let input_error = std::sync::OnceLock::new();
    thread::scope(|scope| {
        let _ends_the_feeder = CancelOnDrop(&over);
        let feed = || {
            if let Err(error) = command.feed(stdin, control, &over) {
                input_error.get_or_init(|| error);
                over.cancel();
            }
        };
        let feeder = thread::Builder::new().spawn_scoped(scope, feed);
        feeder.map_err(|error| on_failure(Error::from(error).during("starting a thread")))?;
        let result = stream.drain(&Call::listening(control).also_stopped_by(&over), sink);
        result.map_err(|error| on_failure(input_error.get().cloned().unwrap_or(error)))
    })
}
