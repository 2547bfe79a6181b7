//! The launcher: a small process with one thread and no secrets, from which guests are forked.
//!
//! The server itself cannot do it: a process with threads may not enter a new user namespace, and
//! a fork of it would carry its keys into the sandbox.

mod process;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_guest::channel;
use serde::{Deserialize, Serialize};

use crate::Privilege;
pub use process::{main, user_namespace};

/// Guests inherit it, so this is also the command line of process 1 in a sandbox.
const PROCESS_NAME: &str = "sandbank-guest";

/// The first message. It comes with the lock that the launcher holds until it has cleared up.
#[derive(Serialize, Deserialize)]
struct Duties {
    cgroup_folders: Vec<PathBuf>,
    privilege: Privilege,
}

/// Each is answered with one descriptor.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Comes with the guest's socket and perhaps its cgroup. Gives a pidfd.
    Launch {
        guest_id: u32,
    },
    UserNamespace {
        uid_map: String,
        gid_map: String,
    },
}

pub fn is_invoked() -> bool {
    std::env::args_os().next().is_some_and(|name| name == PROCESS_NAME)
}

pub struct Launcher {
    lock: File,
    duties: Duties,
    /// `None` once stopped.
    running: Mutex<Option<(Child, OwnedFd)>>,
}

impl Launcher {
    pub fn start(lock: File, cgroup_folders: Vec<PathBuf>) -> Result<Self> {
        let duties = Duties { cgroup_folders, privilege: Privilege::current() };
        let launcher = Self { lock, duties, running: Mutex::new(None) };
        *launcher.running.lock() = Some(launcher.spawn()?);
        Ok(launcher)
    }

    fn spawn(&self) -> Result<(Child, OwnedFd)> {
        let (socket, its_end) = channel::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg0(PROCESS_NAME)
            .env_clear()
            .current_dir("/")
            .stdin(its_end)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .during("cannot start the launcher")?;
        channel::send(socket.as_fd(), &self.duties, &[self.lock.as_fd()])?;
        Ok((child, socket))
    }

    pub fn launch(&self, guest_id: u32, socket: OwnedFd, cgroup: Option<File>) -> Result<OwnedFd> {
        let descriptors = [socket.as_fd()].into_iter().chain(cgroup.as_ref().map(AsFd::as_fd));
        self.ask(&Request::Launch { guest_id }, &descriptors.collect::<Vec<_>>())
    }

    /// An empty user namespace with these id maps, for mapping a mount's owners.
    pub fn user_namespace(&self, uid_map: String, gid_map: String) -> Result<OwnedFd> {
        self.ask(&Request::UserNamespace { uid_map, gid_map }, &[])
    }

    fn ask(&self, request: &Request, descriptors: &[BorrowedFd]) -> Result<OwnedFd> {
        let mut running = self.running.lock();
        let stopping = || Error::new(ErrorCode::Unavailable, "the server is stopping");
        let running = running.as_mut().ok_or_else(stopping)?;
        if running.0.try_wait()?.is_some() {
            tracing::warn!("the launcher has ended; starting another");
            *running = self.spawn()?;
        }
        channel::send(running.1.as_fd(), request, descriptors)?;
        let mut reply = channel::receive::<Result<()>>(running.1.as_fd())?
            .ok_or_else(|| Error::internal("the launcher has ended"))?;
        reply.body?;
        Ok(reply.descriptors.pop().ok_or(io::Error::from_raw_os_error(libc::EMFILE))?)
    }

    /// Waits while the launcher clears up.
    pub fn stop(&self) {
        if let Some((mut child, socket)) = self.running.lock().take() {
            drop(socket);
            let _ = child.wait();
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.stop();
    }
}
