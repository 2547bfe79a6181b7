//! Carries archives between a client and the guest, which packs and unpacks them.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{iter, poll_fn};
use sandbank_api::{Error, ExportTar, FileCall, ImportTar, Result, TransferReport};
use sandbank_guest::protocol::{Import, Request};
use tokio::sync::mpsc;

use super::imports::forget_import;
use super::ring::ArchiveStream;
use super::{Files, end_step};
use crate::machine::Machine;
use crate::operations::Operation;
use crate::{Cancel, Outflow, Source, unless_cancelled};

/// The least that a file with any content takes in a tar.
const MEMBER_BYTES: u64 = 1024;

impl Files {
    /// The tar. `operation` ends, with the report, once nothing reads the folder any more.
    pub async fn export_tar(
        self: &Arc<Self>,
        request: ExportTar,
        operation: Operation,
    ) -> Result<Outflow<Bytes>> {
        let (sender, mut receiver) = mpsc::channel(2);
        let files = Arc::clone(self);
        tokio::spawn(async move {
            let outcome = files.pump_export(request, &sender, &operation.cancel).await;
            operation.finish(outcome.as_ref());
            if let Err(error) = outcome {
                let _ = sender.send(Err(error)).await;
            }
        });
        let first = receiver.recv().await.transpose()?;
        Ok(iter(first.map(Ok)).chain(poll_fn(move |context| receiver.poll_recv(context))).boxed())
    }

    async fn pump_export(
        &self,
        request: ExportTar,
        sender: &mpsc::Sender<Result<Bytes>>,
        cancel: &Cancel,
    ) -> Result<TransferReport> {
        let machine = self.owner.machine().await?;
        let mut stream =
            ArchiveStream::open(&machine, Request::Export(self.anchored(request))).await?;
        let pump = async {
            while let Some(bytes) = stream.next_piece().await? {
                sender.send(Ok(bytes)).await.map_err(|_| Error::cancelled())?;
            }
            // The guest may have finished well, with the end of its data never read.
            if machine.ending.is_cancelled() { Err(machine.link.interruption()) } else { Ok(()) }
        };
        let pumped = tokio::select! {
            biased;
            () = machine.ending.cancelled() => Err(machine.link.interruption()),
            () = sender.closed() => Err(Error::cancelled()),
            pumped = unless_cancelled(cancel, pump) => pumped,
        };
        let report = stream.finish().await;
        pumped.and(report)
    }

    pub async fn import_tar(
        &self,
        request: ImportTar,
        source: impl Source,
        cancel: &Cancel,
    ) -> Result<TransferReport> {
        let machine = self.owner.machine().await?;
        self.flush_record_if(request.sync).await?;
        machine.share.admit(0, 1).await?;
        let (import, note) = self.note_import(self.anchored(request)).await?;
        let outcome = self.pump_import(&machine, import, source, cancel).await;
        // A guest that lives on has cleared up by itself.
        if outcome.is_ok() || !machine.ending.is_cancelled() {
            forget_import(note).await;
        }
        outcome
    }

    async fn pump_import(
        &self,
        machine: &Machine,
        import: Import,
        mut source: impl Source,
        cancel: &Cancel,
    ) -> Result<TransferReport> {
        let folder = import.request.path.clone();
        let mut stream = ArchiveStream::open(machine, Request::Import(import)).await?;
        let (mut step, mut pass, mut bytes) = (None, None, 0);
        let pump = async {
            loop {
                // The guest hangs up when it fails, which must not wait for a quiet sender.
                let piece = tokio::select! {
                    biased;
                    piece = source.next() => piece.transpose()?,
                    () = stream.hung_up() => return Ok(()),
                };
                let is_last = piece.is_none();
                if piece.as_ref().is_some_and(Bytes::is_empty) {
                    continue;
                }
                bytes += piece.as_ref().map_or(0, |piece| piece.len() as u64);
                machine.share.admit(bytes, bytes / MEMBER_BYTES).await?;
                // Until it has the last piece, the guest works only in its hidden folder.
                if is_last {
                    step = self.begin_step(FileCall::Import, &[&folder], cancel).await?;
                    pass = Some(machine.pass_gate(cancel).await?);
                }
                if !stream.send_piece(&piece.unwrap_or_default()).await? || is_last {
                    stream.hung_up().await;
                    return Ok(());
                }
            }
        };
        let pumped = unless_cancelled(cancel, pump).await;
        // The guest has the last word: it may have committed just before a cancel.
        let outcome = match stream.finish().await {
            Err(error) if error == Error::cancelled() => Err(pumped.err().unwrap_or(error)),
            outcome => outcome.inspect(|report: &TransferReport| {
                machine.share.spend(report.bytes, report.entries)
            }),
        };
        drop(pass);
        end_step(step, outcome).await
    }
}
