//! Reads a zip. Its modes and links are listed at its end, so it is first copied to a file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{FileType, Timespec};
use sandbank_api::{Context, Error, ErrorCode, Result};
use zip::read::{ArchiveOffset, Config, ZipFile, ZipFileEntry};
use zip::result::ZipError;
use zip::unstable::read::ZipIterable;
use zip::{DateTime, ExtraField, System, ZipReadOptions};

use super::input::{Paced, decoding_error};
use crate::limits::MAX_MEMBER_PATH_BYTES;
use crate::member::{Attributes, Found, Kind, Layout, Member, corrupt, shown, too_large};
use crate::pace::Pace;

pub fn spool(stream: &mut dyn BufRead, mut file: File, max_bytes: u64) -> Result<File> {
    let mut total = 0;
    loop {
        let piece = stream.fill_buf()?;
        let length = piece.len();
        if length == 0 {
            return Ok(file);
        }
        total += length as u64;
        if total > max_bytes {
            return Err(too_large("the zip itself has too many bytes", max_bytes));
        }
        file.write_all(piece).during("cannot store the zip")?;
        stream.consume(length);
    }
}

/// Hands each member and its content to `add`.
pub fn read(
    spool: &File,
    pace: &Pace,
    mut add: impl FnMut(Found, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let open = || BufReader::new(SharedFile { file: spool, position: 0 });
    // Searching for the start could find a zip that is stored inside a truncated one.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut listing = ZipIterable::try_new(open(), config).map_err(zip_error)?;
    let mut bodies = open();
    for entry in listing.files().map_err(zip_error)? {
        let entry = entry.map_err(zip_error)?;
        let path = path_of(&entry)?;
        let (kind, mode) = kind_and_mode(&entry, &path);
        let size = entry.size();
        let during = |error: Error| error.during(format_args!("cannot unpack {}", shown(&path)));
        let body = entry.with_reader(&mut bodies, ZipReadOptions::new());
        let body = body.map_err(zip_error).map_err(during)?;
        let attributes =
            Attributes { mode, modified: modified(&body), xattrs: Vec::new(), owner: None };
        let mut content = Paced { stream: body, pace, typed: decoding_error };
        let kind = match kind {
            FileType::RegularFile => Kind::File(Layout::dense(size)),
            FileType::Directory => Kind::Folder,
            FileType::Symlink => {
                let mut target = Vec::new();
                content.by_ref().take(MAX_MEMBER_PATH_BYTES as u64 + 1).read_to_end(&mut target)?;
                Kind::Symlink(target)
            }
            _ => {
                add(Found::Other { path, what: "a device or a socket" }, &mut content)?;
                continue;
            }
        };
        let is_file = matches!(kind, Kind::File(_));
        let mut stated = content.by_ref().take(size);
        add(Found::Member(Member { path, kind, attributes }), &mut stated)?;
        // The checksum is compared when a read meets the end. An excluded file is not read at all.
        if is_file && stated.limit() == 0 && content.read(&mut [0])? != 0 {
            return Err(corrupt("a file in the zip is longer than its stated size"));
        }
    }
    Ok(())
}

fn path_of(entry: &ZipFileEntry) -> Result<Vec<u8>> {
    if entry.system() == System::Unix {
        return Ok(entry.name_raw().to_vec());
    }
    // Windows tools write backslashes, and old ones write code page 437.
    let name = match str::from_utf8(entry.name_raw()) {
        Ok(name) => name.into(),
        Err(_) => entry.name().map_err(zip_error)?,
    };
    Ok(name.replace('\\', "/").into_bytes())
}

fn kind_and_mode(entry: &ZipFileEntry, path: &[u8]) -> (FileType, u32) {
    let unix = if entry.system() == System::Dos { 0 } else { entry.external_attributes() >> 16 };
    let kind = match FileType::from_raw_mode(unix as _) {
        _ if path.ends_with(b"/") => FileType::Directory,
        // What `zip` read from a pipe is marked as one, and has content.
        FileType::Unknown | FileType::Fifo => FileType::RegularFile,
        kind => kind,
    };
    let usual = if kind == FileType::Directory { 0o755 } else { 0o644 };
    (kind, if unix == 0 { usual } else { unix & 0o7777 })
}

fn modified(body: &ZipFile<impl Read>) -> Timespec {
    const NTFS_TICKS_PER_SECOND: u64 = 10_000_000;
    const SECONDS_FROM_1601_TO_1970: i64 = 11_644_473_600;
    let whole = |tv_sec| Timespec { tv_sec, tv_nsec: 0 };
    let basic = body.last_modified().unwrap_or_default();
    // The field is signed, but writers use its top bit for times after 2038 too.
    let widened =
        |time: u32| if basic.year() < 2038 { i64::from(time as i32) } else { i64::from(time) };
    let exact = body.extra_data_fields().find_map(|field| match field {
        ExtraField::ExtendedTimestamp(times) => times.mod_time().map(|time| whole(widened(time))),
        ExtraField::Ntfs(times) => Some(Timespec {
            tv_sec: (times.mtime() / NTFS_TICKS_PER_SECOND) as i64 - SECONDS_FROM_1601_TO_1970,
            tv_nsec: (times.mtime() % NTFS_TICKS_PER_SECOND * 100) as _,
        }),
        _ => None,
    });
    exact.unwrap_or_else(|| whole(seconds_since_1970(basic)))
}

/// A zip's basic time names no zone; it is read as UTC.
fn seconds_since_1970(time: DateTime) -> i64 {
    let is_leap = |year: i64| year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    let year = i64::from(time.year());
    let months = [31, 28 + i64::from(is_leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    let days = (1970..year).map(|year| 365 + i64::from(is_leap(year))).sum::<i64>()
        + months.iter().take(time.month().saturating_sub(1).into()).sum::<i64>()
        + i64::from(time.day().saturating_sub(1));
    let minutes = (days * 24 + i64::from(time.hour())) * 60 + i64::from(time.minute());
    minutes * 60 + i64::from(time.second())
}

fn zip_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => decoding_error(error),
        ZipError::UnsupportedArchive(_)
        | ZipError::InvalidPassword
        | ZipError::CompressionMethodNotSupported(_) => {
            Error::new(ErrorCode::Unsupported, error.to_string())
        }
        _ => corrupt(error),
    }
}

/// A reader with a position of its own, so that the listing and the content can share one file.
struct SharedFile<'a> {
    file: &'a File,
    position: u64,
}

impl Read for SharedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.position)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for SharedFile<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => self.file.metadata()?.len().checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
