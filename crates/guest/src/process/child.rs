//! From the guest's fork to the command's `execve`.
//!
//! `std::process` cannot clone into a cgroup, so the fork is made here. The guest has other
//! threads, so the child may only make system calls: all that it needs is allocated before.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::ptr;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{
    self, CapabilitySet, CapabilitySets, CpuSet, LinkNameSpaceType, UnshareFlags,
};
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};

use super::environment;
use super::stdio::Stdio;
use crate::accounts::Account;
use crate::channel;
use crate::identity::has_single_id;
use crate::protocol::{Placement, Program, SCRIPT_DESCRIPTOR, Spawn};

/// What root in a sandbox can do: manage its files, users and processes. Unless the sandbox is
/// nested it cannot mount or make namespaces, which keeps most privileged kernel code out of reach.
pub const ROOT_POWERS: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::AUDIT_WRITE)
    // The kernel refuses to start a program whose file asks for a capability outside this set, as
    // `ping` would. These give nothing more here: the machine, the network and IPC belong to user
    // namespaces above the commands', and root can already read every file.
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::IPC_LOCK)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::NET_BROADCAST)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SYS_NICE)
    .union(CapabilitySet::SYS_RAWIO)
    .union(CapabilitySet::SYS_RESOURCE)
    .union(CapabilitySet::SYS_TIME);

#[derive(Clone, Copy)]
enum Step {
    Isolate,
    EnterFolder,
    Execute,
}

pub struct Child<'a> {
    request: &'a Spawn,
    /// Where the program may be, in order.
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    cwd: CString,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    cores: Option<CpuSet>,
    long_script: Option<OwnedFd>,
}

pub struct Started<'a> {
    pub pid: i32,
    request: &'a Spawn,
    /// Closes at `execve`, or else gives the step that failed and its errno.
    failure: File,
}

/// `clone3` with no new stack, so it returns twice as `fork` does: 0 in the child.
///
/// # Safety
///
/// The C library is not told. If the caller has other threads, the child must not allocate or take
/// a lock.
pub unsafe fn clone(flags: u64, cgroup: Option<BorrowedFd>) -> io::Result<i32> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: the structure is plain numbers, and zero is the default of each.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = flags | cgroup.map_or(0, |_| CLONE_INTO_CGROUP);
    arguments.cgroup = cgroup.map_or(0, |folder| folder.as_raw_fd() as u64);
    arguments.exit_signal = libc::SIGCHLD as u64;
    // SAFETY: the arguments outlive the call, and without `CLONE_VM` no memory is shared.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid as i32) }
}

impl<'a> Child<'a> {
    pub fn prepare(request: &'a Spawn, account: &Account, cores: Option<CpuSet>) -> Result<Self> {
        let env = environment::of(request, account);
        let (candidates, argv) = match &request.program {
            Program::Argv(argv) => (search(argv, &env["PATH"]), argv.clone()),
            Program::Script(script) => {
                let has_bash = rustix::fs::stat("/bin/bash").is_ok();
                let shell = RawPath::from(if has_bash { "/bin/bash" } else { "/bin/sh" });
                (vec![shell.clone()], vec![shell, "-c".into(), "--".into(), script.clone()])
            }
        };
        Ok(Self {
            request,
            candidates: candidates.iter().map(c_string).collect::<Result<_>>()?,
            argv: argv.iter().map(c_string).collect::<Result<_>>()?,
            env: (env.iter().map(|(name, value)| c_string(format!("{name}={value}"))))
                .collect::<Result<_>>()?,
            cwd: c_string(&request.cwd)?,
            uid: Uid::from_raw(account.uid),
            gid: Gid::from_raw(account.gid),
            groups: account.groups.iter().map(|gid| Gid::from_raw(*gid)).collect(),
            cores,
            long_script: request.long_script.as_ref().map(script_file).transpose()?,
        })
    }

