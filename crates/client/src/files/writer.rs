//! Writing a file. Nothing shows in the sandbox before the commit, and any failure aborts.
//!
//! Bytes are kept, or can be read again, until the server confirms them. So a broken connection
//! costs at most the chunk that was under way.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use sandbank_api::limits::RESUMABLE_ABOVE_BYTES;
use sandbank_api::{Error, ErrorCode, FileInfo, Result, UploadInfo, WriteFile};

use crate::call::{Attempt, Call, Fault};
use crate::http::{Patience, Payload, Request, Span, segment};
use crate::retry::Retry;
use crate::{Client, Control, Sandbox};

/// The default chunk of bytes that need no buffer.
const DIRECT_CHUNK_BYTES: usize = 64 * 1024 * 1024;
/// The default chunk of bytes that are buffered.
const BUFFERED_CHUNK_BYTES: usize = RESUMABLE_ABOVE_BYTES as usize;
/// A slow writer sends its buffer this often, so that its upload does not look abandoned.
const SEND_INTERVAL: Duration = Duration::from_secs(5);

/// A file open for writing. Dropping it without [`Self::commit`] aborts the write, which blocks for
/// one request. `Write` acts under the control that it was opened with.
pub struct FileWriter {
    client: Client,
    route: String,
    control: Control,
    size: Option<u64>,
    confirmed: u64,
    buffer: Vec<u8>,
    last_sent: Instant,
    /// Why the upload is over, once it is.
    ended: Option<Error>,
    /// The process that opened it. A forked child must not abort it.
    owner: u32,
}

fn size_mismatch(size: u64, given: u64) -> Error {
    Error::new(
        ErrorCode::SizeMismatch,
        format!("the size was given as {size} bytes, but {given} came"),
    )
}

impl Sandbox {
    /// Writes `data` to a file: all of it, or nothing.
    pub fn write(&self, request: &WriteFile, data: &[u8], control: &Control) -> Result<FileInfo> {
        self.write_in(&Call::new(control), request, data)
    }

    pub(super) fn write_in(
        &self,
        call: &Call,
        request: &WriteFile,
        data: &[u8],
    ) -> Result<FileInfo> {
        let span = Span::Memory(data);
        if let Some(size) = request.size.filter(|size| *size != span.len()) {
            return Err(size_mismatch(size, span.len()));
        }
        if span.len() > RESUMABLE_ABOVE_BYTES {
            return self.stage(call, request, span)?.commit_in(call);
        }
        let payload = Payload::Sized { span, done: 0, total: Some(span.len()) };
        let put = Request::new("PUT", self.file_route("content", request)?);
        self.client.operate(call, put.carrying(payload, Patience::NONE))
    }

    /// Sends all of `span`, and leaves the commit to the caller.
    pub(super) fn stage(&self, call: &Call, request: &WriteFile, span: Span) -> Result<FileWriter> {
        let mut request = request.clone();
        request.size = Some(span.len());
        let mut writer = self.open_writer_in(call, &request)?;
        writer.send(call, span)?;
        Ok(writer)
    }

    /// Writes all that `source` gives to a file, holding one chunk of it at a time.
    pub fn write_from(
        &self,
        request: &WriteFile,
        source: &mut dyn Read,
        control: &Control,
    ) -> Result<FileInfo> {
        self.write_from_in(&Call::new(control), request, source)
    }

    pub(super) fn write_from_in(
        &self,
        call: &Call,
        request: &WriteFile,
        source: &mut dyn Read,
    ) -> Result<FileInfo> {
        // Opened first, so that a refusal costs none of the source.
        let mut writer = self.open_writer_in(call, request)?;
        let mut piece = vec![0; call.piece_bytes()];
        loop {
            match call.read_from(source, &mut piece)? {
                0 => return writer.commit_in(call),
                count => writer.accept(call, &piece[..count])?,
            }
        }
    }

    /// Opens a file for writing. What is already plain, such as a lack of permission, fails here.
    pub fn open_writer(&self, request: &WriteFile, control: &Control) -> Result<FileWriter> {
        self.open_writer_in(&Call::new(control), request)
    }

    fn open_writer_in(&self, call: &Call, request: &WriteFile) -> Result<FileWriter> {
        request.path.check()?;
        let post = Request::post(self.route("/uploads"), request)?;
        let upload: UploadInfo = self.client.operate(call, post).map_err(|mut error| {
            // An upload that nobody can commit changes nothing, whether it exists or not.
            if error.code == ErrorCode::OutcomeUnknown {
                error = Error::new(
                    ErrorCode::Unavailable,
                    "the server was lost before the write began",
                );
            }
            error
        })?;
        let writer = FileWriter {
            client: self.client.clone(),
            route: self.route("/uploads/") + &segment(&upload.id),
            control: call.control.clone(),
            size: request.size,
            confirmed: 0,
            buffer: Vec::new(),
            last_sent: Instant::now(),
            ended: None,
            owner: std::process::id(),
        };
        call.check().map(|()| writer)
    }
}

impl FileWriter {
    /// Takes all of `data`.
    pub fn write_with(&mut self, data: &[u8], control: &Control) -> Result<()> {
        self.or_abort(|writer| writer.accept(&Call::new(control), data))
    }

