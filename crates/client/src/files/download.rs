//! Copying a file or a folder out of a sandbox or a snapshot. The copy appears whole, or not at
//! all.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use sandbank_api::{
    Access, Error, ErrorCode, ExportTar, FileRequest, RawPath, ReadFile, Result, TransferReport,
};
use sandbank_archive::{Target, UnpackOptions, unpack};

use super::Owner;
use super::local::{Polled, StagedFile, at_local, existing_part, follow_links};
use super::reader::restarting;
use super::upload::{combined, refuse_for_folder};
use crate::call::Call;
use crate::{Control, FileReader, Files};

/// The options of [`Files::download`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DownloadOptions {
    pub access: Access,
    /// What to leave out of a folder, as the lines of a `.gitignore` at its top.
    pub exclude: Vec<String>,
    /// Fail with `VersionConflict` unless the file has this version. Refused for a folder.
    pub if_version: Option<String>,
}

impl Files {
    /// Makes `local` a copy of the file or folder, with its modes and times. A folder merges into
    /// one that exists. A file never mixes two versions: if it keeps changing, the call fails with
    /// `VersionConflict`.
    pub fn download(
        &self,
        remote: &RawPath,
        local: &Path,
        options: &DownloadOptions,
        control: &Control,
    ) -> Result<TransferReport> {
        let call = Call::new(control);
        let mut request = ReadFile::new(remote.clone());
        request.set_access(options.access.clone());
        (request.stable, request.if_version) = (true, options.if_version.clone());
        let mut opened = match self.open_reader_in(&call, &request) {
            Err(Error { code: ErrorCode::IsADirectory, .. }) => {
                return self.download_folder(&call, remote, local, options);
            }
            result => Some(result?),
        };
        let mut open = || opened.take().map_or_else(|| self.open_reader_in(&call, &request), Ok);
        let kind = fs::metadata(local).map(|metadata| metadata.file_type()).ok();
        let bytes = if kind.is_some_and(|kind| kind.is_dir())
            || local.as_os_str().as_encoded_bytes().ends_with(b"/")
        {
            let message = format!(
                "the local path {} is a folder; name the file to make in it",
                RawPath::from(local)
            );
            return Err(Error::new(ErrorCode::IsADirectory, message));
        } else if kind.is_some_and(|kind| !kind.is_file()) {
            open()?.copy_rest(&call, &mut Polled::open_for_writing(&call, local)?)?
        } else {
            restarting(&request, || save(&call, open()?, local))?
        };
        Ok(TransferReport { entries: 1, bytes, ..TransferReport::default() })
    }

    fn download_folder(
        &self,
        call: &Call,
        remote: &RawPath,
        local: &Path,
        options: &DownloadOptions,
    ) -> Result<TransferReport> {
        refuse_for_folder(&[("if_version", options.if_version.is_some())])?;
        let mut request = ExportTar::new(remote.clone());
        request.set_access(options.access.clone());
        let mut unpacking = UnpackOptions::default();
        // A snapshot's export takes no rules.
        match self.owner {
            Owner::Sandbox | Owner::Volume => request.exclude = options.exclude.clone(),
            Owner::Snapshot => unpacking.exclude = options.exclude.clone(),
        }
        let path = at_local(follow_links(local), local)?;
        let existing = existing_part(&path);
        let folder = at_local(
            File::options().read(true).custom_flags(libc::O_DIRECTORY).open(existing),
            local,
        )?;
        let missing = path.iter().skip(existing.iter().count());
        let missing: Vec<_> = missing.map(|name| name.as_encoded_bytes().to_vec()).collect();
        let mut unpacked = TransferReport::default();
        let packed = self.client.export(call, self.tar_route(&request)?, true, &mut |tar| {
            let target = Target { folder: folder.as_fd(), missing: missing.clone() };
            match unpack(tar, target, &unpacking, &|| call.check().is_err()) {
                Ok(report) => unpacked = report,
                Err(error) if error.partial => return Err(error),
                Err(error) => return call.check().and(at_local(Err(error.into()), local)),
            }
            Ok(())
        })?;
        Ok(combined(packed, unpacked))
    }
}

fn save(call: &Call, mut reader: FileReader, local: &Path) -> Result<u64> {
    let staged = at_local(StagedFile::new(local), local)?;
    let bytes = reader.copy_rest(call, &mut Named { file: &staged.file, path: local })?;
    call.check_now()?;
    let mode = Permissions::from_mode(reader.mode.unwrap_or(0o644) & 0o777);
    at_local(staged.file.set_permissions(mode), local)?;
    if let Some(nanoseconds) = reader.modified_ns {
        let distance = Duration::from_nanos(nanoseconds.unsigned_abs());
        let time = if nanoseconds < 0 { UNIX_EPOCH - distance } else { UNIX_EPOCH + distance };
        at_local(staged.file.set_modified(time), local)?;
    }
    at_local(staged.publish(), local)?;
    Ok(bytes)
}

/// A file whose errors say that it is the local one.
struct Named<'a> {
    file: &'a File,
    path: &'a Path,
}

impl Write for Named<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        at_local(self.file.write_all(bytes), self.path)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
