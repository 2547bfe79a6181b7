//! Snapshots, which need no sandbox.

use std::io::{Read, Write};
use std::ops::Deref;

use sandbank_api::{
    ExportSnapshot, ImportSnapshot, ListSnapshots, NameSnapshot, RawPath, Result, SnapshotInfo,
    TransferReport,
};

use crate::call::Call;
use crate::files::{Owner, passing_on};
use crate::http::{Patience, Payload, Request, query};
use crate::{Client, Control, Files};

pub(crate) const SNAPSHOTS: &str = "/api/v1/snapshots";

/// A snapshot. It has the calls of [`Files`] too. Dropping the handle deletes nothing.
#[derive(Clone, Debug)]
pub struct Snapshot(Files);

impl Deref for Snapshot {
    type Target = Files;

    fn deref(&self) -> &Files {
        &self.0
    }
}

impl Client {
    /// The handle on a snapshot, without asking the server whether it exists. A name means the
    /// newest of that name at the time of each call.
    pub fn snapshot(&self, id_or_name: &str) -> Snapshot {
        Snapshot(Files::new(self.clone(), Owner::Snapshot, id_or_name))
    }

    /// Oldest first.
    pub fn snapshots(
        &self,
        request: &ListSnapshots,
        control: &Control,
    ) -> Result<Vec<SnapshotInfo>> {
        self.fetch(&Call::new(control), Request::get(query(SNAPSHOTS.into(), request)?))
    }

    /// Makes a snapshot of a tar.
    pub fn import_snapshot(
        &self,
        request: &ImportSnapshot,
        source: &mut dyn Read,
        control: &Control,
    ) -> Result<SnapshotInfo> {
        let call = Call::new(control);
        let put = Request::new("PUT", query(SNAPSHOTS.into(), request)?);
        let payload =
            Payload::Stream { produce: &mut passing_on(&call, source), repeatable: false };
        self.operate(&call, put.carrying(payload, Patience::AFTER_A_LARGE_BODY))
    }
}

impl Snapshot {
    pub fn info(&self, control: &Control) -> Result<SnapshotInfo> {
        self.client.fetch(&Call::new(control), Request::get(self.route("")))
    }

    /// Makes a snapshot of this name with the same files.
    pub fn name(&self, name: &str, control: &Control) -> Result<SnapshotInfo> {
        let mut request = NameSnapshot::default();
        request.name = name.into();
        self.client.operate(&Call::new(control), Request::post(self.route("/name"), &request)?)
    }

    /// Its data stays in the store until [`Client::gc`].
    pub fn delete(&self, control: &Control) -> Result<()> {
        self.client.operate(&Call::new(control), Request::new("DELETE", self.route("")))
    }

    /// Streams it into `into` as a tar. After an error, what was written is no archive.
    pub fn export(
        &self,
        request: &ExportSnapshot,
        into: &mut dyn Write,
        control: &Control,
    ) -> Result<TransferReport> {
        request.path.iter().try_for_each(RawPath::check)?;
        self.client.export_into(query(self.route("/tar"), request)?, into, control)
    }
}
