//! Reading a file. Every request after the first is pinned to the version that was opened, so the
//! bytes before and after a seek or a broken connection belong to the same file.

use std::io::{self, Read, Seek, SeekFrom, Write};

use sandbank_api::{Context, Error, ErrorCode, ReadFile, Result, header};

use crate::call::{Attempt, Call, Fault};
use crate::http::{Reply, Request};
use crate::retry::Retry;
use crate::{Control, Files};

/// Reading and dropping this much costs less than a new request.
const MAX_SKIP_BYTES: u64 = 256 * 1024;
/// What is asked for after a seek. It grows while the reading stays sequential.
const FIRST_WINDOW_BYTES: u64 = 128 * 1024;
/// How often a whole read starts over because the file changed.
const RESTARTS: u32 = 3;

/// A file open for reading. `Read` and `Seek` act under the control that it was opened with.
pub struct FileReader {
    files: Files,
    request: ReadFile,
    control: Control,
    version: String,
    size: Option<u64>,
    pub(super) mode: Option<u32>,
    pub(super) modified_ns: Option<i64>,
    position: u64,
    /// Where reading ends; the largest number if that is unknown.
    end: u64,
    window: u64,
    stream: Option<Stream>,
}

struct Stream {
    reply: Reply,
    position: u64,
    end: u64,
}

impl Files {
    /// Opens a file, at the request's offset. Fails here if it cannot be read.
    pub fn open_reader(&self, request: &ReadFile, control: &Control) -> Result<FileReader> {
        self.open_reader_in(&Call::new(control), request)
    }

    pub(super) fn open_reader_in(&self, call: &Call, request: &ReadFile) -> Result<FileReader> {
        let reply =
            self.client.fetch_with(call, Request::get(self.file_route("content", request)?), Ok)?;
        let version = reply.header(header::FILE_VERSION).ok_or_else(|| {
            Error::new(
                ErrorCode::Unavailable,
                "the reply is not Sandbank's; check the server's URL",
            )
        })?;
        let size = reply.number(header::FILE_SIZE);
        let range_end = request.offset.saturating_add(request.length.unwrap_or(u64::MAX));
        let end = range_end.min(size.unwrap_or(u64::MAX));
        Ok(FileReader {
            files: self.clone(),
            request: request.clone(),
            control: call.control.clone(),
            version: version.to_owned(),
            size,
            mode: reply.number(header::FILE_MODE),
            modified_ns: reply.number(header::FILE_MODIFIED),
            position: request.offset,
            end,
            window: u64::MAX,
            stream: Some(Stream { reply, position: request.offset, end }),
        })
    }

    /// Reads a file, or a range of it, into memory.
    pub fn read(&self, request: &ReadFile, control: &Control) -> Result<Vec<u8>> {
        let call = Call::new(control);
        restarting(request, || self.open_reader_in(&call, request)?.read_rest(&call))
    }

    /// Streams a file, or a range of it, into `into`, and says how many bytes that was.
    pub fn read_into(
        &self,
        request: &ReadFile,
        into: &mut dyn Write,
        control: &Control,
    ) -> Result<u64> {
        let call = Call::new(control);
        self.open_reader_in(&call, request)?.copy_rest(&call, into)
    }
}

/// Repeats `read` a few times if the file changed under it, unless the caller named a version.
pub(super) fn restarting<T>(request: &ReadFile, mut read: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..if request.if_version.is_none() { RESTARTS } else { 0 } {
        match read() {
            Err(Error { code: ErrorCode::VersionConflict, .. }) => {}
            result => return result,
        }
    }
    read()
}

impl FileReader {
    /// Reads some bytes; 0 only at the end. After an error the position is unchanged.
    pub fn read_with(&mut self, buffer: &mut [u8], control: &Control) -> Result<usize> {
        let call = Call::new(control);
        call.check()?;
        let count = self.read_some(&call, buffer)?;
        if count > 0 {
            call.report(self.position, self.size).inspect_err(|_| self.position -= count as u64)?;
        }
        Ok(count)
    }

