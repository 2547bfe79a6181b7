//! Opening, changing and closing files.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use fuser::Errno;

use crate::cache::{Blob, on_disk};
use crate::journal::{SavedBody, SavedDraft, SavedEntry};
use crate::keys;
use crate::ledger::Draft;
use crate::lookup::Status;
use crate::mount::{Answer, Mount, Need, State, Step, disk_errno};
use crate::upload::LARGE;
use crate::view::Known;

pub struct OpenFile {
    ino: u64,
    writes: bool,
    has_written: bool,
}

#[derive(Clone, Copy, Default)]
pub struct NewAttributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub modified_ns: Option<i64>,
    /// The handle of an `ftruncate`.
    pub handle: Option<u64>,
}

impl State {
    pub fn add_handle(&mut self, ino: u64, writes: bool, has_written: bool) -> Answer<u64> {
        let node = self.nodes.get_mut(ino)?;
        (node.handles, node.was_opened) = (node.handles + 1, true);
        if writes {
            node.writers += 1;
            self.nodes.writing.insert(ino);
        }
        let handle = self.new_id();
        self.files.insert(handle, OpenFile { ino, writes, has_written });
        Ok(handle)
    }

    /// The node's blob, with room for `size` bytes and free to be changed from `offset` on.
    fn blob_to_change(&mut self, ino: u64, offset: u64, size: u64) -> Step<Arc<Blob>> {
        if on_disk(size) > self.cache.limit {
            return Err(Errno::ENOSPC.into());
        }
        let node = self.nodes.get_mut(ino)?;
        let blob = match &node.blob {
            _ if node.loading.is_some() => return Err(Need::Content(ino)),
            Some(blob) if !blob.is_frozen_at(offset) => blob.clone(),
            _ if node.size == 0 => node.blob.insert(self.cache.create()?).clone(),
            _ => return Err(Need::Content(ino)),
        };
        blob.reserve(size).map_err(Need::Room)?;
        Ok(blob)
    }

    /// Comes before the content changes from `offset` on.
    fn mark_dirty(&mut self, ino: u64, handle: Option<u64>, offset: u64) -> Step<()> {
        if let Some(file) = handle.and_then(|handle| self.files.get_mut(&handle)) {
            file.has_written = true;
        }
        let node = self.nodes.get_mut(ino)?;
        node.dirty = true;
        node.meta.mark_modified();
        if !node.rewritten && node.body.as_ref().is_some_and(|body| offset < body.size()) {
            node.rewritten = true;
            self.renew_draft(ino);
            self.ledger.save()?;
        }
        Ok(())
    }

    pub fn write(&mut self, ino: u64, handle: u64, offset: u64, data: &[u8]) -> Step<()> {
        let end = offset.checked_add(data.len() as u64).ok_or(Errno::EFBIG)?;
        let before = self.nodes.get(ino)?.size;
        let file = self.blob_to_change(ino, offset, before.max(end))?.file()?;
        self.mark_dirty(ino, Some(handle), offset)?;
        if let Err(error) = file.write_all_at(data, offset) {
            let _ = file.set_len(before);
            return Err(error.into());
        }
        self.nodes.get_mut(ino)?.size = before.max(end);
        Ok(())
    }

    /// The kernel does this itself before a write, unless the write is direct.
    pub fn drop_set_id_bits(&mut self, ino: u64) {
        if let Ok(node) = self.nodes.get_mut(ino) {
            let runs_as_group = node.meta.mode & libc::S_IXGRP != 0;
            node.meta.mode &= !(libc::S_ISUID | if runs_as_group { libc::S_ISGID } else { 0 });
        }
    }

    pub fn resize(&mut self, ino: u64, handle: Option<u64>, size: u64) -> Step<()> {
        let node = self.nodes.get_mut(ino)?;
        let before = node.size;
        if size == before {
            node.meta.mark_modified();
            return Ok(());
        }
        if size == 0 && node.loading.is_none() {
            (node.blob, node.size) = (None, 0);
            return self.mark_dirty(ino, handle, 0);
        }
        let kept = size.min(before);
        let file = self.blob_to_change(ino, kept, size)?.file()?;
        self.mark_dirty(ino, handle, kept)?;
        file.set_len(size)?;
        self.nodes.get_mut(ino)?.size = size;
        if size < before {
            self.renew_draft(ino);
        }
        Ok(())
    }

    /// For each `close`. The kernel does not say whether other descriptors remain until later,
    /// with a release that nobody waits for.
    pub fn save_draft(&mut self, ino: u64) {
        let key = self.nodes.key(ino).filter(|key| !keys::is_staged(key));
        let (Some(key), Ok(node)) = (key, self.nodes.get(ino)) else { return };
        // A shell closes a descriptor of a file that it has just truncated, before it writes.
        let is_worth_keeping = node.dirty && (node.size > 0 || !node.rewritten);
        let draft = is_worth_keeping.then(|| {
            let body = match &node.blob {
                Some(blob) => SavedBody::Local { blob: blob.id, size: node.size },
                None => SavedBody::Empty,
            };
            let (base, entry) = (node.base.clone(), SavedEntry { meta: node.meta, body });
            let saved = SavedDraft { key, base, entry, rewritten: node.rewritten };
            Draft { saved, _blob: node.blob.clone() }
        });
        self.ledger.set_draft(ino, draft);
    }

    pub fn renew_draft(&mut self, ino: u64) {
        if self.ledger.drafts.contains_key(&ino) {
            self.save_draft(ino);
        }
    }

