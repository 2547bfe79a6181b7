//! The system calls.

use alloc::vec;
use alloc::vec::Vec;
use core::arch::asm;
use core::ffi::CStr;
use core::fmt;

const MAX_FILE_BYTES: usize = 8 << 20;
const MAX_GROUPS: usize = 65_536;

/// A call's number on x86-64 and on 64-bit Arm.
struct Call(usize, usize);

const READ: Call = Call(0, 63);
const WRITE: Call = Call(1, 64);
const CLOSE: Call = Call(3, 57);
const MMAP: Call = Call(9, 222);
const MUNMAP: Call = Call(11, 215);
const EXECVE: Call = Call(59, 221);
const CHDIR: Call = Call(80, 49);
const GETUID: Call = Call(102, 174);
const GETGID: Call = Call(104, 176);
const GETGROUPS: Call = Call(115, 158);
const SETGROUPS: Call = Call(116, 159);
const SETRESUID: Call = Call(117, 147);
const SETRESGID: Call = Call(119, 149);
const EXIT_GROUP: Call = Call(231, 94);
const OPENAT: Call = Call(257, 56);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(usize);

impl Errno {
    const PERM: Self = Self(1);
    pub const NOENT: Self = Self(2);
    pub const NOEXEC: Self = Self(8);
    pub const ACCESS: Self = Self(13);
    pub const NOTDIR: Self = Self(20);
}

impl fmt::Display for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match *self {
            Self::PERM => "Operation not permitted",
            Self::NOENT => "No such file or directory",
            Self::ACCESS => "Permission denied",
            Self::NOTDIR => "Not a directory",
            Self(number) => return write!(formatter, "error {number}"),
        })
    }
}

/// # Safety
/// Each address among the arguments must be valid for what the call does with it.
unsafe fn call(call: Call, arguments: &[usize]) -> Result<usize, Errno> {
    let [a, b, c, d, e, f] = core::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    let number = if cfg!(target_arch = "x86_64") { call.0 } else { call.1 };
    let result: usize;
    // SAFETY: the registers are those of the kernel's calling convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    match result.wrapping_neg() {
        errno @ 1..4096 => Err(Errno(errno)),
        _ => Ok(result),
    }
}

/// For the calls that take only numbers.
fn plain_call(which: Call, arguments: &[usize]) -> Result<usize, Errno> {
    // SAFETY: no argument is an address.
    unsafe { call(which, arguments) }
}

pub fn exit(status: usize) -> ! {
    loop {
        let _ = plain_call(EXIT_GROUP, &[status]);
    }
}

/// An id that cannot be learnt is one that nobody has.
pub fn uid() -> u32 {
    plain_call(GETUID, &[]).map_or(u32::MAX, |id| id as u32)
}

pub fn gid() -> u32 {
    plain_call(GETGID, &[]).map_or(u32::MAX, |id| id as u32)
}

pub fn groups() -> Vec<u32> {
    let mut groups = vec![0u32; MAX_GROUPS];
    // SAFETY: the list has room for as many as the call is told.
    let count = unsafe { call(GETGROUPS, &[MAX_GROUPS, groups.as_mut_ptr() as usize]) };
    groups.truncate(count.unwrap_or(0));
    groups
}

pub fn become_user(uid: u32, gid: u32, groups: &[u32]) -> Result<(), Errno> {
    // SAFETY: the address and the length are a slice's.
    unsafe { call(SETGROUPS, &[groups.len(), groups.as_ptr() as usize]) }?;
    plain_call(SETRESGID, &[gid as usize; 3])?;
    plain_call(SETRESUID, &[uid as usize; 3]).map(drop)
}

/// What cannot be read is empty.
pub fn read(path: &CStr) -> Vec<u8> {
    const AT_FDCWD: usize = -100isize as usize;
    const NOCTTY_AND_NONBLOCK: usize = 0o4400;
    // SAFETY: the path ends in a NUL.
    let opened = unsafe { call(OPENAT, &[AT_FDCWD, path.as_ptr() as usize, NOCTTY_AND_NONBLOCK]) };
    let Ok(file) = opened else { return Vec::new() };
    let (mut text, mut filled) = (vec![0u8; MAX_FILE_BYTES], 0);
    loop {
        let room = &mut text[filled..];
        // SAFETY: the address and the length are a slice's.
        match unsafe { call(READ, &[file, room.as_mut_ptr() as usize, room.len()]) } {
            Ok(0) | Err(_) => break,
            Ok(length) => filled += length,
        }
    }
    let _ = plain_call(CLOSE, &[file]);
    text.truncate(filled);
    text
}

pub fn print(file: usize, text: &str) {
    // SAFETY: the address and the length are a slice's.
    let _ = unsafe { call(WRITE, &[file, text.as_ptr() as usize, text.len()]) };
}

pub fn enter(folder: &[u8]) -> Result<(), Errno> {
    let folder = [folder, b"\0"].concat();
    // SAFETY: the path ends in a NUL.
    unsafe { call(CHDIR, &[folder.as_ptr() as usize]) }.map(drop)
}

/// Returns only if it fails.
pub fn execute(program: &[u8], arguments: &[&[u8]], variables: &[Vec<u8>]) -> Errno {
    let variables: Vec<&[u8]> = variables.iter().map(Vec::as_slice).collect();
    let mut text = [&[program], arguments, &variables, &[b""]].concat().join(&0);
    text.push(0);
    let mut starts = text.split(|byte| *byte == 0).map(|word| word.as_ptr() as usize).skip(1);
    let mut list = |count| starts.by_ref().take(count).chain([0]).collect::<Vec<_>>();
    let (arguments, variables) = (list(arguments.len()), list(variables.len()));
    let addresses = [text.as_ptr() as usize, arguments.as_ptr() as _, variables.as_ptr() as _];
    // SAFETY: both lists end in a null, and point at strings in `text` that end in a NUL.
    unsafe { call(EXECVE, &addresses) }.err().unwrap_or(Errno::NOEXEC)
}

/// Fresh pages of zeros, or null.
pub fn map(bytes: usize) -> *mut u8 {
    const READ_AND_WRITE: usize = 0x3;
    const PRIVATE_AND_ANONYMOUS: usize = 0x22;
    let arguments = [0, bytes, READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, usize::MAX];
    plain_call(MMAP, &arguments).unwrap_or(0) as *mut u8
}

/// # Safety
/// The pages must be from [`map`], and no longer in use.
pub unsafe fn unmap(pages: *mut u8, bytes: usize) {
    // SAFETY: as the caller promises.
    let _ = unsafe { call(MUNMAP, &[pages as usize, bytes]) };
}
