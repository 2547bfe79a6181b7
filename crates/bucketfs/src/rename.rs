//! Renames. A folder's is entered whole, as one change for each key below it, so it is atomic in
//! the mount and in the journal, and resumes like any other change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use fuser::Errno;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandbank_api::Result;
use sandbank_bucket::Object;

use crate::entry::{Body, Entry, Meta};
use crate::keys;
use crate::mount::{Answer, Mount, Objects, State, Step, errno};
use crate::view::Known;

/// A folder with more keys gives `EXDEV`, on which `mv` moves it file by file.
const MAX_KEYS: usize = 100_000;
const REQUESTS_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub struct Rename<'a> {
    pub from: (u64, &'a str),
    pub to: (u64, &'a str),
    pub may_replace: bool,
}

struct Checked {
    ino: u64,
    replaced: Option<u64>,
    from: String,
    to: String,
    target_known_at: Instant,
}

/// Ends the recording of uploads below a folder.
struct Scan<'a>(&'a Mount, u64);

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        self.0.state.lock().scans.remove(&self.1);
    }
}

impl Mount {
    pub async fn rename(self: &Arc<Self>, rename: Rename<'_>) -> Answer<()> {
        let since = self.fresh_enough();
        let mut scanned: Option<(Scan, String, Objects)> = None;
        loop {
            let unscanned = self.attempt(since, |state| {
                let Some(checked) = state.check_rename(rename, since)? else { return Ok(None) };
                let mut stored = Objects::new();
                if keys::is_folder(&checked.from) && !keys::is_staged(&checked.from) {
                    match scanned.as_mut().filter(|(_, folder, _)| *folder == checked.from) {
                        Some((scan, _, found)) => {
                            stored.append(found);
                            let meanwhile = state.scans.remove(&scan.1).unwrap_or_default().1;
                            stored.retain(|key, _| !meanwhile.contains_key(key));
                            stored.extend(meanwhile.into_iter().filter(|(_, now)| now.is_some()));
                        }
                        None => {
                            let id = state.new_id();
                            state.scans.insert(id, (checked.from.clone(), Objects::new()));
                            return Ok(Some((id, checked.from)));
                        }
                    }
                }
                state.apply_rename(rename, checked, stored)?;
                Ok(None)
            });
            let Some((id, folder)) = unscanned.await? else { return Ok(()) };
            let scan = Scan(self, id);
            let found = self.scan(&folder).await?;
            scanned = Some((scan, folder, found));
        }
    }

    /// Every key below `top`, with its attributes. A folder with no marker is there as `None`.
    async fn scan(&self, top: &str) -> Answer<Objects> {
        let (mut found, mut level) = (Objects::new(), vec![top.to_owned()]);
        while !level.is_empty() {
            found.extend(level.iter().map(|folder| (folder.clone(), None)));
            let folders = stream::iter(std::mem::take(&mut level));
            let mut listed =
                folders.map(|folder| self.scan_level(folder)).buffer_unordered(REQUESTS_AT_ONCE);
            while let Some((objects, folders)) = listed.try_next().await.map_err(|e| errno(&e))? {
                found.extend(objects.into_iter().map(|object| (object.key.clone(), Some(object))));
                level.extend(folders);
                if found.len() + level.len() > MAX_KEYS {
                    return Err(Errno::EXDEV);
                }
            }
        }
        let lacks_attributes = |object: &&Arc<Object>| object.attributes.is_none();
        let lacking: Vec<_> =
            found.values().flatten().filter(lacks_attributes).map(|o| o.key.clone()).collect();
        let heads =
            stream::iter(lacking).map(|key| async move { (self.bucket.head(&key).await, key) });
        let mut heads = heads.buffer_unordered(REQUESTS_AT_ONCE);
        while let Some((object, key)) = heads.next().await {
            found.insert(key, object.map_err(|error| errno(&error))?.map(Arc::new));
        }
        Ok(found)
    }

    async fn scan_level(&self, folder: String) -> Result<(Vec<Arc<Object>>, Vec<String>)> {
        if let Some(known) = self.state.lock().level_from_view(&folder, self.fresh()) {
            return Ok(known);
        }
        let is_shown =
            |key: &str| key.strip_prefix(&folder).is_some_and(|n| keys::is_shown(keys::bare(n)));
        let (mut objects, mut folders, mut token) = (Vec::new(), Vec::new(), None);
        loop {
            let page = self.bucket.list(&folder, token.as_deref()).await?;
            let own = page.objects.into_iter().filter(|o| o.key == folder || is_shown(&o.key));
            objects.extend(own.map(Arc::new));
            folders.extend(page.folders.into_iter().filter(|key| is_shown(key)));
            token = page.next;
            if token.is_none() || objects.len() + folders.len() > MAX_KEYS {
                return Ok((objects, folders));
            }
        }
    }
}

impl State {
    fn level_from_view(
        &self,
        folder: &str,
        since: Instant,
    ) -> Option<(Vec<Arc<Object>>, Vec<String>)> {
        let known = self.view.peek(folder).filter(|known| known.is_complete(since))?;
        let (mut objects, mut folders) = (Vec::new(), Vec::new());
        if !self.ledger.changes.contains_key(folder) {
            match self.view.get(folder, since)?.0 {
                Known::Object(marker) => objects.push(marker),
                Known::Folder => return None,
                Known::Bare | Known::Absent => {}
            }
        }
        for (name, fact) in known.shown() {
            match &fact.known {
                Known::Object(object) if !keys::is_folder(name) => objects.push(object.clone()),
                _ => folders.push(format!("{folder}{name}")),
            }
        }
        Some((objects, folders))
    }

