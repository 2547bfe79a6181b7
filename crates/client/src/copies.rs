//! Local folders that the server keeps a version of, so that only their changes travel.

use std::io::{BufWriter, Write};
use std::os::fd::BorrowedFd;

use sandbank_api::{
    ApplyPlan, BroughtIn, Context, FolderCopy, LinkedFolder, PlanApply, RecordApply, Removals,
    Result, SendFolder, SentFolder, TransferReport,
};
use sandbank_archive::{PackOptions, pack};

use crate::call::Call;
use crate::files::combined;
use crate::http::{Patience, Payload, Request, query};
use crate::{Client, Control, Sandbox};

impl Client {
    /// Sends `removals`, and then what `packing` takes of `folder`.
    pub fn send_folder(
        &self,
        request: &SendFolder,
        removals: &Removals,
        (folder, packing): (BorrowedFd, &PackOptions),
        control: &Control,
    ) -> Result<SentFolder> {
        let (call, mut packed) = (Call::new(control), TransferReport::default());
        let mut produce = |body: &mut dyn Write| {
            let mut body = BufWriter::with_capacity(64 * 1024, body);
            serde_json::to_writer(&mut body, removals).map_err(std::io::Error::from).typed()?;
            body.write_all(b"\n").typed()?;
            let report = pack(folder, packing, &mut body, &|| call.check().is_err());
            call.check()?;
            packed = report.map_err(|error| error.during("packing the local folder"))?;
            body.flush().typed()
        };
        let put = Request::new("PUT", query("/api/v1/folders".into(), request)?);
        let payload = Payload::Stream { produce: &mut produce, repeatable: true };
        let sent: SentFolder =
            self.operate(&call, put.carrying(payload, Patience::AFTER_A_LARGE_BODY))?;
        Ok(SentFolder { report: combined(packed, sent.report), ..sent })
    }
}

impl Sandbox {
    pub fn linked_folders(&self, control: &Control) -> Result<Vec<LinkedFolder>> {
        self.get("/folders", control)
    }

    /// Merges a linked folder's changes into its copy.
    pub fn bring_in(&self, folder: &FolderCopy, control: &Control) -> Result<BroughtIn> {
        self.post("/folders/bring-in", folder, control)
    }

    /// Merges a copy's changes into a sent folder. It is for the caller to write the result.
    pub fn plan_apply(&self, request: &PlanApply, control: &Control) -> Result<ApplyPlan> {
        self.post("/folders/plan", request, control)
    }

    pub fn record_apply(&self, request: &RecordApply, control: &Control) -> Result<()> {
        self.post("/folders/applied", request, control)
    }
}
