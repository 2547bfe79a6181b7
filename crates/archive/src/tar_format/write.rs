//! Writes headers in the pax format, with an extended header only where ustar falls short.

use rustix::fs::Stat;
use sandbank_api::Result;
use tar::{EntryType, Header};

use super::pax::{format_time, push_record, push_xattr};
use super::{BLOCK, padding, sparse};
use crate::limits::{MAX_HEADER_BYTES, MAX_MEMBER_PATH_BYTES};
use crate::member::{Kind, Member, too_large};

pub const END_MARKER: [u8; 2 * BLOCK] = [0; 2 * BLOCK];

const NAME_FIELD_BYTES: usize = 100;
const MAX_OCTAL_TIME: i64 = 0o777_7777_7777;
const MAX_OCTAL_SIZE: u64 = 0o777_7777_7777;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    pub fn of(status: &Stat) -> Self {
        Self { user: status.st_uid, group: status.st_gid }
    }
}

/// What a header says beyond its [`Member`].
pub struct Extras<'a> {
    pub owner: Owner,
    /// A pax `comment`, which other tars pass over without a word.
    pub comment: &'a [u8],
    /// Mark names that are not UTF-8. bsdtar warns without the mark, and GNU tar with it.
    pub mark_binary_names: bool,
}

impl Extras<'_> {
    pub fn of(owner: Owner) -> Self {
        Self { owner, comment: b"", mark_binary_names: true }
    }
}

/// Appends all that comes before a member's content.
pub fn write_header(out: &mut Vec<u8>, member: &Member, extras: &Extras) -> Result<()> {
    let Extras { owner, comment, mark_binary_names } = *extras;
    let Member { path, kind, attributes } = member;
    if path.len() > MAX_MEMBER_PATH_BYTES {
        return Err(too_large("the path has too many bytes", MAX_MEMBER_PATH_BYTES));
    }
    let (entry_type, link): (_, &[u8]) = match kind {
        Kind::File(_) => (EntryType::Regular, b""),
        Kind::Folder => (EntryType::Directory, b""),
        Kind::Symlink(target) => (EntryType::Symlink, target),
        Kind::HardLink(first) => (EntryType::Link, first),
        Kind::Fifo => (EntryType::Fifo, b""),
    };
    let mut name = match kind {
        Kind::Folder if path.is_empty() => b"./".to_vec(),
        Kind::Folder => [path, &b"/"[..]].concat(),
        _ => path.clone(),
    };
    let (mut records, mut map, mut stored) = (Vec::new(), Vec::new(), 0);
    let mut long_names = Vec::new();
    if let Kind::File(layout) = kind {
        if layout.sparse.is_some() {
            map = sparse::format_map(layout);
            push_record(&mut records, "GNU.sparse.major", "1");
            push_record(&mut records, "GNU.sparse.minor", "0");
            push_record(&mut records, "GNU.sparse.realsize", layout.size.to_string());
            long_names.push(("GNU.sparse.name", &path[..]));
            // A reader that knows no sparse files must not take the map for the file's content.
            name = [b"GNUSparseFile.0/", &path[..]].concat();
            name.truncate(NAME_FIELD_BYTES);
        }
        stored = map.len() as u64 + layout.stored_bytes();
        // The header has it in GNU's binary form, which serves all who can read a sparse file.
        if stored > MAX_OCTAL_SIZE && layout.sparse.is_none() {
            push_record(&mut records, "size", stored.to_string());
        }
    }
    // A name that fits stays in the header, where no reader converts it to its locale.
    let names = [("path", &name[..]), ("linkpath", link)];
    long_names.extend(names.into_iter().filter(|(_, name)| name.len() > NAME_FIELD_BYTES));
    if mark_binary_names && long_names.iter().any(|(_, name)| str::from_utf8(name).is_err()) {
        push_record(&mut records, "hdrcharset", "BINARY");
    }
    for (key, name) in long_names {
        push_record(&mut records, key, name);
    }
    let seconds = attributes.modified.tv_sec.clamp(0, MAX_OCTAL_TIME);
    if attributes.modified.tv_nsec != 0 || attributes.modified.tv_sec != seconds {
        push_record(&mut records, "mtime", format_time(attributes.modified));
    }
    for (name, value) in &attributes.xattrs {
        push_xattr(&mut records, name, value);
    }
    if !comment.is_empty() {
        push_record(&mut records, "comment", comment);
    }
    if records.len() as u64 > MAX_HEADER_BYTES {
        return Err(too_large("the extended attributes have too many bytes", MAX_HEADER_BYTES));
    }

    let mut header = Header::new_ustar();
    header.set_mode(attributes.mode);
    header.set_uid(owner.user.into());
    header.set_gid(owner.group.into());
    header.set_mtime(seconds as u64);
    if !records.is_empty() {
        push_block(out, header.clone(), EntryType::XHeader, b"PaxHeader", records.len() as u64);
        out.extend_from_slice(&records);
        out.extend_from_slice(padding(records.len() as u64));
    }
    fill(&mut header.as_old_mut().linkname, link);
    push_block(out, header, entry_type, &name, stored);
    out.extend_from_slice(&map);
    Ok(())
}

fn push_block(out: &mut Vec<u8>, mut header: Header, kind: EntryType, name: &[u8], size: u64) {
    fill(&mut header.as_old_mut().name, name);
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    out.extend_from_slice(header.as_bytes());
}

fn fill(field: &mut [u8], text: &[u8]) {
    let length = text.len().min(field.len());
    field[..length].copy_from_slice(&text[..length]);
}

#[cfg(test)]
mod tests {
    use rustix::fs::Timespec;

    use super::*;
    use crate::member::{Attributes, Layout};

    #[test]
    fn a_size_that_octal_cannot_hold_gets_a_record() {
        for (size, has_record) in [(MAX_OCTAL_SIZE, false), (MAX_OCTAL_SIZE + 1, true)] {
            let modified = Timespec { tv_sec: 0, tv_nsec: 0 };
            let attributes = Attributes { mode: 0o644, modified, xattrs: Vec::new(), owner: None };
            let kind = Kind::File(Layout::dense(size));
            let member = Member { path: b"large".to_vec(), kind, attributes };
            let mut out = Vec::new();
            write_header(&mut out, &member, &Extras::of(Owner { user: 0, group: 0 })).unwrap();
            let record = format!(" size={size}\n");
            assert_eq!(String::from_utf8_lossy(&out).contains(&record), has_record);
        }
    }
}
