//! Takes the steps, so that all of them can be taken back until the last is done.
//!
//! First each new file is made whole under a hidden name. Then renames put them in place, each just
//! after a last look at the host's, which keeps a hidden name until the end. No file is changed in
//! place, so a hard link cannot lead a write out of the folder.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags, Stat, Uid, XattrFlags};
use rustix::io::Errno;
use sandbank_api::{Context, RawPath, ReadFile, Result, random_hex};
use sandbank_client::Snapshot;
use sandbank_folder::{STAGING_PREFIX, read_xattrs};

use super::host::{Found, Place, mode_of, set_mode};
use super::plan::Merge;
use super::state::{PERMISSIONS, State, Step};
use super::tally::Tally;
use crate::signals;

const OWNERS_RIGHTS: u32 = 0o700;

/// Gives how many steps it took. After an error, it has taken none unless the error says so.
pub fn write(merge: &Merge, merged: &Snapshot, steps: &[Step], tally: &mut Tally) -> Result<u64> {
    let is_unfit = |step: &&Step| match (&step.old, &step.new) {
        (State::Folder { mode }, State::Folder { .. }) => mode & OWNERS_RIGHTS != OWNERS_RIGHTS,
        (old, new) => old.is_folder() || new.is_folder(),
    };
    let unfit = steps.iter().filter(is_unfit).map(|step| &step.path).collect();
    let (token, done) = (random_hex(8), Vec::new());
    let mut writer = Writer { merge, merged, unfit, token, done };
    let outcome = writer.take_all(steps, tally);
    if let Err(error) = &outcome {
        writer.roll_back(0).map_err(|cause| {
            let hidden = format!("files named {STAGING_PREFIX}* hold the old versions");
            cause.during(&error.message).after_changing(format_args!("not all is undone; {hidden}"))
        })?;
    }
    for (index, step) in steps.iter().enumerate() {
        let names = [(&step.old, "old"), (&step.new, "new")].into_iter();
        for (_, age) in names.filter(|(state, _)| **state != State::Absent && !state.is_folder()) {
            let path = writer.hidden(index, step, age);
            let _ = merge
                .origin
                .place(&path)
                .map(|it| fs::unlinkat(it.folder, it.name, AtFlags::empty()));
        }
    }
    outcome
}

/// How to take back one thing that was done.
enum Undo {
    Rename(RawPath, RawPath),
    RemoveFolder(RawPath),
    MakeFolder(RawPath, Stat),
    SetMode(RawPath, u32),
}

struct Writer<'a> {
    merge: &'a Merge<'a>,
    merged: &'a Snapshot,
    /// The folders that cannot hold a hidden file from start to end.
    unfit: HashSet<&'a RawPath>,
    token: String,
    done: Vec<Undo>,
}

type Action<'a> = fn(&mut Writer<'a>, usize, &Step) -> Result<()>;

impl<'a> Writer<'a> {
    fn take_all(&mut self, steps: &[Step], tally: &mut Tally) -> Result<u64> {
        let mut failed = vec![false; steps.len()];
        // Modes are last, because a folder's own may forbid filling it.
        let passes: [(Action<'a>, bool); 4] =
            [(Self::stage, false), (Self::clear, true), (Self::put, false), (Self::close, true)];
        for (action, is_backwards) in passes {
            for turn in 0..steps.len() {
                signals::check()?;
                let (index, mark) =
                    (if is_backwards { steps.len() - 1 - turn } else { turn }, self.done.len());
                if !failed[index]
                    && let Err(why) = action(self, index, &steps[index])
                {
                    failed[index] = true;
                    tally.fail(self.merge.origin, &steps[index].path, why)?;
                    self.roll_back(mark)?;
                }
            }
        }
        Ok(failed.iter().filter(|failed| !**failed).count() as u64)
    }

    /// As near to the step's path as can be, so that it is on the same filesystem.
    fn hidden(&self, index: usize, step: &Step, age: &str) -> RawPath {
        let (mut folder, mut above) = (RawPath::default(), step.path.names());
        above.next_back();
        for name in above {
            match folder.join(name) {
                next if self.unfit.contains(&next) => break,
                next => folder = next,
            }
        }
        folder.join(format!("{STAGING_PREFIX}{}-{index}-{age}", self.token))
    }

    fn place<'p>(&self, path: &'p RawPath) -> Result<Place<'p>> {
        self.merge.origin.place(path)
    }

