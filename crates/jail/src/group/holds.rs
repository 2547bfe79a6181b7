//! The files and folders that a sandbox's processes depend on, by their entries in its `/proc`.
//!
//! A file is known by its inode, since a nested sandbox sees it under a path of its own.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, makedev, openat, statx};
use rustix::io::Errno;
use rustix::process::Signal;
use sandbank_api::{ProcessInfo, RawPath};
use sandbank_folder::{Identity, names, open_folder};

use super::census::{Process, State, ids};
use crate::cgroup::KILL_WAIT;

const MAX_COMMAND_BYTES: usize = 200;

/// How a process depends on a file. Reading alone does not count: it goes on with the old file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Use {
    Appending,
    /// Only writing, at an offset of its own, as after a shell's `>`.
    Writing,
    ReadingAndAppending,
    ReadingAndWriting,
    /// Shared and writable.
    Mapped,
    Locked,
    WorkingFolder,
    RootFolder,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hold {
    /// As the sandbox sees it.
    pub pid: u32,
    pub file: Identity,
    pub purpose: Use,
}

pub struct Holders {
    proc: OwnedFd,
    /// Not known to be gone yet. With version 1 of cgroups, a frozen process dies only when thawed.
    killed: Mutex<Vec<u32>>,
}

impl Holders {
    pub(crate) fn new(proc: OwnedFd) -> Self {
        Self { proc, killed: Mutex::default() }
    }

    /// Complete only while the processes are frozen.
    pub fn holds(&self) -> io::Result<HashSet<Hold>> {
        let (proc, dying, mut holds) = (self.proc.as_fd(), self.dying(), HashSet::new());
        for pid in ids(proc)?.into_iter().filter(|pid| !dying.contains(pid)) {
            let mut note = |file: Option<Identity>, purpose| {
                holds.extend(file.map(|file| Hold { pid, file, purpose }));
            };
            let (mut tables, mut has_maps) = (HashSet::new(), false);
            // A thread can have folders and descriptors of its own, and outlive the first one.
            for thread in list(proc, &format!("{pid}/task"))? {
                let Some(thread) = if_there(open_folder(proc, thread.as_bytes()))? else {
                    continue;
                };
                let thread = thread.as_fd();
                note(identify(thread, "cwd")?, Use::WorkingFolder);
                note(identify(thread, "root")?, Use::RootFolder);
                let descriptors = list(thread, "fdinfo")?;
                if !tables.contains(&descriptors) {
                    descriptors.iter().try_for_each(|number| opened(thread, number, &mut note))?;
                    tables.insert(descriptors);
                }
                has_maps = has_maps || mapped(thread, &mut note)?;
            }
        }
        Ok(holds)
    }

    /// Whether any process has a file open to write with `O_DIRECT`. Complete only while frozen.
    pub fn has_direct_writers(&self) -> io::Result<bool> {
        let proc = self.proc.as_fd();
        for pid in ids(proc)? {
            let mut tables = HashSet::new();
            for thread in list(proc, &format!("{pid}/task"))? {
                let descriptors = list(proc, &format!("{pid}/task/{thread}/fdinfo"))?;
                for number in descriptors.iter().filter(|_| !tables.contains(&descriptors)) {
                    let about = read_text(proc, &format!("{pid}/task/{thread}/fdinfo/{number}"))?;
                    let flags = flags_in(&about);
                    if flags & libc::O_DIRECT != 0 && flags & libc::O_ACCMODE != libc::O_RDONLY {
                        return Ok(true);
                    }
                }
                tables.insert(descriptors);
            }
        }
        Ok(false)
    }

    pub fn describe(&self, pid: u32) -> ProcessInfo {
        let read = |name| read(self.proc.as_fd(), &format!("{pid}/{name}")).unwrap_or_default();
        let words = Some(read("cmdline")).filter(|words| !words.is_empty());
        let mut line = words.unwrap_or_else(|| read("comm"));
        line.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
        let line = line.trim_ascii();
        let (start, rest) = line.split_at(line.len().min(MAX_COMMAND_BYTES));
        let more = if rest.is_empty() { "" } else { "..." };
        ProcessInfo { pid, command: format!("{}{more}", RawPath::from(start)) }
    }

    /// The process runs none of its own code again, even if it is frozen now.
    pub fn kill(&self, pid: u32) -> io::Result<()> {
        Process::open(self.proc.as_fd(), pid)?.inspect(|process| process.signal(Signal::KILL));
        self.killed.lock().push(pid);
        Ok(())
    }

    /// Waits, after a thaw, until the killed have given up their locks and ports.
    pub fn await_killed(&self) {
        let deadline = Instant::now() + KILL_WAIT;
        while !self.dying().is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.killed.lock().clear();
    }

