//! Which folder is the checkout, and which sandboxes are its own.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sandbank_api::{Context, Error, ErrorCode, RawPath, Result, SandboxInfo};
use sandbank_client::Client;
use sandbank_manifest::ask_git;

use crate::signals;

pub const MANIFEST: &str = "sandbank.toml";

const MAX_NAME_BYTES: usize = 30;

pub struct Checkout {
    /// Both are canonical.
    pub root: PathBuf,
    pub current: PathBuf,
}

/// Whether the server is on this machine.
pub fn is_local(client: &Client) -> bool {
    client.url().starts_with("unix://")
}

pub fn digest(bytes: impl AsRef<[u8]>, digits: usize) -> String {
    blake3::hash(bytes.as_ref()).to_hex()[..digits].to_owned()
}

impl Checkout {
    /// Outside git, the root is the nearest folder with a sandbox or a manifest, or else this one.
    pub fn here(client: &Client) -> Result<Self> {
        let current = env::current_dir().during("the current folder")?;
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        let home = home.unwrap_or_else(|| "/".into());
        let above: Vec<_> = current.ancestors().take_while(|it| !home.starts_with(it)).collect();
        let Some(&first) = above.first() else {
            return Err(Error::invalid(format!(
                "{} is your home folder or holds it; go to a project's folder first",
                RawPath::from(&*current)
            )));
        };
        let root = match repository_among(&above) {
            Some(root) => root,
            None => {
                let all = client.list(&signals::control())?;
                let is_root = |folder: &&Path| {
                    let stem = stem(client, folder);
                    folder.join(MANIFEST).exists()
                        || all.iter().any(|info| given_name(&stem, info).is_some())
                };
                above.iter().copied().find(is_root).unwrap_or(first)
            }
        };
        Ok(Self { root: root.to_owned(), current })
    }

    /// The sandbox's own name, for the one given with `--name`.
    pub fn sandbox_name(&self, client: &Client, name: Option<&str>) -> Result<String> {
        let stem = stem(client, &self.root);
        match name {
            None => Ok(stem),
            Some(name)
                if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain) =>
            {
                Ok(format!("{stem}-{name}"))
            }
            Some(_) => Err(Error::invalid(format!(
                "--name takes 1 to {MAX_NAME_BYTES} letters, digits, dots, hyphens and underscores"
            ))),
        }
    }

    pub fn sandbox(&self, client: &Client, name: Option<&str>) -> Result<Option<SandboxInfo>> {
        match client.sandbox(&self.sandbox_name(client, name)?).info(&signals::control()) {
            Err(error) if error.code == ErrorCode::SandboxGone => Ok(None),
            found => found.map(Some),
        }
    }

    /// Each with what was given as its `--name`.
    pub fn sandboxes(&self, client: &Client) -> Result<Vec<(Option<String>, SandboxInfo)>> {
        let (stem, all) = (stem(client, &self.root), client.list(&signals::control())?);
        Ok(all.into_iter().filter_map(|info| Some((given_name(&stem, &info)?, info))).collect())
    }

    /// Where git keeps the repository, if that is outside the root, as it is for a worktree.
    pub fn outer_git_folder(&self) -> Option<PathBuf> {
        let own = path_in(&self.root, ".git", "gitdir:")?;
        let common = path_in(&own, "commondir", "").unwrap_or(own);
        // The file may have come with a download, and lead anywhere.
        let is_repository = common.join("HEAD").is_file() && common.join("objects").is_dir();
        (is_repository && !common.starts_with(&self.root)).then_some(common)
    }
}

/// The innermost, but for a submodule, which belongs to the checkout around it.
fn repository_among<'a>(folders: &[&'a Path]) -> Option<&'a Path> {
    let is_top = |it: &&Path| it.join(".git/HEAD").exists() || it.join(".git").is_file();
    let mut tops = folders.iter().copied().filter(is_top);
    let mut root = tops.next()?;
    for outer in tops {
        let superproject = || ask_git(root, ["rev-parse", "--show-superproject-working-tree"]);
        if !outer.join(".gitmodules").exists() || superproject().is_empty() {
            break;
        }
        root = outer;
    }
    Some(root)
}

/// The folder that one of git's files names after `label`.
fn path_in(folder: &Path, file: &str, label: &str) -> Option<PathBuf> {
    let text = fs::read(folder.join(file)).ok()?;
    let path = text.strip_prefix(label.as_bytes())?.trim_ascii();
    folder.join(OsStr::from_bytes(path)).canonicalize().ok()
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

/// How the names of a folder's sandboxes start. A remote server may see one path from many people.
fn stem(client: &Client, root: &Path) -> String {
    let mut key = root.as_os_str().as_bytes().to_vec();
    if !is_local(client) {
        key.extend(rustix::system::uname().nodename().to_bytes_with_nul());
        key.extend(rustix::process::getuid().as_raw().to_le_bytes());
    }
    let folder = root.file_name().unwrap_or_default().to_string_lossy();
    let folder = folder.chars().filter(|it| is_plain(*it)).skip_while(|it| ".-".contains(*it));
    let folder: String = folder.take(20).collect();
    format!("{}-{}", if folder.is_empty() { "work" } else { &folder }, digest(key, 8))
}

/// `None` for a sandbox of some other folder.
fn given_name(stem: &str, info: &SandboxInfo) -> Option<Option<String>> {
    match info.name.as_deref()?.strip_prefix(stem)? {
        "" => Some(None),
        rest => rest.strip_prefix('-').map(|name| Some(name.into())),
    }
}
