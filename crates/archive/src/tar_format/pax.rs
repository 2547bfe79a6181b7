//! The records of a pax extended header: `LENGTH KEY=VALUE\n`, where the length counts itself.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use rustix::fs::Timespec;
use sandbank_api::{RawPath, Result};

use crate::member::corrupt;

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const XATTR: &[u8] = b"SCHILY.xattr.";
const BASE64_XATTR: &[u8] = b"LIBARCHIVE.xattr.";

/// What the extended headers say about the next member.
#[derive(Default)]
pub struct Extensions {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub modified: Option<Timespec>,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// As text: a folder's import has no use for them, and must not fail on them.
    pub user: Option<Vec<u8>>,
    pub group: Option<Vec<u8>>,
    pub comment: Vec<u8>,
    pub sparse_path: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
    pub sparse_major: Option<u64>,
    /// Offsets and lengths in turn, from sparse formats 0.0 and 0.1.
    pub sparse_map: Vec<u64>,
}

impl Extensions {
    pub fn add_records(&mut self, mut records: &[u8]) -> Result<()> {
        while records.first().is_some_and(|byte| *byte != 0) {
            let (key, value) = take_record(&mut records)
                .ok_or_else(|| corrupt("a pax header has a malformed record"))?;
            self.add(key, value).ok_or_else(|| {
                corrupt(format_args!("the pax record {} is malformed", RawPath::from(key)))
            })?;
        }
        Ok(())
    }

    fn add(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(XATTR) {
            self.xattrs.insert(unescape(name), value.to_vec());
        } else if let Some(name) = key.strip_prefix(BASE64_XATTR) {
            let unpadded = value.split(|byte| *byte == b'=').next()?;
            self.xattrs.insert(unescape(name), STANDARD_NO_PAD.decode(unpadded).ok()?);
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.link = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value)?),
            b"mtime" => self.modified = Some(parse_time(value)?),
            b"uid" => self.user = Some(value.to_vec()),
            b"gid" => self.group = Some(value.to_vec()),
            b"comment" => self.comment = value.to_vec(),
            b"GNU.sparse.name" => self.sparse_path = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.sparse_major = Some(decimal(value)?),
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|byte| *byte == b',') {
                    self.sparse_map.push(decimal(number)?);
                }
            }
            // ACLs as text are not restored. As an xattr that cannot be set, they are reported.
            _ if key.starts_with(b"SCHILY.acl.") => {
                self.xattrs.insert(key.to_vec(), Vec::new());
            }
            _ => {}
        }
        Some(())
    }
}

fn take_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let record = records.split_off(..usize::try_from(decimal(&records[..space])?).ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..]))
}

pub fn push_record(records: &mut Vec<u8>, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    let (key, value) = (key.as_ref(), value.as_ref());
    let digits = |number: usize| number.ilog10() as usize + 1;
    let rest = key.len() + value.len() + " =\n".len();
    let length = rest + digits(rest + digits(rest));
    for part in [length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"] {
        records.extend_from_slice(part);
    }
}

/// Escapes the name as GNU tar does, since a key ends at its first `=`.
pub fn push_xattr(records: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    let mut key = XATTR.to_vec();
    for byte in name {
        match byte {
            b'%' => key.extend_from_slice(b"%25"),
            b'=' => key.extend_from_slice(b"%3D"),
            _ => key.push(*byte),
        }
    }
    push_record(records, key, value);
}

fn unescape(mut escaped: &[u8]) -> Vec<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let mut name = Vec::new();
    while let Some((first, rest)) = escaped.split_first() {
        if let [b'%', high, low, after @ ..] = escaped
            && let (Some(high), Some(low)) = (digit(high), digit(low))
        {
            name.push((high * 16 + low) as u8);
            escaped = after;
        } else {
            name.push(*first);
            escaped = rest;
        }
    }
    name
}

pub fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

pub fn format_time(time: Timespec) -> String {
    let nanos = i128::from(time.tv_sec) * NANOS_PER_SECOND + i128::from(time.tv_nsec);
    let sign = if nanos < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", nanos.abs() / NANOS_PER_SECOND, nanos.abs() % NANOS_PER_SECOND)
}

fn parse_time(text: &[u8]) -> Option<Timespec> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |text| (-1, text));
    let mut parts = text.splitn(2, |byte| *byte == b'.');
    let seconds = i128::from(decimal(parts.next()?)?);
    let fraction = parts.next().unwrap_or_default().iter().chain(b"000000000").take(9);
    let fraction = i128::from(decimal(&fraction.copied().collect::<Vec<_>>())?);
    let nanos = sign * (seconds * NANOS_PER_SECOND + fraction);
    Some(Timespec {
        tv_sec: nanos.div_euclid(NANOS_PER_SECOND).try_into().ok()?,
        tv_nsec: nanos.rem_euclid(NANOS_PER_SECOND).try_into().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_any_length_reads_back() {
        for length in 0..1100 {
            let (mut records, value) = (Vec::new(), vec![b'\n'; length]);
            push_xattr(&mut records, b"user.a=%3D", &value);
            let mut extensions = Extensions::default();
            extensions.add_records(&records).unwrap();
            assert_eq!(extensions.xattrs[&b"user.a=%3D"[..]], value);
        }
    }

    #[test]
    fn times_before_1970_count_their_fraction_backwards() {
        let time = Timespec { tv_sec: -2, tv_nsec: 750_000_000 };
        assert_eq!(format_time(time), "-1.250000000");
        assert_eq!(parse_time(b"-1.25"), Some(time));
    }
}
