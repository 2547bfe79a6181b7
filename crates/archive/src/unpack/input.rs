//! Tells the format from the first bytes, and takes off any compression.
//!
//! Errors of the caller's stream are typed before a decoder sees them, so that an untyped error is
//! the decoder's own, and means damage.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::GzDecoder;
use sandbank_api::{Error, ErrorCode, Result};

use crate::limits::MAX_ZSTD_WINDOW_LOG;
use crate::member::{corrupt, too_large};
use crate::pace::Pace;
use crate::tar_format::{BLOCK, is_header};

const BUFFER_BYTES: usize = 256 << 10;

pub enum Input<'a> {
    Tar(Box<dyn BufRead + 'a>),
    Zip(Box<dyn BufRead + 'a>),
}

pub fn detect<'a>(source: &'a mut dyn Read, pace: &'a Pace<'a>) -> Result<Input<'a>> {
    let mut source = Paced { stream: source, pace, typed: Error::from };
    let mut head = Vec::new();
    source.by_ref().take(BLOCK as u64).read_to_end(&mut head)?;
    let stream = Cursor::new(head.clone()).chain(source);
    let stream = Box::new(BufReader::with_capacity(BUFFER_BYTES, stream));
    let unsupported = |name| {
        let message = format!("cannot unpack {name}; use a tar (plain, gzip or zstd) or a zip");
        Err(Error::new(ErrorCode::Unsupported, message))
    };
    // A plain tar starts with a file name, which can look like any other format's signature.
    if head.first_chunk().is_some_and(|block| is_header(block) || *block == [0; BLOCK]) {
        return Ok(Input::Tar(stream));
    }
    let frame = match head[..] {
        [0x1f, 0x8b, ..] => Frame::gzip(stream),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Frame::zstd(stream)?,
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Ok(Input::Zip(stream)),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => return unsupported("bzip2"),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return unsupported("xz"),
        [b'7', b'z', 0xbc, 0xaf, ..] => return unsupported("7z"),
        [0x04, 0x22, 0x4d, 0x18, ..] => return unsupported("lz4"),
        [] => return Err(corrupt("it has no bytes at all")),
        _ => return Err(corrupt("it does not start like a tar, gzip, zstd or zip file")),
    };
    let plain = Paced { stream: frame, pace, typed: decoding_error };
    Ok(Input::Tar(Box::new(BufReader::with_capacity(BUFFER_BYTES, plain))))
}

/// A stream that can be cancelled, and whose every error is an [`Error`].
pub struct Paced<'a, R> {
    pub stream: R,
    pub pace: &'a Pace<'a>,
    pub typed: fn(io::Error) -> Error,
}

impl<R: Read> Read for Paced<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.stream.read(buffer) {
                Ok(length) => return Ok(self.pace.count_bytes(length).map(|()| length)?),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => self.pace.check()?,
                Err(error) => return Err((self.typed)(error).into()),
            }
        }
    }
}

pub fn decoding_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => corrupt("it ends too early"),
        io::ErrorKind::Unsupported => error.into(),
        // The zstd crate passes on only the text of its library's errors.
        _ if error.to_string().contains("requires too much memory") => {
            too_large("the archive's zstd window has too many bytes", 1u64 << MAX_ZSTD_WINDOW_LOG)
        }
        _ => corrupt(error),
    })
}

/// Decodes one frame after another. The libraries' own loops refuse the zeros with which bsdtar
/// pads what it writes to a pipe.
enum Frame<R> {
    Gzip(Box<GzDecoder<R>>),
    Zstd(zstd::Decoder<'static, R>),
    End,
}

impl<R: BufRead> Frame<R> {
    fn gzip(stream: R) -> Self {
        Self::Gzip(Box::new(GzDecoder::new(stream)))
    }

    fn zstd(stream: R) -> io::Result<Self> {
        let mut decoder = zstd::Decoder::with_buffer(stream)?.single_frame();
        decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
        Ok(Self::Zstd(decoder))
    }

    fn next(self) -> io::Result<Self> {
        Ok(match self {
            Self::Gzip(decoder) => skip_zeros(decoder.into_inner())?.map_or(Self::End, Self::gzip),
            Self::Zstd(decoder) => {
                skip_zeros(decoder.into_inner())?.map_or(Ok(Self::End), Self::zstd)?
            }
            Self::End => Self::End,
        })
    }
}

impl<R: BufRead> Read for Frame<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = match self {
                Self::Gzip(decoder) => decoder.read(buffer)?,
                Self::Zstd(decoder) => decoder.read(buffer)?,
                Self::End => return Ok(0),
            };
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            *self = std::mem::replace(self, Self::End).next()?;
        }
    }
}

/// Returns the stream if anything follows the zeros.
fn skip_zeros<R: BufRead>(mut stream: R) -> io::Result<Option<R>> {
    loop {
        let buffered = stream.fill_buf()?;
        match buffered.iter().take_while(|byte| **byte == 0).count() {
            0 if buffered.is_empty() => return Ok(None),
            0 => return Ok(Some(stream)),
            zeros => stream.consume(zeros),
        }
    }
}
