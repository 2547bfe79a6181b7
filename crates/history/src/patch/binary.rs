//! Git's binary patch: both sides whole, so that it also applies in reverse.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sandbank_api::hex;
use sha1::{Digest, Sha1};

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with the letter for its number of bytes, from 1 to 52.
const LENGTHS: &[u8] = DIGITS.split_at(62).0.split_at(10).1;

/// What follows the header of a change. A side is `None` where there is no file.
pub fn write_binary(out: &mut dyn Write, old: Option<&[u8]>, new: Option<&[u8]>) -> io::Result<()> {
    // Git applies it only to a file that has exactly the old id.
    writeln!(out, "index {}..{}\nGIT binary patch", object_id(old), object_id(new))?;
    [new, old].into_iter().try_for_each(|side| write_literal(out, side.unwrap_or_default()))
}

fn object_id(file: Option<&[u8]>) -> String {
    let Some(bytes) = file else { return "0".repeat(40) };
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn write_literal(out: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    let mut deflated = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflated.write_all(bytes)?;
    writeln!(out, "literal {}", bytes.len())?;
    for piece in deflated.finish()?.chunks(LENGTHS.len()) {
        let mut line = vec![LENGTHS[piece.len() - 1]];
        for group in piece.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(padded);
            line.extend((0..5).rev().map(|place| DIGITS[(value / 85u32.pow(place) % 85) as usize]));
        }
        line.push(b'\n');
        out.write_all(&line)?;
    }
    writeln!(out)
}
