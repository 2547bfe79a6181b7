//! `--copy`, for each command that has it.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbank_api::{Context, CreateSandbox, ErrorCode, RawPath, Result, StatFile};
use sandbank_client::{Client, Control, Sandbox, UploadOptions};
use sandbank_manifest::{CredentialScreen, Manifest, chown_to_user, give_to_user};

use super::{Folder, Sent};
use crate::arguments::{local_name, raw, split_at_last_colon};
use crate::commands::cp::remote_file_path;
use crate::progress::{tell_skipped, tell_withheld, with_bar_in};
use crate::pull::pull_if_missing;
use crate::signals;

/// Every sandbox has something mounted on these.
const SYSTEM_MOUNTS: [&str; 3] = ["/dev", "/proc", "/sys"];

#[derive(clap::Args)]
pub struct CopyArguments {
    /// Copy a file, or a folder's contents, to REMOTE [default: the image's WORKDIR, or /workspace].
    /// Of a folder, only what changed since it was last sent travels
    #[arg(long, value_name = "LOCAL[:REMOTE]")]
    copy: Vec<OsString>,
    /// Leave out of the copies what this .gitignore line matches
    #[arg(long, value_name = "PATTERN", requires = "copy")]
    exclude: Vec<String>,
    /// Copy the credentials that this .gitignore line matches, such as .env, which are else left out
    #[arg(long, value_name = "PATTERN", requires = "copy")]
    include: Vec<String>,
}

pub struct Copies(pub Vec<Copy>);

pub struct Copy {
    /// Its `local` may be a file.
    pub source: Folder,
    pub is_folder: bool,
    /// The sandbox starts with it. Otherwise it is uploaded whole, afterwards.
    is_in_start: bool,
}

impl CopyArguments {
    /// Without `may_store`, nothing goes through the server's store.
    pub fn read(
        self,
        request: &CreateSandbox,
        manifest: &Manifest,
        may_store: bool,
    ) -> Result<Copies> {
        let mounts = request.mounts.iter().map(|mount| &mount.path);
        let mounts = mounts.chain(request.grants.iter().map(|grant| &grant.path));
        let mounts = mounts.chain(request.volumes.iter().map(|volume| &volume.path));
        let mut given = Vec::new();
        for text in &self.copy {
            // A local name may hold a colon itself.
            let halves = split_at_last_colon(text.as_bytes()).filter(|_| !Path::new(text).exists());
            let (local, remote) = halves.unwrap_or((text.as_bytes(), b""));
            let local = PathBuf::from(OsStr::from_bytes(local));
            let step = format!("--copy {}", raw(local.as_os_str()));
            let is_folder = fs::metadata(&local).during(step)?.is_dir();
            given.push((local, RawPath::from(remote), is_folder));
        }
        if given.is_empty() {
            return Ok(Copies(Vec::new()));
        }
        let cwd = folder_of(request)?;
        let place = |path: &RawPath| path.clone().starting_at(Some(&cwd));
        let mut later: Vec<_> =
            mounts.chain(manifest.paths()).map(|it| place(it).absolute()).collect();
        later.extend(SYSTEM_MOUNTS.map(RawPath::from));
        let mut copies = Vec::new();
        for (local, remote, is_folder) in given {
            let remote = if remote.is_empty() { cwd.clone() } else { place(&remote) };
            let (exclude, include) = (self.exclude.clone(), self.include.clone());
            let source = Folder { local, remote, exclude, include };
            let is_in_start = may_store && is_folder && !later.iter().any(|it| source.meets(it));
            if !is_in_start {
                let (remote, name) = (source.remote.absolute(), local_name(&source.local));
                let is_inside = source.remote.as_bytes().ends_with(b"/") || remote == cwd;
                later.push(if !is_folder && is_inside { remote.join(name) } else { remote });
            }
            copies.push(Copy { source, is_folder, is_in_start });
        }
        Ok(Copies(copies))
    }

    /// For one folder that goes to the sandbox's own.
    pub fn of_folder(local: Option<PathBuf>, include: Vec<String>) -> Self {
        Self { copy: local.into_iter().map(Into::into).collect(), exclude: Vec::new(), include }
    }
}

/// Where relative paths will start in the sandbox that `request` makes.
fn folder_of(request: &CreateSandbox) -> Result<RawPath> {
    let asked = request.cwd.clone().unwrap_or(".".into());
    let name = request.snapshot.as_deref().or(request.image.as_deref());
    let Some(name) = name.filter(|name| *name != "host" && !asked.is_absolute()) else {
        return Ok(asked.absolute());
    };
    let client = crate::client()?;
    let image = request.image.as_deref().filter(|_| request.snapshot.is_none());
    let settings = match pull_if_missing(&client, image)? {
        Some(image) => image.settings,
        None => client.snapshot(name).info(&signals::control())?.settings,
    };
    Ok(asked.starting_at(settings.cwd.as_ref()).absolute())
}

