//! Packs folders into tar streams, and unpacks tar and zip archives safely.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;

use sandbank_api::{Compression, Error, ErrorCode, Result, TransferReport};

#[derive(Clone, Debug, Default)]
pub struct PackOptions {
    pub exclude: Vec<String>,
    pub compression: Compression,
}

#[derive(Clone, Debug, Default)]
pub struct UnpackOptions {
    pub exclude: Vec<String>,
    pub max_members: Option<u64>,
    pub max_bytes: Option<u64>,
}

/// The deepest folder that exists, and the names below it that do not exist yet.
pub struct Target<'a> {
    pub folder: BorrowedFd<'a>,
    pub missing: Vec<Vec<u8>>,
}

pub fn pack(
    _folder: BorrowedFd,
    _options: &PackOptions,
    _into: &mut dyn Write,
    _cancelled: &(dyn Fn() -> bool + Sync),
) -> Result<TransferReport> {
    Err(Error::new(ErrorCode::Unsupported, "packing is not built yet"))
}

pub fn unpack(
    _source: &mut dyn Read,
    _target: Target,
    _options: &UnpackOptions,
    _cancelled: &(dyn Fn() -> bool + Sync),
) -> Result<TransferReport> {
    Err(Error::new(ErrorCode::Unsupported, "unpacking is not built yet"))
}
