//! What a file has besides its bytes: extended attributes and holes.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::fs::{SeekFrom, fgetxattr, flistxattr, flistxattr_query, seek};
use rustix::io::Errno;

/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`: a buffer of this size is never too small.
const MAX_XATTR_BYTES: usize = 64 * 1024;

#[cfg(target_os = "linux")]
const NO_SUCH_XATTR: Errno = Errno::NODATA;
#[cfg(not(target_os = "linux"))]
const NO_SUCH_XATTR: Errno = Errno::NOATTR;

/// The extended attributes of an open file, sorted by name. Empty where they are unsupported.
pub fn read_xattrs(file: BorrowedFd) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    match flistxattr_query(file) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(Vec::new()),
        other => other?,
    };
    let mut buffer = vec![0u8; MAX_XATTR_BYTES];
    let length = flistxattr(file, &mut buffer[..])?;
    let list = buffer[..length].to_vec();
    let mut xattrs = Vec::new();
    for name in list.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        match fgetxattr(file, name, &mut buffer[..]) {
            Ok(length) => xattrs.push((name.to_vec(), buffer[..length].to_vec())),
            Err(NO_SUCH_XATTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    xattrs.sort_unstable();
    Ok(xattrs)
}

/// The parts of the first `size` bytes that are not holes, in order. Keeps the file's position.
pub fn data_ranges(file: BorrowedFd, size: u64) -> io::Result<Vec<Range<u64>>> {
    let position = rustix::fs::tell(file)?;
    let ranges = seek_ranges(file, size);
    seek(file, SeekFrom::Start(position))?;
    ranges
}

fn seek_ranges(file: BorrowedFd, size: u64) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut offset = 0;
    while offset < size {
        let found = seek(file, SeekFrom::Data(offset))
            .and_then(|start| Ok(start..seek(file, SeekFrom::Hole(start))?.min(size)));
        let range = match found {
            Ok(range) if range.start >= size => break,
            Ok(range) if range.start >= offset && !range.is_empty() => range,
            Err(Errno::NXIO) => break,
            // Where the filesystem cannot tell, calling the rest data is always right.
            Ok(_) | Err(Errno::INVAL | Errno::NOTSUP) => offset..size,
            Err(error) => return Err(error.into()),
        };
        offset = range.end;
        ranges.push(range);
    }
    Ok(ranges)
}
