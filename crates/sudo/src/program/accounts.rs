//! The sandbox's users and groups.

use alloc::vec::Vec;

/// A sandbox has the ids below this number.
const IDS: u32 = 65_536;
/// The two standard users keep working when the files are damaged, so they can be mended.
const STANDARD_USERS: &[u8] = b"root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh";

/// The text of `/etc/passwd` and `/etc/group`.
pub struct Accounts {
    pub passwd: Vec<u8>,
    pub group: Vec<u8>,
}

#[cfg_attr(test, allow(dead_code))]
pub struct Account<'a> {
    pub name: &'a [u8],
    pub uid: u32,
    pub gid: u32,
    pub home: &'a [u8],
    pub shell: &'a [u8],
}

impl Accounts {
    fn users(&self) -> impl Iterator<Item = Account<'_>> {
        let rows = rows(&self.passwd).chain(rows(STANDARD_USERS));
        rows.filter_map(|[name, _, uid, gid, _, home, shell]| {
            Some(Account { name, uid: id(uid)?, gid: id(gid)?, home, shell })
        })
    }

    /// The account with this name, or else with this number.
    pub fn find(&self, name: &[u8]) -> Option<Account<'_>> {
        self.users().find(|user| user.name == name).or_else(|| self.with_id(id(name)?))
    }

    pub fn with_id(&self, uid: u32) -> Option<Account<'_>> {
        self.users().find(|user| user.uid == uid)
    }

    pub fn find_group(&self, wanted: &[u8]) -> Option<u32> {
        rows(&self.group).find_map(|[name, _, gid, _]| id(gid).filter(|_| name == wanted))
    }

    pub fn groups_of(&self, user: &Account) -> Vec<u32> {
        let lists = |members: &[u8]| members.split(|byte| *byte == b',').any(|m| m == user.name);
        let others = rows(&self.group).filter(|[_, _, _, members]| lists(members));
        others.filter_map(|[_, _, gid, _]| id(gid)).chain([user.gid]).collect()
    }
}

/// The lines that have exactly `FIELDS` fields.
fn rows<const FIELDS: usize>(text: &[u8]) -> impl Iterator<Item = [&[u8]; FIELDS]> {
    let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.contains(&0));
    lines.filter_map(|line| line.split(|byte| *byte == b':').collect::<Vec<_>>().try_into().ok())
}

fn id(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok().filter(|id| *id < IDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_with_a_sandboxs_ids_count() {
        let passwd = b"ann:x:7:8::/h:/s\nbroken\nspy:x:65536:0::/:/bin/sh\n".to_vec();
        let accounts = Accounts { passwd, group: b"staff:x:50:bob,ann\nx:x:9:".to_vec() };
        assert_eq!(accounts.groups_of(&accounts.find(b"7").unwrap()), [50, 8]);
        assert_eq!(accounts.find_group(b"x"), Some(9));
        assert_eq!(accounts.find(b"user").unwrap().uid, 1000);
        assert!(accounts.find(b"spy").is_none());
    }
}
