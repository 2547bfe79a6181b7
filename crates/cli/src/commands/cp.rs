//! `sandbank cp`

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use sandbank_api::{
    Compression, Context, Error, ErrorCode, ExportSnapshot, ExportTar, FileKind, ImportTar,
    Overwrite, RawPath, ReadFile, Result, StatFile, TransferReport, WriteFile,
};
use sandbank_client::{Control, DownloadOptions, Files, Sandbox, UploadOptions};

use crate::arguments::{Format, Location, local_name, parse_seconds, raw};
use crate::holder::Holder;
use crate::output::write_whole;
use crate::progress::{tell_skipped, with_bar};
use crate::signals;
use crate::stdio::{STDOUT, Stdin};

#[derive(clap::Args)]
pub struct Arguments {
    /// A local path, ID:PATH, SNAPSHOT:PATH, or - for standard input
    source: OsString,
    /// A local path, ID:PATH, or - for standard output. It becomes the copy, except that a file
    /// goes inside a folder
    target: OsString,
    /// The local side is an archive: a tar or zip to unpack, or a tar to make
    #[arg(long, conflicts_with_all = ["overwrite", "append", "if_version", "mode", "checksum"])]
    tar: bool,
    /// Compress the tar that is made
    #[arg(long, value_name = "FORMAT", requires = "tar")]
    compress: Option<Format>,
    /// Leave out of a folder what this .gitignore line matches
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// What to do to a file that is already in the sandbox [default: in-place]
    #[arg(long, value_name = "HOW")]
    overwrite: Option<How>,
    /// Add to the end of the file in the sandbox
    #[arg(long)]
    append: bool,
    /// Fail unless the file in the sandbox has this version, from `ls --json`
    #[arg(long, value_name = "VERSION", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    if_version: Option<String>,
    /// The mode of the file in the sandbox, like 755 [default: the local file's]
    #[arg(long, value_name = "OCTAL", value_parser = parse_mode)]
    mode: Option<u32>,
    /// Fail unless the bytes sent have this digest: sha256:HEX or blake3:HEX
    #[arg(long, value_name = "DIGEST", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    checksum: Option<String>,
    /// Return only once the copy in the sandbox would outlive a power cut
    #[arg(long)]
    sync: bool,
    /// Whom to act as in the sandbox [default: the sandbox's user]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Give up after this long without progress, like 90s or 10m [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum How {
    /// Change the file itself, as a shell's > does
    #[value(alias = "in_place")]
    InPlace,
    /// Put a new file in its place, in one step
    Replace,
    /// Fail
    Never,
}

fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok();
    mode.filter(|mode| *mode <= 0o7777)
        .ok_or_else(|| Error::invalid("give an octal mode, like 644"))
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let find = |id: &str| Holder::find(&crate::client()?, id);
    let local = |location| if let Location::Local(path) = location { Some(path) } else { None };
    let paced = |control: &Control| {
        let mut control = control.clone();
        if let Some(seconds) = arguments.timeout {
            // A time too long to hold is as good as none.
            control.timeout = Duration::try_from_secs_f64(seconds).ok();
        }
        control
    };
    let report = match (Location::parse(&arguments.source), Location::parse(&arguments.target)) {
        (Location::Remote { .. }, Location::Remote { .. }) => Err(Error::invalid(
            "both paths are in sandboxes; use `sandbank cp ID:PATH - | sandbank cp - ID:PATH`, or start a local path with ./",
        )),
        (source, Location::Remote { id, path }) => match find(&id)? {
            Holder::Sandbox(sandbox) => with_bar(|control| {
                arguments.copy_in(&sandbox, local(source).as_deref(), path, &paced(control))
            }),
            Holder::Snapshot(_) => Err(Error::invalid(
                "a snapshot never changes; `sandbank create --snapshot` makes a sandbox of it",
            )),
        },
        (Location::Remote { id, path }, target) => with_bar(|control| {
            arguments.copy_out(&find(&id)?, path, local(target).as_deref(), &paced(control))
        }),
        _ => Err(Error::invalid("neither path is in a sandbox; write one as ID:PATH")),
    }?;
    tell_skipped(&report);
    Ok(0)
}

fn is_remote_folder(files: &Files, path: &RawPath, user: Option<String>) -> Result<bool> {
    let mut request = StatFile::new(path.clone());
    (request.user, request.follow_symlinks) = (user, true);
    match files.stat(&request, &signals::control()) {
        Err(Error { code: ErrorCode::NotFound | ErrorCode::NotADirectory, .. }) => Ok(false),
        result => Ok(result?.kind == FileKind::Directory),
    }
}

/// Where a file called `name` goes when it is copied to `target`: inside it, if that is a folder.
pub fn remote_file_path(
    sandbox: &Sandbox,
    target: &RawPath,
    name: &[u8],
    user: Option<String>,
) -> Result<RawPath> {
    let inside = target.as_bytes().ends_with(b"/") || is_remote_folder(sandbox, target, user)?;
    Ok(if inside { target.join(name) } else { target.clone() })
}

