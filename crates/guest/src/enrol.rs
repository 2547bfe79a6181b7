//! Adds users and groups by editing the sandbox's files, so that an image needs no `useradd`.

use parking_lot::Mutex;
use sandbank_api::{
    AddGroup, AddUser, DEFAULT_USER, Error, ErrorCode, MakeFolder, Overwrite, Result, StatFile,
    WriteFile,
};

use crate::accounts::{Accounts, FILES, MAX_FILE_BYTES, read_bytes};
use crate::files::{self, Content};

const MAX_NAME_BYTES: usize = 32;
/// Above the ids that images have, and below where `useradd` stops.
const IDS: std::ops::Range<u32> = 2000..59_000;

static TURN: Mutex<()> = Mutex::new(());

/// Gives the user's id.
pub fn add_user(AddUser { name, groups: joined, .. }: &AddUser) -> Result<u32> {
    joined.iter().chain([name]).try_for_each(|name| check_name(name))?;
    let _turn = TURN.lock();
    let add = || {
        let (mut users, mut groups) = (Table::read(FILES[0])?, Table::read(FILES[1])?);
        let home = format!("/home/{name}");
        if users.id_of(name).is_none() {
            let (uid, gid) = (users.free_id(name)?, groups.add_group(name)?);
            let shell = Accounts::current().find(DEFAULT_USER)?.shell;
            users.push(format!("{name}:*:{uid}:{gid}::{home}:{shell}"));
        }
        for group in joined {
            groups.add_group(group)?;
            groups.join(group, name);
        }
        groups.save()?;
        let partial = |error: Error| match groups.is_changed {
            true => error.after_changing("its groups are made"),
            false => error,
        };
        users.save().map_err(partial)?;
        if users.is_changed {
            let mut folder = MakeFolder::new(home);
            (folder.user, folder.privileged, folder.mode) = (Some(name.clone()), true, Some(0o750));
            files::make_folder(&folder)
                .map_err(|error| error.after_changing("the user is made, with no home"))?;
        }
        Ok(Accounts::current().find(name)?.uid)
    };
    add().map_err(|error: Error| error.during(format_args!("cannot add the user {name}")))
}

/// Gives the group's id.
pub fn add_group(AddGroup { name, .. }: &AddGroup) -> Result<u32> {
    check_name(name)?;
    let _turn = TURN.lock();
    let add = || {
        let mut groups = Table::read(FILES[1])?;
        let gid = groups.add_group(name)?;
        groups.save().map(|()| gid)
    };
    add().map_err(|error| error.during(format_args!("cannot add the group {name}")))
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_');
    if starts_well && name.len() <= MAX_NAME_BYTES && name.bytes().all(is_plain) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} cannot name a user or a group: it must start with a letter or _, and have at \
         most {MAX_NAME_BYTES} letters, digits, _, . and -"
    )))
}

/// `/etc/passwd` or `/etc/group`. Both have the name first, and the id third.
struct Table {
    path: &'static str,
    version: String,
    lines: Vec<Vec<u8>>,
    is_changed: bool,
}

fn field(line: &[u8], number: usize) -> &[u8] {
    line.split(|byte| *byte == b':').nth(number).unwrap_or_default()
}

fn id_in(line: &[u8]) -> Option<u32> {
    str::from_utf8(field(line, 2)).ok()?.parse().ok()
}

impl Table {
    fn read(path: &'static str) -> Result<Self> {
        let mut stat = StatFile::new(path);
        (stat.follow_symlinks, stat.privileged) = (true, true);
        let version = files::stat(&stat)?.version;
        let bytes = read_bytes(path).filter(|bytes| (bytes.len() as u64) < MAX_FILE_BYTES);
        let unreadable = || format!("{path} is not a file of under {MAX_FILE_BYTES} bytes");
        let bytes = bytes.ok_or_else(|| Error::new(ErrorCode::Corrupt, unreadable()))?;
        let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        Ok(Self { path, version, lines: lines.map(Vec::from).collect(), is_changed: false })
    }

    fn id_of(&self, name: &str) -> Option<u32> {
        id_in(self.lines.iter().find(|line| field(line, 0) == name.as_bytes())?)
    }

    /// It follows from the name, so that files keep their owner from one sandbox to another.
    fn free_id(&self, name: &str) -> Result<u32> {
        let [a, b, c, d, ..] = *blake3::hash(name.as_bytes()).as_bytes();
        let first = IDS.start + u32::from_le_bytes([a, b, c, d]) % (IDS.end - IDS.start);
        let taken: std::collections::HashSet<_> =
            self.lines.iter().filter_map(|line| id_in(line)).collect();
        let free = (first..IDS.end).chain(IDS.start..first).find(|id| !taken.contains(id));
        free.ok_or_else(|| Error::new(ErrorCode::LimitExceeded, "every id is taken"))
    }

    fn push(&mut self, line: String) {
        self.lines.push(line.into_bytes());
        self.is_changed = true;
    }

    fn add_group(&mut self, name: &str) -> Result<u32> {
        if let Some(gid) = self.id_of(name) {
            return Ok(gid);
        }
        let gid = self.free_id(name)?;
        self.push(format!("{name}:*:{gid}:"));
        Ok(gid)
    }

    fn join(&mut self, group: &str, user: &str) {
        let is_group = |line: &&mut Vec<u8>| field(line, 0) == group.as_bytes();
        let Some(line) = self.lines.iter_mut().find(is_group) else { return };
        let members = field(line, 3);
        if !members.split(|byte| *byte == b',').any(|member| member == user.as_bytes()) {
            let comma = if members.is_empty() { "" } else { "," };
            line.extend(comma.bytes().chain(user.bytes()));
            self.is_changed = true;
        }
    }

    fn save(&self) -> Result<()> {
        if !self.is_changed {
            return Ok(());
        }
        let mut write = WriteFile::new(self.path);
        (write.privileged, write.overwrite) = (true, Overwrite::Replace);
        write.if_version = Some(self.version.clone());
        let text = self.lines.iter().flat_map(|line| line.iter().chain(b"\n")).copied().collect();
        match files::write(&write, Content::Inline(text)) {
            Err(error) if error.code == ErrorCode::ReadOnly => Err(Error::new(
                ErrorCode::Unsupported,
                "/etc is read-only, as it is on a server without root",
            )),
            written => written.map(drop),
        }
    }
}
