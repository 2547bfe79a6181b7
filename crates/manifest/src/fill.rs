//! Putting a manifest's files, folders and repositories into a sandbox.

use std::path::Path;

use sandbank_api::{
    ChangeMode, Context, CreateSandbox, DEFAULT_USER, Error, ErrorCode, MakeFolder, RawPath,
    Result, StartCommand, WriteFile,
};
use sandbank_client::{Client, Control, Output, Sandbox, Stdin, UploadOptions};

use crate::manifest::{Content, Entry};
use crate::{CredentialScreen, Manifest};

impl Manifest {
    /// Makes the sandbox that it and `request` describe. After a failure, none is left behind.
    pub fn create(
        &self,
        client: &Client,
        request: CreateSandbox,
        control: &Control,
    ) -> Result<Sandbox> {
        let sandbox = client.create(&self.complete(request), control)?;
        match self.fill(&sandbox, control) {
            Ok(warnings) => Ok(sandbox.with_warnings(warnings)),
            Err(error) => Err(sandbox.delete_after(error, control)),
        }
    }

    /// Where [`Self::fill`] puts something.
    pub fn paths(&self) -> impl Iterator<Item = RawPath> {
        self.entries.iter().map(|entry| entry.path.absolute())
    }

    /// Gives a warning for each entry that left something out.
    pub fn fill(&self, sandbox: &Sandbox, control: &Control) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for entry in &self.entries {
            let step = format!("the manifest's {} at {}", entry.place, entry.path);
            let mut warn = |warning| warnings.push(format!("{step}: {warning}"));
            entry.put(sandbox, &mut warn, control).map_err(|error| error.during(&step))?;
        }
        Ok(warnings)
    }
}

impl Entry {
    fn put(
        &self,
        sandbox: &Sandbox,
        warn: &mut dyn FnMut(String),
        control: &Control,
    ) -> Result<()> {
        let mut options = UploadOptions::default();
        options.access.user = self.user.clone();
        options.exclude = self.exclude.clone();
        let scratch;
        let folder = match &self.content {
            Content::Text(text) => {
                let mut request = WriteFile::new(self.path.clone());
                (request.mode, request.user) = (self.mode, self.user.clone());
                return sandbox.write(&request, text.as_bytes(), control).map(drop);
            }
            Content::LocalFile(file) => {
                options.mode = self.mode;
                return sandbox.upload(file, &self.path, &options, control).map(drop);
            }
            Content::EmptyFolder => None,
            Content::LocalFolder(folder) => {
                let screen = CredentialScreen::new(folder, &self.include)?;
                options.screen = Some(screen.clone());
                self.put_folder(sandbox, Some(folder), &options, warn, control)?;
                for (path, what) in screen.withheld() {
                    warn(format!("{}; `include` brings it in", what.describe(&path)));
                }
                return Ok(());
            }
            Content::Repository(repository) => {
                scratch = tempfile::tempdir().during("making a folder to clone into")?;
                let clone = scratch.path().join("clone");
                let folder = repository.clone_into(&clone, control)?;
                if clone.join(".gitmodules").exists() {
                    warn("its submodules are not cloned; list them as repositories".into());
                }
                Some(folder)
            }
        };
        self.put_folder(sandbox, folder.as_deref(), &options, warn, control)
    }

    fn put_folder(
        &self,
        sandbox: &Sandbox,
        local: Option<&Path>,
        options: &UploadOptions,
        warn: &mut dyn FnMut(String),
        control: &Control,
    ) -> Result<()> {
        let mut request = MakeFolder::new(self.path.clone());
        request.user = self.user.clone();
        match sandbox.make_dir(&request, control) {
            Err(error) if error.code == ErrorCode::PermissionDenied && self.user.is_none() => {
                give_to_user(sandbox, &self.path.absolute(), control)?
            }
            made => made.map(drop)?,
        }
        if let Some(local) = local {
            let report = sandbox.upload(local, &self.path, options, control)?;
            let mut unasked = report.skipped.iter().filter(|skipped| skipped.reason != "excluded");
            if let Some(first) = unasked.next() {
                let (count, path, reason) = (1 + unasked.count(), &first.path, &first.reason);
                warn(format!("{count} left out, such as {path}: {reason}"));
            }
        }
        let Some(mode) = self.mode else { return Ok(()) };
        let mut request = ChangeMode::new(self.path.clone());
        (request.mode, request.user) = (Some(mode), self.user.clone());
        sandbox.chmod(&request, control).map(drop)
    }
}

/// Makes the absolute `folder` as root, if it is missing, and hands it to the default user.
pub fn give_to_user(sandbox: &Sandbox, folder: &RawPath, control: &Control) -> Result<()> {
    let mut request = MakeFolder::new(folder.clone());
    request.user = Some("root".into());
    sandbox.make_dir(&request, control)?;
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
    if sandbox.run(&chown, Stdin::None, &mut collect, control)?.code == 0 {
        return Ok(());
    }
    let message =
        format!("cannot give {folder} to {DEFAULT_USER}: {}", String::from_utf8_lossy(&complaint));
    Err(Error::new(ErrorCode::PermissionDenied, message))
}