    /// `None` if both names are the same.
    fn check_rename(&mut self, rename: Rename, since: Instant) -> Step<Option<Checked>> {
        self.require_writable()?;
        let ino = self.find(rename.from.0, rename.from.1, since)?.ino.ok_or(Errno::ENOENT)?;
        let from = self.nodes.key(ino).ok_or(Errno::ENOENT)?;
        let is_folder = keys::is_folder(&from);
        let to = self.folder_key(rename.to.0)? + rename.to.1 + if is_folder { "/" } else { "" };
        keys::check(&*self.bucket, &to)?;
        let target = self.find(rename.to.0, rename.to.1, since)?;
        let refusal = match target.ino.map(|old| self.nodes.get(old)).transpose()? {
            Some(_) if !rename.may_replace => Some(Errno::EEXIST),
            Some(_) if from == to => return Ok(None),
            _ if is_folder && to.starts_with(&from) => Some(Errno::EINVAL),

            Some(old) if old.meta.is_folder() && !is_folder => Some(Errno::EISDIR),
            Some(old) if !old.meta.is_folder() && is_folder => Some(Errno::ENOTDIR),
            _ => None,
        };
        if let Some(errno) = refusal {
            return Err(errno.into());
        }
        match target.ino {
            Some(_) if is_folder => self.require_empty(&to, since)?,
            Some(old) => self.require_content_if_open(old)?,
            None => {}
        }
        if !keys::is_staged(&from) {
            self.require_room_in_ledger()?;
        }
        Ok(Some(Checked { ino, replaced: target.ino, from, to, target_known_at: target.at }))
    }

    fn apply_rename(&mut self, rename: Rename, checked: Checked, stored: Objects) -> Answer<()> {
        let Checked { ino, replaced, from, to, target_known_at } = checked;
        let moves =
            if keys::is_folder(&from) { self.moves_below(&from, stored) } else { Moves::new() };
        let moved = |key: &str| format!("{to}{}", &key[from.len()..]);
        moves.keys().try_for_each(|key| keys::check(&*self.bucket, &moved(key)))?;

        let target_base = replaced.map(|old| self.unlink_node(old)).transpose()?.flatten();
        if keys::is_folder(&from) {
            self.outdate_unmoved(ino, &moves);
            for (key, (entry, base)) in moves {
                let target = moved(&key);
                if keys::is_folder(&key) {
                    self.view.set_empty(&target, target_known_at);
                }
                match entry {
                    Some(entry) => self.ledger.rename(entry, (&key, base), (&target, None)),
                    None => self.ledger.set(&key, None, base),
                }
            }
        } else {
            // A rename publishes a file, so it counts as a close.
            self.nodes.get_mut(ino)?.meta.mark_changed();
            if self.nodes.get(ino)?.dirty {
                self.commit(ino)?;
            }
            let node = self.nodes.get_mut(ino)?;
            let entry = node.committed().ok_or(Errno::EIO)?;
            self.ledger.rename(entry, (&from, node.base.take()), (&to, target_base));
        }
        self.nodes.attach(ino, rename.to.0, rename.to.1);
        for open in self.ledger.drafts.keys().copied().collect::<Vec<_>>() {
            self.renew_draft(open);
        }
        self.nodes.get_mut(rename.to.0)?.meta.mark_modified();
        self.after_removal_from(rename.from.0)
    }

    fn moves_below(&self, folder: &str, stored: Objects) -> Moves {
        let mut moves = Moves::new();
        for (key, object) in stored {
            let node = self.nodes.at(&key).and_then(|ino| self.nodes.get(ino).ok());
            let Some(object) = object else {
                // A folder with no marker gets one, which also takes back any removal of its new key.
                if keys::is_folder(&key) {
                    let bare = || Meta::of_bare_folder(&key, &self.options, self.opened_ns);
                    let entry =
                        Entry { meta: node.map_or_else(bare, |node| node.meta), body: Body::Empty };
                    moves.insert(key, (Some(entry), None));
                }
                continue;
            };
            let is_folder = keys::is_folder(&key);
            let same = node.filter(|n| is_folder || n.body.as_ref().is_some_and(|b| b.is(&object)));
            let meta = same.map_or_else(|| Meta::of_object(&object, &self.options), |n| n.meta);
            let base = Some(object.version.clone());
            let body = if is_folder { Body::Empty } else { Body::Stored(object) };
            moves.insert(key, (Some(Entry { meta, body }), base));
        }
        for (key, change) in self.ledger.within(folder) {
            match &change.want {
                Some(entry) => moves.insert(key.clone(), (Some(entry.clone()), None)),
                None => moves.remove(key),
            };
        }
        for &ino in &self.nodes.writing {
            if let Some(key) = self.nodes.key(ino).filter(|key| key.starts_with(folder))
                && let Ok(node) = self.nodes.get(ino)
            {
                moves.insert(key, (node.committed(), node.base.clone()));
            }
        }
        moves
    }

    /// Drops the nodes below `folder` that show other versions than those being moved.
    fn outdate_unmoved(&mut self, folder: u64, moves: &Moves) {
        let mut below = vec![folder];
        while let Some(ino) = below.pop() {
            let key = self.nodes.key(ino).unwrap_or_default();
            let Ok(node) = self.nodes.get_mut(ino) else { continue };
            below.extend(node.children.values());
            node.base = None;
            let moved = moves.get(&key).and_then(|(entry, _)| entry.as_ref());
            let is_moved = moved.is_some_and(|entry| match &entry.body {
                Body::Stored(object) => node.body.as_ref().is_some_and(|body| body.is(object)),
                _ => true,
            });
            if !is_moved && !node.meta.is_folder() && node.writers == 0 {
                self.nodes.outdate(ino);
            }
        }
    }
}

/// For each key that moves, what it holds (`None` for a new file that is still open) and its base.
type Moves = BTreeMap<String, (Option<Entry>, Option<String>)>;
