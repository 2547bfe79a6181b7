//! Puts a checkout's folders in its sandbox.

use std::path::PathBuf;

use sandbank_api::{CreateSandbox, ErrorCode, RawPath, Result};
use sandbank_client::{Client, Sandbox, UploadOptions};
use sandbank_manifest::{CredentialScreen, give_to_user};

use crate::progress::{tell_skipped, tell_withheld, with_bar};
use crate::signals;
use crate::stdio::note;

pub struct Folder {
    pub local: PathBuf,
    pub remote: RawPath,
    pub exclude: Vec<String>,
    pub include: Vec<String>,
}

pub fn create_linked(
    client: &Client,
    request: CreateSandbox,
    folders: &[Folder],
) -> Result<Sandbox> {
    let sandbox = client.create(&request, &signals::control())?;
    match folders.iter().try_for_each(|folder| send(&sandbox, folder)) {
        Ok(()) => Ok(sandbox),
        Err(error) => Err(sandbox.delete_after(error, &signals::control())),
    }
}

pub fn bring_in(_: &Sandbox, _: &[Folder]) -> Result<()> {
    note("what has changed here since the sandbox was made is not in it");
    Ok(())
}

fn send(sandbox: &Sandbox, Folder { local, remote, exclude, include }: &Folder) -> Result<()> {
    let (mut options, screen) = (UploadOptions::default(), CredentialScreen::new(local, include)?);
    options.exclude = exclude.clone();
    options.screen = Some(screen.clone());
    let upload = || with_bar(|control| sandbox.upload(local, remote, &options, control));
    let report = match upload() {
        Err(error) if error.code == ErrorCode::PermissionDenied => {
            let above = local.starts_with("/root").then(|| RawPath::from("/root"));
            for folder in above.iter().chain([remote]) {
                give_to_user(sandbox, folder, &signals::control())?;
            }
            upload()?
        }
        result => result?,
    };
    tell_skipped(&report);
    tell_withheld(&screen);
    Ok(())
}
