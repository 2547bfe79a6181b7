//! The sandbox's users and groups, from its own `/etc/passwd` and `/etc/group`.
//!
//! The C library's look-up is not used: it would load modules that the sandbox chose.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2};
use sandbank_api::{DEFAULT_USER, Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};

use crate::identity::has_single_id;
use crate::{GUEST_ID, USER_ID};

pub const FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];
pub const MAX_FILE_BYTES: u64 = 8 * 1024 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

struct Group {
    name: String,
    gid: u32,
    members: Vec<String>,
}

pub struct Accounts {
    users: Vec<Account>,
    groups: Vec<Group>,
    user_names: HashMap<u32, String>,
    group_names: HashMap<u32, String>,
}

type Stamp = [Option<(u64, i64, i64, i64)>; 2];

impl Accounts {
    /// The accounts as they are now. The files are parsed again only when they have changed.
    pub fn current() -> Arc<Self> {
        static CACHE: Mutex<Option<(Stamp, Arc<Accounts>)>> = Mutex::new(None);
        let stamp = FILES.map(|path| {
            let stat = rustix::fs::stat(path).ok()?;
            Some((stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec as i64))
        });
        let mut cache = CACHE.lock();
        if let Some((_, accounts)) = cache.as_ref().filter(|(cached, _)| *cached == stamp) {
            return Arc::clone(accounts);
        }
        let [passwd, group] = FILES.map(|path| read_regular(path).unwrap_or_default());
        let accounts = Arc::new(Self::parse(&passwd, &group));
        *cache = Some((stamp, Arc::clone(&accounts)));
        accounts
    }

    fn parse(passwd: &str, group: &str) -> Self {
        let id = |text: &str| text.parse().ok().filter(|id| *id < GUEST_ID);
        // The two standard users keep working when the files are damaged, so they can be mended.
        let fallback = format!(
            "root:x:0:0::/root:/bin/sh\n{DEFAULT_USER}:x:{USER_ID}:{USER_ID}::/home/user:/bin/sh"
        );
        let users: Vec<_> = (passwd.lines().chain(fallback.lines()))
            .filter_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
                [name, _, uid, gid, _, home, shell] if !line.contains('\0') => Some(Account {
                    name: name.into(),
                    uid: id(uid)?,
                    gid: id(gid)?,
                    groups: Vec::new(),
                    home: home.into(),
                    shell: shell.into(),
                }),
                _ => None,
            })
            .collect();
        let fallback = format!("root:x:0:\n{DEFAULT_USER}:x:{USER_ID}:");
        let groups: Vec<_> = (group.lines().chain(fallback.lines()))
            .filter_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
                [name, _, gid, members] => Some(Group {
                    name: name.into(),
                    gid: id(gid)?,
                    members: members.split(',').map(String::from).collect(),
                }),
                _ => None,
            })
            .collect();
        Self {
            user_names: users.iter().rev().map(|user| (user.uid, user.name.clone())).collect(),
            group_names: groups.iter().rev().map(|group| (group.gid, group.name.clone())).collect(),
            users,
            groups,
        }
    }

    /// The account with this name, or else with this number. The numbers of `USER:GROUP` need
    /// not be in the files.
    pub fn find(&self, name: &str) -> Result<Account> {
        if let Some((user, group)) = name.split_once(':') {
            return self.find_with_group(name, user, group);
        }
        let by_number = || self.users.iter().find(|user| name.parse() == Ok(user.uid));
        let found = self.users.iter().find(|user| user.name == name).or_else(by_number);
        let mut account = found
            .ok_or_else(|| Error::invalid(format!("the sandbox has no user called {name:?}")))?
            .clone();
        if has_single_id() {
            return only_user(account);
        }
        let others = self.groups.iter().filter(|group| group.members.contains(&account.name));
        account.groups = others.map(|group| group.gid).chain([account.gid]).collect();
        Ok(account)
    }

    /// As in Docker, it has that group alone.
    fn find_with_group(&self, name: &str, user: &str, group: &str) -> Result<Account> {
        let number = |text: &str| text.parse::<u32>().is_ok();
        let gid = if number(group) { group.into() } else { self.find_group(group)?.to_string() };
        let listed = self.find(user);
        let uid = if number(user) { user.into() } else { listed.clone()?.uid.to_string() };
        let bare = unlisted(name, &uid, &gid)?;
        Ok(match listed {
            Ok(Account { home, shell, .. }) => Account { home, shell, ..bare },
            Err(_) => bare,
        })
    }

    /// The id of the user with this name, or else this number.
    pub fn find_owner(&self, name: &str) -> Result<u32> {
        let is_unlisted =
            name.parse::<u32>().is_ok() && self.users.iter().all(|it| it.name != name);
        Ok(if is_unlisted { unlisted(name, name, name)? } else { self.find(name)? }.uid)
    }

    /// The id of the group with this name, or else this number.
    pub fn find_group(&self, name: &str) -> Result<u32> {
        let named = self.groups.iter().find(|group| group.name == name).map(|group| group.gid);
        let found = named.or(name.parse().ok().filter(|gid| *gid < GUEST_ID));
        found.ok_or_else(|| Error::invalid(format!("the sandbox has no group called {name:?}")))
    }

    pub fn second_name(&self) -> Option<String> {
        let mut namesakes = self.users.iter().filter(|user| user.uid == USER_ID);
        namesakes.find(|user| user.name != DEFAULT_USER).map(|user| user.name.clone())
    }

    pub fn user_name(&self, uid: u32) -> String {
        self.user_names.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub fn group_name(&self, gid: u32) -> String {
        self.group_names.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

fn unlisted(name: &str, uid: &str, gid: &str) -> Result<Account> {
    let id = |text: &str| {
        let id = text.parse().ok().filter(|id| *id < GUEST_ID);
        id.ok_or_else(|| Error::invalid(format!("{text:?} is not an id below {GUEST_ID}")))
    };
    let (uid, gid, home, shell) = (id(uid)?, id(gid)?, "/".into(), "/bin/sh".into());
    let account = Account { name: name.into(), uid, gid, groups: Vec::new(), home, shell };
    if has_single_id() { only_user(account) } else { Ok(Account { groups: vec![gid], ..account }) }
}

fn only_user(account: Account) -> Result<Account> {
    if account.uid == USER_ID {
        return Ok(Account { gid: USER_ID, ..account });
    }
    let message = format!(
        "the user {:?} needs a server with root or subordinate ids, and this one has a single id; \
         see sandbank doctor",
        account.name
    );
    Err(Error::new(ErrorCode::Unsupported, message))
}

fn read_regular(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&read_bytes(path)?).into_owned())
}

pub fn read_bytes(path: &str) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).ok()?;
    FileType::from_raw_mode(fstat(&file).ok()?.st_mode).is_file().then_some(())?;
    let mut bytes = Vec::new();
    File::from(file).take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_has_its_own_group_and_those_that_list_it() {
        let accounts = Accounts::parse("ann:x:7:8::/h:/s\nbroken\n", "staff:x:50:bob,ann\nx:x:9:");
        assert_eq!(accounts.find("ann").unwrap().groups, [50, 8]);
        assert_eq!(accounts.find("7").unwrap().name, "ann");
    }

    #[test]
    fn no_account_can_take_the_guests_id() {
        assert!(Accounts::parse("spy:x:65536:0::/:/bin/sh", "").find("spy").is_err());
    }

    #[test]
    fn the_standard_users_outlive_the_files() {
        assert_eq!(Accounts::parse("", "").find("user").unwrap().uid, USER_ID);
    }
}
