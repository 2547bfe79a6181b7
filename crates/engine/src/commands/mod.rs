//! Commands: starting them, and remembering the latest that have ended.

mod command;
mod output;
mod pipe;
mod program;
mod recall;
mod supervise;
mod terminal;
mod transcript;

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rustix::process::Signal;
use sandbank_api::limits::{
    MAX_FINISHED_COMMANDS, MAX_FINISHED_KEPT_COMMANDS, MAX_FINISHED_OUTPUT_BYTES,
    MAX_KEPT_OUTPUT_BYTES,
};
use sandbank_api::{CommandInfo, DEFAULT_USER, Error, ErrorCode, Result, StartCommand, WORKSPACE};
use sandbank_guest::protocol::{Request, Spawn, Spawned};
use tokio::sync::oneshot;

use crate::history::History;
use crate::lender::{Defaults, Lifecycle, OwnerRef};
use crate::machine::{MachineSlot, PreparedGroup};
use crate::room::Room;
use crate::secrets::Secrets;
use crate::services::Services;
use crate::settings::{check_environment, check_timeout};
use crate::{Cancel, blocking, unless_cancelled};
pub use command::Command;
use output::OutputLog;
pub use output::{Output, OutputItem, OutputReader};
use pipe::Pipes;
pub(crate) use program::abridged;
use program::program_of;
pub(crate) use supervise::BRIEF;
use supervise::Supervision;
use transcript::{DiskUse, Transcript};

/// Commands running at once in one sandbox.
const MAX_RUNNING: usize = 4096;

/// What a command's end means for the children that it leaves. The default is neither of these.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ending {
    /// Its output goes on until they have closed it, or until its timeout or a signal to its
    /// first process.
    pub awaits_children: bool,
    /// Its timeout kills only its first process.
    pub spares_children: bool,
}

/// Whom a command is started for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Caller,
    /// The engine's own work on a caller's behalf: no step, and in no list.
    Unlisted,
    /// As that, with no caller. It resumes no sandbox, and takes no news that is meant for one.
    Service,
}

/// The commands of one sandbox.
pub struct Commands {
    owner: OwnerRef<dyn Lifecycle>,
    room: Arc<Room>,
    slot: Arc<MachineSlot>,
    history: Arc<History>,
    secrets: Arc<Secrets>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    by_id: HashMap<String, Arc<Command>>,
    /// Oldest first.
    finished: VecDeque<Arc<Command>>,
    disk_use: DiskUse,
}

impl Commands {
    pub(crate) fn new(
        owner: OwnerRef<dyn Lifecycle>,
        services: &Services,
        slot: Arc<MachineSlot>,
        history: Arc<History>,
        secrets: Arc<Secrets>,
    ) -> Arc<Self> {
        let room = Arc::clone(&services.room);
        Arc::new(Self { owner, room, slot, history, secrets, known: Mutex::default() })
    }

    pub fn running(&self) -> usize {
        let known = self.known.lock();
        known.by_id.len() - known.finished.len()
    }

    fn note_finished(&self, command: Arc<Command>) {
        let mut known = self.known.lock();
        let keeps_output = command.log.keeps_output;
        let is_alike = |other: &Arc<Command>| other.log.keeps_output == keeps_output;
        let most = if keeps_output { MAX_FINISHED_KEPT_COMMANDS } else { MAX_FINISHED_COMMANDS };
        known.finished.push_back(command);
        if known.finished.iter().filter(|one| is_alike(one)).count() > most
            && let Some(place) = known.finished.iter().position(is_alike)
            && let Some(oldest) = known.finished.remove(place)
        {
            known.by_id.remove(&oldest.id);
        }
        let (mut in_memory, mut on_disk) = (0, 0);
        for command in known.finished.iter().rev() {
            let (memory, disk) = command.log.kept_bytes();
            (in_memory, on_disk) = (in_memory + memory, on_disk + disk);
            if in_memory > MAX_FINISHED_OUTPUT_BYTES
                || (disk > 0 && on_disk > MAX_KEPT_OUTPUT_BYTES / 2)
            {
                command.log.forget_what_was_read();
            }
        }
    }

