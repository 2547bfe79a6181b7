//! The kernel's side of the journal: one queue of events, each of which names an inode by its handle,
//! or a folder by its handle and a name in it.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};

const NAME_EVENTS: u64 = libc::FAN_CREATE | libc::FAN_DELETE | libc::FAN_MOVE;
/// Opening counts, since a store through a mapping makes no event, and the kernel does not say what
/// a file was opened for.
const EVENTS: u64 = libc::FAN_OPEN
    | libc::FAN_MODIFY
    | libc::FAN_CLOSE_WRITE
    | libc::FAN_ATTRIB
    | libc::FAN_MOVE_SELF
    | NAME_EVENTS
    | libc::FAN_ONDIR;
const FOLDER_WAS_READ: u64 = libc::FAN_OPEN | libc::FAN_ONDIR;
const METADATA_BYTES: usize = size_of::<libc::fanotify_event_metadata>();
/// A `struct file_handle`: a `u32` length, an `i32` type, and up to `MAX_HANDLE_SZ` bytes.
const HANDLE_HEAD_BYTES: usize = 8;
const MAX_HANDLE_BYTES: usize = 128;

pub struct Queue(OwnedFd);

pub enum Event<'a> {
    Touched {
        filesystem: u64,
        handle: &'a [u8],
        /// In that folder: it came, went or was replaced.
        name: Option<&'a [u8]>,
    },
    Harmless,
    /// The queue overflowed, or the kernel could not say which inode it was.
    Lost,
}

impl Queue {
    pub fn new() -> io::Result<Self> {
        let flags = libc::FAN_REPORT_FID
            | libc::FAN_REPORT_DFID_NAME
            | libc::FAN_NONBLOCK
            | libc::FAN_CLOEXEC;
        // SAFETY: the call takes plain numbers.
        match unsafe { libc::fanotify_init(flags, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and nothing else owns it.
            queue => Ok(Self(unsafe { OwnedFd::from_raw_fd(queue) })),
        }
    }

    fn mark(&self, flags: u32, events: u64, on: BorrowedFd) -> io::Result<()> {
        let (queue, on) = (self.0.as_raw_fd(), on.as_raw_fd());
        // SAFETY: with no path, the call takes plain numbers.
        let status = unsafe { libc::fanotify_mark(queue, flags, events, on, std::ptr::null()) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    pub fn follow_filesystem(&self, of: BorrowedFd) -> io::Result<()> {
        self.mark(libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM, EVENTS, of)
    }

    pub fn leave_filesystem(&self, of: BorrowedFd) -> io::Result<()> {
        self.mark(libc::FAN_MARK_REMOVE | libc::FAN_MARK_FILESYSTEM, EVENTS, of)
    }

    /// Drops the opens and writes that come through one mount. An overlay uses mounts of its own.
    pub fn ignore_mount(&self, of: BorrowedFd) -> io::Result<()> {
        let ignore = libc::FAN_MARK_IGNORED_MASK | libc::FAN_MARK_IGNORED_SURV_MODIFY;
        let events = libc::FAN_OPEN | libc::FAN_MODIFY | libc::FAN_CLOSE_WRITE;
        self.mark(libc::FAN_MARK_ADD | libc::FAN_MARK_MOUNT | ignore, events, of)
    }

    pub fn wait(&self) {
        // After a failure the caller only looks at an empty queue.
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
    }

    /// Hands over every event that is queued now. It ends, however fast new ones come.
    pub fn drain(&self, buffer: &mut [u8], mut take: impl FnMut(Event)) -> io::Result<()> {
        let mut at_most = rustix::io::ioctl_fionread(&self.0)? as usize / METADATA_BYTES;
        while at_most > 0 {
            let mut events = match rustix::io::read(&self.0, &mut *buffer) {
                Err(rustix::io::Errno::AGAIN) => break,
                length => &buffer[..length?],
            };
            while let Some(length) = events.first_chunk().copied().map(u32::from_ne_bytes) {
                let event = events.split_off(..METADATA_BYTES.max(length as usize));
                take(parse(event.ok_or(io::ErrorKind::InvalidData)?).unwrap_or(Event::Lost));
                at_most = at_most.saturating_sub(1);
            }
        }
        Ok(())
    }
}

/// A `fanotify_event_metadata`, and unless it tells of a loss, some `fanotify_event_info_fid`s. Of
/// those, a folder's comes with a name, which is `.` if the event is its own. A file's comes last.
fn parse(event: &[u8]) -> Option<Event<'_>> {
    let mask = u64::from_ne_bytes(*event.get(8..)?.first_chunk()?);
    if mask == FOLDER_WAS_READ {
        return Some(Event::Harmless);
    }
    let (mut rest, mut record) = (event.get(METADATA_BYTES..)?, &event[..0]);
    while !rest.is_empty() {
        let length = u16::from_ne_bytes(*rest.get(2..)?.first_chunk()?);
        record = rest.split_off(..usize::from(length).max(1))?;
    }
    let word = |at: usize| Some(u32::from_ne_bytes(*record.get(at..)?.first_chunk()?));
    let filesystem = u64::from(word(4)?) | u64::from(word(8)?) << 32;
    let (handle, name) =
        record.get(12..)?.split_at_checked(HANDLE_HEAD_BYTES + word(12)? as usize)?;
    let name = match record[0] {
        libc::FAN_EVENT_INFO_TYPE_DFID_NAME => name.split(|byte| *byte == 0).next(),
        _ => None,
    };
    let name = name.filter(|name| *name != b".");
    (name.is_some() == (mask & NAME_EVENTS != 0)).then_some(Event::Touched {
        filesystem,
        handle,
        name,
    })
}

/// Lends `take` the handle by which events know the inode at `name`. No link is followed.
pub fn with_handle<T>(
    folder: BorrowedFd,
    name: &[u8],
    take: impl FnOnce(&[u8]) -> T,
) -> io::Result<T> {
    #[repr(align(4))]
    struct Handle([u8; HANDLE_HEAD_BYTES + MAX_HANDLE_BYTES]);
    let (name, mut handle, mut mount) = (CString::new(name)?, Handle([0; _]), 0 as libc::c_int);
    handle.0[..4].copy_from_slice(&(MAX_HANDLE_BYTES as u32).to_ne_bytes());
    let (call, folder) = (libc::SYS_name_to_handle_at, folder.as_raw_fd());
    // SAFETY: all that is pointed to outlives the call, and the handle has the room that it states.
    let status = unsafe {
        libc::syscall(call, folder, name.as_ptr(), handle.0.as_mut_ptr(), &raw mut mount, 0)
    };
    if status < 0 {
        return Err(io::Error::last_os_error());
    }
    let [a, b, c, d, ..] = handle.0;
    Ok(take(&handle.0[..HANDLE_HEAD_BYTES + u32::from_ne_bytes([a, b, c, d]) as usize]))
}
