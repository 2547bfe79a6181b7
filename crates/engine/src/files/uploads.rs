//! Writes that arrive in several requests, and can resume after a broken one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandbank_api::limits::MAX_UPLOADS;
use sandbank_api::{Error, ErrorCode, FileInfo, Result, UploadInfo, WriteFile, random_hex};
use tokio::sync::OwnedMutexGuard;

use super::Files;
use super::staged::Staged;
use super::write::{Part, check_request};
use crate::{Cancel, Source};

#[derive(Default)]
pub struct Uploads(Mutex<HashMap<String, Upload>>);

struct Upload {
    slot: Arc<tokio::sync::Mutex<Slot>>,
    /// Stops the request that holds the slot, whose connection may have died unnoticed.
    interrupt: Cancel,
}

struct Slot {
    staged: Option<Staged>,
    last_used: Instant,
}

/// Checks that only the end of an upload may know.
#[derive(Debug, Default)]
pub struct Commit {
    pub size: Option<u64>,
    pub checksum: Option<String>,
}

fn unknown(id: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no upload {id:?}; it has ended or expired"))
}

impl Uploads {
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Takes the upload from whichever request has it. The token says when to hand it on in turn.
    async fn take_over(&self, id: &str) -> Result<(OwnedMutexGuard<Slot>, Cancel)> {
        let (slot, interrupt) = {
            let mut uploads = self.0.lock();
            let upload = uploads.get_mut(id).ok_or_else(|| unknown(id))?;
            std::mem::take(&mut upload.interrupt).cancel();
            (Arc::clone(&upload.slot), upload.interrupt.clone())
        };
        let mut slot = slot.lock_owned().await;
        slot.last_used = Instant::now();
        Ok((slot, interrupt))
    }

    async fn take_out(&self, id: &str) -> Result<Staged> {
        let (mut slot, _) = self.take_over(id).await?;
        self.0.lock().remove(id);
        slot.staged.take().ok_or_else(|| unknown(id))
    }

    pub fn expire(&self, after: Duration) {
        let has_expired = |slot: &Slot| slot.last_used.elapsed() > after;
        self.0
            .lock()
            .retain(|_, upload| !upload.slot.try_lock().is_ok_and(|slot| has_expired(&slot)));
    }

    pub async fn clear(&self) {
        let ids: Vec<_> = self.0.lock().keys().cloned().collect();
        for id in ids {
            self.abort(&id).await;
        }
    }

    async fn abort(&self, id: &str) {
        if let Ok(staged) = self.take_out(id).await {
            staged.discard().await;
        }
    }
}

impl Files {
    pub async fn begin_upload(&self, request: WriteFile) -> Result<UploadInfo> {
        let request = self.anchored(request);
        check_request(&request)?;
        self.flush_record_if(request.sync).await?;
        let staged = Some(Staged::begin(self.owner.machine().await?, request).await?);
        let mut uploads = self.uploads.0.lock();
        if uploads.len() >= MAX_UPLOADS {
            let message = format!("the sandbox already has {MAX_UPLOADS} unfinished uploads");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let id = format!("up{}", random_hex(8));
        let slot = Arc::new(Slot { staged, last_used: Instant::now() }.into());
        uploads.insert(id.clone(), Upload { slot, interrupt: Cancel::new() });
        Ok(UploadInfo { id, offset: 0 })
    }

    /// The offset cannot move afterwards, until the next call to [`Self::continue_upload`].
    pub async fn upload_info(&self, id: &str) -> Result<UploadInfo> {
        let (slot, _) = self.uploads.take_over(id).await?;
        let staged = slot.staged.as_ref().ok_or_else(|| unknown(id))?;
        Ok(UploadInfo { id: id.to_owned(), offset: staged.length })
    }

    pub async fn continue_upload(
        &self,
        id: &str,
        offset: u64,
        mut source: impl Source,
        cancel: &Cancel,
    ) -> Result<UploadInfo> {
        let (mut slot, interrupt) = self.uploads.take_over(id).await?;
        let staged = slot.staged.as_mut().ok_or_else(|| unknown(id))?;
        if offset != staged.length {
            let message = format!("the upload stands at offset {}, not {offset}", staged.length);
            return Err(Error::new(ErrorCode::VersionConflict, message));
        }
        let relay = async {
            cancel.cancelled().await;
            interrupt.cancel();
            std::future::pending().await
        };
        let received = tokio::select! {
            received = staged.receive(&mut source, &interrupt) => received,
            never = relay => never,
        };
        let offset = staged.length;
        slot.last_used = Instant::now();
        received.map(|()| UploadInfo { id: id.to_owned(), offset })
    }

    /// Ends the upload, whatever the outcome.
    pub async fn commit_upload(
        &self,
        id: &str,
        commit: Commit,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        let mut staged = self.uploads.take_out(id).await?;
        let request = &mut staged.request;
        // What was announced at the start must hold too.
        if request.size.is_none_or(|size| size == staged.length) {
            request.size = commit.size.or(request.size);
        }
        match (&request.checksum, commit.checksum) {
            (Some(first), Some(last)) if !first.eq_ignore_ascii_case(&last) => {
                return Err(Error::invalid("the upload was given two different checksums"));
            }
            (None, last) => request.checksum = last,
            _ => {}
        }
        staged.commit(self, Part::OwnStep, cancel).await
    }

    pub async fn abort_upload(&self, id: &str) {
        self.uploads.abort(id).await;
    }
}