    fn dying(&self) -> Vec<u32> {
        let mut killed = self.killed.lock();
        killed.retain(|pid| {
            let process = Process::open(self.proc.as_fd(), *pid).ok().flatten();
            process.is_some_and(|it| it.state().is_ok_and(|(state, _)| state != State::Ended))
        });
        killed.clone()
    }
}

type Note<'a> = &'a mut dyn FnMut(Option<Identity>, Use);

/// `about` is a descriptor's `fdinfo`.
fn flags_in(about: &str) -> i32 {
    let flags = about.lines().find_map(|line| line.strip_prefix("flags:"));
    flags.and_then(|flags| i32::from_str_radix(flags.trim(), 8).ok()).unwrap_or(0)
}

fn opened(thread: BorrowedFd, number: &str, note: Note) -> io::Result<()> {
    let about = read_text(thread, &format!("fdinfo/{number}"))?;
    let field = |name| about.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let flags = flags_in(&about);
    let purpose = match (flags & libc::O_ACCMODE, flags & libc::O_APPEND != 0) {
        _ if field("lock:").is_some() => Use::Locked,
        (libc::O_WRONLY, true) => Use::Appending,
        (libc::O_WRONLY, false) => Use::Writing,
        (libc::O_RDWR, true) => Use::ReadingAndAppending,
        (libc::O_RDWR, false) => Use::ReadingAndWriting,
        _ => return Ok(()),
    };
    let mut file = identify(thread, &format!("fd/{number}"))?;
    // With a single id, the `fd` folder of a process that is not dumpable is closed to the server.
    if let (None, Some(mount), Some(inode)) = (file, field("mnt_id:"), field("ino:")) {
        let mounts = read_text(thread, "mountinfo")?;
        let rest = mounts.lines().find_map(|line| line.strip_prefix(mount)?.strip_prefix(' '));
        file = rest.and_then(|rest| parse_identity(rest.split(' ').nth(1)?, 10, inode));
    }
    note(file, purpose);
    Ok(())
}

/// False for a thread that has ended, and so shows no memory.
fn mapped(thread: BorrowedFd, note: Note) -> io::Result<bool> {
    let maps = read_text(thread, "maps")?;
    for line in maps.lines() {
        let fields: Vec<_> = line.split_ascii_whitespace().take(5).collect();
        if let [range, access, _, device, inode] = fields[..]
            && let [_, b'w', _, b's'] = access.as_bytes()
            && let Some((start, end)) = range.split_once('-')
        {
            // The numbers in this line are not `stat`'s on an overlay. Only root may follow the
            // link, and only root's sandboxes are overlays.
            let [start, end] = [start, end].map(|address| address.trim_start_matches('0'));
            let file = identify(thread, &format!("map_files/{start}-{end}"))?;
            note(file.or_else(|| parse_identity(device, 16, inode)), Use::Mapped);
        }
    }
    Ok(!maps.is_empty())
}

fn parse_identity(device: &str, radix: u32, inode: &str) -> Option<Identity> {
    let (major, minor) = device.split_once(':')?;
    let [major, minor] = [major, minor].map(|number| u32::from_str_radix(number, radix).ok());
    Some(Identity::new(makedev(major?, minor?), inode.parse().ok()?))
}

/// What a link of `/proc` leads to. It asks no FUSE mount, which this server may be serving.
fn identify(thread: BorrowedFd, link: &str) -> io::Result<Option<Identity>> {
    let found = match statx(thread, link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO) {
        // Of a mount that has broken, and so not of the sandbox's own files.
        Err(Errno::IO | Errno::NOTCONN | Errno::STALE) => None,
        found => if_there(found)?,
    };
    Ok(found.map(|it| Identity::new(makedev(it.stx_dev_major, it.stx_dev_minor), it.stx_ino)))
}

/// `None` in place of the errors that mean a thread is gone, or an entry is not for this server.
fn if_there<T>(outcome: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    outcome.map(Some).map_err(Into::into).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(None),
        _ => Err(error),
    })
}

fn list(folder: BorrowedFd, path: &str) -> io::Result<Vec<String>> {
    let listed = open_folder(folder, path.as_bytes()).and_then(|folder| names(folder.as_fd()));
    Ok(if_there(listed)?.into_iter().flatten().flat_map(String::from_utf8).collect())
}

fn read(folder: BorrowedFd, path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    if let Some(file) = if_there(file)? {
        if_there(File::from(file).read_to_end(&mut bytes))?;
    }
    Ok(bytes)
}

fn read_text(folder: BorrowedFd, path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read(folder, path)?).into_owned())
}
