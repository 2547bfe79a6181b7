//! The stored bytes, as `docs/internals/format.md` specifies them. Nothing here does I/O.
//!
//! The encoding is written by hand because ids are hashes of it: it must never change with the
//! release of a library. Whatever an encoder accepts, its decoder gives back.

pub mod hint;
pub mod pack;
pub mod record;
pub mod table;

use std::fmt::Display;

use sandbank_api::{Error, ErrorCode, Result};

use crate::{Content, Id, corrupt};

/// Of packs and records.
pub const VERSION: u32 = 1;
/// Of the store as a whole. Version 1 has no hints and no labels.
pub const STORE_VERSION: u32 = 2;

/// The most that a blob holds, uncompressed.
pub const MAX_BLOB_BYTES: usize = 512 << 10;
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;
const MAX_LEVEL: u8 = 16;

pub fn check_version(what: impl Display, version: u32, newest: u32) -> Result<()> {
    if (1..=newest).contains(&version) {
        return Ok(());
    }
    let message = format!(
        "{what} is in format version {version}, and this release reads only up to version \
         {newest}; upgrade Sandbank"
    );
    Err(Error::new(ErrorCode::Unsupported, message))
}

/// Reads exactly `N` bytes from lowercase hex.
pub fn unhex<const N: usize>(text: &str) -> Option<[u8; N]> {
    unhex_any(text)?.try_into().ok()
}

fn unhex_any(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| b"0123456789abcdef".iter().position(|digit| digit == byte);
    let byte = |pair: &[u8]| Some((digit(&pair[0])? * 16 + digit(pair.get(1)?)?) as u8);
    text.as_bytes().chunks(2).map(byte).collect()
}

/// The bytes that are still to be decoded.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk().ok_or_else(|| corrupt("it ends early"))?;
        self.0 = rest;
        Ok(*head)
    }

    fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn id(&mut self) -> Result<Id> {
        self.array().map(Id)
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.u32()? as usize;
        self.0.split_off(..length).ok_or_else(|| corrupt("it ends early"))
    }

    fn content(&mut self) -> Result<Content> {
        let level = self.u8()?;
        let size = u64::from_le_bytes(self.array()?);
        let sizes = match level {
            Content::HOLE => 0..=MAX_FILE_BYTES,
            Content::CHUNK => 1..=MAX_BLOB_BYTES as u64,
            _ if level <= MAX_LEVEL => 1..=MAX_FILE_BYTES,
            _ => return Err(corrupt(format!("it has content of level {level}"))),
        };
        if !sizes.contains(&size) {
            return Err(corrupt(format!("it has content of level {level} and {size} bytes")));
        }
        let id = if level == Content::HOLE { Id::default() } else { self.id()? };
        Ok(Content { size, level, id })
    }

    /// Decodes items until the bytes run out.
    fn all<T>(mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.0.is_empty() {
            items.push(item(&mut self)?);
        }
        Ok(items)
    }

    fn end(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(corrupt("it goes on past its end")) }
    }
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u32).to_le_bytes());
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_count(out, bytes.len());
    out.extend(bytes);
}

fn put_content(out: &mut Vec<u8>, content: &Content) {
    out.push(content.level);
    out.extend(content.size.to_le_bytes());
    if content.level != Content::HOLE {
        out.extend(content.id.0);
    }
}

pub fn encode_list(parts: &[Content]) -> Vec<u8> {
    let mut out = Vec::new();
    parts.iter().for_each(|part| put_content(&mut out, part));
    out
}

/// The parts of `list`, given its blob.
pub fn decode_list(list: &Content, blob: &[u8]) -> Result<Vec<Content>> {
    let parts = Input(blob).all(Input::content)?;
    let size = parts.iter().try_fold(0_u64, |sum, part| sum.checked_add(part.size));
    let are_lower = parts.iter().all(|part| part.level < list.level && part.size > 0);
    if size != Some(list.size) || !are_lower {
        return Err(corrupt("its parts do not make up the content that refers to it"));
    }
    Ok(parts)
}

#[cfg(test)]
mod tests;
