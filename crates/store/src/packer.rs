//! Gathers blobs into packs, and stores the full ones in the background. After one failure
//! everything fails, since a blob that was accepted may be lost.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use parking_lot::Mutex;
use sandbank_api::{Context, Error, Result};

use crate::Id;
use crate::backend::{PACKS, key};
use crate::blobs::Blobs;
use crate::courtesy::join_long_work;
use crate::format::pack::{PackBuilder, PackName, with_stored_form};
use crate::hints::flag_key;

pub const PACK_BYTES: usize = 8 << 20;
const MAX_UPLOADS: usize = 3;

/// The two are packed apart, so that a diff or a listing downloads no file's data.
#[derive(Clone, Copy)]
pub enum Class {
    Data,
    Structure,
}

pub struct Packer {
    blobs: Arc<Blobs>,
    state: Mutex<State>,
    /// The packs that it has stored.
    pub stored: Arc<Mutex<Vec<PackName>>>,
}

#[derive(Default)]
struct State {
    open: [PackBuilder; 2],
    /// Each gives back the pack's bytes, whose memory the next pack reuses.
    uploads: VecDeque<JoinHandle<Result<Vec<u8>>>>,
    stored_bytes: u64,
    failure: Option<Error>,
}

fn upload(blobs: &Blobs, stored: &Mutex<Vec<PackName>>, builder: PackBuilder) -> Result<Vec<u8>> {
    let (bytes, slots) = builder.finish();
    let (pack, bytes) = (PackName::random(), Bytes::from(bytes));
    blobs.backend.put(&key(PACKS, pack), bytes.clone())?;
    stored.lock().push(pack);
    blobs.backend.touch(&flag_key(pack))?;
    blobs.index.write().add(pack, slots);
    Ok(bytes.into())
}

impl State {
    fn await_oldest(&mut self) -> Result<Vec<u8>> {
        let Some(upload) = self.uploads.pop_front() else { return Ok(Vec::new()) };
        let bytes = upload.join().map_err(|_| Error::internal("storing a pack panicked"))??;
        self.stored_bytes += bytes.len() as u64;
        Ok(bytes)
    }

    fn send(&mut self, packer: &Packer, class: Class) -> Result<()> {
        let (blobs, stored) = (packer.blobs.clone(), packer.stored.clone());
        let must_wait = self.uploads.len() >= MAX_UPLOADS
            || self.uploads.front().is_some_and(JoinHandle::is_finished);
        let memory =
            if must_wait { self.await_oldest()? } else { Vec::with_capacity(PACK_BYTES + 4096) };
        let full = replace(&mut self.open[class as usize], PackBuilder::reusing(memory));
        let thread = thread::Builder::new().name("store-pack".into());
        let work = move || {
            join_long_work();
            upload(&blobs, &stored, full)
        };
        self.uploads.push_back(thread.spawn(work).during("storing a pack")?);
        Ok(())
    }
}

impl Packer {
    pub fn new(blobs: Arc<Blobs>) -> Self {
        Self { blobs, state: Mutex::default(), stored: Arc::default() }
    }

    /// The lock is held for a copy, and to hold everyone back when the backend falls behind.
    pub fn add(&self, id: Id, blob: &[u8], class: Class) -> Result<()> {
        with_stored_form(blob, |stored| {
            let mut state = self.state.lock();
            let is_full = state.open[class as usize].size() + stored.len() > PACK_BYTES;
            if is_full && state.failure.is_none() {
                state.failure = state.send(self, class).err();
            }
            state.failure.clone().map_or(Ok(()), Err)?;
            state.open[class as usize].add(id, stored, blob.len());
            Ok(())
        })
    }

    /// Makes every pack in the store durable, as a caller may rely on another writer's. Returns the
    /// size of those added here.
    pub fn finish(mut self) -> Result<u64> {
        let state = self.state.get_mut();
        state.failure.take().map_or(Ok(()), Err)?;
        let [mut data, mut structure] = take(&mut state.open);
        if data.size() + structure.size() <= PACK_BYTES / 8 {
            data.append(take(&mut structure));
        }
        for builder in [data, structure].into_iter().filter(|builder| builder.size() > 0) {
            state.stored_bytes += upload(&self.blobs, &self.stored, builder)?.len() as u64;
        }
        while !state.uploads.is_empty() {
            state.await_oldest()?;
        }
        self.blobs.backend.sync(PACKS)?;
        Ok(state.stored_bytes)
    }
}

impl Drop for Packer {
    /// No pack may join the index after its writer's lease has ended.
    fn drop(&mut self) {
        self.state.get_mut().uploads.drain(..).for_each(|upload| drop(upload.join()));
    }
}