    /// Moves the position, in the whole file. The next read does any I/O that this needs.
    pub fn seek_to(&mut self, target: SeekFrom) -> Result<u64> {
        let position = match (target, self.size) {
            (SeekFrom::Start(position), _) => Some(position),
            (SeekFrom::Current(distance), _) => self.position.checked_add_signed(distance),
            (SeekFrom::End(distance), Some(size)) => size.checked_add_signed(distance),
            (SeekFrom::End(_), None) => {
                return Err(Error::new(
                    ErrorCode::Unsupported,
                    "a generated file has no known end",
                ));
            }
        };
        self.position = position.ok_or_else(|| Error::invalid("cannot seek before the start"))?;
        Ok(self.position)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The size of the whole file when it was opened; `None` for a generated one (`/proc`).
    pub fn size(&self) -> Option<u64> {
        self.size
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    fn left(&self) -> Option<u64> {
        self.size.map(|_| self.end.saturating_sub(self.position))
    }

    fn read_some(&mut self, call: &Call, buffer: &mut [u8]) -> Result<usize> {
        let mut retry = Retry::lasting();
        while self.position < self.end && !buffer.is_empty() {
            match self.try_read(call, buffer) {
                Ok(count) => return Ok(count),
                // A generated file is made anew for each request, so its halves would not match.
                Err(fault @ Fault::Broken(_)) if self.size.is_some() => {
                    self.stream = None;
                    retry.after(call, fault)?;
                }
                Err(Fault::Broken(error)) => return Err(error),
                Err(fault) => retry.after(call, fault)?,
            }
        }
        Ok(0)
    }

    fn try_read(&mut self, call: &Call, buffer: &mut [u8]) -> Attempt<usize> {
        let position = self.position;
        let stream = match self.stream.take() {
            Some(stream)
                if position < stream.end
                    && position.wrapping_sub(stream.position) <= MAX_SKIP_BYTES =>
            {
                stream
            }
            Some(stream) => {
                let sequential = stream.position == position;
                self.window =
                    if sequential { self.window.saturating_mul(4) } else { FIRST_WINDOW_BYTES };
                drop(stream);
                self.request_more(call)?
            }
            None => self.request_more(call)?,
        };
        let stream = self.stream.insert(stream);
        loop {
            let skip = (position - stream.position) as usize;
            let count = match skip {
                0 => stream.reply.read(call, buffer)?,
                _ => stream.reply.read(call, &mut vec![0; skip])?,
            };
            stream.position += count as u64;
            if count == 0 && self.size.is_some() {
                return Err(Fault::broken("the file's content ended early"));
            } else if count == 0 || skip == 0 {
                self.position += count as u64;
                return Ok(count);
            }
        }
    }

    fn request_more(&self, call: &Call) -> Attempt<Stream> {
        let mut request = self.request.clone();
        let mut end = self.end;
        if self.size.is_some() {
            end = end.min(self.position.saturating_add(self.window));
            request.if_version = Some(self.version.clone());
        }
        request.offset = self.position;
        request.length = (end < u64::MAX).then(|| end - self.position);
        let mut request = Request::get(self.files.file_route("content", &request)?);
        let reply = self.files.client.send(call, &mut request, None)?;
        Ok(Stream { reply, position: self.position, end })
    }

    fn read_rest(&mut self, call: &Call) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let Some(total) = self.left() else {
            return self.copy_rest(call, &mut bytes).map(|_| bytes);
        };
        let length = usize::try_from(total).unwrap_or(usize::MAX);
        bytes.try_reserve_exact(length).map_err(|_| {
            let message =
                format!("{total} bytes do not fit in memory; download or open the file instead");
            Error::new(ErrorCode::LimitExceeded, message)
        })?;
        let mut done = 0;
        loop {
            // Zeroed a piece at a time, so that each piece is still in the cache when it is filled.
            bytes.resize(length.min(done + call.piece_bytes()), 0);
            done += self.read_some(call, &mut bytes[done..])?;
            call.report(done as u64, Some(total))?;
            if done == length {
                return Ok(bytes);
            }
        }
    }

    pub(super) fn copy_rest(&mut self, call: &Call, into: &mut dyn Write) -> Result<u64> {
        let total = self.left();
        let mut piece = vec![0; total.unwrap_or(u64::MAX).min(call.piece_bytes() as u64) as usize];
        let mut done = 0;
        loop {
            let count = self.read_some(call, &mut piece)?;
            if count == 0 && done > 0 {
                return Ok(done);
            }
            into.write_all(&piece[..count]).typed()?;
            done += count as u64;
            call.report(done, total)?;
            if done == 0 {
                return Ok(0);
            }
        }
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.read_with(buffer, &self.control.clone())?)
    }
}

impl Seek for FileReader {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        Ok(self.seek_to(target)?)
    }
}
