//! A checkout and its sandbox: what is waiting, and applying it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandbank_api::{
    Change, Compare, Context, Error, ErrorCode, OnConflict, PlanApply, RawPath, RecordApply, Result,
};
use sandbank_client::Sandbox;
use sandbank_manifest::ask_git;

use super::commits::{self, Branch};
use super::host::Origin;
use super::plan::Merge;
use super::state::{State, Step, parent};
use super::tally::Tally;
use super::{ask, review, write};
use crate::copies::Folder;
use crate::signals;
use crate::stdio::{counted, note};

/// How many paths a remark names.
const NAMED_PATHS: usize = 10;

pub struct Checkout {
    sandbox: Sandbox,
    folder: Folder,
    origin: Origin,
}

pub struct Choices<'a> {
    pub paths: &'a [PathBuf],
    pub on_conflict: OnConflict,
    pub is_interactive: bool,
    /// Nothing is held back for review.
    pub takes_all: bool,
    /// What the branches are named after. With none, no commits come.
    pub label: Option<&'a str>,
}

impl Checkout {
    /// `root` has no link in it, and is also where the copy is.
    pub fn open(root: &Path, sandbox: Sandbox) -> Result<Self> {
        let (exclude, include) = Default::default();
        let folder = Folder { local: root.into(), remote: root.into(), exclude, include };
        Ok(Self { folder: folder.as_linked_to(&sandbox)?, origin: Origin::open(root)?, sandbox })
    }

    /// Takes a path as the user typed it.
    fn inside(&self, typed: &Path) -> Result<RawPath> {
        let (root, mut whole) = (&self.folder.local, PathBuf::new());
        for part in std::env::current_dir()?.join(typed).components() {
            match part {
                Component::ParentDir => drop(whole.pop()),
                part => whole.push(part),
            }
            // The way to the checkout may lead through links.
            if !whole.starts_with(root) {
                whole = whole.canonicalize().unwrap_or(whole);
            }
        }
        let typed = RawPath::from(typed);
        match whole.strip_prefix(root) {
            Ok(inside) if inside.iter().any(|name| name.eq_ignore_ascii_case(".git")) => {
                Err(Error::invalid(format!("{typed} is git's own; commits come as a branch")))
            }
            Ok(inside) => Ok(inside.into()),
            Err(_) => Err(Error::invalid(format!("{typed} is outside {}", self.folder.remote))),
        }
    }

    /// The rules that git has besides `.gitignore`, and the files that it tracks against a rule.
    fn ignoring(&self, request: &mut PlanApply) {
        let root = &self.folder.local;
        if root.join(".git").symlink_metadata().is_err() {
            return;
        }
        let path = |arguments: &[&str]| {
            let text = ask_git(root, arguments);
            Some(root.join(OsStr::from_bytes(Some(text.trim_ascii()).filter(|it| !it.is_empty())?)))
        };
        let usual = || {
            let chosen = std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty());
            let home = || Some(std::env::home_dir()?.join(".config"));
            Some(chosen.map(PathBuf::from).or_else(home)?.join("git/ignore"))
        };
        let users = path(&["config", "--type=path", "core.excludesFile"]).or_else(usual);
        let files = users.into_iter().chain(path(&["rev-parse", "--git-path", "info/exclude"]));
        for text in files.filter_map(|file| std::fs::read(file).ok()) {
            let text = String::from_utf8_lossy(&text).into_owned();
            // As in git, a line that makes no sense matches nothing.
            let is_sound =
                |line: &String| sandbank_archive::Exclude::new(std::slice::from_ref(line)).is_ok();
            request.ignore.extend(text.lines().map(String::from).filter(is_sound));
        }
        let tracked =
            ask_git(root, ["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]);
        request
            .tracked
            .extend(tracked.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(Into::into));
    }

    fn merge(&self, paths: &[PathBuf], on_conflict: OnConflict, undo: bool) -> Result<Merge<'_>> {
        let paths = paths.iter().map(|path| self.inside(path)).collect::<Result<_>>()?;
        let sent = self.origin.send(self.sandbox.client(), &self.folder)?;
        let folder = sent.update();
        let mut request = PlanApply { folder, paths, on_conflict, undo, ..PlanApply::default() };
        self.ignoring(&mut request);
        let plan = self.sandbox.plan_apply(&request, &signals::control()).map_err(|error| {
            if error.code != ErrorCode::Conflict {
                return error;
            }
            error.paths.iter().for_each(|path| note(format_args!("conflict in {path}")));
            let advice = "settle it with --on-conflict ours|theirs|markers, or name other paths";
            Error::invalid(format!("nothing was changed, because of a conflict; {advice}"))
        })?;
        Ok(Merge { origin: &self.origin, sent, plan })
    }

