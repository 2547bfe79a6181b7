//! Limits on a sandbox, and the means to find every process that a command started.
//!
//! Each command has a cgroup inside its sandbox's. The guest is in neither, so it is never limited
//! or killed for what commands do.

mod freezer;
mod layout;
mod machine;
mod members;
mod scope;
mod settings;
mod shown;
mod usage;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use sandbank_api::{Context, Error, ErrorCode, Limits, Result};
use sandbank_guest::protocol::Placement;

use crate::{Privilege, ids};
pub use freezer::{FREEZE_WAIT, would_not_hold_still};
pub use layout::CgroupChoice;
use layout::{Controller, Layout};
pub use machine::{available_memory, machine_memory};
pub use members::{KILL_WAIT, stuck_in_the_kernel, sweep, thaw_all};
pub use scope::obtain_cgroup;
pub use settings::{LimitChange, quota_text};

/// Where the last server made its cgroups, in case it and its launcher were both killed.
const RECORD_FILE: &str = "cgroups.json";

/// The cgroups of one server.
pub struct Cgroups {
    /// `None` for an ordinary user to whom no cgroup is delegated.
    layout: Option<Layout>,
}

/// Removed, with all its processes, when dropped.
pub struct SandboxCgroup {
    layout: Layout,
    /// With version 2, the cgroup above both the guest's and the limited one.
    outer: Option<PathBuf>,
    guest_id: u32,
}

/// Removed when dropped, unless processes remain; then it goes with its sandbox's.
pub struct CommandCgroup {
    folder: PathBuf,
}

impl Cgroups {
    pub(crate) fn open(data_dir: &Path, choice: CgroupChoice) -> Result<Self> {
        let record = data_dir.join(RECORD_FILE);
        let hash = blake3::hash(data_dir.as_os_str().as_encoded_bytes());
        let name = format!("sandbank-{}", &hash.to_hex()[..12]);
        let mut earlier: Vec<PathBuf> =
            serde_json::from_slice(&fs::read(&record).unwrap_or_default()).unwrap_or_default();
        // A copy of a data folder holds the record of the original, whose server may be running.
        earlier.retain(|folder| folder.ends_with(&name));
        sweep(&earlier);
        let layout = match (Privilege::current(), choice) {
            (Privilege::Root, _) | (_, CgroupChoice::V2) => Some(Layout::establish(&name, choice)?),
            (_, CgroupChoice::Auto) => Layout::establish(&name, CgroupChoice::V2).ok(),
            (_, CgroupChoice::V1) => {
                let message = "version 1 of cgroups needs a server that runs as root";
                return Err(Error::new(ErrorCode::Unsupported, message));
            }
        };
        layout.iter().for_each(machine::keep_room_for_server);
        let cgroups = Self { layout };
        let folders = serde_json::to_vec(&cgroups.folders()).map_err(io::Error::from)?;
        fs::write(&record, folders).during(RECORD_FILE).inspect_err(|_| cgroups.sweep())?;
        Ok(cgroups)
    }

    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        self.layout.iter().flat_map(Layout::folders).collect()
    }

    pub(crate) fn sweep(&self) {
        sweep(&self.folders());
    }

    pub(crate) fn version(&self) -> Option<u8> {
        self.layout.as_ref().map(|layout| if layout.unified { 2 } else { 1 })
    }

    /// `limits`, less those that this machine cannot enforce.
    pub fn enforceable(&self, limits: Limits) -> Limits {
        let has = |controller| {
            self.layout.as_ref().is_some_and(|layout| layout.folder(controller).is_some())
        };
        Limits {
            memory: limits.memory.filter(|_| has(Controller::Memory)),
            cpus: limits.cpus.filter(|_| has(Controller::Cpu)),
            processes: limits.processes.filter(|_| has(Controller::Pids)),
            ..limits
        }
    }

    /// Refuses, by name, a limit that this machine cannot enforce.
    pub fn require_enforceable(&self, limits: &Limits) -> Result<()> {
        settings::for_limits(limits, true).iter().try_for_each(|setting| {
            let folder = self.layout.as_ref().and_then(|layout| layout.folder(setting.controller));
            folder.map(drop).ok_or_else(|| lacking(setting.controller))
        })
    }

    pub(crate) fn create(
        &self,
        name: &str,
        limits: &Limits,
        guest_id: u32,
    ) -> Result<Option<SandboxCgroup>> {
        self.require_enforceable(limits)?;
        let Some(layout) = &self.layout else { return Ok(None) };
        // The id keeps this apart from the cgroup of an earlier run, whose handle may live on.
        let own = layout.below(&format!("{name}-{guest_id:x}"));
        let guest_id = ids::guest_owner(guest_id);
        let cgroup = match own.unified {
            true => SandboxCgroup {
                outer: Some(own.tracker.clone()),
                layout: own.below("work"),
                guest_id,
            },
            false => SandboxCgroup { outer: None, layout: own, guest_id },
        };
        cgroup.make().during("cannot make the sandbox's cgroup")?;
        cgroup.set_limits(limits)?.keep();
        Ok(Some(cgroup))
    }
}

