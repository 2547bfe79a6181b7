//! Writes that arrive in one request.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::iter;
use sandbank_api::limits::{MAX_BATCH_BYTES, MAX_BATCH_FILES};
use sandbank_api::{
    Error, ErrorCode, FileCall, FileInfo, Overwrite, Result, WriteBatch, WriteFile,
};
use sandbank_guest::protocol::{INLINE_BYTES, Request};

use super::checksum::Checksum;
use super::staged::Staged;
use super::{Files, check_mode, end_step};
use crate::machine::Machine;
use crate::{Cancel, Source, blocking, unless_cancelled};

/// What a write is to the log of a tracked sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    OwnStep,
    OfBatch,
}

impl Files {
    /// Commits only if `source` ends well and passes the request's checks.
    pub async fn write(
        &self,
        request: WriteFile,
        source: impl Source,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        self.write_as(Part::OwnStep, request, source, cancel).await
    }

    async fn write_as(
        &self,
        part: Part,
        request: WriteFile,
        mut source: impl Source,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        let request = self.anchored(request);
        check_request(&request)?;
        self.flush_record_if(request.sync).await?;
        let mut start = Vec::new();
        while start.len() <= INLINE_BYTES {
            match unless_cancelled(cancel, async { source.next().await.transpose() }).await? {
                Some(chunk) => start.extend_from_slice(&chunk),
                None => return self.write_small(part, request, &start, cancel).await,
            }
        }
        let mut staged = Staged::begin(self.owner.machine().await?, request).await?;
        match staged.receive(&mut iter([Ok(start.into())]).chain(source), cancel).await {
            Ok(()) => staged.commit(self, part, cancel).await,
            Err(error) => {
                staged.discard().await;
                Err(error)
            }
        }
    }

    async fn write_small(
        &self,
        part: Part,
        request: WriteFile,
        content: &[u8],
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        check_size(&request, content.len() as u64)?;
        if let Some(checksum) = &request.checksum {
            Checksum::parse(checksum)?.verify(content)?;
        }
        let machine = self.owner.machine().await?;
        machine.share.admit(content.len() as u64, 1).await?;
        machine.share.spend(content.len() as u64, 1);
        self.commit(&machine, part, request, (content, &[]), cancel).await
    }

    /// The content is either in the message, or a staged file.
    pub(super) async fn commit(
        &self,
        machine: &Machine,
        part: Part,
        request: WriteFile,
        content: (&[u8], &[BorrowedFd<'_>]),
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        let step = match part {
            Part::OwnStep => self.begin_step(FileCall::Write, &[&request.path], cancel).await?,
            Part::OfBatch => None,
        };
        end_step(step, self.send_write(machine, request, content, cancel).await).await
    }

    async fn send_write(
        &self,
        machine: &Machine,
        request: WriteFile,
        (inline, staged): (&[u8], &[BorrowedFd<'_>]),
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        let _pass = machine.pass_gate(cancel).await?;
        let sent = machine.link.send(Request::Write(request), inline, staged, None).await?;
        let reply = sent.reply().await;
        // A new guest finishes what this one died in, before a snapshot can see half of it.
        if reply.as_ref().is_err_and(|error| error.code == ErrorCode::OutcomeUnknown) {
            let _ = self.owner.get()?.lend().await;
        }
        Ok(reply?.body)
    }

    /// A file is durable only if its sandbox is.
    pub(super) async fn flush_record_if(&self, sync: bool) -> Result<()> {
        let services = Arc::clone(&self.services);
        if sync { blocking(move || services.state.flush()).await } else { Ok(()) }
    }

    /// Writes in order, and stops at the first failure.
    pub async fn write_batch(&self, batch: WriteBatch, cancel: &Cancel) -> Result<Vec<FileInfo>> {
        let total = batch.files.len();
        let mut written = Vec::with_capacity(total);
        let mut step = None;
        let write_all = async {
            let bytes: usize = batch.files.iter().map(|file| file.data.len()).sum();
            if total > MAX_BATCH_FILES || bytes > MAX_BATCH_BYTES {
                let message = format!(
                    "a batch holds up to {MAX_BATCH_FILES} files and {MAX_BATCH_BYTES} bytes"
                );
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
            batch.files.iter().try_for_each(|file| check_request(&file.write))?;
            let paths: Vec<_> = batch.files.iter().map(|file| &file.write.path).collect();
            step = self.begin_step(FileCall::Write, &paths, cancel).await?;
            for file in batch.files {
                let content = iter([Ok(file.data.into())]);
                written.push(self.write_as(Part::OfBatch, file.write, content, cancel).await?);
            }
            Ok(())
        };
        let outcome = write_all.await.map_err(|mut error| {
            error.completed = Some(written.len() as u64);
            match written.len() {
                0 => error,
                count => error.after_changing(format_args!(
                    "the first {count} of {total} files were written"
                )),
            }
        });
        end_step(step, outcome.map(|()| written)).await
    }
}

pub fn check_request(request: &WriteFile) -> Result<()> {
    request.path.check()?;
    check_mode(request.mode)?;
    check_mode(request.new_file_mode)?;
    request.checksum.as_deref().map(Checksum::parse).transpose()?;
    if request.take_ownership && !request.privileged {
        return Err(Error::invalid("take_ownership needs privileged"));
    }
    let mut names = request.xattrs.iter().chain(&request.clear_xattrs);
    if !names.all(|name| name.starts_with("user."))
        || !request.xattrs.iter().all(|xattr| xattr.contains('='))
    {
        return Err(Error::invalid(
            "each of xattrs is user.NAME=VALUE, and clear_xattrs starts with user. too",
        ));
    }
    if request.append && request.overwrite != Overwrite::InPlace {
        return Err(Error::invalid("append works only with overwrite=in_place"));
    }
    if request.if_version.is_some() && request.overwrite == Overwrite::Never {
        return Err(Error::invalid(
            "if_version needs a file that exists, and overwrite=never forbids one",
        ));
    }
    Ok(())
}

pub fn check_size(request: &WriteFile, arrived: u64) -> Result<()> {
    match request.size {
        Some(size) if size != arrived => {
            let path = request.path.absolute();
            let message =
                format!("cannot write {path}: {size} bytes were announced, but {arrived} arrived");
            Err(Error::new(ErrorCode::SizeMismatch, message))
        }
        _ => Ok(()),
    }
}

pub fn check_not_past_size(request: &WriteFile, arrived: u64) -> Result<()> {
    if request.size.is_some_and(|size| arrived > size) {
        check_size(request, arrived)
    } else {
        Ok(())
    }
}