    /// Hands `show` what an apply would change, with conflicts between markers.
    pub fn review(
        &self,
        paths: &[PathBuf],
        show: impl FnOnce(Compare, Vec<Change>) -> Result<()>,
    ) -> Result<()> {
        let merge = self.merge(paths, OnConflict::Markers, false)?;
        let mut request = merge.comparison();
        request.root = Some(merge.plan.top.clone());
        let changes = merge.changes(self.sandbox.client())?;
        // Only then, since asking runs git in the sandbox.
        if changes.is_empty() && paths.is_empty() && self.has_commits(&merge)? {
            note("no file differs, but the sandbox has commits that `sandbank apply` would bring");
        }
        show(request, changes)?;
        tell(&merge, "conflicts, so that apply would change nothing", &merge.plan.conflicts);
        tell_left_behind(&merge);
        Ok(())
    }

    /// Whether files or commits wait that an apply would bring.
    pub fn has_waiting(&self) -> Result<bool> {
        let merge = self.merge(&[], OnConflict::Markers, false)?;
        Ok(!merge.plan.conflicts.is_empty()
            || !merge.changes(self.sandbox.client())?.is_empty()
            || self.has_commits(&merge)?)
    }

    fn has_commits(&self, merge: &Merge) -> Result<bool> {
        Ok(!commits::find(&self.sandbox, merge, "work")?.is_empty())
    }

    pub fn apply(&self, choices: &Choices) -> Result<()> {
        self.origin.take_turn()?;
        let (client, merge) =
            (self.sandbox.client(), self.merge(choices.paths, choices.on_conflict, false)?);
        let mut tally = Tally { is_all_or_nothing: true, ..Tally::default() };
        let [mut steps, mut left] = merge.steps(client, &merge.changes(client)?, &mut tally)?;
        if !choices.takes_all {
            left.extend(review::hold_back(&merge, &mut steps, &mut tally)?);
        }
        if choices.is_interactive {
            left.extend(ask::ask(client, &merge, &mut steps)?);
        }
        left.extend(merge.spare_folders(&mut steps, &mut tally)?);
        let fetch = |label| {
            let branches = commits::find(&self.sandbox, &merge, label)?;
            branches.iter().try_for_each(|it| it.fetch(&self.sandbox, &merge)).map(|()| branches)
        };
        let branches: Result<_> = choices.label.map_or(Ok(Vec::new()), fetch);
        let branches = branches.during(
            "cannot fetch the commits, so nothing was changed (--no-commits leaves them)",
        )?;
        let applied = self.write(&merge, &steps, &mut tally)?;

        let is_empty = applied == 0 && branches.is_empty();
        let memo = (!is_empty).then(|| serde_json::json!(branches).to_string());
        let recorded = self.record(&merge, left, false, memo);
        let advanced = branches.iter().try_for_each(|branch| {
            branch.advance(&merge)?;
            note(format_args!("the sandbox's commits are on the branch {}", branch.describe()));
            Ok(())
        });
        let files = counted(applied, "change");
        recorded.and(advanced).map_err(|it| it.after_changing(format_args!("{files} applied")))?;
        tell(&merge, "settled by --on-conflict", &merge.plan.conflicts);
        tell_left_behind(&merge);
        if tally.held > 0 {
            note(
                "`sandbank diff` shows what is held back, and `apply --no-hold-back PATH` takes it",
            );
        }
        match is_empty {
            true => note("nothing was applied"),
            false => {
                note(format_args!("applied {files}; to take that back: sandbank apply --undo"))
            }
        }
        Ok(())
    }

