//! Opens a file for reading.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;

use rustix::fs::{OFlags, fstat};
use sandbank_api::{Context, Error, ReadFile, Result};

use super::lock::InodeLock;
use super::scope::{Scope, scoped};
use super::walk::{Follow, is_generated, is_on_fuse};
use crate::protocol::{Delivery, INLINE_BYTES, Opened, modified_ns, version_of};
use crate::serve::Answer;
use crate::stream::Stream;

const PUMP_BYTES: u64 = 1024 * 1024;

pub fn read(request: &ReadFile) -> Result<Answer> {
    scoped("read", request, |scope| {
        let (file, opened, _turn) = open(scope, request)?;
        let (mut payload, mut descriptors) = (Vec::new(), Vec::new());
        match opened.delivery {
            Delivery::Inline => {
                read_piece(&file, request, &opened, opened.length_of(request), &mut payload)?;
            }
            Delivery::Descriptor => descriptors.push(file.into()),
            Delivery::Generated | Delivery::Pumped => {}
        }
        Ok(Answer { payload, descriptors, ..Answer::of(opened)? })
    })
}

/// Reads here what the server must not. It opens the file anew, and so describes it anew.
pub fn pump(request: &ReadFile, stream: Stream) -> Result<()> {
    scoped("read", request, |scope| {
        let (file, opened, turn) = open(scope, request)?;
        drop(turn);
        let mut piece = serde_json::to_vec(&opened).map_err(io::Error::from)?;
        piece.push(b'\n');
        (&stream).write_all(&piece)?;
        if opened.delivery == Delivery::Generated {
            io::copy(&mut file.take(request.length.unwrap_or(u64::MAX)), &mut &stream)?;
            return Ok(());
        }
        let mut left = opened.length_of(request);
        while left > 0 {
            let length = left.min(PUMP_BYTES);
            read_piece(&file, request, &opened, length, &mut piece)?;
            if (piece.len() as u64) < length {
                return Err(Error::version_conflict(Some(version_of(&fstat(&file).typed()?))));
            }
            (&stream).write_all(&piece)?;
            left -= length;
        }
        Ok(())
    })
}

/// The file, at the request's offset. No commit changes it while the lock is held.
fn open(scope: &Scope, request: &ReadFile) -> Result<(File, Opened, InodeLock)> {
    let place = scope.to_read(&request.path, Follow::Yes)?;
    let found = place.existing()?;
    found.require_file()?;
    let mut file = File::from(found.open(OFlags::RDONLY)?);
    // A commit under way ends first, so the version belongs to whole content.
    let turn = InodeLock::on([&found.stat]);
    let stat = fstat(&file).typed()?;
    let (size, version) = (stat.st_size as u64, version_of(&stat));
    if request.if_version.as_ref().is_some_and(|wanted| *wanted != version) {
        return Err(Error::version_conflict(Some(version)));
    }
    let (mode, modified_ns) = (stat.st_mode & 0o7777, modified_ns(&stat));
    let mut opened = Opened { delivery: Delivery::Inline, size, mode, modified_ns, version };
    let mut offset = request.offset.min(size);
    if is_generated(file.as_fd()) {
        (opened.delivery, offset) = (Delivery::Generated, request.offset);
    } else if opened.length_of(request) > INLINE_BYTES as u64 {
        let is_on_fuse = is_on_fuse(file.as_fd());
        opened.delivery = if is_on_fuse { Delivery::Pumped } else { Delivery::Descriptor };
    }
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    Ok((file, opened, turn))
}

fn read_piece(
    file: &File,
    request: &ReadFile,
    opened: &Opened,
    length: u64,
    piece: &mut Vec<u8>,
) -> Result<()> {
    piece.clear();
    piece.reserve_exact(length as usize);
    file.take(length).read_to_end(piece)?;
    let now = request.stable.then(|| fstat(file)).transpose().typed()?;
    match now.as_ref().map(version_of) {
        Some(now) if now != opened.version => Err(Error::version_conflict(Some(now))),
        _ => Ok(()),
    }
}
