//! Keeps the credentials in a local folder out of its copy in a sandbox.

mod git_config;
mod kinds;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandbank_api::{Context, RawPath, Result};
use sandbank_archive::{Exclude, Screen, Screened};

use crate::git::ask_git;

/// Git's settings and logs are scrubbed in memory. A larger one is left out.
const MAX_SCRUBBED_BYTES: u64 = 64 << 20;

/// What was kept from the sandbox at a path.
#[derive(Clone, Copy, Debug)]
pub enum Withheld {
    File,
    Tokens,
}

impl Withheld {
    pub fn describe(self, path: &RawPath) -> String {
        match self {
            Self::File => format!("left out {path}: it may hold credentials"),
            Self::Tokens => format!("left out the credentials in {path}"),
        }
    }
}

/// Whether the file at this absolute path is one of the kinds that a copy leaves out.
pub fn is_credential(path: &Path) -> bool {
    let Some(size) = path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len()) else {
        return false;
    };
    let read = |most: u64| {
        let mut bytes = vec![0; most.min(size) as usize];
        File::open(path).and_then(|file| file.read_exact_at(&mut bytes, 0)).typed().map(|()| bytes)
    };
    kinds::is_credential(&path.to_string_lossy().to_ascii_lowercase(), size, read).unwrap_or(true)
}

/// For one upload of one folder.
#[derive(Debug)]
pub struct CredentialScreen {
    top: PathBuf,
    include: Exclude,
    findings: Mutex<Findings>,
}

#[derive(Debug, Default)]
struct Findings {
    withheld: BTreeMap<Vec<u8>, Withheld>,
    suspects: HashSet<Vec<u8>>,
    /// Each path's blob, by the top of its repository.
    /// Git is asked only once a file there looks like a credential.
    tracked: HashMap<PathBuf, HashMap<PathBuf, Vec<u8>>>,
}

impl CredentialScreen {
    /// What `include` matches, as lines of a `.gitignore`, comes in as it is.
    pub fn new(folder: &Path, include: &[String]) -> Result<Arc<Self>> {
        // A single file needs no screen, and may be a pipe, which has no real path.
        let top = if folder.is_dir() { folder.canonicalize().typed()? } else { folder.into() };
        let include = Exclude::new(include).during("include")?;
        Ok(Arc::new(Self { top, include, findings: Mutex::default() }))
    }

    /// By their paths in the folder.
    pub fn withheld(&self) -> Vec<(RawPath, Withheld)> {
        self.findings().withheld.iter().map(|(path, what)| (path.clone().into(), *what)).collect()
    }

    /// Whether the file looked like a credential. Then more than its bytes decides if it comes in.
    pub fn was_suspect(&self, path: &[u8]) -> bool {
        self.findings().suspects.contains(path)
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_tracked(&self, file: &Path) -> bool {
        let top = file.ancestors().skip(1).find(|folder| folder.join(".git").exists());
        let Some((top, Ok(inside))) = top.map(|top| (top, file.strip_prefix(top))) else {
            return false;
        };
        let list = || {
            let entries = ask_git(top, ["ls-files", "--stage", "-z"]);
            let entries = entries.split(|byte| *byte == 0).filter_map(|entry| {
                let mut fields = entry.splitn(4, |byte| matches!(byte, b' ' | b'\t'));
                let (blob, path) = (fields.nth(1)?, fields.nth(1)?);
                Some((PathBuf::from(OsStr::from_bytes(path)), blob.to_vec()))
            });
            entries.collect()
        };
        let blob =
            self.findings().tracked.entry(top.into()).or_insert_with(list).get(inside).cloned();
        // The name is not enough, since a command that was copied back may have written the index.
        let hash = [OsStr::new("hash-object"), OsStr::new("--no-filters"), file.as_os_str()];
        blob.is_some_and(|blob| ask_git(top, hash).trim_ascii() == blob)
    }
}

impl Screen for CredentialScreen {
    fn may_reconsider(&self, path: &[u8]) -> bool {
        self.was_suspect(path)
    }

    fn judge(&self, path: &[u8], file: &File, size: u64) -> Result<Screened> {
        let whole = self.top.join(OsStr::from_bytes(path));
        let lowered = whole.to_string_lossy().to_ascii_lowercase();
        let read = |most: u64| {
            let mut bytes = vec![0; most.min(size) as usize];
            file.read_exact_at(&mut bytes, 0).typed().map(|()| bytes)
        };
        let (screened, what) = if kinds::is_credential(&lowered, size, read)? {
            (Screened::LeaveOut, Withheld::File)
        } else if let Some(scrub) = git_config::scrubber(&whole, &lowered) {
            match (size <= MAX_SCRUBBED_BYTES).then(|| read(size)).transpose()? {
                None => (Screened::LeaveOut, Withheld::File),
                Some(text) => match scrub(&text) {
                    clean if clean == text => return Ok(Screened::Keep),
                    clean => (Screened::Replace(clean), Withheld::Tokens),
                },
            }
        } else {
            return Ok(Screened::Keep);
        };
        self.findings().suspects.insert(path.into());
        if self.include.excluded_part(path, false).is_some() || self.is_tracked(&whole) {
            return Ok(Screened::Keep);
        }
        self.findings().withheld.insert(path.into(), what);
        Ok(screened)
    }
}
