//! Reads the v7, ustar, GNU and pax formats. Only a stream that reaches its end marker is whole.

use std::io::{self, Read, Take};

use rustix::fs::Timespec;
use sandbank_api::{Error, ErrorCode, Result};
use tar::Header;

use super::pax::{Extensions, decimal};
use super::{BLOCK, padding, sparse};
use crate::limits::MAX_HEADER_BYTES;
use crate::member::{Attributes, Found, Kind, Layout, Member, corrupt, too_large};

const CHECKSUM_FIELD: std::ops::Range<usize> = 148..156;

pub struct Reader<R> {
    /// Limited to what is left of the present member's content.
    stream: Take<R>,
    padding: usize,
    /// From a global pax header.
    default_modified: Option<Timespec>,
    remarks: Remarks,
    /// Let the stream stop where a member does, for a caller that has a checksum of it.
    pub needs_no_end_marker: bool,
}

/// What a member's headers say that unpacking it into a folder has no use for.
#[derive(Default)]
pub struct Remarks {
    /// Absent if it is not a number.
    pub user: Option<u64>,
    pub group: Option<u64>,
    pub comment: Vec<u8>,
}

/// Whether `block` has a right checksum, the only sign that the oldest tars give.
pub fn is_header(block: &[u8; BLOCK]) -> bool {
    let Ok(stated) = Header::from_byte_slice(block).cksum() else { return false };
    let sum = |value: fn(u8) -> i32| {
        let total = |bytes: &[u8]| bytes.iter().map(|byte| value(*byte)).sum::<i32>();
        total(block) - total(&block[CHECKSUM_FIELD]) + total(b"        ")
    };
    // Some old tars added the bytes up as signed numbers.
    stated as i32 == sum(i32::from) || stated as i32 == sum(|byte| (byte as i8).into())
}

/// Fills `buffer`, or says that the archive was cut short.
pub fn read_all(stream: &mut dyn Read, buffer: &mut [u8]) -> Result<()> {
    stream.read_exact(buffer).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => cut_short(),
        _ => error.into(),
    })
}

fn cut_short() -> Error {
    corrupt("it ends too early")
}

impl<R: Read> Reader<R> {
    pub fn new(stream: R) -> Self {
        Self {
            stream: stream.take(0),
            padding: 0,
            default_modified: None,
            remarks: Remarks::default(),
            needs_no_end_marker: false,
        }
    }

    /// The stored bytes of the file that [`Self::next`] returned last.
    pub fn content(&mut self) -> &mut dyn Read {
        &mut self.stream
    }

    /// The remarks on the member that [`Self::next`] returned last.
    pub fn take_remarks(&mut self) -> Remarks {
        std::mem::take(&mut self.remarks)
    }

    /// Returns `None` at the end marker.
    pub fn next(&mut self) -> Result<Option<Found>> {
        let mut extensions = Extensions::default();
        let mut allowance = MAX_HEADER_BYTES + 16 * BLOCK as u64;
        let mut extended = false;
        while let Some(header) = self.next_header()? {
            let old = header.as_old();
            let size = number(&old.size, header.entry_size())?;
            let flag = old.linkflag[0];
            if !matches!(flag, b'x' | b'X' | b'g' | b'L' | b'K' | b'V') {
                return self.member(&header, size, extensions).map(Some);
            }
            allowance =
                allowance.checked_sub(size.saturating_add(BLOCK as u64)).ok_or_else(|| {
                    too_large("a member's extended headers have too many bytes", MAX_HEADER_BYTES)
                })?;
            let mut text = vec![0; size as usize];
            self.start_content(size);
            read_all(&mut self.stream, &mut text)?;
            extended |= !matches!(flag, b'g' | b'V');
            match flag {
                b'L' => extensions.path = Some(until_nul(text)),
                b'K' => extensions.link = Some(until_nul(text)),
                b'g' => {
                    let mut global = Extensions::default();
                    global.add_records(&text)?;
                    self.default_modified = global.modified.or(self.default_modified);
                }
                b'V' => {} // A label for the whole archive.
                _ => extensions.add_records(&text)?,
            }
        }
        if extended { Err(corrupt("an extended header has no member")) } else { Ok(None) }
    }

    /// Reads on to the end of the stream. Returns whether anything but zeros followed the marker.
    pub fn finish(self) -> Result<bool> {
        let (mut stream, mut buffer, mut more) = (self.stream.into_inner(), [0; 16 * BLOCK], false);
        loop {
            match stream.read(&mut buffer)? {
                0 => return Ok(more),
                length => more |= buffer[..length].iter().any(|byte| *byte != 0),
            }
        }
    }

