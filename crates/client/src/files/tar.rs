//! Folders as one stream.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use sandbank_api::{
    Access, Context, Error, ExportSnapshot, ExportTar, FileRequest, ImportTar, OperationStatus,
    Result, TransferReport,
};

use super::Owner;
use crate::call::{Attempt, Call, Fault};
use crate::http::{Patience, Payload, Reply, Request, Span, query};
use crate::operation::{Operation, from_result, was_cut_short};
use crate::retry::Retry;
use crate::{Client, Control, Files, Sandbox};

impl Files {
    /// Streams the content of a folder into `into`. After an error, what was written is no archive.
    pub fn export_tar(
        &self,
        request: &ExportTar,
        into: &mut dyn Write,
        control: &Control,
    ) -> Result<TransferReport> {
        self.client.export_into(self.tar_route(request)?, into, control)
    }

    pub(super) fn tar_route(&self, request: &ExportTar) -> Result<String> {
        if let Owner::Sandbox | Owner::Volume = self.owner {
            return self.file_route("tar", request);
        }
        request.path().check()?;
        if !request.exclude.is_empty() || request.access() != Access::default() {
            let message = "a snapshot's export takes no exclude, user, roots or read_only_roots";
            return Err(Error::invalid(message));
        }
        if request.portable {
            return Err(Error::invalid("a snapshot's export cannot be portable"));
        }
        let mut export = ExportSnapshot::default();
        (export.path, export.compression) = (Some(request.path().clone()), request.compression);
        query(self.route("/tar"), &export)
    }
}

/// Makes a request's body of all that is in `source`.
pub(crate) fn passing_on(
    call: &Call,
    source: &mut dyn Read,
) -> impl FnMut(&mut dyn Write) -> Result<()> {
    let mut piece = vec![0; call.piece_bytes()];
    move |body| loop {
        match call.read_from(source, &mut piece)? {
            0 => return Ok(()),
            count => body.write_all(&piece[..count]).typed()?,
        }
    }
}

impl Sandbox {
    /// Unpacks a tar (plain, gzip or zstd) or a zip into a folder: all of it, or nothing.
    pub fn import_tar(
        &self,
        request: &ImportTar,
        source: &mut dyn Read,
        control: &Control,
    ) -> Result<TransferReport> {
        let call = Call::new(control);
        self.import(&call, request, false, &mut passing_on(&call, source))
    }

    /// As [`Self::import_tar`], for an archive that is those bytes of a regular file. The kernel
    /// sends them, and a broken connection is survived.
    pub fn import_tar_file(
        &self,
        request: &ImportTar,
        file: &File,
        bytes: Range<u64>,
        control: &Control,
    ) -> Result<TransferReport> {
        let length = bytes.end.saturating_sub(bytes.start);
        let span = Span::File { file, offset: bytes.start, length };
        self.send_archive(
            &Call::new(control),
            request,
            Payload::Sized { span, done: 0, total: None },
        )
    }

    /// If `repeatable`, `produce` is called again after a broken connection.
    pub(super) fn import(
        &self,
        call: &Call,
        request: &ImportTar,
        repeatable: bool,
        produce: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<TransferReport> {
        self.send_archive(call, request, Payload::Stream { produce, repeatable })
    }

    fn send_archive(
        &self,
        call: &Call,
        request: &ImportTar,
        payload: Payload,
    ) -> Result<TransferReport> {
        let put = Request::new("PUT", self.file_route("tar", request)?);
        self.client.operate(call, put.carrying(payload, Patience::AFTER_A_LARGE_BODY))
    }
}

impl Client {
    pub(crate) fn export_into(
        &self,
        route: String,
        into: &mut dyn Write,
        control: &Control,
    ) -> Result<TransferReport> {
        let call = Call::new(control);
        let mut piece = vec![0; call.piece_bytes()];
        self.export(&call, route, false, &mut |tar| loop {
            match tar.read(&mut piece).typed()? {
                0 => return Ok(()),
                count => into.write_all(&piece[..count]).typed()?,
            }
        })
    }

    /// `consume` sees the end of the stream only once the server has vouched for all of it. If
    /// `repeatable`, it is called again after a broken connection.
    pub(super) fn export(
        &self,
        call: &Call,
        route: String,
        repeatable: bool,
        consume: &mut dyn FnMut(&mut dyn Read) -> Result<()>,
    ) -> Result<TransferReport> {
        let mut request = Request::get(route);
        let mut retry = Retry::brief();
        loop {
            let mut operation = Operation::new(self);
            let mut received = 0;
            let outcome = self.send(call, &mut request, Some(&mut operation)).and_then(|reply| {
                let operation = &operation;
                let mut tar = Export { call, operation, reply, received: &mut received, end: None };
                let consumed =
                    consume(&mut tar).and_then(|()| io::copy(&mut tar, &mut io::sink()).typed());
                match (tar.end, consumed) {
                    (Some(Err(fault)), _) => Err(fault),
                    (_, Err(error)) => Err(Fault::Stopped(error)),
                    (end, Ok(_)) => {
                        end.unwrap_or_else(|| Err(Fault::broken("the archive ended early")))
                    }
                }
            });
            let fault = match outcome {
                Ok(report) => return Ok(report),
                Err(fault @ (Fault::Final(_) | Fault::Unreachable(_))) => fault,
                Err(fault) => match (operation.cancel(call), fault) {
                    // The server breaks the connection to say that it failed midway.
                    (Ok(OperationStatus::Failed { error }), Fault::Broken(_))
                        if !was_cut_short(&error) =>
                    {
                        Fault::Final(error)
                    }
                    (_, fault) => fault,
                },
            };
            if received > 0 && !repeatable {
                return Err(fault.into_error());
            }
            retry.after(call, fault)?;
        }
    }
}

struct Export<'a> {
    call: &'a Call<'a>,
    operation: &'a Operation<'a>,
    reply: Reply,
    received: &'a mut u64,
    end: Option<Attempt<TransferReport>>,
}

impl Export<'_> {
    fn receive(&mut self, buffer: &mut [u8]) -> Attempt<usize> {
        let count = self.reply.read(self.call, buffer)?;
        *self.received += count as u64;
        match count {
            0 => self.end = Some(Ok(self.report()?)),
            _ => self.call.report(*self.received, None)?,
        }
        Ok(count)
    }

    fn report(&self) -> Attempt<TransferReport> {
        let mut retry = Retry::brief();
        loop {
            match self.operation.ended(self.call) {
                Ok(OperationStatus::Succeeded { result }) => return Ok(from_result(result)?),
                Ok(OperationStatus::Failed { error }) => return Err(Fault::Final(error)),
                Ok(_) => return Err(Fault::broken("the server restarted")),
                Err(fault) => retry.after(self.call, fault)?,
            }
        }
    }
}

impl Read for Export<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.end.is_none() && !buffer.is_empty() {
            match self.receive(buffer) {
                Ok(count) => return Ok(count),
                Err(fault) => self.end = Some(Err(fault)),
            }
        }
        // `export` tells the real fault, which `io::Error` cannot carry.
        if let Some(Err(_)) = self.end { Err(Error::cancelled().into()) } else { Ok(0) }
    }
}
