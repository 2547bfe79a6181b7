//! Brings a sandbox's commits to the host's repositories, as branches.
//!
//! The host's git fetches them from `git upload-pack` in the sandbox, and checks every object, as it
//! would from a stranger's server. Nothing of the sandbox's `.git` is written or obeyed here.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandbank_api::{Context, Error, ErrorCode, RawPath, Result, SandboxState, StartCommand};
use sandbank_client::{Output, Sandbox, Stdin};
use sandbank_manifest::{ask_git, git};
use serde::{Deserialize, Serialize};

use super::plan::Merge;
use crate::signals;
use crate::stdio::{note, printable};

const PREFIX: &str = "refs/heads/sandbank/";
/// In a branch's reflog, it says that nobody else has moved the branch since.
const REFLOG_MESSAGE: &str = "sandbank apply";
const MAX_LISTING_BYTES: usize = 16 << 20;
const MAX_NEW_BRANCHES: usize = 100;

/// A branch of the host, and where an apply moves it.
#[derive(Serialize, Deserialize)]
pub struct Branch {
    /// From the top of the checkout.
    repository: RawPath,
    name: String,
    old: Option<String>,
    new: String,
    /// Its ref in the sandbox.
    source: String,
}

fn is_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn ask(folder: &Path, arguments: &[&str]) -> String {
    String::from_utf8_lossy(&ask_git(folder, arguments)).trim().into()
}

fn run(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output().during("running git")?;
    signals::check()?;
    let complaint = || String::from_utf8_lossy(&output.stderr[..output.stderr.len().min(4096)]);
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(Error::invalid(format!("git says: {}", complaint().trim()))),
    }
}

/// The checkout, its submodules and any other repository in it.
fn repositories(merge: &Merge) -> Vec<RawPath> {
    let top = |path: &Vec<u8>| {
        path.strip_suffix(b"/.git").or((path == b".git").then_some(b"")).map(RawPath::from)
    };
    let mut found: Vec<_> = merge.sent.stamps.keys().filter_map(top).collect();
    found.sort();
    found
}

/// The sandbox's `HEAD` and branches, each with its commit.
fn tips(sandbox: &Sandbox, repository: &RawPath) -> Result<Vec<(String, String)>> {
    let mut request = StartCommand::default();
    request.argv = ["git", "--git-dir"].map(Into::into).into();
    request.argv.push(repository.join(".git"));
    request.argv.extend(["show-ref", "--head", "--heads"].map(RawPath::from));
    request.timeout = Some(60.0);
    let mut listing = Vec::new();
    let mut collect = |output| {
        if let Output::Stdout(bytes) = output {
            listing.extend(bytes);
        }
        let too_long = || Error::new(ErrorCode::LimitExceeded, "it has too many branches");
        (listing.len() <= MAX_LISTING_BYTES).then_some(()).ok_or_else(too_long)
    };
    match sandbox.run(&request, Stdin::None, &mut collect, &signals::control()) {
        // With no git, it made no commits.
        Err(error) if error.code == ErrorCode::NotFound => {}
        Ok(exit) if ![0, 1, 127].contains(&exit.code) => note(format_args!(
            "no commits come from {repository}: the sandbox's git cannot read it"
        )),
        ran => drop(ran?),
    }
    let listing = String::from_utf8_lossy(&listing);
    let tips = listing.lines().filter_map(|line| line.split_once(' '));
    let tips =
        tips.filter(|(id, name)| is_id(id) && (*name == "HEAD" || name.starts_with("refs/heads/")));
    Ok(tips.map(|(id, name)| (id.into(), name.into())).collect())
}

