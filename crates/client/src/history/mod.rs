//! History: what a sandbox can do with snapshots, and the care of the store.

mod compare;
mod snapshot;

pub use compare::Changes;
use sandbank_api::{
    ForkSandbox, GcReport, LogEntry, MergeFrom, RawPath, ReadLog, RestoreReport, RestoreSnapshot,
    Result, SandboxInfo, SnapshotInfo, TakeSnapshot, UndoStep, VerifyReport,
};
pub(crate) use snapshot::SNAPSHOTS;
pub use snapshot::Snapshot;

use crate::call::Call;
use crate::client::check_finite;
use crate::http::{Request, query};
use crate::{Client, Control, Sandbox};

impl Sandbox {
    /// Records its files as they are now. The snapshot is durable on return, and outlives it.
    pub fn snapshot(&self, request: &TakeSnapshot, control: &Control) -> Result<SnapshotInfo> {
        self.post("/snapshots", request, control)
    }

    /// Puts its files, or some of them, back as a snapshot has them.
    pub fn restore(&self, request: &RestoreSnapshot, control: &Control) -> Result<RestoreReport> {
        request.paths.iter().flatten().try_for_each(RawPath::check)?;
        self.post("/restore", request, control)
    }

    /// Takes back the changes of one step, and keeps all later ones.
    pub fn undo(&self, request: &UndoStep, control: &Control) -> Result<RestoreReport> {
        request.paths.iter().flatten().try_for_each(RawPath::check)?;
        self.post("/undo", request, control)
    }

    /// Brings in what another sandbox or a snapshot has changed since the two parted.
    pub fn merge(&self, request: &MergeFrom, control: &Control) -> Result<RestoreReport> {
        request.paths.iter().flatten().try_for_each(RawPath::check)?;
        self.post("/merge", request, control)
    }

    /// Makes a sandbox with the same files. If the call is stopped, none is left behind.
    pub fn fork(&self, request: &ForkSandbox, control: &Control) -> Result<Sandbox> {
        check_finite("timeout", request.timeout)?;
        self.client.make_sandbox(Request::post(self.route("/fork"), request)?, control)
    }

    /// Its steps, oldest first.
    pub fn log(&self, request: &ReadLog, control: &Control) -> Result<Vec<LogEntry>> {
        request.path.iter().try_for_each(RawPath::check)?;
        self.get(&query("/log".into(), request)?, control)
    }

    /// Freezes its processes. Its files stay reachable.
    pub fn pause(&self, control: &Control) -> Result<SandboxInfo> {
        self.change_state("/pause", control)
    }

    /// Ends its processes. Its files stay reachable.
    pub fn stop(&self, control: &Control) -> Result<SandboxInfo> {
        self.change_state("/stop", control)
    }

    /// Lets a paused or stopped sandbox run again.
    pub fn resume(&self, control: &Control) -> Result<SandboxInfo> {
        self.change_state("/resume", control)
    }

    fn change_state(&self, below: &str, control: &Control) -> Result<SandboxInfo> {
        self.client.operate(&Call::new(control), Request::new("POST", self.route(below)))
    }
}

impl Client {
    /// Removes the automatic snapshots that are past retention, and data that nothing needs.
    pub fn gc(&self, control: &Control) -> Result<GcReport> {
        self.operate(&Call::new(control), Request::new("POST", "/api/v1/store/gc".into()))
    }

    /// Reads and checks the whole store. Damage is in the report, and is no error.
    pub fn verify(&self, control: &Control) -> Result<VerifyReport> {
        self.operate(&Call::new(control), Request::new("POST", "/api/v1/store/verify".into()))
    }
}
