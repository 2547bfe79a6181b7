//! Turns inotify's events into a watch's: recursive, with renames paired and staging hidden.

mod folders;

use std::collections::{HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{ReadFlags, Reader};
use rustix::io::{Errno, retry_on_intr};
use sandbank_api::{Context, Error, EventKind, RawPath, Result, WatchFiles};
use sandbank_folder::STAGING_PREFIX;

use crate::files::{Follow, scoped};
use crate::protocol::Noticed;
use crate::stream::{Lines, Stream};
use folders::{Discovery, Folders};

/// The two halves of a rename are queued one after the other, but not in one step.
const PAIRING_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// How far apart the two halves can be: each other thread can slip in an event or two.
const PAIRING_DISTANCE: usize = 1024;
const MAX_QUEUED: usize = 65_536;

struct RawEvent {
    watch: i32,
    flags: ReadFlags,
    cookie: u32,
    name: Vec<u8>,
}

/// Paths in here are relative to the watched folder.
struct Watch<'a> {
    folders: Folders,
    /// The watched folder as the request spelt it.
    shown_as: RawPath,
    /// Set when a single file is watched, through its folder.
    only: Option<RawPath>,
    queue: VecDeque<RawEvent>,
    /// Found by listing a new folder; the kernel may report the same creation again.
    announced: HashSet<RawPath>,
    /// Whether the halves now in the queue have had their time to be paired.
    waited: bool,
    /// How often the server has asked to be told when the queue is empty.
    asked: usize,
    stream: &'a Stream,
    lines: Lines<'a>,
}

/// Reports changes until the stream closes or the watched folder goes.
pub fn watch(request: &WatchFiles, stream: Stream) -> Result<()> {
    scoped("watch", request, |scope| {
        let place = scope.to_read(&request.path, Follow::Yes)?;
        let (folders, only) = if place.existing()?.kind().is_dir() {
            (Folders::new(place.real.clone(), request.recursive != Some(false))?, None)
        } else {
            let above = place.real.as_bytes().len() - place.name.len();
            let folder = RawPath::from(&place.real.as_bytes()[..above]);
            (Folders::new(folder, false)?, Some(place.name.clone().into()))
        };
        // An open handle would keep the kernel from reporting that the folder was deleted.
        drop(place);
        let mut watch = Watch {
            folders,
            shown_as: request.path.absolute(),
            only,
            queue: VecDeque::new(),
            announced: HashSet::new(),
            waited: false,
            asked: 0,
            stream: &stream,
            lines: stream.lines(),
        };
        watch.arm()?;
        watch.run()?;
        watch.lines.flush()
    })
}

