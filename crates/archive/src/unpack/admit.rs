//! Decides, from a member's header alone, whether and under what path it is unpacked.

use std::collections::HashSet;

use sandbank_api::limits::{
    DEFAULT_MAX_ARCHIVE_BYTES, DEFAULT_MAX_ARCHIVE_MEMBERS, MAX_SKIPPED_LISTED,
};
use sandbank_api::{Result, TransferReport};
use sandbank_folder::STAGING_PREFIX;

use super::{UnpackOptions, unsafe_member};
use crate::exclude::{EXCLUDED, Exclude};
use crate::limits::MAX_MEMBER_PATH_BYTES;
use crate::member::{Found, Kind, Member, corrupt, shown, too_large, without_dots};

const SETUID_AND_SETGID: u32 = 0o6000;

pub struct Admission {
    exclude: Exclude,
    /// So that an excluded folder is reported once, and not for each thing in it.
    reported: HashSet<Vec<u8>>,
    max_members: u64,
    max_bytes: u64,
    members: u64,
    bytes: u64,
    top_seen: bool,
    /// Let setuid and setgid bits through.
    pub keeps_privileges: bool,
}

impl Admission {
    pub fn new(options: &UnpackOptions) -> Result<Self> {
        Ok(Self {
            exclude: Exclude::new(&options.exclude)?,
            reported: HashSet::new(),
            max_members: options.max_members.unwrap_or(DEFAULT_MAX_ARCHIVE_MEMBERS),
            max_bytes: options.max_bytes.unwrap_or(DEFAULT_MAX_ARCHIVE_BYTES),
            members: 0,
            bytes: 0,
            top_seen: false,
            keeps_privileges: false,
        })
    }

    /// The size of a zip that is at both limits, with room for its headers.
    pub fn max_zip_bytes(&self) -> u64 {
        let headers = self.max_members.saturating_add(1024).saturating_mul(1024);
        self.max_bytes.saturating_add(self.max_bytes / 64).saturating_add(headers)
    }

    /// Returns the member with clean paths, or reports it as skipped.
    pub fn admit(&mut self, found: Found, report: &mut TransferReport) -> Result<Option<Member>> {
        let mut member = match found {
            Found::Member(member) => member,
            Found::Other { path, what } => {
                self.count(0)?;
                report.skip(shown(&clean(&path, &path)?), what);
                return Ok(None);
            }
        };
        member.path = clean(&member.path, &member.path)?;
        let Member { path, kind, attributes } = &mut member;
        let is_folder = matches!(kind, Kind::Folder);
        if path.is_empty() {
            if !is_folder {
                return Err(unsafe_member(path, "it would replace the target folder itself"));
            }
            if std::mem::replace(&mut self.top_seen, true) {
                self.count(0)?;
            }
            return Ok(Some(member));
        }
        self.count(if let Kind::File(layout) = kind { layout.size } else { 0 })?;
        if let Some((part, reason)) = self.left_out(path, is_folder) {
            if !self.reported.contains(part) {
                report.skip(shown(part), reason);
                if self.reported.len() == MAX_SKIPPED_LISTED {
                    self.reported.clear();
                }
                self.reported.insert(part.to_vec());
            }
            return Ok(None);
        }
        match kind {
            Kind::HardLink(first) => {
                *first = clean(first, path)?;
                if self.left_out(first, false).is_some() {
                    report.skip(shown(path), "a hard link to a file that was left out");
                    return Ok(None);
                }
            }
            Kind::Symlink(target) if target.is_empty() || target.contains(&0) => {
                return Err(corrupt(format_args!("the link {} has no valid target", shown(path))));
            }
            _ if self.keeps_privileges => {}
            Kind::File(_) | Kind::Fifo if attributes.mode & SETUID_AND_SETGID != 0 => {
                attributes.mode &= !SETUID_AND_SETGID;
                report.skip(shown(path), "its setuid and setgid bits");
            }
            _ => {}
        }
        Ok(Some(member))
    }

    fn left_out<'p>(&self, path: &'p [u8], is_folder: bool) -> Option<(&'p [u8], &'static str)> {
        let mut names = path.split(|byte| *byte == b'/');
        if names.any(|name| name.starts_with(STAGING_PREFIX.as_bytes())) {
            return Some((path, "its name is reserved for temporary files"));
        }
        self.exclude.excluded_part(path, is_folder).map(|part| (part, EXCLUDED))
    }

    fn count(&mut self, size: u64) -> Result<()> {
        self.members += 1;
        self.bytes = self.bytes.saturating_add(size);
        if self.members > self.max_members {
            Err(too_large("the archive has too many members (max_members)", self.max_members))
        } else if self.bytes > self.max_bytes {
            Err(too_large("the archive unpacks to too many bytes (max_bytes)", self.max_bytes))
        } else {
            Ok(())
        }
    }
}

/// Spells `path` with single slashes and without `.` or `..`. Errors name `member`.
fn clean(path: &[u8], member: &[u8]) -> Result<Vec<u8>> {
    // A folder's path may end in a slash.
    if path.strip_suffix(b"/").unwrap_or(path).len() > MAX_MEMBER_PATH_BYTES {
        return Err(too_large("a member's path has too many bytes", MAX_MEMBER_PATH_BYTES));
    }
    if path.contains(&0) {
        return Err(corrupt(format_args!("the path {} holds a NUL byte", shown(path))));
    }
    let outside = || match path == member {
        true => unsafe_member(member, "it would land outside the target"),
        false => {
            unsafe_member(member, format_args!("it links to {}, outside the target", shown(path)))
        }
    };
    if path.starts_with(b"/") {
        return Err(outside());
    }
    without_dots(path).ok_or_else(outside)
}
