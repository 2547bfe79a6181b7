//! A pack: blobs, then a list of them, then a trailer.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::ops::Range;

use sandbank_api::{Result, hex, random_hex};
use zstd::bulk::{Compressor, Decompressor};

use super::{Input, MAX_BLOB_BYTES, VERSION, check_version, put_count, unhex};
use crate::{Id, corrupt};

pub const MAX_PACK_BYTES: u64 = 64 << 20;
const MAGIC: [u8; 8] = *b"sandpack";
const SLOT_BYTES: usize = 40;
const TRAILER_BYTES: usize = 48;
const ZSTD_LEVEL: i32 = 1;

/// Random, so that a name never comes back once its pack is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackName(pub(super) [u8; 16]);

impl PackName {
    pub fn random() -> Self {
        Self::parse(&random_hex(16)).expect("16 bytes of hex are a name")
    }

    pub fn parse(text: &str) -> Option<Self> {
        unhex(text).map(Self)
    }
}

impl Display for PackName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex(&self.0))
    }
}

/// Where in its pack a blob is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    offset: u32,
    /// Less than `size` if it is compressed.
    stored: u32,
    size: u32,
}

pub type Slots = Vec<(Id, Slot)>;

thread_local! {
    static COMPRESSOR: RefCell<(Compressor<'static>, Vec<u8>)> = RefCell::new((
        Compressor::new(ZSTD_LEVEL).expect("zstd has this level"),
        Vec::with_capacity(zstd::zstd_safe::compress_bound(MAX_BLOB_BYTES)),
    ));
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Lends `take` the form in which `blob` is stored.
pub fn with_stored_form<T>(blob: &[u8], take: impl FnOnce(&[u8]) -> T) -> T {
    COMPRESSOR.with_borrow_mut(|(compressor, out)| match compressor.compress_to_buffer(blob, out) {
        Ok(length) if length < blob.len() => take(out),
        _ => take(blob),
    })
}

impl Slot {
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.stored)
    }

    /// What the blob adds to the size of its pack.
    pub fn cost(&self) -> u64 {
        u64::from(self.stored) + SLOT_BYTES as u64
    }

    /// The blob, if `stored` really holds it.
    pub fn unpack(&self, id: &Id, stored: Vec<u8>) -> Option<Vec<u8>> {
        let mut blob = stored;
        if self.stored < self.size {
            let mut out = Vec::with_capacity(self.size as usize);
            DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(&blob, &mut out)).ok()?;
            blob = out;
        }
        (blob.len() == self.size as usize && Id::of(&blob) == *id).then_some(blob)
    }

    /// As [`Self::unpack`], given the whole pack.
    pub fn unpack_from(&self, id: &Id, pack: &[u8]) -> Option<Vec<u8>> {
        self.unpack(id, pack.get(self.offset as usize..self.range().end as usize)?.to_vec())
    }
}

#[derive(Default)]
pub struct PackBuilder {
    bytes: Vec<u8>,
    slots: Slots,
}

impl PackBuilder {
    pub fn reusing(mut bytes: Vec<u8>) -> Self {
        bytes.clear();
        Self { bytes, slots: Vec::new() }
    }

    /// The size so far, less the trailer.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.slots.len() * SLOT_BYTES
    }

    pub fn add(&mut self, id: Id, stored: &[u8], size: usize) {
        let offset = self.bytes.len() as u32;
        self.slots.push((id, Slot { offset, stored: stored.len() as u32, size: size as u32 }));
        self.bytes.extend_from_slice(stored);
    }

    pub fn append(&mut self, other: Self) {
        let shift = self.bytes.len() as u32;
        let shifted = |(id, slot): (Id, Slot)| (id, Slot { offset: slot.offset + shift, ..slot });
        self.slots.extend(other.slots.into_iter().map(shifted));
        self.bytes.extend(other.bytes);
    }

    pub fn finish(self) -> (Vec<u8>, Slots) {
        let Self { mut bytes, slots } = self;
        let start = bytes.len();
        for (id, slot) in &slots {
            bytes.extend(id.0);
            bytes.extend(slot.stored.to_le_bytes());
            bytes.extend(slot.size.to_le_bytes());
        }
        put_count(&mut bytes, slots.len() * SLOT_BYTES);
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(Id::of(&bytes[start..]).0);
        bytes.extend(MAGIC);
        (bytes, slots)
    }
}

/// How many bytes from the end of a pack [`decode_slots`] needs, given at least its trailer.
pub fn tail_length(tail: &[u8]) -> Result<usize> {
    match tail.last_chunk::<TRAILER_BYTES>() {
        Some(trailer) if trailer.ends_with(&MAGIC) => {
            Ok(Input(trailer).u32()? as usize + TRAILER_BYTES)
        }
        _ => Err(corrupt("it is cut short, or its trailer is damaged")),
    }
}

/// The blobs of a pack of `size` bytes that ends in `tail`.
pub fn decode_slots(tail: &[u8], size: u64) -> Result<Slots> {
    let damaged = || corrupt("its list of blobs is damaged");
    let length = tail_length(tail)?;
    let tail = &tail[tail.len().checked_sub(length).ok_or_else(damaged)?..];
    let (list, trailer) = tail.split_at(length - TRAILER_BYTES);
    let mut trailer = Input(&trailer[4..]);
    let version = trailer.u32()?;
    if trailer.id()? != Id::of(&tail[..list.len() + 8]) {
        return Err(damaged());
    }
    check_version("it", version, VERSION)?;
    let mut end = 0_u32;
    let slots = Input(list).all(|input| {
        let (id, slot) =
            (input.id()?, Slot { offset: end, stored: input.u32()?, size: input.u32()? });
        end = end.checked_add(slot.stored).ok_or_else(damaged)?;
        let fits = (1..=slot.size).contains(&slot.stored) && slot.size as usize <= MAX_BLOB_BYTES;
        fits.then_some((id, slot)).ok_or_else(damaged)
    })?;
    if u64::from(end) + length as u64 != size || size > MAX_PACK_BYTES {
        return Err(corrupt("its size does not match its list of blobs"));
    }
    Ok(slots)
}
