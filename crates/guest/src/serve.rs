//! The guest's main loop.
//!
//! Idle workers all wait on the one socket, and the one that receives a request also answers it,
//! so a call costs a single wake-up. A worker that takes the last idle place starts another.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;

use parking_lot::{Condvar, Mutex};
use sandbank_api::{Error, ErrorCode, Result};
use serde::Serialize;

use crate::accounts::Accounts;
use crate::channel::{self, Encoded, Message};
use crate::process::Processes;
use crate::protocol::{Request, ToGuest, ToServer};
use crate::stream::Stream;
use crate::{enrol, files, identity, watch};

const SPARE_WORKERS: usize = 2;

struct Guest {
    socket: OwnedFd,
    processes: Processes,
    workers: Mutex<Workers>,
    worker_finished: Condvar,
}

struct Workers {
    idle: usize,
    busy: usize,
    stopping: bool,
}

/// What a request gives back.
#[derive(Default)]
pub(crate) struct Answer {
    pub value: serde_json::Value,
    pub payload: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Answer {
    pub fn of(value: impl Serialize) -> Result<Self> {
        let value = serde_json::to_value(value).map_err(std::io::Error::from)?;
        Ok(Self { value, ..Self::default() })
    }
}

/// Answers requests until the server closes `socket`. Commands run in `command_namespace`, a user
/// namespace below the guest's own, and on `cores`, if any. With `has_single_id`, `user` is the
/// only user, and the guest's id too. The process must have no other thread yet.
pub fn serve(
    socket: OwnedFd,
    command_namespace: OwnedFd,
    cores: &[usize],
    has_single_id: bool,
) -> ! {
    identity::SINGLE_ID.store(has_single_id, Ordering::Relaxed);
    files::clear_parked();
    let guest = Arc::new(Guest {
        socket,
        processes: Processes::new(command_namespace, cores),
        workers: Mutex::new(Workers { idle: 0, busy: 0, stopping: false }),
        worker_finished: Condvar::new(),
    });
    guest.add_worker(&mut guest.workers.lock());
    guest.processes.reap(|id, status| {
        // If the server is gone, a worker notices.
        let _ = channel::send(guest.socket.as_fd(), &ToServer::Exited { id, status }, &[]);
    })
}

impl Guest {
    /// Without a new thread, requests wait until a busy worker is free.
    fn add_worker(self: &Arc<Self>, workers: &mut Workers) {
        let guest = Arc::clone(self);
        match thread::Builder::new().spawn(move || guest.work()) {
            Ok(_) => workers.idle += 1,
            Err(_) if workers.busy == 0 => std::process::exit(1),
            Err(_) => {}
        }
    }

    fn work(self: Arc<Self>) {
        loop {
            let Ok(Some(message)) = channel::receive(self.socket.as_fd()) else { self.stop() };
            let mut workers = self.workers.lock();
            if workers.stopping {
                return;
            }
            workers.idle -= 1;
            workers.busy += 1;
            if workers.idle == 0 {
                self.add_worker(&mut workers);
            }
            drop(workers);

            self.reply(message);

            let mut workers = self.workers.lock();
            workers.busy -= 1;
            self.worker_finished.notify_all();
            if workers.idle >= SPARE_WORKERS {
                return;
            }
            workers.idle += 1;
        }
    }

    /// Commits that are under way finish first, so that even a killed server leaves files whole.
    fn stop(&self) -> ! {
        self.workers.lock().stopping = true;
        if identity::act_as_guest().is_ok() {
            self.processes.kill_all();
        }
        let mut workers = self.workers.lock();
        self.worker_finished.wait_while(&mut workers, |workers| workers.busy > 0);
        std::process::exit(0)
    }

    fn reply(&self, message: Message<ToGuest>) {
        let id = message.body.id;
        let answer = catch_unwind(AssertUnwindSafe(|| self.answer(message)))
            .unwrap_or_else(|_| Err(Error::internal("the sandbox's guest hit a bug")));
        let send = |result, payload: &[u8], descriptors: &[OwnedFd]| {
            let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
            let reply = Encoded::new(&ToServer::Reply { id, result })?;
            reply.send(self.socket.as_fd(), payload, &descriptors)
        };
        let sent = match answer {
            Ok(answer) => send(Ok(answer.value), &answer.payload, &answer.descriptors),
            Err(error) => send(Err(error), &[], &[]),
        };
        if let Err(cause) = sent {
            let message = format!("the guest could not send its reply: {cause}");
            let _ = send(Err(Error::new(ErrorCode::OutcomeUnknown, message)), &[], &[]);
        }
    }

    fn answer(&self, message: Message<ToGuest>) -> Result<Answer> {
        let Message { body: ToGuest { id, request }, payload, mut descriptors, .. } = message;
        if message.lost_descriptors {
            return Err(Error::new(
                ErrorCode::LimitExceeded,
                "the sandbox has too many open files",
            ));
        }
        let mut stream = || Stream::new(descriptors.pop());
        match request {
            Request::Read(request) => files::read(&request),
            Request::Pump(request) => Answer::of(files::pump(&request, stream()?)?),
            Request::Stage(request) => {
                let descriptors = files::stage(&request)?.into_iter().collect();
                Ok(Answer { descriptors, ..Answer::default() })
            }
            Request::Unstage => {
                identity::act_as_administrator()?;
                descriptors.iter().for_each(|file| files::unpark(file.as_fd()));
                Answer::of(())
            }
            Request::Write(request) => Answer::of(files::write(
                &request,
                files::Content::new(payload, descriptors.pop())?,
            )?),
            Request::Stat(request) => Answer::of(files::stat(&request)?),
            Request::Remove(request) => Answer::of(files::remove(&request)?),
            Request::MakeFolder(request) => Answer::of(files::make_folder(&request)?),
            Request::Rename(request) => Answer::of(files::rename(&request)?),
            Request::ChangeMode(request) => Answer::of(files::change_mode(&request)?),
            Request::MakeSymlink(request) => Answer::of(files::make_symlink(&request)?),
            Request::ChangeOwner(request) => Answer::of(files::change_owner(&request)?),
            Request::RealPath(request) => Answer::of(files::real_path(&request)?),
            Request::Fingerprint(request) => Answer::of(files::fingerprint(&request, stream()?)?),
            Request::AddUser(request) => Answer::of(enrol::add_user(&request)?),
            Request::AddGroup(request) => Answer::of(enrol::add_group(&request)?),
            Request::List(request) => Answer::of(files::list(&request, stream()?)?),
            Request::Export(request) => {
                Answer::of(files::export(&request, stream()?, descriptors.pop())?)
            }
            Request::Import(request) => {
                Answer::of(files::import(&request, stream()?, descriptors.pop())?)
            }
            Request::UndoImport { import, machine_restarted } => {
                Answer::of(files::undo_import(&import, machine_restarted)?)
            }
            Request::Watch(request) => Answer::of(watch::watch(&request, stream()?)?),
            Request::MountPoint(request) => {
                Ok(Answer { descriptors: vec![files::mount_point(&request)?], ..Answer::default() })
            }
            Request::WriteBack(paths) => Answer::of(files::write_back(descriptors.pop(), &paths)?),
            Request::Signal { pid, signal } => Answer::of(self.processes.signal(pid, signal)?),
            Request::Pin(cores) => Answer::of(self.processes.pin(&cores)?),
            Request::Account(name) => Answer::of(Accounts::current().find(&name)?),
            Request::SecondName => Answer::of(Accounts::current().second_name()),
            Request::Spawn(request) => self.processes.spawn(id, &request, &descriptors),
        }
    }
}
