//! Cloning on the client, with the user's own `git`, so that its credentials stay outside.

use std::ffi::OsStr;
use std::fmt;
use std::fs;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_client::Control;

use crate::fields::{Field, Table};

/// Set inside a hook, they would turn these commands on the repository that runs it.
const REPOSITORY_VARIABLES: [&str; 7] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_SHALLOW_FILE",
];

pub struct Repository {
    url: String,
    reference: Option<String>,
    subpath: Option<String>,
    /// Where a relative URL starts.
    base: PathBuf,
}

impl fmt::Debug for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&split_credentials(&self.url).0)
    }
}

impl Repository {
    pub fn read(table: &Table, base: &Path) -> Result<Self> {
        let is_word = |text: &str| !text.is_empty() && !text.starts_with('-');
        let url = table.required("url", |field| {
            field.parsed("a URL or a path", |url| is_word(url).then(|| url.to_owned()))
        })?;
        let reference = table.optional("ref", |field| {
            field.parsed("a branch, a tag or a commit's full id", |name| {
                // These would make a refspec of it.
                let is_plain = !name.contains([':', '*', '^']) && !name.starts_with('+');
                (is_word(name) && is_plain).then(|| name.to_owned())
            })
        })?;
        let subpath = table.optional("subpath", Field::text)?;
        Ok(Self { url, reference, subpath, base: base.into() })
    }

    /// Clones one commit into the empty folder `into`, and gives the folder to upload.
    pub fn clone_into(&self, into: &Path, control: &Control) -> Result<PathBuf> {
        let inside = |arguments: &[&str]| self.run(git(into).args(arguments), control);
        let mut clone = git(&self.base);
        // With no template, the user's hooks stay outside too.
        clone.args(["clone", "--quiet", "--depth=1", "--no-local", "--template="]);
        clone.arg("--origin=origin");
        let fetched = self.reference.as_deref().filter(|name| needs_fetching(name));
        match (fetched, &self.reference) {
            (Some(_), _) => clone.arg("--no-checkout"),
            (None, Some(name)) => clone.arg(format!("--branch={name}")),
            (None, None) => &mut clone,
        };
        self.run(clone.arg("--").arg(&self.url).arg(into), control)?;
        if let Some(name) = fetched {
            inside(&["fetch", "--quiet", "--depth=1", "--", "origin", name])?;
            inside(&["checkout", "--quiet", "--detach", "FETCH_HEAD"])?;
        }
        inside(&["config", "--", "remote.origin.url", &split_credentials(&self.url).0])?;
        // These name the user and the URL. Either may be absent.
        let _ = fs::remove_dir_all(into.join(".git/logs"));
        let _ = fs::remove_file(into.join(".git/FETCH_HEAD"));
        let Some(subpath) = &self.subpath else { return Ok(into.into()) };
        let step = format!("subpath {subpath:?}");
        let folder = into.join(subpath.trim_start_matches('/')).canonicalize().during(&step)?;
        // A link in the repository could lead to any folder of this machine.
        match folder.starts_with(into.canonicalize().typed()?) && folder.is_dir() {
            true => Ok(folder),
            false => Err(Error::invalid(format!("{step} is not a folder inside the repository"))),
        }
    }

    fn run(&self, command: &mut Command, control: &Control) -> Result<()> {
        let mut log = tempfile::tempfile().typed()?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone().typed()?);
        let mut child = command.spawn().during("running git; is it installed?")?;
        let status = loop {
            if let Err(stopped) = control.check() {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(stopped);
            }
            match child.try_wait().typed()? {
                Some(status) => break status,
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        };
        if status.success() {
            return Ok(());
        }
        let mut complaint = Vec::new();
        log.rewind().and_then(|()| log.take(4096).read_to_end(&mut complaint)).typed()?;
        let (public, credentials) = split_credentials(&self.url);
        let mut complaint = String::from_utf8_lossy(&complaint).replace(&self.url, &public);
        for secret in credentials.split(':').filter(|part| !part.is_empty()) {
            complaint = complaint.replace(secret, "***");
        }
        let message = format!("git could not clone {public}: {}", complaint.trim());
        Err(Error::new(ErrorCode::InvalidArgument, message))
    }
}

/// The user's git, in `folder`.
pub fn git(folder: &Path) -> Command {
    let mut command = Command::new("git");
    // An `ext::` URL is a command line.
    command.current_dir(folder).args(["-c", "protocol.ext.allow=never"]);
    for name in REPOSITORY_VARIABLES {
        command.env_remove(name);
    }
    command
}

/// What the user's git prints in `folder`. That is nothing if it is missing or refuses the folder.
pub fn ask_git(folder: &Path, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<u8> {
    // Reading the index would else run the program that this names.
    let output = git(folder).args(["-c", "core.fsmonitor="]).args(arguments).output();
    output.map(|output| output.stdout).unwrap_or_default()
}

/// `git clone` takes only the short names of branches and tags.
fn needs_fetching(name: &str) -> bool {
    let is_id = matches!(name.len(), 40 | 64) && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_id || name == "HEAD" || name.starts_with("refs/")
}

/// The URL without its user and password, and those. A bare user of SSH is no secret.
pub fn split_credentials(url: &str) -> (String, &str) {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split('/').next().unwrap_or_default();
    match authority.rsplit_once('@') {
        Some((credentials, _)) if credentials.contains(':') || !scheme.contains("ssh") => {
            (format!("{scheme}://{}", &rest[credentials.len() + 1..]), credentials)
        }
        _ => (url.into(), ""),
    }
}