impl Folder {
    /// Whether its copy would be in `path`, or have something there.
    fn meets(&self, path: &RawPath) -> bool {
        let remote = self.remote.absolute();
        let below = path.names().skip(remote.names().count()).map(OsStr::from_bytes);
        remote.is_within(path)
            || (path.is_within(&remote)
                && self.local.join(below.collect::<PathBuf>()).symlink_metadata().is_ok())
    }
}

impl Copies {
    /// Has `create` make a sandbox that starts with the copies, as far as it can.
    pub fn start(
        &self,
        client: &Client,
        mut request: CreateSandbox,
        control: &Control,
        create: impl Fn(CreateSandbox) -> Result<Sandbox>,
    ) -> Result<Sandbox> {
        request.defer_services |= self.has_uploads();
        let folders = self.0.iter().filter(|copy| copy.is_in_start).map(|it| it.source.clone());
        let folders: Vec<_> = folders.collect();
        let start = |it: &Control| super::start(client, request, (&folders, false), it, create);
        let (sandbox, sent) = with_bar_in(control, start)?;
        sent.iter().for_each(Sent::tell_left_out);
        Ok(sandbox)
    }

    fn has_uploads(&self) -> bool {
        self.0.iter().any(|copy| !copy.is_in_start)
    }

    /// Uploads the others, and starts the services that waited for them. Gives the absolute path of
    /// each copy.
    pub fn finish(&self, sandbox: &Sandbox, control: &Control) -> Result<Vec<RawPath>> {
        let finish = |copy: &Copy| match copy.is_in_start {
            true => Ok(copy.source.remote.absolute()),
            false => copy.upload(sandbox, control),
        };
        let targets = self.0.iter().map(finish).collect::<Result<_>>()?;
        if self.has_uploads() {
            sandbox.start_services(&Default::default(), control)?;
        }
        Ok(targets)
    }

    /// Makes a sandbox with the manifest's files and the copies. After a failure, none is left.
    pub fn create(
        &self,
        client: &Client,
        request: CreateSandbox,
        manifest: &Manifest,
        control: &Control,
    ) -> Result<Sandbox> {
        let sandbox =
            self.start(client, request, control, |it| manifest.create(client, it, control))?;
        match self.finish(&sandbox, control) {
            Ok(_) => Ok(sandbox),
            Err(error) => Err(sandbox.delete_after(error, control)),
        }
    }
}

impl Copy {
    /// The folder that it went into, if it is itself at `target`.
    pub fn folder(&self, target: &RawPath) -> RawPath {
        let mut names = target.names();
        if !self.is_folder {
            names.next_back();
        }
        names.fold(RawPath::from("/"), |path, name| path.join(name))
    }

    fn upload(&self, sandbox: &Sandbox, control: &Control) -> Result<RawPath> {
        let Folder { local, remote, exclude, include } = &self.source;
        let target = match self.is_folder {
            true => remote.absolute(),
            false => remote_file_path(sandbox, remote, local_name(local), None)?.absolute(),
        };
        let (mut options, screen) =
            (UploadOptions::default(), CredentialScreen::new(local, include)?);
        options.exclude = exclude.clone();
        options.screen = Some(screen.clone());
        let upload = |options: &UploadOptions| {
            with_bar_in(control, |it| sandbox.upload(local, &target, options, it))
        };
        let report = match upload(&options) {
            Err(error) if error.code == ErrorCode::PermissionDenied => {
                let mut folder = StatFile::new(self.folder(&target));
                folder.user = Some("root".into());
                // Without sudo, a folder that one file lands in may hold what is kept from the user.
                let may_have_it = self.is_folder || sandbox.info(control)?.sudo;
                if may_have_it || sandbox.stat(&folder, control).is_err() {
                    give_to_user(sandbox, &folder.path, control).and_then(|()| upload(&options))
                } else {
                    options.access.user = folder.user;
                    upload(&options)
                        .and_then(|sent| chown_to_user(sandbox, &target, control).map(|()| sent))
                }
            }
            result => result,
        };
        tell_skipped(&report.map_err(|error| error.during(format_args!("--copy to {target}")))?);
        tell_withheld(&screen);
        Ok(target)
    }
}
