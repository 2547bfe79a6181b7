//! Waiting for uploads: flush, fsync, and writers that need room.

use std::time::{Duration, Instant};

use fuser::Errno;
use sandbank_api::limits::MAX_PENDING_LISTED;
use sandbank_api::{Backlog, Conflict, Error, ErrorCode, PendingChange, RawPath, Result};

use crate::entry::Body;
use crate::journal::SavedConflict;
use crate::keys;
use crate::ledger::Change;
use crate::mount::{Answer, Mount, Need, State, Step};

/// With more changes than this waiting, new ones wait too, so that memory stays bounded.
const MAX_CHANGES: usize = 100_000;
/// After a failure, a wait goes on until nothing has been uploaded for this long.
const PATIENCE: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(250);
const SET_ASIDE: &str = "an import that has not finished has set the old file aside";
const MAX_NAMED: usize = 20;

#[derive(Clone, Copy)]
enum Scope {
    /// Wherever it is moved meanwhile.
    File(u64),
    Folder(u64),
}

impl State {
    pub fn require_room_in_ledger(&self) -> Step<()> {
        if self.ledger.changes.len() < MAX_CHANGES { Ok(()) } else { Err(Need::Room(0)) }
    }

    /// Drops copies of objects until `bytes` are free. Returns whether they are.
    pub fn evict_for(&mut self, bytes: u64) -> bool {
        while self.cache.free() < bytes && self.nodes.evict_one() {}
        self.cache.free() >= bytes
    }

    fn uploads<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = (&'a String, &'a Change)> {
        self.ledger.within(folder).filter(|(key, _)| !keys::is_staged(key))
    }

    /// Gives `look` the changes in `scope` that hold an edit from `clock` or before.
    fn awaited<T>(
        &self,
        scope: Scope,
        clock: u64,
        look: impl FnOnce(&mut dyn Iterator<Item = (&String, &Change)>) -> T,
    ) -> T {
        let (Scope::File(ino) | Scope::Folder(ino)) = scope;
        let Some(key) = self.nodes.key(ino) else { return look(&mut std::iter::empty()) };
        let is_folder = matches!(scope, Scope::Folder(_));
        let changes = self.ledger.within(&key).take_while(|(other, _)| is_folder || **other == key);
        look(&mut changes.filter(|(key, change)| change.earliest <= clock && !keys::is_staged(key)))
    }

    /// A wait ends once all that it waits for has failed, or some has and nothing moves.
    fn reason_to_give_up(&self, scope: Scope, clock: u64, began: Instant) -> Option<String> {
        let failure = |change: &Change| change.error.clone().filter(|(at, _)| *at >= began);
        let (mut cause, mut is_any_hopeful, mut is_any_sent) = (None, false, false);
        self.awaited(scope, clock, |all| {
            for (key, change) in all {
                let holders = self.ledger.holders.get(key).into_iter().flatten();
                let holders = holders.filter_map(|key| self.ledger.changes.get_key_value(key));
                for (key, change) in holders.map(|(key, c)| (key, &**c)).chain([(key, change)]) {
                    is_any_sent |= change.busy;
                    match failure(change) {
                        Some((_, message)) => cause = Some(message),
                        None if keys::is_staged(key) => cause = Some(SET_ASIDE.to_owned()),
                        None => is_any_hopeful |= change.busy || change.due.is_some(),
                    }
                }
            }
        });
        let has_stalled = self.has_stalled(began);
        match cause {
            Some(cause) => (has_stalled || !is_any_hopeful).then_some(cause),
            // They are queued behind other changes, which may be failing.
            None if has_stalled && !is_any_sent => {
                Some(self.ledger.changes.values().find_map(|change| failure(change))?.1)
            }
            None => None,
        }
    }

    fn has_stalled(&self, began: Instant) -> bool {
        self.succeeded_at.map_or(began, |at| at.max(began)).elapsed() > PATIENCE
    }
}

impl Mount {
    async fn wait_for(&self, scope: Scope) -> Result<()> {
        let began = Instant::now();
        let mut next_look = began + PATIENCE;
        let clock = self.edit(|state| {
            let clock = state.ledger.clock;
            let keys: Vec<_> =
                state.awaited(scope, clock, |all| all.map(|(key, _)| key.clone()).collect());
            keys.iter().for_each(|key| state.ledger.hurry(key));
            clock
        });
        loop {
            let progress = self.progress.notified();
            {
                let state = self.state.lock();
                if state.awaited(scope, clock, |all| all.next().is_none()) {
                    return Ok(());
                }
                let mut cause = self.stopping.is_cancelled().then(|| "the mount is closed".into());
                // This looks at every change, so it is not done after each upload.
                if cause.is_none() && Instant::now() >= next_look {
                    next_look = Instant::now() + LOOK_AGAIN;
                    cause = state.reason_to_give_up(scope, clock, began);
                }
                if let Some(cause) = cause {
                    let count = state.awaited(scope, clock, |all| all.count());
                    let files = state.awaited(scope, clock, |all| {
                        self.name_some(all.map(|(key, _)| key), count)
                    });
                    let message =
                        format!("not in the bucket yet, and still being tried: {files}: {cause}");
                    return Err(Error::new(ErrorCode::MountFailed, message));
                }
            }
            let _ = tokio::time::timeout(LOOK_AGAIN, progress).await;
        }
    }

