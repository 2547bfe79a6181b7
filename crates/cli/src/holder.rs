//! What the `ID` of `ID:PATH` names, where a snapshot serves as well as a sandbox.

use sandbank_api::{Error, ErrorCode, Result};
use sandbank_client::{Client, Files, Sandbox, Snapshot};

use crate::signals;
use crate::stdio::printable;

pub enum Holder {
    Sandbox(Sandbox),
    Snapshot(Snapshot),
}

impl Holder {
    /// A sandbox's id or name comes before a snapshot's name. A name is looked up once, so that a newer
    /// snapshot cannot take its place between two calls.
    pub fn find(client: &Client, name: &str) -> Result<Self> {
        use ErrorCode::{InvalidArgument, NotFound, SandboxGone};
        let control = signals::control();
        match client.connect(name, &control) {
            Err(Error { code: SandboxGone | NotFound | InvalidArgument, .. }) => {}
            result => return result.map(Self::Sandbox),
        }
        match client.snapshot(name).info(&control) {
            Err(Error { code: NotFound | InvalidArgument, .. }) => {
                let message = format!("there is no sandbox or snapshot {}", printable(name));
                Err(Error::new(SandboxGone, message))
            }
            result => Ok(Self::Snapshot(client.snapshot(&result?.id))),
        }
    }

    pub fn files(&self) -> &Files {
        match self {
            Self::Sandbox(sandbox) => sandbox,
            Self::Snapshot(snapshot) => snapshot,
        }
    }
}
