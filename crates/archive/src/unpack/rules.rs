//! What an unpack asks of members beyond safety, and whom they will belong to.

use sandbank_api::{ImportRules, Result};

use super::{UnpackOptions, unsafe_member};
use crate::member::{Found, Kind, Member};
use crate::pack::EXPORT_MARK;
use crate::tar_format::{Owner, Remarks};

pub struct Judge {
    rules: ImportRules,
    keep_owners: bool,
    /// Whether a sandbox exported the archive. Its first member tells.
    is_export: Option<bool>,
}

impl Judge {
    pub fn new(options: &UnpackOptions) -> Self {
        Self { rules: options.rules, keep_owners: options.keep_owners, is_export: None }
    }

    pub fn judge(&mut self, found: Found, remarks: &Remarks) -> Result<Found> {
        let is_export = *self.is_export.get_or_insert(remarks.comment == EXPORT_MARK);
        let mut member = match found {
            Found::Member(member) => member,
            Found::Other { .. } if self.rules == ImportRules::Any => return Ok(found),
            Found::Other { path, what } => {
                return Err(unsafe_member(&path, format_args!("it is {what}")));
            }
        };
        if let Some(fault) = self.fault(&member, is_export) {
            return Err(unsafe_member(&member.path, fault));
        }
        let attributes = &mut member.attributes;
        // Other tools leave out modes that their own unpackers never look at.
        attributes.mode = match (self.rules, &member.kind) {
            (ImportRules::Plain, _) if attributes.mode & 0o100 != 0 => 0o755,
            (ImportRules::Plain, _) => 0o644,
            (ImportRules::Portable, Kind::Folder) if !is_export => attributes.mode | 0o700,
            (ImportRules::Portable, _) if !is_export => attributes.mode | 0o600,
            _ => attributes.mode,
        };
        if self.keep_owners && is_export {
            let id = |id: Option<u64>| u16::try_from(id?).ok().map(u32::from);
            let ids = id(remarks.user).zip(id(remarks.group));
            attributes.owner = ids.map(|(user, group)| Owner { user, group });
        }
        Ok(Found::Member(member))
    }

    fn fault(&self, Member { path, kind, .. }: &Member, is_export: bool) -> Option<&'static str> {
        let has_drive = matches!(path[..], [letter, b':', ..] if letter.is_ascii_alphabetic());
        match kind {
            _ if self.rules == ImportRules::Any => None,
            Kind::HardLink(_) => Some("it is a hard link"),
            Kind::Fifo => Some("it is a FIFO"),
            Kind::Symlink(_) if self.rules == ImportRules::Plain => Some("it is a symlink"),
            _ if path.split(|byte| *byte == b'/').any(|name| name == b"..") => {
                Some("its path has .. in it")
            }
            _ if !is_export && (has_drive || path.contains(&b'\\')) => {
                Some("its path is spelt for Windows")
            }
            _ => None,
        }
    }
}