    pub async fn flush(&self, report_conflicts: bool) -> Result<()> {
        self.edit(|state| {
            for ino in state.nodes.writing.clone() {
                let _ = state.commit_if_dirty(ino);
            }
        });
        self.wait_for(Scope::Folder(crate::nodes::ROOT)).await?;
        if !report_conflicts {
            return Ok(());
        }
        let conflicts = self.edit(|state| state.ledger.take_conflicts());
        if conflicts.is_empty() {
            return Ok(());
        }
        let told = conflicts.iter().map(|conflict| match self.conflict(conflict) {
            Conflict { path, kept_as: Some(copy) } => {
                format!("{path} (the sandbox's content is in {copy})")
            }
            Conflict { path, kept_as: None } => {
                format!("{path} (the sandbox's change was dropped)")
            }
        });
        let files = first_few(told, conflicts.len());
        Err(Error::new(
            ErrorCode::VersionConflict,
            format!("the bucket keeps another version of {files}"),
        ))
    }

    pub async fn sync_file(&self, ino: u64) -> Answer<()> {
        self.edit(|state| state.commit_if_dirty(ino))?;
        self.wait_for(Scope::File(ino)).await.map_err(|_| Errno::EIO)?;
        let conflicted = std::mem::take(&mut self.state.lock().nodes.get_mut(ino)?.conflicted);
        if conflicted { Err(Errno::ESTALE) } else { Ok(()) }
    }

    pub async fn sync_folder(&self, ino: u64) -> Answer<()> {
        self.wait_for(Scope::Folder(ino)).await.map_err(|_| Errno::EIO)
    }

    /// Returns when there is room, or after an upload that may have made a difference.
    pub async fn make_room(&self, bytes: u64) -> Answer<()> {
        let began = Instant::now();
        loop {
            let progress = self.progress.notified();
            {
                let mut state = self.state.lock();
                let fits = state.evict_for(bytes);
                if fits && (bytes > 0 || state.require_room_in_ledger().is_ok())
                    || state.succeeded_at.is_some_and(|at| at > began)
                {
                    return Ok(());
                }
                let helps = |change: &Change| {
                    fits || change.busy || matches!(change.body(), Some(Body::Local(_)))
                };
                let is_failing =
                    state.failed_at.is_some_and(|at| at > began) && state.has_stalled(began);
                if is_failing
                    || self.stopping.is_cancelled()
                    || !state.uploads("").any(|(_, change)| helps(change))
                {
                    return Err(Errno::ENOSPC);
                }
            }
            let _ = tokio::time::timeout(LOOK_AGAIN, progress).await;
        }
    }

    /// The cache's size, and what a writer could use of it without waiting for an upload.
    pub fn room(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.cache.limit, (state.cache.free() + state.nodes.spare_bytes()).min(state.cache.limit))
    }

    pub fn backlog(&self) -> Backlog {
        let state = self.state.lock();
        let open = state.nodes.writing.iter().filter_map(|&ino| {
            let node = state.nodes.get(ino).ok().filter(|node| node.dirty)?;
            Some((state.nodes.key(ino).filter(|key| !keys::is_staged(key))?, node.size))
        });
        let open: std::collections::BTreeMap<_, _> = open.collect();
        let entered = state.uploads("").map(|(key, change)| {
            let local = change.body().filter(|body| body.stored().is_none());
            let size = open.get(key).copied().unwrap_or(local.map_or(0, Body::size));
            (key, size, change.error.as_ref().map(|(_, message)| message))
        });
        let only_open = open.iter().filter(|(key, _)| !state.ledger.changes.contains_key(*key));
        let mut all: Vec<_> =
            entered.chain(only_open.map(|(key, &size)| (key, size, None))).collect();
        all.sort_by_key(|(_, _, error)| error.is_none());
        let listed = all.iter().take(MAX_PENDING_LISTED);
        Backlog {
            pending_count: all.len() as u64,
            pending_bytes: all.iter().map(|(_, size, _)| size).sum(),
            pending: listed
                .map(|(key, _, error)| PendingChange {
                    path: self.path(key),
                    error: error.cloned(),
                })
                .collect(),
            conflicts: state
                .ledger
                .conflicts
                .iter()
                .map(|conflict| self.conflict(conflict))
                .collect(),
        }
    }

    fn conflict(&self, saved: &SavedConflict) -> Conflict {
        Conflict {
            path: self.path(&saved.key),
            kept_as: saved.kept_as.as_ref().map(|key| self.path(key)),
        }
    }

    fn path(&self, key: &str) -> RawPath {
        self.options.path.join(keys::bare(key))
    }

    pub fn name_some<'a>(&self, keys: impl Iterator<Item = &'a String>, count: usize) -> String {
        first_few(keys.map(|key| self.path(key).to_string()), count)
    }
}

fn first_few(items: impl Iterator<Item = String>, count: usize) -> String {
    let named = items.take(MAX_NAMED).collect::<Vec<_>>().join(", ");
    if count > MAX_NAMED { format!("{named} and {} more", count - MAX_NAMED) } else { named }
}
