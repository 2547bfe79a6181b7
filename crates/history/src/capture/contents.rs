//! Stores the files that may have changed since they were last read.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{OFlags, Stat, fstat};
use sandbank_api::{Context, Error, Result};
use sandbank_folder::read_xattrs;
use sandbank_store::Content;

use super::folder::{FolderId, Inode, Item, Name, Stamp, tick_ns};
use super::known::{KnownFile, KnownFiles};
use super::scan::Scanner;
use super::upper::Upper;
use super::writers::{clone, hides_mappings, may_have_writer, rearm};
use crate::place::open_below;
use crate::{check_stop, parallel};

/// To read a smaller file again costs less than to make sure that it need not be.
const LARGE_BYTES: u64 = 1 << 20;
/// Each holds a descriptor.
const MAX_CLONES: usize = 64;
/// The slowest kernel's clock ticks every 10 ms.
const MAX_TICK_WAITS: usize = 25;
const TICK_WAIT: Duration = Duration::from_millis(1);

pub type Put<'a> = &'a (dyn Fn(&File, u64) -> Result<Content> + Sync);

/// For a capture that the next will build on.
#[derive(Clone, Copy)]
pub struct Live<'a> {
    pub has_processes: bool,
    pub has_direct_writers: &'a (dyn Fn() -> bool + Sync),
    pub is_mapped: &'a (dyn Fn(u64) -> bool + Sync),
}

#[derive(Default)]
pub struct Reading {
    /// Those that the folders' trees have yet to take in.
    pub files: KnownFiles,
    /// The files that a journal's next capture must look at, whether or not they are touched.
    pub unsettled: Vec<(FolderId, Name)>,
    /// Files whose content is still to be read from a clone, each with its number and size.
    clones: Vec<(u64, KnownFile, File, u64)>,
}

struct Reader<'a> {
    scanner: &'a Scanner<'a>,
    live: Option<Live<'a>>,
    put: Put<'a>,
    has_direct_writers: OnceLock<bool>,
    hides_mappings: bool,
    reading: Mutex<Reading>,
    /// By number.
    unsettled: Mutex<HashSet<u64>>,
}

impl Reading {
    /// The sandbox need not be held still for this.
    pub fn store_clones(&mut self, put: Put) -> Result<()> {
        for (number, file, clone, size) in std::mem::take(&mut self.clones) {
            self.files
                .0
                .insert(number, Arc::new(KnownFile { content: put(&clone, size)?, ..file }));
        }
        Ok(())
    }
}

pub fn read(scanner: &Scanner, upper: &Upper, live: Option<Live>, put: Put) -> Result<Reading> {
    let (mut reading, mut queued) = (Reading::default(), HashSet::new());
    let (mut unread, mut unchanged) = (Vec::new(), Vec::new());
    for file @ (.., inode) in upper.changed_files() {
        match scanner.known.get(inode) {
            Some(known) => {
                reading.files.0.insert(inode.number, Arc::clone(known));
                unchanged.push(file);
            }
            None if inode.has_other_names && !queued.insert(inode.number) => {}
            None => unread.push(file),
        }
    }
    let opened = upper.opened.iter().filter_map(|(id, name)| {
        let Item::File(inode) = upper.folders.get(id)?.entries.get(name)? else { return None };
        Some((*id, name, inode))
    });
    unchanged.extend(opened.clone());
    // A file that was opened but has not changed yet is not read, so nothing else asks whether it
    // is still open. With no process in the sandbox, nobody is left who could map it.
    let has_processes = live.is_some_and(|live| live.has_processes);
    unchanged.retain(|(.., inode)| has_processes && inode.key.is_some());

    let (has_direct_writers, unsettled) = Default::default();
    let hides_mappings = has_processes && hides_mappings(scanner.files.as_written());
    let reading = reading.into();
    let reader =
        Reader { scanner, live, put, has_direct_writers, hides_mappings, reading, unsettled };
    reader.each(upper, &unread, |inode| inode.stamp.size, Reader::read)?;
    reader.each(upper, &unchanged, |_| 0, Reader::check_for_writer)?;
    let (mut reading, unsettled) = (reader.reading.into_inner(), reader.unsettled.into_inner());
    let is_unsettled = |inode: &Inode| inode.key.is_some() && unsettled.contains(&inode.number);
    let files = upper.changed_files().chain(opened).filter(|(.., inode)| is_unsettled(inode));
    reading.unsettled = files.map(|(id, name, _)| (id, name.clone())).collect();
    Ok(reading)
}

impl Reader<'_> {
    fn each(
        &self,
        upper: &Upper,
        files: &[(FolderId, &Name, &Inode)],
        cost: fn(&Inode) -> u64,
        work: fn(&Self, File, &Stat) -> Result<()>,
    ) -> Result<()> {
        let one = |folder: BorrowedFd, name: &[u8]| {
            check_stop(self.scanner.stop)?;
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME;
            let file = File::from(open_below(folder, name, flags).typed()?);
            let stat = fstat(&file).typed()?;
            work(self, file, &stat)
        };
        let batch = |batch: &[(FolderId, &Name, &Inode)]| {
            for neighbours in batch.chunk_by(|one, other| one.0 == other.0) {
                let place = &upper.folders[&neighbours[0].0].place;
                let folder = place.open(OFlags::PATH).during(place.path())?;
                for (_, name, _) in neighbours {
                    let named = |error: Error| error.during(place.child(name).path());
                    one(folder.as_fd(), name).map_err(named)?;
                }
            }
            Ok(())
        };
        parallel::in_batches(files, |(.., inode)| cost(inode), batch)
    }

    fn has_writer(&self, file: &File, stat: &Stat) -> bool {
        may_have_writer(file, stat.st_uid)
            || self.hides_mappings && self.live.is_some_and(|live| (live.is_mapped)(stat.st_ino))
    }

    fn check_for_writer(&self, file: File, stat: &Stat) -> Result<()> {
        if self.has_writer(&file, stat) {
            self.unsettled.lock().insert(stat.st_ino);
        }
        Ok(())
    }

    fn read(&self, file: File, stat: &Stat) -> Result<()> {
        let (number, stamp) = (stat.st_ino, Stamp::of(stat));
        let live = self.live.filter(|_| stamp.size >= LARGE_BYTES);
        for _ in 0..live.map_or(0, |_| MAX_TICK_WAITS) {
            if stamp.is_settled_at(tick_ns()) {
                break;
            }
            std::thread::sleep(TICK_WAIT);
        }
        let mut is_trusted = stamp.is_settled_at(tick_ns());
        let (has_writer, mut cloned) = (self.has_writer(&file, stat), None);
        if has_writer {
            let is_rearmed = live.is_some() && rearm(&file);
            if is_rearmed && self.reading.lock().clones.len() < MAX_CLONES {
                cloned = clone(&file, self.scanner.files.as_written());
            }
            let may_land_later =
                |live: Live| *self.has_direct_writers.get_or_init(live.has_direct_writers);
            is_trusted &= is_rearmed && (cloned.is_some() || !live.is_some_and(may_land_later));
        }
        if has_writer || !is_trusted {
            self.unsettled.lock().insert(number);
        }
        let meta = self.scanner.base.image.ids.meta(stat, read_xattrs(file.as_fd())?);
        let mut known =
            KnownFile { meta, content: Content::default(), stamp: is_trusted.then_some(stamp) };
        if let Some(clone) = cloned {
            self.reading.lock().clones.push((number, known, clone, stamp.size));
        } else {
            known.content = (self.put)(&file, stamp.size)?;
            self.reading.lock().files.0.insert(number, Arc::new(known));
        }
        Ok(())
    }
}
