//! Small objects in a store's bucket that change only by compare-and-swap.

use std::sync::Arc;

use object_store::{ObjectStoreExt, PutMode, PutPayload, UpdateVersion};
use sandbank_api::{Error, ErrorCode, Result, random_hex};

use super::bucket::TRANSFER_LIMIT;
use super::bucket_error::despite_resets;
use super::{Backend, Bucket, key, too_large};

const MAX_ENTRY_BYTES: u64 = 128 << 20;

/// Asked before each write to the store. An error refuses the write.
pub type Fence = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// One version of an entry.
#[derive(Clone)]
pub struct Tag(UpdateVersion);

pub struct Ledger(Bucket);

impl Ledger {
    pub(crate) fn open(bucket: &Bucket, fence: Fence) -> Result<Self> {
        bucket.set_fence(fence);
        let (ledger, probe) = (Self(bucket.clone()), key("probes", random_hex(16)));
        let keeps_conditions = || {
            ledger.swap(&probe, b"first".into(), None)?;
            let Some((_, first)) = ledger.read(&probe)? else { return Ok(false) };
            Ok(!ledger.swap(&probe, b"again".into(), None)?
                && ledger.swap(&probe, b"second".into(), Some(&first))?
                && !ledger.swap(&probe, b"late".into(), Some(&first))?)
        };
        let verdict: Result<bool> = keeps_conditions();
        ledger.remove(&probe)?;
        let message = "the store's bucket ignores conditional writes, and a cluster rests on them";
        verdict?.then_some(ledger).ok_or_else(|| Error::new(ErrorCode::Unsupported, message))
    }

    pub fn read(&self, key: &str) -> Result<Option<(Vec<u8>, Tag)>> {
        let read = self.0.run(key, TRANSFER_LIMIT, async |client, path| {
            let reply = client.get(&path).await?;
            if reply.meta.size > MAX_ENTRY_BYTES {
                return Ok(Err(too_large()));
            }
            let (e_tag, version) = (reply.meta.e_tag.clone(), reply.meta.version.clone());
            Ok(Ok((reply.bytes().await?.into(), Tag(UpdateVersion { e_tag, version }))))
        });
        read?.transpose()
    }

    /// Writes the entry if it is still at `from`, or with `None` if there is none. `false` can also
    /// follow a write whose reply was lost, so read it again.
    pub fn swap(&self, key: &str, bytes: Vec<u8>, from: Option<&Tag>) -> Result<bool> {
        use object_store::Error::{AlreadyExists, Precondition};
        self.0.pass_fence()?;
        let mode = from.map_or(PutMode::Create, |tag| PutMode::Update(tag.0.clone()));
        let swapped = self.0.run(key, TRANSFER_LIMIT, async move |client, path| {
            let payload = PutPayload::from(bytes);
            let put = || client.put_opts(&path, payload.clone(), mode.clone().into());
            match despite_resets(put).await {
                Err(AlreadyExists { .. } | Precondition { .. }) => Ok(false),
                written => written.map(|_| true),
            }
        });
        Ok(swapped?.unwrap_or(false))
    }

    pub fn remove(&self, key: &str) -> Result<()> {
        self.0.delete(key)
    }

    pub fn names(&self, group: &str) -> Result<Vec<String>> {
        Ok(self.0.list(group)?.into_iter().map(|listed| listed.name).collect())
    }
}