/// The branches that would hold the commits which the host lacks. `label` names them.
pub fn find(sandbox: &Sandbox, merge: &Merge, label: &str) -> Result<Vec<Branch>> {
    let (repositories, control) = (repositories(merge), signals::control());
    if !repositories.is_empty() && sandbox.info(&control)?.state != SandboxState::Running {
        sandbox.resume(&control)?;
    }
    let mut branches = Vec::new();
    for repository in repositories {
        let folder = merge.origin.real_path(&repository);
        let known = ask(&folder, &["show-ref", "--head", "--hash"]);
        let mut known: HashSet<_> = known.lines().map(String::from).collect();
        let mut taken = HashSet::new();
        for (new, source) in tips(sandbox, &merge.plan.top.join(&repository).absolute())? {
            // By the reflog, a commit that the user has since amended is not the sandbox's.
            let unknown = ["rev-list", "--max-count=1", &new, "--not", "--all", "--reflog"];
            if !known.insert(new.clone())
                || run(git(&folder).args(unknown)).is_ok_and(|it| it.is_empty())
            {
                continue;
            } else if taken.len() == MAX_NEW_BRANCHES {
                let message = format!("the sandbox has more than {MAX_NEW_BRANCHES} new branches");
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
            let wish = match source.strip_prefix("refs/heads/") {
                Some(branch) => {
                    run(git(&folder).args(["check-ref-format", &source]))
                        .during(printable(&source))?;
                    format!("{label}-{branch}")
                }
                None => label.into(),
            };
            let (name, old) = free_name(&folder, &wish, &taken);
            taken.insert(name.clone());
            branches.push(Branch { repository: repository.clone(), name, old, new, source });
        }
    }
    Ok(branches)
}

/// A branch that is new, or that the user has neither moved nor checked out. Also gives its commit.
fn free_name(folder: &Path, wish: &str, taken: &HashSet<String>) -> (String, Option<String>) {
    let wish = wish.replace(|it: char| !it.is_alphanumeric() && it != '_', "-");
    let (mut name, mut number) = (format!("{PREFIX}{wish}"), 1);
    loop {
        let old =
            Some(ask(folder, &["rev-parse", "--quiet", "--verify", &name])).filter(|it| is_id(it));
        if !taken.contains(&name) && (old.is_none() || is_untouched(folder, &name)) {
            return (name, old);
        }
        number += 1;
        name = format!("{PREFIX}{wish}-{number}");
    }
}

fn is_untouched(folder: &Path, name: &str) -> bool {
    ask(folder, &["for-each-ref", "--format=%(worktreepath)", name]).is_empty()
        && ask(folder, &["reflog", "show", "-1", "--format=%gs", name, "--"]) == REFLOG_MESSAGE
}

impl Branch {
    fn folder(&self, merge: &Merge) -> PathBuf {
        merge.origin.real_path(&self.repository)
    }

    pub fn describe(&self) -> String {
        let name = printable(self.name.trim_start_matches("refs/heads/"));
        if self.repository.is_empty() { name } else { format!("{name} in {}", self.repository) }
    }

    /// Brings the objects alone, which nothing sees until a ref names them.
    pub fn fetch(&self, sandbox: &Sandbox, merge: &Merge) -> Result<()> {
        let mut fetch = git(&self.folder(merge));
        fetch.env("SANDBANK_FETCH_PROGRAM", std::env::current_exe()?);
        fetch.env("SANDBANK_FETCH_FROM", sandbox.id());
        fetch.args(["-c", "fetch.fsckObjects=true", "-c", "protocol.file.allow=always", "fetch"]);
        fetch.args(["--quiet", "--no-tags", "--no-recurse-submodules", "--no-auto-gc"]);
        fetch.args(["--no-write-fetch-head", "--upload-pack"]);
        fetch.arg(r#""$SANDBANK_FETCH_PROGRAM" exec "$SANDBANK_FETCH_FROM" -- git upload-pack"#);
        let remote = merge.plan.top.join(&self.repository).absolute().into_bytes();
        let remote: std::ffi::OsString = std::os::unix::ffi::OsStringExt::from_vec(remote);
        run(fetch.arg("--").arg(remote).arg(&self.source))?;
        // The sandbox may have sent another commit than it listed.
        let commit = format!("{}^{{commit}}", self.new);
        let whole = ["rev-list", "--objects", "--quiet", &commit, "--not", "--all"];
        run(git(&self.folder(merge)).args(whole)).map(drop)
    }

    pub fn advance(&self, merge: &Merge) -> Result<()> {
        self.set(merge, &self.new, self.old.as_deref())
    }

    fn set(&self, merge: &Merge, commit: &str, old: Option<&str>) -> Result<()> {
        let update = ["update-ref", "--create-reflog", "-m", REFLOG_MESSAGE, &self.name, commit];
        run(git(&self.folder(merge)).args(update).arg(old.unwrap_or_default())).map(drop)
    }

    /// Says whether it did. The sandbox still has the commits.
    pub fn take_back(&self, merge: &Merge) -> Result<bool> {
        // It has come from the server.
        let is_sound = self.name.starts_with(PREFIX)
            && self.old.iter().chain([&self.new]).all(|id| is_id(id))
            && repositories(merge).contains(&self.repository);
        if !is_sound || !is_untouched(&self.folder(merge), &self.name) {
            return Ok(false);
        }
        // With its reflog, or the commits would count as known and not come again.
        run(git(&self.folder(merge)).args(["update-ref", "-d", &self.name, &self.new]))?;
        self.old.iter().try_for_each(|old| self.set(merge, old, None)).map(|()| true)
    }
}
