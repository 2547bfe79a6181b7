//! The mounts of a `RUN`. None is a mount of the kernel's: its files are put in the tree that the
//! command starts from, and taken out of the one that it leaves. So they work on any server, and a
//! cache is a snapshot like the steps. For a secret, only a link to `/dev/shm` is put there.

use sandbank_api::{RawPath, Result, WORKSPACE};
use sandbank_archive::DockerIgnore;
use sandbank_history::build::{Covered, Destination, Editor, HiddenAccount, Picked, Source};
use sandbank_store::Snapshot;

use super::Stage;
use super::copy::Origin;
use super::store::{Job, key_of};
use crate::history::rule_for;

#[derive(Clone)]
pub struct Mount {
    /// Absolute.
    pub target: RawPath,
    pub kind: MountKind,
    pub mode: u32,
    /// `UID:GID`.
    pub owner: String,
}

#[derive(Clone)]
pub enum MountKind {
    Bind {
        from: Origin,
        source: String,
    },
    /// `first` fills it while it has never been used.
    Cache {
        id: String,
        first: Option<(Origin, String)>,
        is_read_only: bool,
    },
    Empty,
    Secret {
        id: String,
    },
}

/// The mounts of one command, with the files that they start with.
#[derive(Default)]
pub struct Layout {
    mounts: Vec<(Mount, Option<Picked>)>,
    sources: Vec<Snapshot>,
    pub hides_user: bool,
    /// What bears on the step's key.
    pub inputs: Vec<String>,
    covered: Vec<Covered>,
    hidden: HiddenAccount,
}

/// Where the secret of the mount with this number really is.
pub fn place_in_memory(number: usize) -> String {
    format!("/dev/shm/.secret-{number}")
}

fn cache_key(id: &str) -> String {
    key_of(("cache", id))
}

impl Layout {
    pub fn new(job: &Job, mounts: Vec<Mount>, hides_user: bool) -> Result<Self> {
        let mut layout = Self { hides_user, ..Self::default() };
        for mount in mounts {
            let (input, picked) = match &mount.kind {
                MountKind::Bind { from, source } => {
                    let (picked, image_id) = layout.pick(job, from, source)?;
                    (format!("bind {image_id} {:?}", picked.as_ref().map(Picked::digest)), picked)
                }
                MountKind::Cache { id, .. } => (format!("cache {id}"), None),
                MountKind::Empty => ("empty".into(), None),
                MountKind::Secret { id } => (format!("secret {id}"), None),
            };
            layout.inputs.push(format!("{:?}", (input, &mount.target, mount.mode, &mount.owner)));
            layout.mounts.push((mount, picked));
        }
        Ok(layout)
    }

    pub fn is_empty(&self) -> bool {
        self.mounts.is_empty() && !self.hides_user
    }

    /// Rules that keep credentials out of every snapshot: what a `tmpfs` holds, and the file that an
    /// edit such as `sed -i` leaves in place of a secret's link.
    pub fn exclusions(&self) -> Vec<String> {
        let all = self.mounts.iter().zip(&self.covered);
        all.filter_map(|((mount, _), place)| match mount.kind {
            MountKind::Empty => Some(format!("{}/*", rule_for(&place.path))),
            MountKind::Secret { .. } => Some(rule_for(&place.path)),
            MountKind::Bind { .. } | MountKind::Cache { .. } => None,
        })
        .collect()
    }

    fn pick(&mut self, job: &Job, from: &Origin, path: &str) -> Result<(Option<Picked>, String)> {
        let opened = from.open(job)?;
        self.sources.extend(opened.snapshot);
        let picked = opened.source.pick(path, false, &DockerIgnore::default(), job.stop)?.pop();
        Ok((picked, opened.image_id))
    }