    pub fn commit_if_dirty(&mut self, ino: u64) -> Answer<()> {
        if self.nodes.get(ino)?.dirty { self.commit(ino) } else { Ok(()) }
    }

    fn release(&mut self, handle: u64) -> Answer<()> {
        let file = self.files.remove(&handle).ok_or(Errno::EBADF)?;
        let node = self.nodes.get_mut(file.ino)?;
        node.handles -= 1;
        node.writers -= u32::from(file.writes);
        let (has_writers, has_blob) = (node.writers > 0, node.blob.is_some());
        self.nodes.loose.push(file.ino);
        if has_blob {
            self.nodes.cached.insert(file.ino);
        }
        if !has_writers {
            self.nodes.writing.remove(&file.ino);
        }
        if file.has_written || !has_writers { self.commit_if_dirty(file.ino) } else { Ok(()) }
    }

    pub fn end_session(&mut self) {
        if let Some((_, ended)) = self.session.take() {
            ended.cancel();
        }
        for handle in self.files.keys().copied().collect::<Vec<_>>() {
            let _ = self.release(handle);
        }
        self.cursors.clear();
        self.ledger.drop_staged();
        self.nodes.forget_all();
    }
}

impl Mount {
    /// `ESTALE` makes the kernel look the name up again, and open what it then finds.
    pub async fn open_file(self: &Arc<Self>, ino: u64, flags: i32) -> Answer<u64> {
        let truncates = flags & libc::O_TRUNC != 0;
        let writes = truncates || flags & libc::O_ACCMODE != libc::O_RDONLY;
        if !writes {
            self.fetch_beginning(ino).await?;
        } else if flags & libc::O_APPEND != 0 && !truncates {
            self.require_latest(ino).await?;
        }
        self.attempt(Instant::now(), |state| {
            if state.nodes.get(ino)?.misnamed {
                return Err(Errno::ESTALE.into());
            }
            if writes {
                state.require_writable()?;
            }
            if truncates {
                state.resize(ino, None, 0)?;
                state.mark_dirty(ino, None, 0)?;
            }
            Ok(state.add_handle(ino, writes, truncates)?)
        })
        .await
    }

    /// An append belongs after the other writers' appends, however lately they were made.
    async fn require_latest(self: &Arc<Self>, ino: u64) -> Answer<()> {
        let unchanged = |state: &State| {
            let node = state.nodes.get(ino).ok().filter(|node| node.writers == 0)?;
            let key = state.nodes.key(ino).filter(|key| !state.ledger.changes.contains_key(key))?;
            Some((key, node.stored()?.clone()))
        };
        self.state.lock().require_writable()?;
        let Some((key, object)) = unchanged(&self.state.lock()) else { return Ok(()) };
        if object.size <= LARGE && self.state.lock().nodes.get(ino)?.remote().is_some() {
            // Other failures come again at the first write.
            return if self.load(ino).await == Err(Errno::ESTALE) {
                Err(Errno::ESTALE)
            } else {
                Ok(())
            };
        }
        let now = Instant::now();
        // If the store does not answer, the upload's condition still protects the other writer.
        let _ = self.ask_all([key.clone()], now).await;
        let mut state = self.state.lock();
        let is_replaced = match state.view.get(&key, now) {
            Some((Known::Object(latest), _)) => latest.version != object.version,
            known => known.is_some(),
        };
        if is_replaced && unchanged(&state).is_some_and(|(_, own)| Arc::ptr_eq(&own, &object)) {
            state.nodes.outdate(ino);
        }
        Ok(())
    }

    pub async fn set_attributes(self: &Arc<Self>, ino: u64, new: NewAttributes) -> Answer<Status> {
        self.attempt(Instant::now(), |state| {
            state.require_writable()?;
            let node = state.nodes.get(ino)?;
            if node.misnamed && node.writers == 0 {
                return Err(Errno::ESTALE.into());
            }
            let before = node.meta;
            if node.writers == 0 {
                state.require_room_in_ledger()?;
            }
            if let Some(size) = new.size {
                state.resize(ino, new.handle, size)?;
            }
            let node = state.nodes.get_mut(ino)?;
            let meta = &mut node.meta;
            meta.mode = new.mode.map_or(meta.mode, |mode| meta.mode & libc::S_IFMT | mode & 0o7777);
            meta.uid = new.uid.unwrap_or(meta.uid);
            meta.gid = new.gid.unwrap_or(meta.gid);
            meta.modified_ns = new.modified_ns.unwrap_or(meta.modified_ns);
            // A folder's times in memory may be ahead of its marker's.
            if *meta != before || meta.is_folder() && new.modified_ns.is_some() {
                meta.mark_changed();
                let is_truncated_by_name = new.size.is_some() && new.handle.is_none();
                if !node.dirty || is_truncated_by_name {
                    state.commit(ino)?;
                } else {
                    state.renew_draft(ino);
                }
            }
            Ok(state.status(ino)?)
        })
        .await
    }

    pub fn close_descriptor(&self, ino: u64) -> Answer<()> {
        let mut state = self.state.lock();
        state.save_draft(ino);
        state.ledger.save().map_err(disk_errno)
    }

    pub fn release(&self, handle: u64) {
        let closed = self.edit(|state| {
            let ino = state.files.get(&handle)?.ino;
            state.release(handle).ok()?;
            state.nodes.get(ino).ok().filter(|node| node.handles == 0)?.stored().cloned()
        });
        if let Some(object) = closed {
            self.fetches.lock().forget(&object);
        }
    }
}
