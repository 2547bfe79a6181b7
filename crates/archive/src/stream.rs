//! Tar streams, one member at a time, for callers whose files are not in a folder.

use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};

use sandbank_api::{Compression, Error, ErrorCode, Result, TransferReport};

use crate::UnpackOptions;
use crate::member::Found;
pub use crate::member::{
    Attributes, Kind, Layout, Member, corrupt, shown, too_large, without_dots,
};
use crate::pace::Pace;
use crate::pack::failed;
use crate::pack::output::Output;
use crate::tar_format::{END_MARKER, Reader, padding, write_header};
pub use crate::tar_format::{Extras, Owner, Remarks};
use crate::unpack::TRAILING_DATA;
use crate::unpack::admit::Admission;
use crate::unpack::input::{Input, detect};
pub use crate::unpack::{below_link, link_to_no_member, split_path};

/// Writes a pax tar. Unless [`Self::finish`] succeeds, the stream has no end marker.
pub struct TarWriter<'a> {
    output: Output<'a>,
    pace: Pace<'a>,
    header: Vec<u8>,
}

impl<'a> TarWriter<'a> {
    pub fn new(
        into: &'a mut dyn Write,
        compression: Compression,
        cancelled: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let pace = Pace::new(cancelled);
        pace.check()?;
        Ok(Self { output: Output::new(into, compression)?, pace, header: Vec::new() })
    }

    /// Starts a member. For a file, [`Self::content`] comes next.
    pub fn header(&mut self, member: &Member, extras: &Extras) -> Result<()> {
        self.pace.count_member()?;
        self.header.clear();
        write_header(&mut self.header, member, extras).map_err(failed(&member.path))?;
        self.output.write(&self.header)
    }

    /// Copies what `layout` stores of `file`, the content of the member at `path`.
    pub fn content(
        &mut self,
        path: &[u8],
        layout: &Layout,
        mut file: impl Read + Seek,
    ) -> Result<()> {
        let unreadable = |error: io::Error| failed(path)(error.into());
        for mut range in layout.ranges() {
            file.seek(SeekFrom::Start(range.start)).map_err(unreadable)?;
            while !range.is_empty() {
                let room = self.output.room(range.end - range.start)?;
                file.read_exact(room).map_err(unreadable)?;
                let length = room.len();
                self.output.advance(length);
                range.start += length as u64;
                self.pace.count_bytes(length)?;
            }
        }
        self.output.write(padding(layout.stored_bytes()))
    }

    pub fn finish(mut self) -> Result<()> {
        self.pace.check()?;
        self.output.write(&END_MARKER)?;
        self.output.finish()
    }
}

/// Takes the members of a tar.
pub trait Receiver {
    /// Whether the next member keeps its setuid and setgid bits.
    fn keeps_privileges(&self) -> bool;

    /// The member's paths are relative and clean. `content` holds the stored bytes of a file.
    fn receive(
        &mut self,
        member: Member,
        remarks: Remarks,
        content: &mut dyn Read,
        report: &mut TransferReport,
    ) -> Result<()>;
}

/// Reads a tar (plain, gzip or zstd) to the end of `source`, under the limits and the rules for
/// names that [`unpack`](crate::unpack()) has. The report holds only what was left out.
pub fn read_tar(
    source: &mut dyn Read,
    receiver: &mut dyn Receiver,
    cancelled: &(dyn Fn() -> bool + Sync),
) -> Result<TransferReport> {
    let mut admission = Admission::new(&UnpackOptions::default())?;
    let pace = Pace::new(cancelled);
    pace.check()?;
    let stream = open_tar(source, &pace)?;
    let (mut reader, mut report) = (Reader::new(stream), TransferReport::default());
    while let Some(found) = reader.next()? {
        pace.count_member()?;
        admission.keeps_privileges = receiver.keeps_privileges();
        let Some(member) = admission.admit(found, &mut report)? else { continue };
        let remarks = reader.take_remarks();
        let mut content = Whole::of(&member, reader.content());
        receiver.receive(member, remarks, &mut content, &mut report)?;
    }
    if reader.finish()? {
        report.skip(shown(b""), TRAILING_DATA);
    }
    pace.check()?;
    Ok(report)
}

/// Reads a layer of an image. Paths come as they are written, devices are left out, and the end
/// marker may be missing, as it is from some builders. `plain` gets the tar, uncompressed, to check.
pub fn read_layer(
    source: &mut dyn Read,
    plain: &mut dyn Write,
    mut receive: impl FnMut(Member, Remarks, &mut dyn Read) -> Result<()>,
    cancelled: &(dyn Fn() -> bool + Sync),
) -> Result<()> {
    let pace = Pace::new(cancelled);
    pace.check()?;
    let mut reader = Reader::new(Copied { stream: open_tar(source, &pace)?, copy: plain });
    reader.needs_no_end_marker = true;
    while let Some(found) = reader.next()? {
        pace.count_member()?;
        if let Found::Member(member) = found {
            let remarks = reader.take_remarks();
            let mut content = Whole::of(&member, reader.content());
            receive(member, remarks, &mut content)?;
        }
    }
    reader.finish().map(drop)
}

/// Takes off the two kinds of compression in which root filesystems and releases also come.
pub fn with_xz_and_bzip2<'a>(source: &'a mut dyn Read) -> Result<Box<dyn Read + 'a>> {
    /// `xz -9` needs 65 MiB.
    const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;
    let mut head = Vec::new();
    (&mut *source).take(10).read_to_end(&mut head)?;
    let whole = io::BufReader::with_capacity(64 << 10, io::Cursor::new(head.clone()).chain(source));
    Ok(match &head[..] {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(whole, true, MAX_XZ_MEMORY_KIB))
        }
        [b'B', b'Z', b'h', _, block @ ..] if block == b"1AY&SY" => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(whole))
        }
        _ => Box::new(whole),
    })
}

fn open_tar<'a>(source: &'a mut dyn Read, pace: &'a Pace<'a>) -> Result<Box<dyn BufRead + 'a>> {
    match detect(source, pace)? {
        Input::Tar(stream) => Ok(stream),
        Input::Zip(_) => {
            let message = "cannot read a zip here; use a tar (plain, gzip or zstd)";
            Err(Error::new(ErrorCode::Unsupported, message))
        }
    }
}

struct Copied<'a, R> {
    stream: R,
    copy: &'a mut dyn Write,
}

impl<R: Read> Read for Copied<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.copy.write_all(&buffer[..length])?;
        Ok(length)
    }
}

/// A file's stored bytes, where an early end is damage.
struct Whole<'a> {
    stream: &'a mut dyn Read,
    left: u64,
}

impl<'a> Whole<'a> {
    fn of(member: &Member, stream: &'a mut dyn Read) -> Self {
        let left = if let Kind::File(layout) = &member.kind { layout.stored_bytes() } else { 0 };
        Self { stream, left }
    }
}

impl Read for Whole<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        if length == 0 && self.left > 0 && !buffer.is_empty() {
            return Err(corrupt("it ends too early").into());
        }
        self.left = self.left.saturating_sub(length as u64);
        Ok(length)
    }
}