    /// Gives the snapshot that the command is to start from.
    pub fn lay_out(&mut self, job: &Job, stage: &Stage) -> Result<Snapshot> {
        for index in 0..self.mounts.len() {
            let MountKind::Cache { id, first, .. } = self.mounts[index].0.kind.clone() else {
                continue;
            };
            self.mounts[index].1 = match (job.cached(&cache_key(&id))?, first) {
                (Some(kept), _) => {
                    let source = Source::whole(stage.image.under(&kept), WORKSPACE);
                    self.sources.push(kept);
                    source.pick("", false, &DockerIgnore::default(), job.stop)?.pop()
                }
                (None, Some((from, path))) => self.pick(job, &from, &path)?.0,
                (None, None) => None,
            };
        }
        // The outer ones first.
        let mut order: Vec<_> = self.mounts.iter().enumerate().collect();
        order.sort_by_key(|(_, (mount, _))| mount.target.names().count());
        let mut covered = vec![None; order.len()];
        let laid_out = job.step(stage, "", &self.sources, |editor| {
            if self.hides_user {
                self.hidden = HiddenAccount::hide(editor)?;
            }
            for (number, (mount, picked)) in order {
                let place = covered[number].insert(editor.cover(&mount.target)?);
                fill(editor, stage, (number, mount), picked.as_ref(), &place.path)?;
            }
            Ok(())
        })?;
        self.covered = covered.into_iter().flatten().collect();
        Ok(laid_out)
    }

    /// `after` is the stage as the command left it. Of two builds that use one cache at once, the
    /// later one's stays.
    pub fn keep_caches(&self, job: &Job, after: &Stage) -> Result<()> {
        let (view, bare) = (after.view(), Stage { snapshot: None, ..after.clone() });
        for ((mount, _), Covered { path }) in self.mounts.iter().zip(&self.covered) {
            let MountKind::Cache { id, is_read_only: false, .. } = &mount.kind else { continue };
            let source = Source { top: path.clone(), ..Source::whole(view.clone(), "/") };
            let is_there = view.lookup(path)?.is_some_and(|node| node.folder().is_some());
            let all = is_there.then(|| source.pick("", false, &DockerIgnore::default(), job.stop));
            let all = all.transpose()?.unwrap_or_default();
            job.step(&bare, &cache_key(id), after.snapshot.as_slice(), |editor| {
                let to = Destination { path: WORKSPACE.into(), ..Destination::default() };
                editor.put_empty_folder(&to.path, 0o755, (0, 0))?;
                all.iter().try_for_each(|picked| editor.copy(picked, &to))
            })?;
        }
        Ok(())
    }

    /// Gives the step's snapshot.
    pub fn clear_away(
        &self,
        job: &Job,
        [before, after]: [&Stage; 2],
        key: &str,
    ) -> Result<Snapshot> {
        let mut covered: Vec<_> = self.covered.iter().collect();
        covered.sort_by_key(|place| std::cmp::Reverse(place.path.names().count()));
        job.step(after, key, before.snapshot.as_slice(), |editor| {
            covered.iter().try_for_each(|place| editor.uncover(place, &before.view()))?;
            self.hidden.put_back(editor, &before.view())
        })
    }

    /// The files as a failed command left them, with its mounts, and with the account `user`.
    pub fn keep_failure(&self, job: &Job, [before, after]: [&Stage; 2]) -> Result<Snapshot> {
        job.keep_edited(after, |editor| self.hidden.put_back(editor, &before.view()))
    }
}

fn fill(
    editor: &mut Editor,
    stage: &Stage,
    (number, mount): (usize, &Mount),
    picked: Option<&Picked>,
    path: &RawPath,
) -> Result<()> {
    let owner = match &mount.kind {
        MountKind::Secret { .. } => return editor.put_link(path, &place_in_memory(number)),
        MountKind::Bind { from, .. } => stage.owner(from.default_owner())?,
        MountKind::Cache { .. } | MountKind::Empty => {
            let owner = stage.owner(Some(&mount.owner))?.unwrap_or_default();
            editor.put_empty_folder(path, mount.mode, owner)?;
            None
        }
    };
    let to = Destination { path: path.clone(), owner, ..Destination::default() };
    picked.map_or(Ok(()), |picked| editor.copy(picked, &to))
}
