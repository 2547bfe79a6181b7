//! The home folder in a checkout's sandbox. It has the few settings that tools need, and no more.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbank_api::{
    ChangeOwner, DEFAULT_USER, ErrorCode, MakeFolder, RawPath, Result, StatFile, WriteFile,
};
use sandbank_client::Sandbox;
use sandbank_manifest::ask_git;

use super::checkout::Checkout;
use super::tools::{PATH_COPY, Toolbox};
use crate::signals;

/// Where it is if the host's tools stay behind.
const DEFAULT_HOME: &str = "/home/user";

#[derive(Debug)]
pub struct Home {
    /// To be the user's. Each comes after those above it.
    folders: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, String>,
}

impl Home {
    pub fn new(checkout: &Checkout, tools: &Toolbox) -> Self {
        let home = tools.home.as_deref().unwrap_or(Path::new(DEFAULT_HOME));
        let mut files = tools.files.clone();
        files.insert(home.join(".config/git/config"), git_settings(&checkout.root));
        if tools.home.is_some() {
            // Agents run their commands in login shells, where `/etc/profile` resets `PATH`.
            files.insert(home.join(".profile"), format!("PATH=${{{PATH_COPY}:-$PATH}}\n"));
        }
        let mounts = tools.mounts.iter().map(|it| Path::new(OsStr::from_bytes(it.path.as_bytes())));
        let places = mounts.chain(files.keys().map(PathBuf::as_path)).chain([&*checkout.root]);
        // Root's home is closed to the user in every image.
        let above = places.flat_map(|place| place.ancestors().skip(1));
        let above = above.filter(|it| it.starts_with(home) || *it == Path::new("/root"));
        let mut folders: BTreeSet<_> = above.map(Path::to_owned).collect();
        folders.extend(tools.writable.iter().cloned());
        Self { folders, files }
    }

    pub fn furnish(&self, sandbox: &Sandbox) -> Result<()> {
        let folders = self.folders.iter().map(|path| (path, own(sandbox, &(**path).into())));
        let files = self.files.iter().map(|(path, text)| {
            let request = WriteFile::new(RawPath::from(&**path));
            (path, sandbox.write(&request, text.as_bytes(), &signals::control()).map(drop))
        });
        for (path, outcome) in folders.chain(files) {
            match outcome {
                // Without root, a tool's folder may lie in a part of the image that cannot change.
                Err(error) if error.code != ErrorCode::ReadOnly => {
                    return Err(error.during(format_args!("setting up {}", path.display())));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Root acts only where the user cannot, since a server with a single id has no root.
fn own(sandbox: &Sandbox, folder: &RawPath) -> Result<()> {
    let control = signals::control();
    let mut make = MakeFolder::new(folder.clone());
    let found = sandbox.stat(&StatFile::new(folder.clone()), &control);
    match found.or_else(|_| sandbox.make_dir(&make, &control)) {
        Ok(info) if info.owner == DEFAULT_USER => return Ok(()),
        Err(error) if error.code != ErrorCode::PermissionDenied => return Err(error),
        _ => make.user = Some("root".into()),
    }
    sandbox.make_dir(&make, &control)?;
    let mut give = ChangeOwner::new(folder.clone());
    (give.owner, give.group) = (Some(DEFAULT_USER.into()), Some(DEFAULT_USER.into()));
    give.user = make.user;
    sandbox.chown(&give, &control).map(drop)
}

/// Who the user is in this checkout. The rest of their settings may hold tokens, or name programs.
fn git_settings(root: &Path) -> String {
    let ask = |arguments: &[&str]| String::from_utf8_lossy(&ask_git(root, arguments)).into_owned();
    // It reads `NAME <EMAIL> TIME`, and heeds git's variables too.
    let author = ask(&["var", "GIT_AUTHOR_IDENT"]);
    let author = author.split_once('>').and_then(|(person, _)| person.split_once('<'));
    let (name, email) = author.map_or_else(
        || (ask(&["config", "user.name"]), ask(&["config", "user.email"])),
        |(name, email)| (name.into(), email.into()),
    );
    let mut settings = String::from("[safe]\n\tdirectory = *\n[user]\n");
    for (key, value) in [("name", name.trim()), ("email", email.trim())] {
        if !value.is_empty() {
            let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
            settings += &format!("\t{key} = \"{value}\"\n");
        }
    }
    settings
}