    /// Nothing is reviewed, since what comes back was the host's own.
    pub fn undo(&self, on_conflict: OnConflict) -> Result<()> {
        self.origin.take_turn()?;
        let (client, merge) = (self.sandbox.client(), self.merge(&[], on_conflict, true)?);
        let mut tally = Tally { is_all_or_nothing: true, ..Tally::default() };
        let [mut steps, _] = merge.steps(client, &merge.changes(client)?, &mut tally)?;
        merge.spare_folders(&mut steps, &mut tally)?;
        let files = counted(self.write(&merge, &steps, &mut tally)?, "change");
        let branches = serde_json::from_str(merge.plan.note.as_deref().unwrap_or_default());
        let branches: Vec<Branch> = branches.unwrap_or_default();
        let finished = self.record(&merge, Vec::new(), true, None).and_then(|()| {
            for branch in branches {
                let outcome = if branch.take_back(&merge)? {
                    "took back"
                } else {
                    "you have used, and so keep,"
                };
                note(format_args!("{outcome} the branch {}", branch.describe()));
            }
            Ok(())
        });
        finished.map_err(|error| error.after_changing(format_args!("{files} taken back")))?;
        tell_left_behind(&merge);
        note(format_args!("took back {files}; they wait in the sandbox again"));
        Ok(())
    }

    fn write(&self, merge: &Merge, steps: &[Step], tally: &mut Tally) -> Result<u64> {
        let merged = self.sandbox.client().snapshot(&merge.plan.snapshots.merged);
        write::write(merge, &merged, steps, tally).map_err(|error| match error.partial {
            true => error,
            false => error.during("nothing was changed"),
        })
    }

    fn record(
        &self,
        merge: &Merge,
        mut left: Vec<Step>,
        undo: bool,
        note: Option<String>,
    ) -> Result<()> {
        left.sort_by(|one, other| one.path.names().cmp(other.path.names()));
        // A folder that was not made stands for all in it.
        let unmade = left.iter().filter(|step| step.old == State::Absent);
        let unmade: HashSet<_> = unmade.map(|step| step.path.as_bytes()).collect();
        let except = left.iter().filter(|step| !unmade.contains(parent(&step.path)));
        let request = RecordApply {
            path: self.folder.remote.clone(),
            snapshots: merge.plan.snapshots.clone(),
            except: except.map(|step| step.path.clone()).collect(),
            undo,
            note,
        };
        self.sandbox.record_apply(&request, &signals::control_until_next_signal())
    }
}

fn tell_left_behind(merge: &Merge) {
    for path in &merge.plan.git_settings {
        let path = merge.origin.shown(&merge.local(path));
        note(format_args!("held back {path}: git's hooks and settings stay in the sandbox"));
    }
    tell(merge, "ignored, and applied only when named", &merge.plan.ignored);
    tell(merge, "both sides changed these caches or logs, and yours stay", &merge.plan.kept);
}

fn tell(merge: &Merge, what: &str, paths: &[RawPath]) {
    let named = paths.iter().take(NAMED_PATHS).map(|path| merge.local(path).to_string());
    let more =
        paths.len().checked_sub(NAMED_PATHS + 1).map(|more| format!("and {} more", more + 1));
    if !paths.is_empty() {
        note(format_args!("{what}: {}", named.chain(more).collect::<Vec<_>>().join(", ")));
    }
}