    /// What the host has, which must be what the step expects.
    fn check(&self, step: &Step, is_cleared: bool) -> Result<Found> {
        let found = self.place(&step.path)?.look()?;
        let sent = self.merge.stamp(step).filter(|_| step.old != State::Absent && !is_cleared);
        found.require(sent, true).map(|()| found)
    }

    fn stage(&mut self, index: usize, step: &Step) -> Result<()> {
        if step.new == State::Absent || step.new.is_folder() {
            return Ok(());
        }
        let path = self.hidden(index, step, "new");
        let staged = self.place(&path)?;
        let replaced = || {
            let replaces = step.old != State::Absent && !step.clears();
            Ok::<_, sandbank_api::Error>(if replaces {
                self.check(step, false)?.status
            } else {
                None
            })
        };
        if let State::Link(target) = &step.new {
            fs::symlinkat(target.as_bytes(), &staged.folder, staged.name).typed()?;
            set_owner(&staged, replaced()?)?;
        } else if let State::File { mode, .. } = step.new {
            let file = self.fetch(step, &staged)?;
            set_owner(&staged, replaced()?)?;
            if let State::File { .. } = step.old {
                copy_xattrs(&self.place(&step.path)?.open_file()?, &file)?;
                // A crash must not leave an empty file where a good one was.
                file.sync_data().typed()?;
            }
            set_mode(file.as_fd(), mode)?;
        }
        Ok(())
    }

    fn clear(&mut self, index: usize, step: &Step) -> Result<()> {
        if !step.clears() {
            return Ok(());
        }
        match self.check(step, false)? {
            Found { state: State::Folder { .. }, status: Some(status) } => {
                let place = self.place(&step.path)?;
                fs::unlinkat(&place.folder, place.name, AtFlags::REMOVEDIR).typed()?;
                self.done.push(Undo::MakeFolder(step.path.clone(), status));
                Ok(())
            }
            _ => self.move_to_free_name(step.path.clone(), self.hidden(index, step, "old")),
        }
    }

    fn put(&mut self, index: usize, step: &Step) -> Result<()> {
        if step.new == State::Absent {
            return Ok(());
        }
        let (found, path) = (self.check(step, step.clears())?, step.path.clone());
        let place = self.place(&step.path)?;
        if let State::Folder { mode } = step.new {
            if let State::Folder { mode } = found.state {
                self.done.push(Undo::SetMode(path, mode));
            } else {
                fs::mkdirat(&place.folder, place.name, Mode::RWXU).typed()?;
                self.done.push(Undo::RemoveFolder(path));
                set_owner(&place, None)?;
            }
            return set_folder_mode(&place, mode | OWNERS_RIGHTS);
        }
        let [old, new] = ["old", "new"].map(|age| self.hidden(index, step, age));
        if found.status.is_some() {
            // With a second name for the old file, the path is never missing.
            let aside = self.place(&old)?;
            if fs::linkat(&place.folder, place.name, &aside.folder, aside.name, AtFlags::empty())
                .is_ok()
            {
                self.rename(&new, &path, RenameFlags::empty())?;
                self.done.push(Undo::Rename(old, path));
                return Ok(());
            }
            self.move_to_free_name(path.clone(), old)?;
        }
        self.move_to_free_name(new, path)
    }