    pub fn start(
        &self,
        namespace: BorrowedFd,
        stdio: &Stdio,
        cgroups: &[OwnedFd],
    ) -> Result<Started<'a>> {
        let (failure, mut report) = pipe_with(PipeFlags::CLOEXEC).typed()?;
        if self.long_script.is_some() {
            report = above_script(report)?;
        }
        let (folder, task_files) = match self.request.placement {
            Placement::Folder => (cgroups.first().map(AsFd::as_fd), &[][..]),
            Placement::TaskFiles => (None, cgroups),
            Placement::Namespace { .. } => {
                send_new_namespace(cgroups).during("cannot mark the command")?;
                (None, &[][..])
            }
        };
        // The shell in front is used only for a script with no `#!` line.
        let mut argv = pointers([c"/bin/sh".as_ptr()], &self.argv);
        let env = pointers([], &self.env);
        // SAFETY: the child below only makes system calls, and never returns.
        let pid = unsafe { clone(0, folder) }.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                Error::new(ErrorCode::LimitExceeded, "the sandbox is at its limit of processes")
            }
            _ => Error::from(error).during("cannot start a process"),
        })?;
        if pid == 0 {
            let (step, errno) = match self.isolate(namespace, stdio, task_files) {
                Err(errno) => (Step::Isolate, errno),
                Ok(()) => {
                    close_all_but(report.as_fd(), self.long_script.as_ref());
                    match rustix::process::chdir(&*self.cwd) {
                        Err(errno) => (Step::EnterFolder, errno),
                        Ok(()) => (Step::Execute, self.execute(&mut argv, &env)),
                    }
                }
            };
            let _ = rustix::io::write(&report, &[step as u8, errno.raw_os_error() as u8]);
            // SAFETY: `_exit` runs no handlers.
            unsafe { libc::_exit(127) }
        }
        Ok(Started { pid, request: self.request, failure: failure.into() })
    }

    fn isolate(
        &self,
        namespace: BorrowedFd,
        stdio: &Stdio,
        tasks: &[OwnedFd],
    ) -> Result<(), Errno> {
        for file in tasks {
            rustix::io::write(file, b"0")?;
        }
        match self.request.placement {
            Placement::Namespace { tag: None } => {}
            Placement::Namespace { tag } => {
                setrlimit(Resource::Locks, Rlimit { current: tag, maximum: tag })?;
            }
            _ => enter_new_cgroup_namespace()?,
        }
        if let Some(cores) = &self.cores {
            // If the host has taken these cores away, the command runs on the others.
            let _ = thread::sched_setaffinity(None, cores);
        }
        rustix::process::setsid()?;
        let [stdin, stdout, stderr] = &stdio.inner_ends;
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
        if stdio.is_terminal {
            rustix::process::ioctl_tiocsctty(stdin)?;
        }
        thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::User))?;
        for power in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            if !ROOT_POWERS.contains(power) {
                match thread::remove_capability_from_bounding_set(power) {
                    // Past the last capability that this kernel knows.
                    Err(Errno::INVAL) => break,
                    removed => removed?,
                }
            }
        }
        self.become_user()?;
        if self.request.no_new_privileges {
            thread::set_no_new_privs(true)?;
        }
        let mut none = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, and the default action needs no handler.
        unsafe {
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        }
        Ok(())
    }

    fn become_user(&self) -> Result<(), Errno> {
        if has_single_id() {
            let none = CapabilitySet::empty();
            let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
            return thread::set_capabilities(None, sets);
        }
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        // The kernel takes capabilities away only on a change from root to another user.
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        thread::set_thread_res_uid(self.uid, self.uid, self.uid)
    }

    /// Tries each candidate as `execvp` does, and returns only if none runs.
    fn execute(&self, argv: &mut [*const c_char], env: &[*const c_char]) -> Errno {
        let last_errno = || Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        let mut reason = Errno::NOENT;
        for candidate in &self.candidates {
            // SAFETY: both lists end in null, and point to strings that `self` keeps alive.
            unsafe { libc::execve(candidate.as_ptr(), argv[1..].as_ptr(), env.as_ptr()) };
            match last_errno() {
                Errno::NOENT | Errno::NOTDIR => {}
                Errno::ACCESS => reason = Errno::ACCESS,
                Errno::NOEXEC => {
                    argv[1] = candidate.as_ptr();
                    // SAFETY: as above.
                    unsafe { libc::execve(argv[0], argv.as_ptr(), env.as_ptr()) };
                    return last_errno();
                }
                errno => return errno,
            }
        }
        reason
    }
}

