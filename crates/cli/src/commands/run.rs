//! `sandbank run`

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbank_api::{
    Context, DEFAULT_USER, Error, ErrorCode, MakeFolder, RawPath, Result, StartCommand, WORKSPACE,
};
use sandbank_client::{Output, Sandbox, Stdin, UploadOptions};

use super::cp::remote_file_path;
use crate::arguments::{SandboxArguments, local_name, raw, split_at_last_colon};
use crate::execution::{self, CommandArguments};
use crate::progress::{tell_skipped, with_bar};
use crate::stdio::note;
use crate::{lease, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// A program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
    /// Copy a file, or a folder's contents, to REMOTE [default: /workspace]. The command starts in
    /// the first REMOTE
    #[arg(long, value_name = "LOCAL[:REMOTE]")]
    copy: Vec<OsString>,
    /// Leave out of the copies what this .gitignore line matches
    #[arg(long, value_name = "PATTERN", requires = "copy")]
    exclude: Vec<String>,
    /// Keep the sandbox, and print its id on standard error
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    command: CommandArguments,
    #[command(flatten)]
    sandbox: SandboxArguments,
}

struct Copy {
    local: PathBuf,
    remote: RawPath,
    is_folder: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let copies = arguments.copy.iter().map(|text| Copy::parse(text)).collect::<Result<Vec<_>>>()?;
    let mut command = arguments.command.request(&arguments.argv)?;
    let request = arguments.sandbox.request()?;
    let mut options = UploadOptions::default();
    options.exclude = arguments.exclude;
    let mut work = |sandbox: &Sandbox| {
        for (index, copy) in copies.iter().enumerate() {
            let folder = copy.send(sandbox, &options)?;
            if index == 0 {
                let relative = command.cwd.take_if(|cwd| !cwd.is_absolute());
                command.cwd.get_or_insert(folder.join(relative.unwrap_or_default()).absolute());
            }
        }
        execution::run(sandbox, &command)
    };
    let client = crate::client()?;
    if !arguments.keep {
        return lease::with_sandbox(&client, request, work);
    }
    let sandbox = client.create(&request, &signals::control())?;
    note(format_args!("keeping the sandbox {}", sandbox.id()));
    work(&sandbox)
}

impl Copy {
    fn parse(text: &OsStr) -> Result<Self> {
        // A local name may hold a colon itself.
        let halves = split_at_last_colon(text.as_bytes()).filter(|_| !Path::new(text).exists());
        let (local, remote) = halves.unwrap_or((text.as_bytes(), b""));
        let local = PathBuf::from(OsStr::from_bytes(local));
        let is_folder = fs::metadata(&local)
            .during(format_args!("--copy {}", raw(local.as_os_str())))?
            .is_dir();
        let remote = if remote.is_empty() { WORKSPACE.into() } else { remote.into() };
        Ok(Self { local, remote, is_folder })
    }

    /// Gives the folder that the copy went into.
    fn send(&self, sandbox: &Sandbox, options: &UploadOptions) -> Result<RawPath> {
        let target = match self.is_folder {
            true => self.remote.absolute(),
            false => {
                remote_file_path(sandbox, &self.remote, local_name(&self.local), None)?.absolute()
            }
        };
        let mut names = target.names();
        if !self.is_folder {
            names.next_back();
        }
        let folder = names.fold(RawPath::from("/"), |path, name| path.join(name));
        let upload = || with_bar(|control| sandbox.upload(&self.local, &target, options, control));
        let report = match upload() {
            Err(error) if error.code == ErrorCode::PermissionDenied => {
                give_to_user(sandbox, &folder).and_then(|()| upload())
            }
            result => result,
        };
        tell_skipped(&report.map_err(|error| error.during(format_args!("--copy to {target}")))?);
        Ok(folder)
    }
}

/// Makes `folder` as root, if it is missing, and hands it to the default user.
fn give_to_user(sandbox: &Sandbox, folder: &RawPath) -> Result<()> {
    let control = signals::control();
    let mut request = MakeFolder::new(folder.clone());
    request.user = Some("root".into());
    sandbox.make_dir(&request, &control)?;
    let mut chown = StartCommand::default();
    chown.user = request.user;
    chown.argv =
        vec!["chown".into(), format!("{DEFAULT_USER}:{DEFAULT_USER}").into(), folder.clone()];
    let mut complaint = Vec::new();
    let mut collect = |output| {
        if let Output::Stderr(bytes) = output {
            complaint.extend(bytes);
        }
        Ok(())
    };
    if sandbox.run(&chown, Stdin::None, &mut collect, &control)?.code == 0 {
        return Ok(());
    }
    let message =
        format!("cannot give {folder} to {DEFAULT_USER}: {}", String::from_utf8_lossy(&complaint));
    Err(Error::new(ErrorCode::PermissionDenied, message))
}