    fn close(&mut self, _: usize, step: &Step) -> Result<()> {
        match step.new {
            State::Folder { mode } if mode & OWNERS_RIGHTS != OWNERS_RIGHTS => {
                set_folder_mode(&self.place(&step.path)?, mode)?;
                self.done.push(Undo::SetMode(step.path.clone(), mode | OWNERS_RIGHTS));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn move_to_free_name(&mut self, from: RawPath, to: RawPath) -> Result<()> {
        self.rename(&from, &to, RenameFlags::NOREPLACE)?;
        self.done.push(Undo::Rename(to, from));
        Ok(())
    }

    fn rename(&self, from: &RawPath, to: &RawPath, flags: RenameFlags) -> Result<()> {
        let (from, to) = (self.place(from)?, self.place(to)?);
        match fs::renameat_with(&from.folder, from.name, &to.folder, to.name, flags) {
            // NFS, for one, takes no flags.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                fs::renameat(&from.folder, from.name, &to.folder, to.name)
            }
            result => result,
        }
        .typed()
    }

    fn roll_back(&mut self, mark: usize) -> Result<()> {
        self.done.split_off(mark).iter().rev().try_for_each(|undo| match undo {
            Undo::Rename(from, to) => self.rename(from, to, RenameFlags::empty()),
            Undo::SetMode(path, mode) => set_folder_mode(&self.place(path)?, *mode),
            Undo::RemoveFolder(path) => {
                let place = self.place(path)?;
                fs::unlinkat(place.folder, place.name, AtFlags::REMOVEDIR).typed()
            }
            Undo::MakeFolder(path, status) => {
                let place = self.place(path)?;
                fs::mkdirat(&place.folder, place.name, Mode::RWXU).typed()?;
                // Only root can give it away, and the files in it matter more.
                let _ = set_owner(&place, Some(*status));
                set_mode(place.open_folder()?.as_fd(), mode_of(status))
            }
        })
    }

    fn fetch(&self, step: &Step, staged: &Place) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let made = fs::openat(&staged.folder, staged.name, flags, Mode::RUSR | Mode::WUSR);
        let mut file = File::from(made.typed()?);
        let request = ReadFile::new(step.remote.clone());
        self.merged.read_into(&request, &mut Sparse(&file), &signals::control())?;
        let size = file.stream_position().typed()?;
        file.set_len(size).typed()?;
        let modified_ns = step.modified_ns.max(0);
        file.set_modified(UNIX_EPOCH + Duration::from_nanos(modified_ns as u64))
            .typed()
            .map(|()| file)
    }
}

/// Leaves a hole for each piece of zeros, lest a sparse file fill the host's disk.
struct Sparse<'a>(&'a File);

impl Write for Sparse<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match bytes.iter().all(|byte| *byte == 0) {
            true => self.0.seek(SeekFrom::Current(bytes.len() as i64)).map(|_| bytes.len()),
            false => self.0.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives `made` the owner of what it replaces. What root adds goes to its folder's owner.
fn set_owner(made: &Place, replaced: Option<Stat>) -> Result<()> {
    let model = match replaced {
        Some(status) => status,
        None if rustix::process::geteuid().is_root() => fs::fstat(&made.folder).typed()?,
        None => return Ok(()),
    };
    let owners = |status: Stat| (status.st_uid, status.st_gid);
    if made.look()?.status.map(owners) == Some(owners(model)) {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(model.st_uid), Gid::from_raw(model.st_gid));
    match fs::chownat(&made.folder, made.name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::PERM | Errno::INVAL) if replaced.is_none() => Ok(()),
        result => result.during("cannot keep its owner"),
    }
}

/// Keeps ACLs among others, but no capabilities: the content is no longer what they were given to.
fn copy_xattrs(from: &File, to: &File) -> Result<()> {
    for (name, value) in read_xattrs(from.as_fd()).typed()? {
        if !name.starts_with(b"security.") {
            fs::fsetxattr(to, &name[..], &value, XattrFlags::empty())
                .during("cannot keep its attributes")?;
        }
    }
    Ok(())
}

/// The setgid and sticky bits stay as the host has them.
fn set_folder_mode(place: &Place, mode: u32) -> Result<()> {
    let folder = place.open_folder()?;
    set_mode(folder.as_fd(), mode_of(&fs::fstat(&folder).typed()?) & !PERMISSIONS | mode)
}
