//! A disk limit: an ext4 filesystem in a file, since a folder has no size limit of its own.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{CWD, FallocateFlags, FileType, Mode, fallocate, fstatvfs, makedev, mknodat};
use rustix::mount::MountFlags;
use sandbank_api::{Context, Error, ErrorCode, Result};

use crate::make_private_folder;

pub const MIN_DISK_BYTES: u64 = 8 * 1024 * 1024;

const BLOCK_BYTES: u32 = 4096;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    SetAside,
    /// Taken as it is written, and given back as it is freed. If the host has none left by then,
    /// writes that were not synced are lost.
    Sparse,
}

/// `struct loop_config` of `linux/loop.h`, with the fields that stay zero as padding.
#[repr(C, align(8))]
struct LoopConfig {
    file: u32,
    block_size: u32,
    before_flags: [u8; 52],
    flags: u32,
    after_flags: [u8; 240],
}

/// Mounts `image` at `point`, making the filesystem first if there is none.
pub fn mount(image: &Path, size: u64, space: Space, point: &Path) -> Result<()> {
    if !image.exists() {
        format(image, size, space)?;
    }
    let file = File::options().read(true).write(true).open(image)?;
    // The loop device keeps this lock. Two mounts of one filesystem would destroy it.
    file.lock()?;
    let (device, _held_until_mounted) =
        attach_loop_device(&file).during("a disk limit needs a loop device")?;
    make_private_folder(point)?;
    // The file's unwritten blocks already read as zeros.
    let options = if space == Space::Sparse { c"noinit_itable,discard" } else { c"noinit_itable" };
    rustix::mount::mount(device, point, "ext4", MountFlags::NODEV, options)
        .during("cannot mount the disk")
}

fn format(image: &Path, size: u64, space: Space) -> Result<()> {
    let unfinished = image.with_extension("new");
    let file = File::create(&unfinished)?;
    let host = fstatvfs(&file).typed()?;
    let free = host.f_bavail.saturating_mul(host.f_frsize);
    if space == Space::SetAside && size > free {
        let message = format!("a disk of {size} bytes was asked for, but the host has {free} free");
        return Err(Error::new(ErrorCode::NoSpace, message));
    }
    file.set_len(size)?;
    let made = Command::new("mkfs.ext4")
        .args(["-q", "-F", "-m", "0", "-b", &BLOCK_BYTES.to_string(), "-i", "8192", "-I", "256"])
        .args(["-O", "^resize_inode", "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1"])
        .arg(&unfinished)
        .env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin")
        .stdin(Stdio::null())
        .output()
        .map_err(|error| {
            let message = format!("a disk limit needs mkfs.ext4; install e2fsprogs ({error})");
            Error::new(ErrorCode::Unsupported, message)
        })?;
    if !made.status.success() {
        let complaint = String::from_utf8_lossy(&made.stderr);
        return Err(Error::internal(format!("mkfs.ext4 failed: {}", complaint.trim())));
    }
    if space == Space::SetAside {
        fallocate(&file, FallocateFlags::empty(), 0, size)
            .during("cannot set the disk's space aside")?;
    }
    Ok(fs::rename(unfinished, image)?)
}

/// The device detaches by itself once it is neither open nor mounted.
fn attach_loop_device(file: &File) -> io::Result<(String, File)> {
    const ATTEMPTS: usize = 100;
    let control = File::open("/dev/loop-control")?;
    let config = LoopConfig {
        file: file.as_raw_fd() as u32,
        block_size: BLOCK_BYTES,
        before_flags: [0; 52],
        flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
        after_flags: [0; 240],
    };
    for _ in 0..ATTEMPTS {
        // SAFETY: this request takes no argument.
        let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) };
        if number < 0 {
            break;
        }
        let path = format!("/dev/loop{number}");
        if !Path::new(&path).exists() {
            make_device_node(&path, number)?;
        }
        let device = File::options().read(true).write(true).open(&path)?;
        // SAFETY: `config` has the size and layout that this request reads.
        if unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &config) } == 0 {
            return Ok((path, device));
        }
        // Busy means that someone else took the free device first.
        if io::Error::last_os_error().kind() != io::ErrorKind::ResourceBusy {
            break;
        }
    }
    Err(io::Error::last_os_error())
}

/// A container's /dev lists only the devices that were there when it started.
fn make_device_node(path: &str, number: i32) -> io::Result<()> {
    let numbers = fs::read_to_string(format!("/sys/block/loop{number}/dev"))?;
    let parse = |(major, minor): (&str, &str)| Some((major.parse().ok()?, minor.parse().ok()?));
    let (major, minor) =
        numbers.trim().split_once(':').and_then(parse).ok_or(io::ErrorKind::InvalidData)?;
    match mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, makedev(major, minor))
    {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}