    /// The reader stands before the first byte of output. Drop it to let the command run unheard.
    pub async fn start(
        self: &Arc<Self>,
        request: StartCommand,
        cancel: &Cancel,
    ) -> Result<(Arc<Command>, OutputReader)> {
        self.start_ending(request, Ending::default(), cancel).await
    }

    pub async fn start_ending(
        self: &Arc<Self>,
        request: StartCommand,
        ending: Ending,
        cancel: &Cancel,
    ) -> Result<(Arc<Command>, OutputReader)> {
        self.start_for(Purpose::Caller, request, ending, cancel).await
    }

    /// Starts a process that is not tracked, logged, listed or counted as running.
    pub async fn start_unlisted(
        self: &Arc<Self>,
        request: StartCommand,
        cancel: &Cancel,
    ) -> Result<(Arc<Command>, OutputReader)> {
        self.start_for(Purpose::Unlisted, request, Ending::default(), cancel).await
    }

    pub(crate) async fn start_for_service(
        self: &Arc<Self>,
        request: StartCommand,
        ending: Ending,
        cancel: &Cancel,
    ) -> Result<(Arc<Command>, OutputReader)> {
        self.start_for(Purpose::Service, request, ending, cancel).await
    }

    async fn start_for(
        self: &Arc<Self>,
        purpose: Purpose,
        request: StartCommand,
        ending: Ending,
        cancel: &Cancel,
    ) -> Result<(Arc<Command>, OutputReader)> {
        let (program, long_script) = program_of(&request)?;
        let timeout = check_timeout(request.timeout)?;
        check_environment(&request.env)?;
        let Defaults { user, cwd } = self.owner.get()?.defaults();
        let asked = request.cwd.map(|asked| asked.starting_at(cwd.as_ref()));
        let cwd = asked.or(cwd).unwrap_or_else(|| WORKSPACE.into());
        cwd.check()?;
        if self.running() >= MAX_RUNNING {
            let message = format!("the sandbox already runs {MAX_RUNNING} commands");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let owner = self.owner.get()?;
        if purpose != Purpose::Service {
            Arc::clone(&owner).ensure_running().await?;
        }
        let record = owner.current_record();
        let no_new_privileges = !record.has_sudo();
        let machine = match purpose {
            Purpose::Service => self.slot.current().ok_or_else(Error::cancelled)?,
            _ => self.owner.machine().await?,
        };
        let env =
            unless_cancelled(cancel, self.secrets.prepare(&machine, &record, request.env)).await?;
        let image_path = record.image_path;
        let PreparedGroup { id, group, placement, descriptors } = machine.take_group().await?;
        let mut info = CommandInfo {
            id,
            pid: 0,
            argv: request.argv.into_iter().map(abridged).collect(),
            script: request.script.map(abridged),
            language: None,
            user: request.user.or(user).unwrap_or_else(|| DEFAULT_USER.into()),
            cwd: cwd.absolute(),
            pty: request.pty.is_some(),
            started_at_ms: 0,
            exit: None,
            tracking: None,
            gap: None,
        };
        let step = match purpose {
            Purpose::Caller => {
                Some(self.history.begin_command(&mut info, request.track, cancel).await?)
            }
            _ => None,
        };

        let pass = machine.pass_gate(cancel).await?;
        owner.require_running()?;
        let (user, cwd) = (info.user.clone(), info.cwd.clone());
        let (stdin, pty) = (request.stdin, request.pty);
        let spawn = Spawn {
            program,
            long_script,
            user,
            cwd,
            env,
            image_path,
            no_new_privileges,
            stdin,
            pty,
            placement,
        };
        let (on_exit, exited) = oneshot::channel();
        let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        machine.freshen_size();
        // It is one small file of the kernel's.
        let memory_kills = machine.memory_kills();
        let pending =
            machine.link.send(Request::Spawn(spawn), &[], &borrowed, Some(on_exit)).await?;
        let started = pending
            .reply::<Spawned>()
            .await
            .and_then(|reply| Ok((reply.body.pid, Pipes::accept(reply.descriptors, info.pty)?)));
        let (pid, pipes) = match started {
            Ok(started) => started,
            Err(error) => return blocking(move || group.kill()).await.and(Err(error)),
        };
        drop(pass);
        info.pid = pid;
        step.iter().for_each(|step| step.show_command(&info));

        let transcript = request.keep_output.then(|| {
            Transcript::new(
                machine.spool.clone(),
                Arc::clone(&self.room),
                self.known.lock().disk_use.clone(),
            )
        });
        let command = Command::new(info, Some(group), pipes.input, OutputLog::new(transcript));
        pty.inspect(|size| command.terminal.note_size(0, *size));
        let reader = command.output(0)?;
        if step.is_some() {
            self.known.lock().by_id.insert(command.id.clone(), Arc::clone(&command));
        }
        let deadline = timeout.map(|timeout| machine.clock() + timeout);
        let supervision = Supervision {
            commands: Arc::clone(self),
            command: Arc::clone(&command),
            machine,
            exited,
            deadline,
            ending,
            memory_kills,
            step,
        };
        tokio::spawn(supervision.run(pipes.outputs));
        Ok((command, reader))
    }

    /// Signals a command and all its children. `SIGKILL`, the default, waits until they are gone.
    pub async fn signal(&self, id: &str, number: Option<i32>) -> Result<CommandInfo> {
        self.signal_unlisted(&self.get(id)?, number).await
    }

    /// As [`Self::signal`], for any command that was started here.
    pub async fn signal_unlisted(
        &self,
        command: &Arc<Command>,
        number: Option<i32>,
    ) -> Result<CommandInfo> {
        // With no cgroup these are also what holds the sandbox still, so they wait for a snapshot.
        let job_control = [Signal::CONT, Signal::STOP, Signal::TSTP, Signal::TTIN, Signal::TTOU];
        let _pass = match job_control.iter().any(|signal| number == Some(signal.as_raw())) {
            true => Some(self.slot.gate.pass().await),
            false => None,
        };
        self.owner.get()?.require_running()?;
        command.signal(number).await
    }

    /// Signals a command's first process alone, which can then pass the signal on as it sees fit.
    pub async fn signal_first_process(&self, id: &str, number: i32) -> Result<CommandInfo> {
        let (command, signal) = (self.get(id)?, signal_of(number)?.as_raw());
        let _pass = self.slot.gate.pass().await;
        self.owner.get()?.require_running()?;
        command.cut_short.cancel();
        command.was_killed.fetch_or(signal == Signal::KILL.as_raw(), Ordering::AcqRel);
        if let Some(machine) = self.slot.current().filter(|_| !command.ended.is_cancelled()) {
            machine.link.call::<()>(Request::Signal { pid: command.info().pid, signal }).await?;
        }
        Ok(command.info())
    }

    pub fn get(&self, id: &str) -> Result<Arc<Command>> {
        self.known.lock().by_id.get(id).cloned().ok_or_else(|| {
            let message = format!(
                "there is no command {id:?}; a sandbox remembers those that run and the last \
                 {MAX_FINISHED_COMMANDS} that ended ({MAX_FINISHED_KEPT_COMMANDS} with kept output), \
                 and after a restart of the server only those that were interrupted"
            );
            Error::new(ErrorCode::NotFound, message)
        })
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<CommandInfo> {
        let mut listed: Vec<_> = self.known.lock().by_id.values().map(|one| one.info()).collect();
        listed.sort_by_key(|info| (info.started_at_ms, info.pid));
        listed
    }
}

fn signal_of(number: i32) -> Result<Signal> {
    Signal::from_named_raw(number)
        .ok_or_else(|| Error::invalid("a signal is a number from 1 to 31"))
}
