//! Putting a manifest's files, folders and repositories into a sandbox.

use std::path::Path;

use sandbank_api::{
    ChangeMode, ChangeOwner, Context, CreateSandbox, ErrorCode, MakeFolder, RawPath, Result,
    StartServices, WriteFile,
};
use sandbank_client::{Client, Control, Sandbox, UploadOptions};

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
    pub fn paths(&self) -> impl Iterator<Item = &RawPath> {
        self.entries.iter().map(|entry| &entry.path)
    }

    /// Then starts the services, which may need the files. Gives a warning for each entry that left
    /// something out.
    pub fn fill(&self, sandbox: &Sandbox, control: &Control) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for entry in &self.entries {
            let step = format!("the manifest's {} at {}", entry.place, entry.path);
            let mut warn = |warning| warnings.push(format!("{step}: {warning}"));
            entry.put(sandbox, &mut warn, control).map_err(|error| error.during(&step))?;
        }
        if !self.entries.is_empty() {
            sandbox.start_services(&StartServices::default(), control)?;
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
                give_to_user(sandbox, &self.path, control)?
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

/// Makes `folder` with root's rights, if it is missing, and hands it to the default user.
pub fn give_to_user(sandbox: &Sandbox, folder: &RawPath, control: &Control) -> Result<()> {
    let mut request = MakeFolder::new(folder.clone());
    request.user = Some("root".into());
    sandbox.make_dir(&request, control)?;
    chown_to_user(sandbox, folder, control)
}

pub fn chown_to_user(sandbox: &Sandbox, path: &RawPath, control: &Control) -> Result<()> {
    let user = sandbox.info(control)?.user;
    let mut chown = ChangeOwner::new(path.clone());
    chown.user = Some("root".into());
    // A user's own group has the user's name or number, where it has one.
    let (owner, group) = user.split_once(':').unwrap_or((&user, &user));
    (chown.owner, chown.group) = (Some(owner.into()), Some(group.into()));
    let given = match sandbox.chown(&chown, control) {
        Err(error) if error.code == ErrorCode::InvalidArgument => {
            chown.group = None;
            sandbox.chown(&chown, control)
        }
        given => given,
    };
    given.map(drop).during(format_args!("cannot give {path} to {user}"))
}
