//! Opens a file for reading.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;

use rustix::fs::{OFlags, Stat, fstat};
use sandbank_api::{Context, Error, ReadFile, Result};

use super::lock::InodeLock;
use super::scope::{Scope, scoped};
use super::walk::{Follow, is_generated};
use crate::protocol::{Delivery, INLINE_BYTES, Opened, modified_ns, version_of};
use crate::serve::Answer;
use crate::stream::Stream;

pub fn read(request: &ReadFile) -> Result<Answer> {
    scoped("read", request, |scope| {
        let (mut file, opened) = open(scope, request)?;
        // A commit under way ends first, so the version belongs to whole content.
        let _turn = InodeLock::on([&opened]);
        let stat = fstat(&file).typed()?;
        let (size, version) = (stat.st_size as u64, version_of(&stat));
        if request.if_version.as_ref().is_some_and(|wanted| *wanted != version) {
            return Err(Error::version_conflict(Some(version)));
        }
        let length = size.saturating_sub(request.offset).min(request.length.unwrap_or(u64::MAX));
        let (mut payload, mut descriptors) = (Vec::new(), Vec::new());
        let delivery = if is_generated(file.as_fd()) {
            Delivery::Generated
        } else if length > INLINE_BYTES as u64 {
            descriptors.push(file.into());
            Delivery::Descriptor
        } else {
            payload.reserve_exact(length as usize);
            file.seek(SeekFrom::Start(request.offset.min(size)))?;
            (&file).take(length).read_to_end(&mut payload)?;
            if request.stable {
                require_unchanged(&file, &version)?;
            }
            Delivery::Inline
        };
        let (mode, modified_ns) = (stat.st_mode & 0o7777, modified_ns(&stat));
        let opened = Opened { delivery, size, mode, modified_ns, version };
        Ok(Answer { payload, descriptors, ..Answer::of(opened)? })
    })
}

/// Reads a generated file here, because its content depends on the reader's namespaces.
pub fn pump(request: &ReadFile, stream: Stream) -> Result<()> {
    scoped("read", request, |scope| {
        let (mut file, _) = open(scope, request)?;
        if request.offset > 0 {
            file.seek(SeekFrom::Start(request.offset))?;
        }
        io::copy(&mut file.take(request.length.unwrap_or(u64::MAX)), &mut &stream)?;
        Ok(())
    })
}

fn open(scope: &Scope, request: &ReadFile) -> Result<(File, Stat)> {
    let place = scope.to_read(&request.path, Follow::Yes)?;
    let found = place.existing()?;
    found.require_file()?;
    Ok((found.open(OFlags::RDONLY)?.into(), found.stat))
}

fn require_unchanged(file: &File, version: &str) -> Result<()> {
    let now = version_of(&fstat(file).typed()?);
    if now == version { Ok(()) } else { Err(Error::version_conflict(Some(now))) }
}