impl Arguments {
    /// With no `local` path, copies standard input.
    fn copy_in(
        &self,
        sandbox: &Sandbox,
        local: Option<&Path>,
        remote: RawPath,
        control: &Control,
    ) -> Result<TransferReport> {
        if self.compress.is_some() {
            return Err(Error::invalid(
                "--compress is for copying out; an archive's format is detected",
            ));
        }
        if self.tar {
            let mut request = ImportTar::new(remote);
            (request.user, request.exclude) = (self.user.clone(), self.exclude.clone());
            request.sync = self.sync;
            return match local {
                Some(path) if path.is_dir() => {
                    Err(Error::invalid("--tar unpacks an archive; copy a folder without it"))
                }
                Some(path) => sandbox.import_tar(
                    &request,
                    &mut File::open(path).during(raw(path.as_os_str()))?,
                    control,
                ),
                None => sandbox.import_tar(&request, &mut Stdin, control),
            };
        }
        let overwrite = match self.overwrite {
            None | Some(How::InPlace) => Overwrite::InPlace,
            Some(How::Replace) => Overwrite::Replace,
            Some(How::Never) => Overwrite::Never,
        };
        let Some(local) = local else {
            self.refuse_exclude()?;
            let mut request = WriteFile::new(remote);
            (request.user, request.mode) = (self.user.clone(), self.mode);
            (request.overwrite, request.append, request.sync) = (overwrite, self.append, self.sync);
            (request.if_version, request.checksum) =
                (self.if_version.clone(), self.checksum.clone());
            return sandbox
                .write_from(&request, &mut Stdin, control)
                .map(|_| TransferReport::default());
        };
        let mut options = UploadOptions::default();
        (options.access.user, options.exclude) = (self.user.clone(), self.exclude.clone());
        (options.overwrite, options.append, options.mode) = (overwrite, self.append, self.mode);
        (options.if_version, options.checksum) = (self.if_version.clone(), self.checksum.clone());
        options.sync = self.sync;
        let remote = match local.is_dir() {
            true => remote,
            false => remote_file_path(sandbox, &remote, local_name(local), self.user.clone())?,
        };
        sandbox.upload(local, &remote, &options, control)
    }

    /// With no `local` path, copies to standard output.
    fn copy_out(
        &self,
        holder: &Holder,
        remote: RawPath,
        local: Option<&Path>,
        control: &Control,
    ) -> Result<TransferReport> {
        let for_writes = [
            ("overwrite", self.overwrite.is_some()),
            ("append", self.append),
            ("mode", self.mode.is_some()),
            ("checksum", self.checksum.is_some()),
            ("sync", self.sync),
        ];
        if let Some((name, _)) = for_writes.iter().find(|(_, given)| *given) {
            return Err(Error::invalid(format!(
                "--{name} is for copying into a sandbox; leave it out"
            )));
        }
        if self.tar {
            return self.export(holder, remote, local, control);
        }
        let Some(local) = local else {
            self.refuse_exclude()?;
            let mut request = ReadFile::new(remote);
            (request.user, request.if_version) = (self.user.clone(), self.if_version.clone());
            return holder
                .files()
                .read_into(&request, &mut { STDOUT }, control)
                .map(|_| TransferReport::default());
        };
        let mut local = local.to_owned();
        if (local.is_dir() || local.as_os_str().as_bytes().ends_with(b"/"))
            && !is_remote_folder(holder.files(), &remote, self.user.clone())?
        {
            local.push(OsStr::from_bytes(remote.names().next_back().unwrap_or_default()));
        }
        let mut options = DownloadOptions::default();
        (options.access.user, options.exclude) = (self.user.clone(), self.exclude.clone());
        options.if_version = self.if_version.clone();
        holder.files().download(&remote, &local, &options, control)
    }

    fn export(
        &self,
        holder: &Holder,
        remote: RawPath,
        local: Option<&Path>,
        control: &Control,
    ) -> Result<TransferReport> {
        let compression = self.compress.map_or(Compression::None, Into::into);
        let export = |into: &mut dyn Write| match holder {
            Holder::Sandbox(sandbox) => {
                let mut request = ExportTar::new(remote);
                (request.user, request.exclude) = (self.user.clone(), self.exclude.clone());
                request.compression = compression;
                sandbox.export_tar(&request, into, control)
            }
            Holder::Snapshot(_) if self.user.is_some() || !self.exclude.is_empty() => {
                Err(Error::invalid("--tar takes no --user or --exclude for a snapshot"))
            }
            Holder::Snapshot(snapshot) => {
                let mut request = ExportSnapshot::default();
                (request.path, request.compression) = (Some(remote), compression);
                snapshot.export(&request, into, control)
            }
        };
        match local {
            Some(local) => write_whole(local, export),
            None => export(&mut { STDOUT }),
        }
    }

    fn refuse_exclude(&self) -> Result<()> {
        match self.exclude.is_empty() {
            true => Ok(()),
            false => Err(Error::invalid("--exclude is for folders; add --tar to stream one")),
        }
    }
}