fn lacking(controller: Controller) -> Error {
    let name = controller.name();
    let message =
        format!("a {name} limit needs the cgroup controller of that name; see sandbank doctor");
    Error::new(ErrorCode::Unsupported, message)
}

impl SandboxCgroup {
    fn make(&self) -> io::Result<()> {
        let Some(outer) = &self.outer else {
            return self.layout.folders().iter().try_for_each(fs::create_dir);
        };
        fs::create_dir(outer)?;
        layout::delegate_controllers(outer);
        // To clone into a cgroup, the guest must be able to write the nearest one above both.
        chown(outer.join("cgroup.procs"), Some(self.guest_id), None)?;
        fs::create_dir(outer.join("guest"))?;
        fs::create_dir(&self.layout.tracker)
    }

    pub(crate) fn guest_folder(&self) -> io::Result<Option<File>> {
        self.outer.as_ref().map(|outer| File::open(outer.join("guest"))).transpose()
    }

    /// A new command's cgroup, and what the guest needs to put the command in it.
    pub fn for_command(&self, name: &str) -> Result<(CommandCgroup, Placement, Vec<OwnedFd>)> {
        let cgroup = CommandCgroup { folder: self.layout.tracker.join(name) };
        let prepare = || {
            fs::create_dir(&cgroup.folder)?;
            if self.layout.unified {
                chown(cgroup.folder.join("cgroup.procs"), Some(self.guest_id), None)?;
                return Ok((Placement::Folder, vec![File::open(&cgroup.folder)?.into()]));
            }
            // `tasks` moves one thread. `cgroup.procs` takes a global lock that costs milliseconds.
            let task_files = self.layout.folders().into_iter().map(|folder| {
                let folder = if folder == self.layout.tracker { &cgroup.folder } else { &folder };
                File::options().write(true).open(folder.join("tasks")).map(OwnedFd::from)
            });
            Ok::<_, io::Error>((Placement::TaskFiles, task_files.collect::<io::Result<_>>()?))
        };
        let (placement, descriptors) = prepare().during("cannot make the command's cgroup")?;
        Ok((cgroup, placement, descriptors))
    }

    /// How many processes the kernel has killed for the memory limit.
    pub fn memory_kills(&self) -> u64 {
        let file = if self.layout.unified { "memory.events" } else { "memory.oom_control" };
        let text = self.read(Controller::Memory, file);
        text.and_then(|text| usage::counter(&text, "oom_kill")).unwrap_or(0)
    }

    fn read(&self, controller: Controller, file: &str) -> Option<String> {
        fs::read_to_string(self.layout.folder(controller)?.join(file)).ok()
    }

    pub fn has_processes(&self) -> bool {
        !members::below(&self.layout.tracker).is_empty()
    }

    /// Ends any process that is left, and removes the cgroup.
    pub fn remove(&self) {
        sweep(&self.outer.clone().map_or_else(|| self.layout.folders(), |outer| vec![outer]));
    }
}

impl Drop for SandboxCgroup {
    fn drop(&mut self) {
        self.remove();
    }
}

impl CommandCgroup {
    /// Sends `signal` to each of the command's processes.
    pub fn signal(&self, signal: Signal) {
        members::signal(&self.folder, signal);
    }

    /// Returns once none of the command's processes is left.
    pub fn kill(&self) -> Result<()> {
        members::kill(&self.folder)
    }

    pub fn has_processes(&self) -> bool {
        !members::below(&self.folder).is_empty()
    }

    /// Removes the cgroup if no process is in it.
    pub fn release(&self) {
        members::remove_if_empty(&self.folder);
    }
}

impl Drop for CommandCgroup {
    fn drop(&mut self) {
        self.release();
    }
}

/// Writes a control file. Unlike `fs::write`, it reports one that does not exist as such.
fn set(folder: &Path, file: &str, value: &str) -> io::Result<()> {
    let mut file = File::options().write(true).open(folder.join(file))?;
    io::Write::write_all(&mut file, value.as_bytes())
}
