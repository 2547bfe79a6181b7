//! Creates small files on other threads, since the kernel's work on each is most of an unpack.
//!
//! Files go out in batches that share a folder, so threads seldom want the same folder's lock. The
//! threads inherit the caller's credentials. No two operations on one name are ever in flight:
//! before the caller uses a name, [`Workers::settle`] waits for any batch that may hold it.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};

use sandbank_api::{Error, Result, TransferReport};

use super::create::Creator;
use super::folders::FolderId;
use super::{failed, split_path};
use crate::member::Attributes;
use crate::tar_format::read_all;

pub const MAX_SMALL_FILE_BYTES: u64 = 256 << 10;
const MAX_BATCH_BYTES: usize = 256 << 10;
const MAX_BATCH_FILES: usize = 128;
const MAX_QUEUED_BATCHES: usize = 32;
const MAX_THREADS: usize = 3;
const MAX_UNSETTLED_NAMES: usize = 1 << 14;

struct SmallFile {
    path: Vec<u8>,
    attributes: Attributes,
    content: Vec<u8>,
}

struct Batch {
    folder: OwnedFd,
    folder_id: FolderId,
    files: Vec<SmallFile>,
    bytes: usize,
}

impl Batch {
    /// Returns what was skipped.
    fn create(self, creator: Creator) -> Result<TransferReport> {
        let mut report = TransferReport::default();
        for SmallFile { path, attributes, content } in &self.files {
            let file = creator.file(self.folder.as_fd(), split_path(path).1, attributes);
            file.and_then(|mut file| {
                file.write_all(content)?;
                creator.finish_file(&file, path, attributes, &mut report)
            })
            .map_err(failed(path))?;
        }
        Ok(report)
    }
}

pub struct Workers {
    pub creator: Creator,
    filling: Option<Batch>,
    queue: SyncSender<Batch>,
    outcomes: Receiver<Result<TransferReport>>,
    in_flight: usize,
    /// Hashes of the names handed over since the last wait. A collision only costs a wait.
    unsettled: HashSet<u64>,
}

impl Workers {
    /// The threads end when the result is dropped.
    pub fn start<'scope>(scope: &'scope Scope<'scope, '_>, creator: Creator) -> Self {
        let (queue, batches) = sync_channel::<Batch>(MAX_QUEUED_BATCHES);
        let (done, outcomes) = channel();
        let batches = Arc::new(Mutex::new(batches));
        let cores = thread::available_parallelism().map_or(2, usize::from);
        for _ in 0..(cores - 1).min(MAX_THREADS) {
            let (batches, done) = (Arc::clone(&batches), done.clone());
            let work = move || {
                while let Some(batch) = batches.lock().ok().and_then(|queue| queue.recv().ok()) {
                    if done.send(batch.create(creator)).is_err() {
                        break;
                    }
                }
            };
            // With no thread the queue is disconnected, and the caller does all the work.
            let _ = thread::Builder::new().name("unpack".into()).spawn_scoped(scope, work);
        }
        Self { creator, filling: None, queue, outcomes, in_flight: 0, unsettled: HashSet::new() }
    }

    /// Reads the content of a file now, and creates the file later. Its name must be settled.
    pub fn add(
        &mut self,
        (folder, folder_id): (BorrowedFd, FolderId),
        path: Vec<u8>,
        attributes: Attributes,
        (source, size): (&mut dyn Read, u64),
        report: &mut TransferReport,
    ) -> Result<()> {
        let mut content = vec![0; size as usize];
        read_all(source, &mut content)?;
        if self.unsettled.len() == MAX_UNSETTLED_NAMES {
            self.wait(report)?;
        }
        if self.filling.as_ref().is_some_and(|batch| batch.folder_id != folder_id) {
            self.send(report)?;
        }
        let batch = match &mut self.filling {
            Some(batch) => batch,
            empty => {
                let folder = folder.try_clone_to_owned().map_err(failed(&path))?;
                empty.insert(Batch { folder, folder_id, files: Vec::new(), bytes: 0 })
            }
        };
        self.unsettled.insert(self.unsettled.hasher().hash_one((folder_id, split_path(&path).1)));
        batch.bytes += content.len() + path.len() + attributes.xattr_bytes();
        batch.files.push(SmallFile { path, attributes, content });
        if batch.bytes >= MAX_BATCH_BYTES || batch.files.len() == MAX_BATCH_FILES {
            self.send(report)?;
        }
        Ok(())
    }

    /// Returns once no file of this name is still to be created.
    pub fn settle(&mut self, id: FolderId, name: &[u8], report: &mut TransferReport) -> Result<()> {
        let hash = self.unsettled.hasher().hash_one((id, name));
        if self.unsettled.contains(&hash) { self.wait(report) } else { Ok(()) }
    }

    /// Returns once every file has been created.
    pub fn wait(&mut self, report: &mut TransferReport) -> Result<()> {
        self.send(report)?;
        while self.in_flight > 0 {
            let outcome = self.outcomes.recv();
            self.in_flight -= 1;
            absorb(outcome.map_err(|_| Error::internal("an unpacking thread died"))??, report);
        }
        self.unsettled.clear();
        Ok(())
    }

    fn send(&mut self, report: &mut TransferReport) -> Result<()> {
        match self.filling.take().map(|batch| self.queue.try_send(batch)) {
            None => {}
            Some(Ok(())) => self.in_flight += 1,
            Some(Err(TrySendError::Full(batch) | TrySendError::Disconnected(batch))) => {
                absorb(batch.create(self.creator)?, report);
            }
        }
        for outcome in self.outcomes.try_iter() {
            self.in_flight -= 1;
            absorb(outcome?, report);
        }
        Ok(())
    }
}

fn absorb(part: TransferReport, whole: &mut TransferReport) {
    whole.skipped_count += part.skipped_count - part.skipped.len() as u64;
    for skipped in part.skipped {
        whole.skip(skipped.path, skipped.reason);
    }
}
