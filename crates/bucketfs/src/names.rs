//! Making and removing names.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use fuser::Errno;

use crate::entry::{Body, Meta, ino_from, now_ns, random};
use crate::keys;
use crate::lookup::Status;
use crate::mount::{Answer, Mount, Need, State, Step};
use crate::nodes::{Node, ROOT};

pub struct NewNode {
    /// With the kind.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// A symlink's target.
    pub content: Vec<u8>,
}

impl State {
    /// The node is not committed yet.
    fn add_node(&mut self, parent: u64, name: &str, new: &NewNode, since: Instant) -> Step<Status> {
        self.require_writable()?;
        let is_folder = new.mode & libc::S_IFMT == libc::S_IFDIR;
        let key = self.folder_key(parent)? + name + if is_folder { "/" } else { "" };
        keys::check(&*self.bucket, &key)?;
        let found = self.find(parent, name, since)?;
        if found.ino.is_some() {
            return Err(Errno::EEXIST.into());
        }
        self.require_room_in_ledger()?;

        let above = self.nodes.get(parent)?.meta;
        let inherits_group = above.mode & libc::S_ISGID != 0;
        let meta = Meta {
            ino: ino_from(random()),
            mode: new.mode | if inherits_group && is_folder { libc::S_ISGID } else { 0 },
            uid: new.uid,
            gid: if inherits_group { above.gid } else { new.gid },
            modified_ns: now_ns(),
            changed_ns: now_ns(),
        };
        let mut node = Node::new(meta, None);
        (node.size, node.dirty) = (new.content.len() as u64, !is_folder);
        if node.size > 0 {
            let blob = self.cache.create()?;
            blob.reserve(node.size).map_err(Need::Room)?;
            blob.file()?.write_all_at(&new.content, 0)?;
            node.blob = Some(blob);
        }
        if is_folder {
            self.view.set_empty(&key, found.at);
        }
        let ino = self.nodes.add(parent, name, node);
        self.nodes.get_mut(parent)?.meta.mark_modified();
        Ok(self.hand_out(ino, found.at)?)
    }

    /// A file that is open must stay readable once its object is gone, if the cache can hold it.
    pub fn require_content_if_open(&mut self, ino: u64) -> Step<()> {
        let node = self.nodes.get(ino)?;
        if node.handles == 0 || node.remote().is_none() {
            return Ok(());
        }
        let size = crate::cache::on_disk(node.size);
        if self.evict_for(size) { Err(Need::Content(ino)) } else { Ok(()) }
    }

    /// Takes a node out of the tree, and returns the version that its key is based on.
    pub fn unlink_node(&mut self, ino: u64) -> Answer<Option<String>> {
        self.nodes.detach(ino);
        self.ledger.set_draft(ino, None);
        let node = self.nodes.get_mut(ino)?;
        node.meta.mark_changed();
        Ok(node.base.take())
    }

    /// A folder with no marker would vanish with its last key.
    pub fn after_removal_from(&mut self, parent: u64) -> Answer<()> {
        let key = self.folder_key(parent)?;
        let node = self.nodes.get_mut(parent)?;
        node.meta.mark_modified();
        if parent != ROOT && node.body.is_none() && !self.is_surely_occupied(&key) {
            self.commit(parent)?;
        }
        Ok(())
    }

    /// Enters a node's present state in the ledger.
    pub fn commit(&mut self, ino: u64) -> Answer<()> {
        let key = self.nodes.key(ino);
        let node = self.nodes.get_mut(ino)?;
        let was_dirty = std::mem::take(&mut node.dirty);
        let Some(key) = key.filter(|_| ino != ROOT) else { return Ok(()) };
        if was_dirty || node.body.is_none() {
            let blob = node.blob.as_ref().filter(|_| node.size > 0);
            node.body = Some(blob.map_or(Body::Empty, |blob| Body::Local(blob.freeze(node.size))));
            node.rewritten = false;
        }
        self.ledger.set(&key, node.committed(), node.base.clone());
        self.ledger.set_draft(ino, None);
        Ok(())
    }
}

impl Mount {
    /// Makes a folder, a symlink or an empty file.
    pub async fn make(self: &Arc<Self>, parent: u64, name: &str, new: NewNode) -> Answer<Status> {
        let since = self.fresh_enough();
        self.attempt(since, |state| {
            let status = state.add_node(parent, name, &new, since)?;
            state.commit(status.meta.ino)?;
            Ok(status)
        })
        .await
    }

    /// Makes a file and opens it.
    pub async fn create(
        self: &Arc<Self>,
        parent: u64,
        name: &str,
        new: NewNode,
        flags: i32,
    ) -> Answer<(Status, u64)> {
        let since = self.fresh_enough();
        let made = self.attempt(since, |state| {
            let status = state.add_node(parent, name, &new, since)?;
            let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
            if !writes {
                state.commit(status.meta.ino)?;
            }
            Ok((status, state.add_handle(status.meta.ino, writes, writes)?))
        });
        // If it has appeared since the kernel looked, this makes the kernel look again.
        let may_exist = flags & libc::O_EXCL == 0;
        made.await.map_err(
            |errno| if errno == Errno::EEXIST && may_exist { Errno::ESTALE } else { errno },
        )
    }

    pub async fn remove_name(
        self: &Arc<Self>,
        parent: u64,
        name: &str,
        is_folder: bool,
    ) -> Answer<()> {
        let since = self.fresh_enough();
        let step = |state: &mut State, keeps_content: bool| {
            state.require_writable()?;
            let ino = state.find(parent, name, since)?.ino.ok_or(Errno::ENOENT)?;
            let key = state.nodes.key(ino).ok_or(Errno::ENOENT)?;
            match (is_folder, keys::is_folder(&key)) {
                (true, true) => state.require_empty(&key, since)?,
                (true, false) => return Err(Errno::ENOTDIR.into()),
                (false, true) => return Err(Errno::EISDIR.into()),
                (false, false) if keeps_content => state.require_content_if_open(ino)?,
                (false, false) => {}
            }
            if !state.ledger.changes.contains_key(&key) {
                state.require_room_in_ledger()?;
            }
            let base = state.unlink_node(ino)?;
            state.ledger.set(&key, None, base);
            Ok(state.after_removal_from(parent)?)
        };
        let removed = match self.attempt(since, |state| step(state, true)).await {
            Err(Errno::ESTALE) => self.attempt(since, |state| step(state, false)).await,
            removed => removed,
        };
        self.progress.notify_waiters();
        removed
    }
}
