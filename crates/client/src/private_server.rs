//! The server that a client starts for itself when it is given no URL.
//!
//! Any number of clients may start it at once: the data folder's lock lets one server through, and
//! the other clients connect to that one.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use sandbank_api::local::{self, EXIT_DATA_DIR_IN_USE, KEY_FILE, LOG_FILE, SOCKET_FILE};
use sandbank_api::{Context, Error, ErrorCode, Result};
use socket2::Socket;

use crate::call::{Attempt, Call, Fault};
use crate::http::connect_unix;

const PROGRAM_VARIABLE: &str = "SANDBANK_PROGRAM";
const START_LIMIT: Duration = Duration::from_secs(30);
const LOG_TAIL_BYTES: u64 = 2000;

pub(crate) struct PrivateServer {
    data_dir: PathBuf,
    program: PathBuf,
}

impl PrivateServer {
    pub fn new(data_dir: Option<PathBuf>, program: Option<PathBuf>) -> Result<Self> {
        let data_dir = data_dir.map_or_else(local::default_data_dir, Ok)?;
        let program = program.or_else(|| local::variable(PROGRAM_VARIABLE).map(PathBuf::from));
        let mut program = program.unwrap_or_else(|| "sandbank".into());
        // The server starts in `/`; only a bare name is left for `PATH` to resolve.
        if program.components().count() > 1 {
            program = path::absolute(program).during("finding the sandbank program")?;
        }
        Ok(Self { data_dir: path::absolute(data_dir).during("finding the data folder")?, program })
    }

    pub fn url(&self) -> String {
        format!("unix://{}", self.data_dir.join(SOCKET_FILE).display())
    }

    pub fn key(&self) -> Result<String> {
        let path = self.data_dir.join(KEY_FILE);
        fs::read_to_string(&path).during(format_args!("reading {}", path.display()))
    }

    /// Connects, starting the server if need be. Gives its key too, which a restart may change.
    pub fn connect(&self, call: &Call) -> Attempt<(Socket, String)> {
        let began = Instant::now();
        loop {
            match connect_unix(call, &self.data_dir.join(SOCKET_FILE)) {
                Ok(socket) => return Ok((socket, self.key()?)),
                Err(Fault::Unreachable(_)) if began.elapsed() < START_LIMIT => self.start(call)?,
                Err(fault) => return Err(fault),
            }
        }
    }

    /// Returns once a server is ready, or another one turns out to hold the folder.
    fn start(&self, call: &Call) -> Attempt<()> {
        let mut log = self.open_log().map_err(|error| {
            let (folder, variable) = (self.data_dir.display(), local::DATA_DIR_VARIABLE);
            Error::from(error).during(format_args!(
                "cannot use the data folder {folder} (set {variable} to another)"
            ))
        })?;
        let log_start = log.seek(SeekFrom::End(0)).typed()?;
        let mut command = Command::new(&self.program);
        command.args(["serve", "--private", "--data-dir"]).arg(&self.data_dir);
        command.current_dir("/").env_remove(local::KEY_VARIABLE);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.try_clone().typed()?);
        // SAFETY: `detach` allocates nothing and makes only async-signal-safe calls.
        unsafe { command.pre_exec(detach) };
        let mut keeper = command.spawn().map_err(|error| {
            let message = format!(
                "cannot start {}: {}; install Sandbank, or set {PROGRAM_VARIABLE} or {}",
                self.program.display(),
                Error::from(error),
                local::URL_VARIABLE
            );
            Error::new(ErrorCode::Unavailable, message)
        })?;
        let ready = keeper.stdout.take().map_or(Ok(false), |stdout| await_line(call, stdout));
        if !matches!(ready, Ok(false)) {
            let _ = keeper.kill();
        }
        // This fails in a program that ignores SIGCHLD, and then only trying again can tell.
        let status = keeper.wait().ok().and_then(|status| status.code());
        match status {
            _ if ready? => Ok(()),
            Some(0 | EXIT_DATA_DIR_IN_USE) | None => Ok(call.pause(Duration::from_millis(25))?),
            Some(local::EXIT_NO_SERVER) => {
                Err(Error::new(ErrorCode::Unavailable, local::NO_SERVER).into())
            }
            Some(status) => {
                let tail = tail(&mut log, log_start).unwrap_or_default();
                let path = self.data_dir.join(LOG_FILE);
                let message = format!(
                    "the local server did not start (status {status}): {tail}\nSee {}, or run `sandbank doctor`",
                    path.display()
                );
                Err(Error::new(ErrorCode::Unavailable, message).into())
            }
        }
    }

    fn open_log(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.data_dir)?;
        let path = self.data_dir.join(LOG_FILE);
        OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
    }
}

/// Whether a whole line came before the end of the output.
fn await_line(call: &Call, mut output: impl Read + AsFd) -> Attempt<bool> {
    let mut bytes = [0; 4096];
    loop {
        call.wait(output.as_fd(), PollFlags::IN)?;
        match call.read_from(&mut output, &mut bytes)? {
            0 => return Ok(false),
            count if bytes[..count].contains(&b'\n') => return Ok(true),
            _ => {}
        }
    }
}

fn tail(log: &mut File, start: u64) -> io::Result<String> {
    let end = log.seek(SeekFrom::End(0))?;
    log.seek(SeekFrom::Start(start.max(end.saturating_sub(LOG_TAIL_BYTES))))?;
    let mut bytes = Vec::new();
    log.take(LOG_TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// Runs between fork and exec, and forks again. The first child stays as a keeper that passes on
/// the server's exit status. The client kills it once the server is ready, so the server belongs
/// to init and never becomes the client's zombie.
fn detach() -> io::Result<()> {
    // SAFETY: this process has one thread, and these are plain system calls. The keeper never
    // returns, so nothing uses the descriptors that it closes.
    unsafe {
        libc::setsid();
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                release_descriptors(3, true);
                Ok(())
            }
            server => {
                release_descriptors(0, false);
                let mut status = 0;
                while libc::waitpid(server, &mut status, 0) == -1
                    && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
                {
                }
                let exited = libc::WIFEXITED(status);
                libc::_exit(if exited {
                    libc::WEXITSTATUS(status)
                } else {
                    128 + libc::WTERMSIG(status)
                })
            }
        }
    }
}

/// Closes the descriptors from `first` up, now or `at_exec`.
///
/// # Safety
/// Nothing may use a descriptor after it is closed.
unsafe fn release_descriptors(first: i32, at_exec: bool) {
    // SAFETY: these calls take no pointers, and the caller gives the descriptors up.
    unsafe {
        #[cfg(target_os = "linux")]
        {
            let flags = if at_exec { libc::CLOSE_RANGE_CLOEXEC } else { 0 };
            if libc::syscall(libc::SYS_close_range, first, u32::MAX, flags) == 0 {
                return;
            }
        }
        for descriptor in first..65_536 {
            match at_exec {
                true => libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC),
                false => libc::close(descriptor),
            };
        }
    }
}
