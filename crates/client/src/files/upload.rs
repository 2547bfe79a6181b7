//! Copying a local file or folder into a sandbox.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use sandbank_api::limits::{MAX_SKIPPED_LISTED, RESUMABLE_ABOVE_BYTES};
use sandbank_api::{
    Access, Context, Error, ErrorCode, FileRequest, ImportTar, Overwrite, RawPath, Result,
    TransferReport, WriteFile,
};
use sandbank_archive::{PackOptions, Screen, pack};

use super::local::{Polled, at_local};
use crate::call::Call;
use crate::http::Span;
use crate::{Control, Sandbox};

/// The options of [`Sandbox::upload`]. Those from `overwrite` on are as in [`WriteFile`], and are
/// refused for a folder.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UploadOptions {
    pub access: Access,
    /// What to leave out of a folder, as the lines of a `.gitignore` at its top.
    pub exclude: Vec<String>,
    /// Return only once the copy would outlive a power cut.
    pub sync: bool,
    /// May leave out or rewrite each file of a folder. Without one, the copy is exact.
    pub screen: Option<Arc<dyn Screen>>,
    pub overwrite: Overwrite,
    pub append: bool,
    pub if_version: Option<String>,
    /// The default is the local file's.
    pub mode: Option<u32>,
    pub checksum: Option<String>,
}

impl Sandbox {
    /// Makes `remote` a copy of the local file or folder, with its modes and times. A folder merges
    /// into one that exists. A pipe or a device is read to its end.
    pub fn upload(
        &self,
        local: &Path,
        remote: &RawPath,
        options: &UploadOptions,
        control: &Control,
    ) -> Result<TransferReport> {
        let call = Call::new(control);
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = at_local(OpenOptions::new().read(true).custom_flags(flags).open(local), local)?;
        let metadata = at_local(file.metadata(), local)?;
        if metadata.is_dir() {
            return self.upload_folder(&call, &file, remote, options);
        }
        let mut request = WriteFile::new(remote.clone());
        request.set_access(options.access.clone());
        (request.overwrite, request.append) = (options.overwrite, options.append);
        (request.if_version, request.checksum) =
            (options.if_version.clone(), options.checksum.clone());
        (request.mode, request.sync) = (options.mode, options.sync);
        if metadata.is_file() && !options.append {
            request.new_file_mode = Some(metadata.mode() & 0o777);
            let seconds_ns = metadata.mtime().saturating_mul(1_000_000_000);
            request.modified_ns = Some(seconds_ns.saturating_add(metadata.mtime_nsec()));
        }
        let bytes = if !metadata.is_file() {
            self.upload_stream(&call, &request, Polled { call: &call, file })?
        } else if metadata.len() > RESUMABLE_ABOVE_BYTES {
            let staged = self.stage(
                &call,
                &request,
                Span::File { file: &file, offset: 0, length: metadata.len() },
            )?;
            check_unchanged(&file, &metadata, local)?;
            staged.commit_in(&call)?;
            metadata.len()
        } else {
            // Read to its end, because the size of a generated file (`/proc`) says nothing.
            let mut data = Vec::with_capacity(metadata.len() as usize);
            at_local((&file).take(RESUMABLE_ABOVE_BYTES + 1).read_to_end(&mut data), local)?;
            check_unchanged(&file, &metadata, local)?;
            match data.len() as u64 {
                length @ ..=RESUMABLE_ABOVE_BYTES => {
                    self.write_in(&call, &request, &data).map(|_| length)?
                }
                _ => self.upload_stream(&call, &request, data.chain(file))?,
            }
        };
        Ok(TransferReport { entries: 1, bytes, ..TransferReport::default() })
    }

    fn upload_stream(&self, call: &Call, request: &WriteFile, source: impl Read) -> Result<u64> {
        let mut counted = source.take(u64::MAX);
        self.write_from_in(call, request, &mut counted)?;
        Ok(u64::MAX - counted.limit())
    }

    fn upload_folder(
        &self,
        call: &Call,
        folder: &File,
        remote: &RawPath,
        options: &UploadOptions,
    ) -> Result<TransferReport> {
        refuse_for_folder(&[
            ("overwrite", options.overwrite != Overwrite::default()),
            ("append", options.append),
            ("if_version", options.if_version.is_some()),
            ("mode", options.mode.is_some()),
            ("checksum", options.checksum.is_some()),
        ])?;
        let mut request = ImportTar::new(remote.clone());
        request.set_access(options.access.clone());
        request.sync = options.sync;
        let (exclude, screen) = (options.exclude.clone(), options.screen.clone());
        let packing = PackOptions { exclude, screen, ..PackOptions::default() };
        let mut packed = TransferReport::default();
        let unpacked = self.import(call, &request, true, &mut |body| {
            let mut body = BufWriter::with_capacity(64 * 1024, body);
            let report = pack(folder.as_fd(), &packing, &mut body, &|| call.check().is_err());
            call.check()?;
            packed = report.map_err(|error| error.during("packing the local folder"))?;
            body.flush().typed()
        })?;
        Ok(combined(packed, unpacked))
    }
}

/// Takes the options that only a single file has, each with whether it was given.
pub(super) fn refuse_for_folder(options: &[(&str, bool)]) -> Result<()> {
    match options.iter().find(|(_, given)| *given) {
        Some((name, _)) => {
            Err(Error::invalid(format!("{name} applies to a single file, not to a folder")))
        }
        None => Ok(()),
    }
}

/// What arrived, with all that either side left out.
pub(crate) fn combined(packed: TransferReport, mut unpacked: TransferReport) -> TransferReport {
    unpacked.skipped_count += packed.skipped_count;
    unpacked.skipped.splice(..0, packed.skipped);
    unpacked.skipped.truncate(MAX_SKIPPED_LISTED);
    unpacked
}

fn check_unchanged(file: &File, before: &Metadata, path: &Path) -> Result<()> {
    let stamp =
        |of: &Metadata| (of.len(), of.mtime(), of.mtime_nsec(), of.ctime(), of.ctime_nsec());
    if stamp(&at_local(file.metadata(), path)?) == stamp(before) {
        return Ok(());
    }
    let message = format!(
        "the local file {} changed during the upload; send it when it is complete",
        RawPath::from(path)
    );
    Err(Error::new(ErrorCode::VersionConflict, message))
}
