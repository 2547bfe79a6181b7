//! The client's own disk.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use sandbank_api::limits::MAX_LINKS_FOLLOWED;
use sandbank_api::{Context, RawPath, Result};
use tempfile::{NamedTempFile, TempPath};

use crate::call::{Call, Fault};

const STAGING_PREFIX: &str = ".sandbank-";

/// A path that leads to an open file, on Linux.
pub(crate) fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Names the local path in an error, which could else be taken for one from the sandbox.
pub(crate) fn at_local<T>(result: io::Result<T>, path: &Path) -> Result<T> {
    result.map_err(|error| {
        sandbank_api::Error::from(error).during(format_args!("local path {}", RawPath::from(path)))
    })
}

/// The absolute path that a link at `path` leads to, whether or not anything is there.
pub(super) fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path::absolute(path)?;
    for _ in 0..MAX_LINKS_FOLLOWED {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// The deepest part of the absolute `path` that exists.
pub(super) fn existing_part(path: &Path) -> &Path {
    let missing =
        |part: &&Path| fs::metadata(part).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    path.ancestors().find(|part| !missing(part)).unwrap_or(path)
}

/// A file that has no name, or a hidden one, until it is whole.
pub(super) struct StagedFile {
    pub file: File,
    name: Option<TempPath>,
    target: PathBuf,
}

impl StagedFile {
    pub fn new(target: &Path) -> io::Result<Self> {
        let target = follow_links(target)?;
        let folder = existing_part(target.parent().unwrap_or(&target));
        // An unnamed file leaves nothing behind even if this process is killed.
        #[cfg(target_os = "linux")]
        if let Ok(file) =
            OpenOptions::new().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder)
            && descriptor_path(&file).exists()
        {
            return Ok(Self { file, name: None, target });
        }
        let (file, name) = NamedTempFile::with_prefix_in(STAGING_PREFIX, folder)?.into_parts();
        Ok(Self { file, name: Some(name), target })
    }

    /// Makes the folders above the target, and puts the file there in one step.
    pub fn publish(self) -> io::Result<()> {
        use rustix::fs::{AtFlags, CWD, linkat};
        let folder = self.target.parent().unwrap_or(&self.target);
        fs::create_dir_all(folder)?;
        let link = |name: &Path| {
            Ok(linkat(CWD, descriptor_path(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        let name = match self.name {
            Some(name) => name,
            None => tempfile::Builder::new()
                .prefix(STAGING_PREFIX)
                .make_in(folder, link)?
                .into_temp_path(),
        };
        Ok(name.persist(&self.target)?)
    }
}

/// A non-blocking FIFO or device, waited for in a way that the call's control can stop.
pub(crate) struct Polled<'a> {
    pub call: &'a Call<'a>,
    pub file: File,
}

impl<'a> Polled<'a> {
    pub fn open_for_writing(call: &'a Call<'a>, path: &Path) -> Result<Self> {
        let began = Instant::now();
        loop {
            let patient = call.control.timeout.is_none_or(|timeout| began.elapsed() < timeout);
            match OpenOptions::new()
                .write(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path)
            {
                // The FIFO has no reader yet, and there is no event for its getting one.
                Err(error)
                    if error.raw_os_error() == Some(libc::ENXIO) && patient && is_fifo(path) =>
                {
                    call.pause(Duration::from_millis(10))?;
                }
                result => return Ok(Self { call, file: at_local(result, path)? }),
            }
        }
    }

    fn when_ready(
        &self,
        events: PollFlags,
        mut step: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            // First, because a FIFO that has had no writer yet reads as if it had ended.
            self.call.wait(self.file.as_fd(), events).map_err(Fault::into_error)?;
            match step(&self.file) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Ok(result.during("the local pipe or device")?),
            }
        }
    }
}

fn is_fifo(path: &Path) -> bool {
    fs::metadata(path)
        .is_ok_and(|metadata| std::os::unix::fs::FileTypeExt::is_fifo(&metadata.file_type()))
}

impl Read for Polled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |mut file| file.read(buffer))
    }
}

impl Write for Polled<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
