//! The maps of sparse files, in GNU tar's formats. A map is offsets and lengths in turn.

use std::io::Read;

use sandbank_api::{Error, Result};
use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use super::pax::decimal;
use super::read::read_all;
use super::{BLOCK, padding};
use crate::limits::MAX_SPARSE_RANGES;
use crate::member::{Layout, corrupt, too_large};

/// Reads the map of the old GNU format, which starts in the header and goes on in more blocks.
pub fn read_old_map(header: &GnuHeader, stream: &mut dyn Read) -> Result<Vec<u64>> {
    let mut map = Vec::new();
    let mut add = |pieces: &[GnuSparseHeader]| {
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            map.push(piece.offset().map_err(|_| malformed())?);
            map.push(piece.length().map_err(|_| malformed())?);
        }
        check_count(map.len() as u64 / 2)
    };
    add(&header.sparse)?;
    let mut more = header.is_extended();
    while more {
        let mut block = GnuExtSparseHeader::new();
        read_all(stream, block.as_mut_bytes())?;
        add(block.sparse())?;
        more = block.is_extended();
    }
    Ok(map)
}

/// Reads the map of format 1.0: a count and the numbers, one to a line, in front of the data.
pub fn read_map(content: &mut dyn Read) -> Result<Vec<u64>> {
    let (mut map, mut line, mut count) = (Vec::new(), Vec::new(), None);
    loop {
        let mut block = [0; BLOCK];
        read_all(content, &mut block)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            let number = decimal(&line).ok_or_else(malformed)?;
            line.clear();
            if count.is_none() {
                check_count(number)?;
                count = Some(number);
            } else {
                map.push(number);
            }
            if count.map(|count| count * 2) == Some(map.len() as u64) {
                return Ok(map);
            }
        }
        if line.len() >= BLOCK {
            return Err(malformed());
        }
    }
}

/// The map of format 1.0, padded to whole blocks.
pub fn format_map(layout: &Layout) -> Vec<u8> {
    let mut ranges: Vec<_> = layout.ranges().collect();
    // GNU tar takes the file's size from the last entry.
    if ranges.last().is_none_or(|last| last.end < layout.size) {
        ranges.push(layout.size..layout.size);
    }
    let lines =
        ranges.iter().map(|range| format!("{}\n{}\n", range.start, range.end - range.start));
    let mut text = format!("{}\n{}", ranges.len(), lines.collect::<String>()).into_bytes();
    text.extend_from_slice(padding(text.len() as u64));
    text
}

/// Checks that `map` places exactly `stored` bytes, in order, in a file of `size` bytes.
pub fn layout(map: &[u64], size: u64, stored: u64) -> Result<Layout> {
    let (pairs, odd) = map.as_chunks::<2>();
    let mut ranges = Vec::with_capacity(pairs.len());
    let mut end = 0;
    for &[offset, length] in pairs.iter().filter(|[_, length]| *length > 0) {
        let next_end = offset.checked_add(length).filter(|next| offset >= end && *next <= size);
        end = next_end.ok_or_else(malformed)?;
        ranges.push(offset..end);
    }
    let layout = Layout { size, sparse: Some(ranges) };
    if odd.is_empty() && layout.stored_bytes() == stored { Ok(layout) } else { Err(malformed()) }
}

fn check_count(count: u64) -> Result<()> {
    if count > MAX_SPARSE_RANGES as u64 {
        return Err(too_large("a sparse file has too many pieces", MAX_SPARSE_RANGES));
    }
    Ok(())
}

fn malformed() -> Error {
    corrupt("the map of a sparse file is malformed")
}