    fn start_content(&mut self, size: u64) {
        self.stream.set_limit(size);
        self.padding = padding(size).len();
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        if self.stream.limit() > 0 {
            io::copy(&mut self.stream, &mut io::sink())?;
        }
        let mut header = Header::new_old();
        let (stream, block) = (self.stream.get_mut(), header.as_mut_bytes());
        let mut ends_before = |buffer: &mut [u8]| {
            let first = usize::from(self.needs_no_end_marker).min(buffer.len());
            if first > 0 && stream.read(&mut buffer[..first])? == 0 {
                return Ok(true);
            }
            read_all(stream, &mut buffer[first..]).map(|()| false)
        };
        if ends_before(&mut block[..std::mem::take(&mut self.padding)])? || ends_before(block)? {
            return Ok(None);
        }
        if is_header(block) {
            return Ok(Some(header));
        }
        if *block == [0; BLOCK] {
            ends_before(block)?;
            if *block == [0; BLOCK] {
                return Ok(None);
            }
        }
        Err(corrupt("a tar header has a wrong checksum"))
    }

    fn member(&mut self, header: &Header, size: u64, mut extensions: Extensions) -> Result<Found> {
        let old = header.as_old();
        let size = extensions.size.unwrap_or(size);
        let path = extensions.sparse_path.take().or(extensions.path.take());
        let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
        let link = extensions.link.take().or_else(|| header.link_name_bytes().map(Into::into));
        self.remarks = Remarks {
            user: extensions.user.as_deref().map_or_else(|| header.uid().ok(), decimal),
            group: extensions.group.as_deref().map_or_else(|| header.gid().ok(), decimal),
            comment: std::mem::take(&mut extensions.comment),
        };
        let flag = old.linkflag[0];
        // These kinds have no content, whatever their size field says.
        self.start_content(if matches!(flag, b'1'..=b'6') { 0 } else { size });
        let kind = match flag {
            b'0' | 0 if path.ends_with(b"/") => Kind::Folder,
            b'0' | 0 | b'7' | b'S' => Kind::File(self.layout(header, &extensions)?),
            b'1' => Kind::HardLink(link.unwrap_or_default()),
            b'2' => Kind::Symlink(link.unwrap_or_default()),
            b'3' | b'4' => return Ok(Found::Other { path, what: "a device" }),
            b'5' | b'D' => Kind::Folder,
            b'6' => Kind::Fifo,
            b'M' => return Err(unsupported("a tar in several volumes")),
            _ => return Ok(Found::Other { path, what: "an unknown kind of tar member" }),
        };
        let modified = match extensions.modified.or(self.default_modified) {
            Some(time) => time,
            // A time before 1970 is stored in two's complement.
            None => Timespec { tv_sec: number(&old.mtime, header.mtime())? as i64, tv_nsec: 0 },
        };
        let mode = number(&old.mode, header.mode())? & 0o7777;
        let xattrs = extensions.xattrs.into_iter().collect();
        let attributes = Attributes { mode, modified, xattrs, owner: None };
        Ok(Found::Member(Member { path, kind, attributes }))
    }

    fn layout(&mut self, header: &Header, extensions: &Extensions) -> Result<Layout> {
        if header.entry_type().is_gnu_sparse() {
            let gnu = header.as_gnu().ok_or_else(|| unsupported("this kind of sparse file"))?;
            let map = sparse::read_old_map(gnu, self.stream.get_mut())?;
            let size = number(&gnu.realsize, gnu.real_size())?;
            return sparse::layout(&map, size, self.stream.limit());
        }
        match (extensions.sparse_major.unwrap_or(0), extensions.sparse_size) {
            (0, None) if extensions.sparse_map.is_empty() => Ok(Layout::dense(self.stream.limit())),
            (0, Some(size)) => sparse::layout(&extensions.sparse_map, size, self.stream.limit()),
            (1, Some(size)) => {
                let map = sparse::read_map(&mut self.stream)?;
                sparse::layout(&map, size, self.stream.limit())
            }
            (_, None) => Err(corrupt("a sparse file has no size")),
            (_, Some(_)) => Err(unsupported("this kind of sparse file")),
        }
    }
}

/// A numeric field of a header. Some writers leave a zero blank.
fn number<T: Default>(field: &[u8], parsed: io::Result<T>) -> Result<T> {
    parsed.or_else(|_| match field.iter().all(|byte| matches!(byte, 0 | b' ')) {
        true => Ok(T::default()),
        false => Err(corrupt("a tar header has a malformed number")),
    })
}

fn until_nul(mut text: Vec<u8>) -> Vec<u8> {
    text.truncate(text.iter().position(|byte| *byte == 0).unwrap_or(text.len()));
    text
}

fn unsupported(what: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("cannot unpack {what}"))
}
