//! What differs between two states. A stream is asked for again only while none of it was passed on.

use std::cell::Cell;
use std::io::Write;

use sandbank_api::{
    Change, ChangeLine, CommandInfo, Compare, Context, Error, ErrorCode, RawPath, Result,
    SnapshotInfo, TakeSnapshot, Tracking, is_sandbox_id,
};

use crate::call::{Attempt, Call, Fault};
use crate::http::{Reply, Request, query};
use crate::operation::Operation;
use crate::retry::Retry;
use crate::{Client, Command, Control};

/// What a tracked command did to the files.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Changes {
    pub before: SnapshotInfo,
    pub after: SnapshotInfo,
    pub changes: Vec<Change>,
    /// Where a volume, a bucket or a grant was mounted. What changed there is not known.
    pub uncovered: Vec<RawPath>,
}

impl Client {
    /// Hands `sink` each path that differs, a folder before its content.
    pub fn diff(
        &self,
        request: &Compare,
        sink: &mut dyn FnMut(Change) -> Result<()>,
        control: &Control,
    ) -> Result<()> {
        let (call, begun) = (Call::new(control), Cell::new(false));
        self.compare((&call, control), "/api/v1/diff", request, &begun, |reply| {
            let mut lines = reply.records();
            loop {
                match lines.line(&call)? {
                    ChangeLine::Change(change) => {
                        begun.set(true);
                        sink(change)?;
                    }
                    ChangeLine::Error(error) => return Err(Fault::Final(error)),
                    ChangeLine::End {} => break,
                }
            }
            lines.finish();
            Ok(())
        })
    }

    /// Streams a patch that `git apply` accepts into `into`, and says how many bytes that was.
    pub fn patch(&self, request: &Compare, into: &mut dyn Write, control: &Control) -> Result<u64> {
        let (call, begun) = (Call::new(control), Cell::new(false));
        let mut piece = vec![0; call.piece_bytes()];
        self.compare((&call, control), "/api/v1/patch", request, &begun, |mut reply| {
            let mut done = 0;
            loop {
                let count = reply.read(&call, &mut piece)?;
                if count == 0 {
                    return Ok(done);
                }
                begun.set(true);
                into.write_all(&piece[..count]).typed()?;
                done += count as u64;
                call.report(done, None)?;
            }
        })
    }

    fn compare<T>(
        &self,
        (call, control): (&Call, &Control),
        route: &str,
        request: &Compare,
        begun: &Cell<bool>,
        mut read: impl FnMut(Reply) -> Attempt<T>,
    ) -> Result<T> {
        match self.compare_on_one_node(call, route, request, begun, &mut read) {
            // In a cluster, the older side may be on another node than the newer.
            Err(error)
                if error.code == ErrorCode::SandboxGone
                    && is_sandbox_id(&request.from)
                    && !begun.get() =>
            {
                let (mut automatic, mut request) = (TakeSnapshot::default(), request.clone());
                automatic.automatic = true;
                request.from = self.sandbox(&request.from).snapshot(&automatic, control)?.id;
                self.compare_on_one_node(call, route, &request, begun, read)
            }
            outcome => outcome,
        }
    }

    /// It changes nothing, yet is an operation: that tells a long capture from a dead server.
    fn compare_on_one_node<T>(
        &self,
        call: &Call,
        route: &str,
        request: &Compare,
        begun: &Cell<bool>,
        mut read: impl FnMut(Reply) -> Attempt<T>,
    ) -> Result<T> {
        request.root.iter().try_for_each(RawPath::check)?;
        let mut request = Request::get(query(route.into(), request)?);
        let mut retry = Retry::brief();
        loop {
            let mut operation = Operation::new(self);
            let fault = match self.send(call, &mut request, Some(&mut operation)).map(&mut read) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(fault)) if begun.get() => return Err(fault.into_error()),
                Ok(Err(fault)) | Err(fault @ (Fault::Final(_) | Fault::Unreachable(_))) => fault,
                Err(fault) => {
                    // Only to end the capture; no outcome matters.
                    let _ = operation.cancel(call);
                    fault
                }
            };
            retry.after(call, fault)?;
        }
    }
}

impl Command {
    /// What a command that was started with `track`, and has ended, did to the files.
    pub fn changes(&self, control: &Control) -> Result<Changes> {
        self.sandbox.client.changes_of(self.info(control)?, control)
    }
}

impl Client {
    /// What a tracked command or run of code, which has ended, did to the files.
    pub fn changes_of(&self, info: CommandInfo, control: &Control) -> Result<Changes> {
        let (before, after, uncovered) = match info.tracking.map(|tracking| *tracking) {
            Some(Tracking { before, after: Some(after), uncovered, .. }) => {
                (before, after, uncovered)
            }
            Some(Tracking { error: Some(error), .. }) => return Err(error),
            Some(_) => return Err(Error::invalid("the command has not ended yet")),
            None => {
                let untracked = || Error::invalid("the command was started without track");
                return Err(info.gap.map_or_else(untracked, |gap| *gap));
            }
        };
        let mut request = Compare::default();
        (request.from, request.to) = (before.id.clone(), Some(after.id.clone()));
        let mut changes = Vec::new();
        let mut keep = |change| {
            changes.push(change);
            Ok(())
        };
        self.diff(&request, &mut keep, control)?;
        Ok(Changes { before, after, changes, uncovered })
    }
}