    /// Sends what is buffered. The file still changes only at the commit.
    pub fn flush_with(&mut self, control: &Control) -> Result<()> {
        self.or_abort(|writer| writer.send_buffer(&Call::new(control)))
    }

    /// How many bytes have been written.
    pub fn position(&self) -> u64 {
        self.confirmed + self.buffer.len() as u64
    }

    /// Makes the bytes written the file's content.
    pub fn commit(self, control: &Control) -> Result<FileInfo> {
        self.commit_in(&Call::new(control))
    }

    /// Discards the bytes written, and returns when the server has.
    pub fn abort(mut self) -> Result<()> {
        self.end(Error::cancelled())
    }

    pub(super) fn commit_in(mut self, call: &Call) -> Result<FileInfo> {
        let info = self.or_abort(|writer| {
            if let Some(size) = writer.size.filter(|size| *size != writer.position()) {
                return Err(size_mismatch(size, writer.position()));
            }
            writer.send_buffer(call)?;
            call.check_now()?;
            let target = format!("{}/commit?size={}", writer.route, writer.confirmed);
            writer.client.operate(call, Request::new("POST", target))
        })?;
        self.ended = Some(Error::invalid("the write is committed"));
        Ok(info)
    }

    fn or_abort<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(error) = &self.ended {
            return Err(error.clone().during("the write was aborted earlier"));
        }
        // If the abort fails too, the upload expires; the first error is the one to tell.
        step(self).inspect_err(|error| drop(self.end(error.clone())))
    }

    fn end(&mut self, why: Error) -> Result<()> {
        if self.ended.is_some() || self.owner != std::process::id() {
            return Ok(());
        }
        self.ended = Some(why);
        let control = self.control.for_cleanup();
        match self.client.fetch(&Call::new(&control), Request::new("DELETE", self.route.clone())) {
            Err(Error { code: ErrorCode::SandboxGone, .. }) => Ok(()),
            result => result,
        }
    }

    fn accept(&mut self, call: &Call, mut data: &[u8]) -> Result<()> {
        call.check()?;
        let given = self.position() + data.len() as u64;
        if let Some(size) = self.size.filter(|size| given > *size) {
            return Err(size_mismatch(size, given));
        }
        let chunk = call.control.chunk_size.unwrap_or(BUFFERED_CHUNK_BYTES);
        while !data.is_empty() {
            if self.buffer.is_empty() && data.len() >= chunk {
                return self.send(call, Span::Memory(data));
            }
            let room = chunk.saturating_sub(self.buffer.len());
            let (now, later) = data.split_at(room.min(data.len()));
            self.buffer.extend_from_slice(now);
            data = later;
            if self.buffer.len() >= chunk || self.last_sent.elapsed() > SEND_INTERVAL {
                self.send_buffer(call)?;
            }
        }
        Ok(())
    }

    fn send_buffer(&mut self, call: &Call) -> Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        self.send(call, Span::Memory(&buffer))?;
        buffer.clear();
        self.buffer = buffer;
        Ok(())
    }

    /// Sends `span` in chunks, resuming from the server's offset after each break.
    fn send(&mut self, call: &Call, span: Span) -> Result<()> {
        let chunk = call.control.chunk_size.unwrap_or(DIRECT_CHUNK_BYTES) as u64;
        let (start, end) = (self.confirmed, self.confirmed + span.len());
        let mut retry = Retry::lasting();
        let mut in_step = true;
        while self.confirmed < end {
            let outcome = match in_step {
                true => self.patch(call, span.part(self.confirmed - start, chunk)),
                false => self.exchange(call, Request::get(self.route.clone())),
            };
            in_step = outcome.is_ok();
            match outcome {
                Ok(UploadInfo { offset, .. }) if (self.confirmed..=end).contains(&offset) => {
                    if offset > self.confirmed {
                        retry.renew();
                    }
                    self.confirmed = offset;
                    self.last_sent = Instant::now();
                }
                Ok(UploadInfo { offset, .. }) => {
                    let message =
                        format!("the server holds {offset} bytes, not {}", self.confirmed);
                    return Err(Error::new(ErrorCode::Corrupt, message));
                }
                // A chunk that was held up on a broken connection arrived after all.
                Err(Fault::Final(error)) if error.code == ErrorCode::VersionConflict => {
                    retry.after(call, Fault::Broken(error))?;
                }
                Err(fault) => retry.after(call, fault)?,
            }
        }
        Ok(())
    }

    fn patch(&self, call: &Call, span: Span) -> Attempt<UploadInfo> {
        let payload = Payload::Sized { span, done: self.confirmed, total: self.size };
        let request = Request::new("PATCH", format!("{}?offset={}", self.route, self.confirmed));
        self.exchange(call, request.carrying(payload, Patience::NONE))
    }

    fn exchange(&self, call: &Call, mut request: Request) -> Attempt<UploadInfo> {
        self.client.send(call, &mut request, None)?.json(call)
    }
}

impl Write for FileWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_with(data, &self.control.clone())?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.flush_with(&self.control.clone())?)
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        let _ = self.end(Error::cancelled());
    }
}
