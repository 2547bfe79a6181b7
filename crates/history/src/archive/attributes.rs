//! Turns a member's attributes into an entry's, and back.
//!
//! What is let in here is later set on real files by root, so it must be something that a sandbox
//! could have set itself.

use rustix::fs::Timespec;
use sandbank_api::{RawPath, Result, TransferReport};
use sandbank_archive::stream::{Attributes, Kind, Member, Owner, corrupt, shown, too_large};
use sandbank_store::Meta;

const MAX_ID: u64 = 65_535;
const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// `XATTR_NAME_MAX` and `XATTR_SIZE_MAX`.
const MAX_XATTR_NAME_BYTES: usize = 255;
const MAX_XATTR_VALUE_BYTES: usize = 64 << 10;

pub fn attributes_of(meta: &Meta) -> Attributes {
    let modified = Timespec {
        tv_sec: meta.modified_ns.div_euclid(NANOS_PER_SECOND),
        tv_nsec: meta.modified_ns.rem_euclid(NANOS_PER_SECOND),
    };
    Attributes { mode: meta.mode & 0o7777, modified, xattrs: meta.xattrs.clone(), owner: None }
}

pub fn checked_id(id: Option<u64>, path: &[u8]) -> Result<u32> {
    match id {
        Some(id @ ..=MAX_ID) => Ok(id as u32),
        Some(id) => {
            Err(too_large(format_args!("{} has the user or group id {id}", shown(path)), MAX_ID))
        }
        None => Err(corrupt(format_args!("the owner of {} is not a number", shown(path)))),
    }
}

/// Reports the xattrs that it leaves out.
pub fn meta_of(member: &Member, owner: Owner, report: &mut TransferReport) -> Result<Meta> {
    let Attributes { mode, modified, xattrs, .. } = &member.attributes;
    let mut kept = Vec::new();
    for (name, value) in xattrs {
        let Some(ids) = ids_in_xattr(&member.kind, name, value) else {
            let name = RawPath::from(&name[..name.len().min(MAX_XATTR_NAME_BYTES)]);
            report.skip(shown(&member.path), format!("its extended attribute {name}"));
            continue;
        };
        for id in ids {
            checked_id(Some(id.into()), &member.path)?;
        }
        kept.push((name.clone(), value.clone()));
    }
    let nanos =
        i128::from(modified.tv_sec) * i128::from(NANOS_PER_SECOND) + i128::from(modified.tv_nsec);
    let modified_ns = nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
    Ok(Meta { mode: *mode, uid: owner.user, gid: owner.group, modified_ns, xattrs: kept })
}

/// The users and groups that an xattr names, or `None` if it cannot be kept.
fn ids_in_xattr(kind: &Kind, name: &[u8], value: &[u8]) -> Option<Vec<u32>> {
    if name.len() > MAX_XATTR_NAME_BYTES || name.contains(&0) || value.len() > MAX_XATTR_VALUE_BYTES
    {
        return None;
    }
    match (name, kind) {
        (b"system.posix_acl_access", Kind::File(_) | Kind::Folder | Kind::Fifo)
        | (b"system.posix_acl_default", Kind::Folder) => ids_in_acl(value),
        (b"security.capability", _) => ids_in_capability(value),
        ([b'u', b's', b'e', b'r', b'.', _, ..], Kind::File(_) | Kind::Folder) => Some(Vec::new()),
        _ => None,
    }
}

/// The layout is that of `<linux/posix_acl_xattr.h>`: a version, then a tag, rights and an id for
/// each entry.
fn ids_in_acl(value: &[u8]) -> Option<Vec<u32>> {
    const OWNER: u8 = 0x01;
    const USER: u8 = 0x02;
    const OWNING_GROUP: u8 = 0x04;
    const GROUP: u8 = 0x08;
    const MASK: u8 = 0x10;
    const OTHERS: u8 = 0x20;
    let (entries, []) = value.strip_prefix(&[2, 0, 0, 0])?.as_chunks::<8>() else { return None };
    let (mut ids, mut tags) = (Vec::new(), Vec::new());
    for entry in entries {
        let [tag, 0, 0..=7, 0, id @ ..] = *entry else { return None };
        let is_named = matches!(tag, USER | GROUP);
        if is_named {
            ids.push(u32::from_le_bytes(id));
        }
        if !is_named || tags.last() != Some(&tag) {
            tags.push(tag);
        }
    }
    let is_valid = matches!(
        tags[..],
        [OWNER, OWNING_GROUP, OTHERS]
            | [OWNER, OWNING_GROUP, MASK, OTHERS]
            | [OWNER, USER, OWNING_GROUP, MASK, OTHERS]
            | [OWNER, OWNING_GROUP, GROUP, MASK, OTHERS]
            | [OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHERS]
    );
    is_valid.then_some(ids)
}

/// The layouts are revisions 2 and 3 in `<linux/capability.h>`. The latter ends in its root's id.
fn ids_in_capability(value: &[u8]) -> Option<Vec<u32>> {
    match (value, value.len()) {
        ([0 | 1, 0, 0, 2, ..], 20) => Some(Vec::new()),
        ([0 | 1, 0, 0, 3, ..], 24) => Some(vec![u32::from_le_bytes(*value.last_chunk()?)]),
        _ => None,
    }
}
