//! Folders in and out as archives. Running this here keeps the parsers inside the sandbox.

use std::os::fd::AsFd;

use rustix::fs::OFlags;
use sandbank_api::{Error, ErrorCode, ExportTar, ImportTar, Result, TransferReport};
use sandbank_archive::{PackOptions, Target, UnpackOptions, pack, unpack};

use super::scope::scoped;
use super::walk::{Follow, is_generated};
use crate::stream::Stream;

pub fn export(request: &ExportTar, stream: Stream) -> Result<TransferReport> {
    scoped("export", request, |scope| {
        let place = scope.to_read(&request.path, Follow::Yes)?;
        let folder = place.existing_folder()?.open(OFlags::RDONLY | OFlags::DIRECTORY)?;
        if is_generated(folder.as_fd()) {
            return Err(Error::new(ErrorCode::Unsupported, "the kernel generates its files"));
        }
        let (exclude, compression) = (request.exclude.clone(), request.compression);
        let options = PackOptions { exclude, compression };
        pack(folder.as_fd(), &options, &mut &stream, &|| stream.is_cancelled())
    })
}

pub fn import(request: &ImportTar, stream: Stream) -> Result<TransferReport> {
    scoped("import into", request, |scope| {
        let place = scope.to_change_tree(&request.path, Follow::Yes)?;
        let target = if place.found.is_some() {
            Target { folder: place.existing_folder()?.handle.as_fd(), missing: Vec::new() }
        } else {
            let missing = place.missing.iter().chain([&place.name]).cloned().collect();
            Target { folder: place.folder.as_fd(), missing }
        };
        let options = UnpackOptions {
            exclude: request.exclude.clone(),
            max_members: request.max_members,
            max_bytes: request.max_bytes,
        };
        unpack(&mut stream.pieces(), target, &options, &|| stream.is_cancelled())
    })
}
