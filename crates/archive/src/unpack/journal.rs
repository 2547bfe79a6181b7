//! What a commit is about to do, written down first for whoever clears up after a kill.
//!
//! An entry is four fields that each end in NUL: a word, numbers, a folder's path and a name.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, Mode, OFlags, Stat, Timespec, openat, unlinkat};
use rustix::io::Errno;

use crate::member::Attributes;
use crate::tar_format::Owner;

const JOURNAL: &str = "journal";
/// The word that takes back the entry before it.
const FAILED: &[u8] = b"failed";

#[derive(Clone, Copy)]
pub enum Action {
    /// Move this staged entry into the target.
    Add(Facts),
    /// Swap this staged entry with the target's.
    Exchange(Facts),
    /// Move the target's entry into the scratch folder, under this number.
    SetAside(usize),
    /// Change the attributes of this folder of the target.
    Alter(Facts),
}

#[derive(Clone, Copy)]
pub struct Facts {
    pub inode: u64,
    pub size: i64,
    pub modified: Timespec,
    pub mode: u32,
    pub owner: Owner,
}

pub struct Entry {
    pub action: Action,
    /// From the folder that the staging folder is in.
    pub folder: Vec<u8>,
    pub name: Vec<u8>,
}

/// The default one writes nothing.
#[derive(Default)]
pub struct Journal(Option<File>);

impl Facts {
    pub fn of(status: &Stat) -> Self {
        let Attributes { mode, modified, .. } = Attributes::of(status);
        Self {
            inode: status.st_ino,
            size: status.st_size,
            modified,
            mode,
            owner: Owner::of(status),
        }
    }

    fn format(&self) -> String {
        let Self { inode, size, modified, mode, owner: Owner { user, group } } = self;
        format!("{inode} {size} {} {} {mode} {user} {group}", modified.tv_sec, modified.tv_nsec)
    }

    fn parse(text: &str) -> Option<Self> {
        let words: Vec<&str> = text.split(' ').collect();
        let [inode, size, seconds, nanos, mode, user, group] = words[..] else { return None };
        Some(Self {
            inode: inode.parse().ok()?,
            size: size.parse().ok()?,
            modified: Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.parse().ok()? },
            mode: mode.parse().ok()?,
            owner: Owner { user: user.parse().ok()?, group: group.parse().ok()? },
        })
    }
}

impl Entry {
    /// The sandbox can write the journal, so no entry may lead out of the target.
    fn parse([word, numbers, folder, name]: [&[u8]; 4]) -> Option<Self> {
        let numbers = str::from_utf8(numbers).ok()?;
        let action = match word {
            b"add" => Action::Add(Facts::parse(numbers)?),
            b"exchange" => Action::Exchange(Facts::parse(numbers)?),
            b"aside" => Action::SetAside(numbers.parse().ok()?),
            b"alter" => Action::Alter(Facts::parse(numbers)?),
            _ => return None,
        };
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
        let is_path = folder.is_empty() || folder.split(|byte| *byte == b'/').all(is_name);
        (is_path && is_name(name)).then(|| Self {
            action,
            folder: folder.to_vec(),
            name: name.to_vec(),
        })
    }
}

impl Journal {
    pub fn create(scratch: BorrowedFd) -> io::Result<Self> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(Self(Some(openat(scratch, JOURNAL, flags, Mode::RUSR | Mode::WUSR)?.into())))
    }

    pub fn announce(&self, action: Action, folder: &[u8], name: &[u8]) -> io::Result<()> {
        let (word, numbers) = match action {
            Action::Add(facts) => ("add", facts.format()),
            Action::Exchange(facts) => ("exchange", facts.format()),
            Action::SetAside(number) => ("aside", number.to_string()),
            Action::Alter(facts) => ("alter", facts.format()),
        };
        self.write(&[word.as_bytes(), numbers.as_bytes(), folder, name])
    }

    /// Says that what was announced last did not happen.
    pub fn retract(&self) -> io::Result<()> {
        self.write(&[FAILED, b"", b"", b""])
    }

    fn write(&self, fields: &[&[u8]]) -> io::Result<()> {
        let Some(mut file) = self.0.as_ref() else { return Ok(()) };
        let mut entry = fields.join(&0_u8);
        entry.push(0);
        file.write_all(&entry)
    }
}

/// What is left of a commit that did not end.
pub struct Unfinished {
    pub entries: Vec<Entry>,
    pub is_damaged: bool,
    /// Of the journal, which last changed when the commit did.
    pub status: Stat,
}

pub fn read(scratch: BorrowedFd) -> io::Result<Option<Unfinished>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match openat(scratch, JOURNAL, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(None),
        other => File::from(other?),
    };
    let (status, mut text) = (rustix::fs::fstat(&file)?, Vec::new());
    (&file).read_to_end(&mut text)?;
    let (mut entries, mut is_damaged) = (Vec::new(), false);
    let mut fields = text.split(|byte| *byte == 0);
    // What follows the last NUL was cut short, and so was never acted on.
    fields.next_back();
    while let (Some(word), Some(numbers), Some(folder), Some(name)) =
        (fields.next(), fields.next(), fields.next(), fields.next())
    {
        if word == FAILED {
            entries.pop();
        } else if let Some(entry) = Entry::parse([word, numbers, folder, name]) {
            entries.push(entry);
        } else {
            is_damaged = true;
            break;
        }
    }
    Ok(Some(Unfinished { entries, is_damaged, status }))
}

/// From here on, nothing in the staging folder is needed.
pub fn remove(scratch: BorrowedFd) -> io::Result<()> {
    match unlinkat(scratch, JOURNAL, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        other => Ok(other?),
    }
}