impl Watch<'_> {
    fn arm(&mut self) -> Result<()> {
        let mut blind_spots = Vec::new();
        self.folders.cover(RawPath::default(), |discovery| {
            if let Discovery::Unwatchable(path) = discovery {
                blind_spots.push(path);
            }
        })?;
        self.lines.push(&Noticed::Armed)?;
        blind_spots.iter().try_for_each(|path| self.emit(EventKind::Overflow, path, None, true))
    }

    fn run(&mut self) -> Result<()> {
        loop {
            let Some(event) = self.queue.pop_front() else {
                for _ in 0..std::mem::take(&mut self.asked) {
                    self.lines.push(&Noticed::CaughtUp)?;
                }
                self.lines.flush()?;
                self.fill(Some(&Timespec::default()))?;
                if self.queue.is_empty() && self.asked == 0 {
                    self.announced.clear();
                    self.fill(None)?;
                }
                self.waited = false;
                continue;
            };
            if self.folders.top_is_gone(event.watch, event.flags, &event.name) {
                // A watched file leaves with a folder that moves; a removal has been reported.
                let file = self.only.clone().filter(|_| event.flags.contains(ReadFlags::MOVE_SELF));
                let is_directory = file.is_none();
                return self.emit(
                    EventKind::Removed,
                    &file.unwrap_or_default(),
                    None,
                    is_directory,
                );
            }
            self.handle(&event)?;
        }
    }

    /// Waits for the kernel to have events, and queues them.
    fn fill(&mut self, timeout: Option<&Timespec>) -> Result<()> {
        let inotify = self.folders.inotify();
        let mut waiting =
            [PollFd::new(&inotify, PollFlags::IN), PollFd::new(self.stream, PollFlags::IN)];
        retry_on_intr(|| poll(&mut waiting, timeout)).typed()?;
        if !waiting[1].revents().is_empty() {
            let asked = rustix::io::read(self.stream, &mut [0; 256]).ok();
            self.asked += asked.filter(|count| *count > 0).ok_or_else(Error::cancelled)?;
        }
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = Reader::new(inotify.as_fd(), &mut buffer);
        while self.queue.len() < MAX_QUEUED || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event.typed()?,
            };
            self.queue.push_back(RawEvent {
                watch: event.wd(),
                flags: event.events(),
                cookie: event.cookie(),
                name: event.file_name().map_or_else(Vec::new, |name| name.to_bytes().to_vec()),
            });
        }
        Ok(())
    }

    fn handle(&mut self, event: &RawEvent) -> Result<()> {
        if event.flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.folders.cover(RawPath::default(), drop)?;
            let top = self.only.clone().unwrap_or_default();
            return self.emit(EventKind::Overflow, &top, None, self.only.is_none());
        }
        if event.flags.contains(ReadFlags::IGNORED) {
            self.folders.forget(event.watch);
        }
        let Some(path) = self.path_of(event) else { return Ok(()) };
        let is_directory = event.flags.contains(ReadFlags::ISDIR);
        if event.flags.contains(ReadFlags::MOVED_FROM) {
            self.moved_from(event, &path, is_directory)
        } else if is_staging(event) {
            Ok(())
        } else if event.flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.appeared(&path, is_directory)
        } else if event.flags.contains(ReadFlags::DELETE) {
            self.announced.remove(&path);
            self.emit(EventKind::Removed, &path, None, is_directory)
        } else if looks_unnamed(event) && !self.folders.holds(&path) {
            Ok(())
        } else if event.flags.contains(ReadFlags::MODIFY) && !is_directory {
            self.emit(EventKind::Modified, &path, None, false)
        } else {
            self.emit(EventKind::Metadata, &path, None, is_directory)
        }
    }

    /// `None` for a folder's event about itself, which its parent reports too.
    fn path_of(&self, event: &RawEvent) -> Option<RawPath> {
        let folder = self.folders.path(event.watch).filter(|_| !event.name.is_empty())?;
        Some(folder.join(&event.name))
    }

    fn moved_from(&mut self, event: &RawEvent, old: &RawPath, is_directory: bool) -> Result<()> {
        self.announced.remove(old);
        let arrival = self.take_arrival(event.cookie)?.filter(|arrival| !is_staging(arrival));
        match (arrival.and_then(|arrival| self.path_of(&arrival)), is_staging(event)) {
            (None, true) => Ok(()),
            (Some(new), true) if is_directory => self.appeared(&new, true),
            (Some(new), true) => self.emit(EventKind::Modified, &new, None, false),
            (Some(new), false) => {
                self.emit(EventKind::Renamed, &new, Some(old), is_directory)?;
                if is_directory {
                    self.folders.moved(old, &new);
                    // Folders made in it just before the move were looked for under the old name.
                    self.announce(&new)?;
                }
                Ok(())
            }
            // An exchange reports the departure after the arrival that took its place.
            (None, false) if !is_directory && self.folders.holds(old) => {
                self.emit(EventKind::Modified, old, None, false)
            }
            (None, false) => {
                if is_directory {
                    self.folders.uncover(old);
                }
                self.report(EventKind::Removed, old, None, is_directory, true)
            }
        }
    }

    fn take_arrival(&mut self, cookie: u32) -> Result<Option<RawEvent>> {
        let position = |queue: &VecDeque<RawEvent>| {
            queue.iter().take(PAIRING_DISTANCE).position(|event| event.cookie == cookie)
        };
        if position(&self.queue).is_none() && (!self.waited || self.queue.is_empty()) {
            self.waited = true;
            self.lines.flush()?;
            self.fill(Some(&PAIRING_WAIT))?;
        }
        Ok(position(&self.queue).and_then(|position| self.queue.remove(position)))
    }

    fn appeared(&mut self, path: &RawPath, is_directory: bool) -> Result<()> {
        if !self.announced.remove(path) {
            self.emit(EventKind::Created, path, None, is_directory)?;
        }
        if is_directory { self.announce(path) } else { Ok(()) }
    }

    /// Watches a new folder, and reports what was put in it before the watch took hold.
    fn announce(&mut self, folder: &RawPath) -> Result<()> {
        let mut discoveries = Vec::new();
        self.folders.cover(folder.clone(), |discovery| discoveries.push(discovery))?;
        discoveries.into_iter().try_for_each(|discovery| match discovery {
            Discovery::Unwatchable(path) => self.emit(EventKind::Overflow, &path, None, true),
            Discovery::Entry { path, is_directory } => {
                self.emit(EventKind::Created, &path, None, is_directory)?;
                self.announced.insert(path);
                Ok(())
            }
        })
    }

    fn emit(
        &mut self,
        kind: EventKind,
        path: &RawPath,
        old_path: Option<&RawPath>,
        is_directory: bool,
    ) -> Result<()> {
        self.report(kind, path, old_path, is_directory, false)
    }

    fn report(
        &mut self,
        kind: EventKind,
        path: &RawPath,
        old_path: Option<&RawPath>,
        is_directory: bool,
        mut moved_out: bool,
    ) -> Result<()> {
        let shown = |path: &RawPath| match path.is_empty() {
            true => self.shown_as.clone(),
            false => self.shown_as.join(path),
        };
        let (kind, path, old_path) = match &self.only {
            None => (kind, shown(path), old_path.map(shown)),
            Some(only) if only == path && old_path.is_some() => {
                (EventKind::Modified, self.shown_as.clone(), None)
            }
            Some(only) if only == path => (kind, self.shown_as.clone(), None),
            Some(only) if Some(only) == old_path => {
                moved_out = true;
                (EventKind::Removed, self.shown_as.clone(), None)
            }
            Some(_) => return Ok(()),
        };
        self.lines.push(&Noticed::Event { kind, path, old_path, is_directory, moved_out })
    }
}

fn is_staging(event: &RawEvent) -> bool {
    event.name.starts_with(STAGING_PREFIX.as_bytes())
}

/// `EXCL_UNLINK` lets changes to an unnamed file's attributes through, under the name `#INODE`.
fn looks_unnamed(event: &RawEvent) -> bool {
    event.name.strip_prefix(b"#").is_some_and(|inode| inode.iter().all(u8::is_ascii_digit))
}