impl Started<'_> {
    pub fn await_exec(mut self) -> Result<()> {
        let mut report = Vec::new();
        self.failure.read_to_end(&mut report)?;
        let [step, errno] = report[..] else { return Ok(()) };
        let failed = Err(Errno::from_raw_os_error(errno.into()));
        match &self.request.program {
            _ if step == Step::Isolate as u8 => failed.during("cannot isolate the command"),
            _ if step == Step::EnterFolder as u8 => {
                failed.during(format_args!("cannot enter the folder {}", self.request.cwd))
            }
            Program::Argv(argv) if failed == Err(Errno::NOENT) && self.is_file(&argv[0]) => failed
                .during(format_args!(
                    "cannot run the interpreter of {} (check its #! line and its line ends)",
                    argv[0]
                )),
            Program::Argv(argv) => failed.during(format_args!("cannot run {}", argv[0])),
            Program::Script(_) => failed.during("cannot run the shell"),
        }
    }

    fn is_file(&self, program: &RawPath) -> bool {
        let path = program.clone().starting_at(Some(&self.request.cwd));
        program.as_bytes().contains(&b'/') && rustix::fs::stat(path.as_bytes()).is_ok()
    }
}

fn enter_new_cgroup_namespace() -> Result<(), Errno> {
    // SAFETY: a cgroup namespace does not affect descriptors.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }
}

/// The thread that forks makes it, so that the server has it before the command can do anything.
fn send_new_namespace(sockets: &[OwnedFd]) -> io::Result<()> {
    enter_new_cgroup_namespace()?;
    let namespace = File::open("/proc/thread-self/ns/cgroup")?;
    sockets.iter().try_for_each(|socket| channel::send(socket.as_fd(), &(), &[namespace.as_fd()]))
}

fn search(argv: &[RawPath], path: &str) -> Vec<RawPath> {
    match argv.first() {
        Some(program) if program.as_bytes().contains(&b'/') => vec![program.clone()],
        Some(program) => {
            path.split(':').map(|folder| RawPath::from(folder).join(program)).collect()
        }
        None => Vec::new(),
    }
}

fn c_string(bytes: impl AsRef<[u8]>) -> Result<CString> {
    CString::new(bytes.as_ref())
        .map_err(|_| Error::invalid("a command's arguments and environment cannot hold a NUL byte"))
}

fn script_file(script: &RawPath) -> Result<OwnedFd> {
    let file = File::from(memfd_create("script", MemfdFlags::CLOEXEC).typed()?);
    file.write_all_at(c_string(script)?.as_bytes(), 0)?;
    above_script(file.into())
}

/// Keeps a descriptor out of the script's place.
fn above_script(descriptor: OwnedFd) -> Result<OwnedFd> {
    fcntl_dupfd_cloexec(descriptor, SCRIPT_DESCRIPTOR + 1).typed()
}

fn pointers<const N: usize>(first: [*const c_char; N], rest: &[CString]) -> Vec<*const c_char> {
    first.into_iter().chain(rest.iter().map(|text| text.as_ptr())).chain([ptr::null()]).collect()
}

/// Close-on-exec is not enough: `chdir` and `execve` can reach descriptors through `/proc/self/fd`.
fn close_all_but(kept: BorrowedFd, script: Option<&OwnedFd>) {
    let kept = kept.as_raw_fd();
    // SAFETY: this is the forked child, which uses no other descriptor before it execs or exits.
    unsafe {
        let mut first = 3;
        if let Some(script) = script {
            libc::dup2(script.as_raw_fd(), SCRIPT_DESCRIPTOR);
            libc::syscall(libc::SYS_close_range, first, SCRIPT_DESCRIPTOR - 1, 0);
            first = SCRIPT_DESCRIPTOR + 1;
        }
        libc::syscall(libc::SYS_close_range, first, kept - 1, 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
    }
}
