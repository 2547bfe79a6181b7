//! A guest and its processes, for as long as they exist. Sandboxes, spares and volumes' keepers each
//! run one. No other module knows of cgroups, pidfds or the server's privilege.

mod groups;
mod holders;
mod link;
mod pause;
mod privilege;
mod size;
mod slot;
mod stream;
mod usage;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, StatxFlags, statx};
use rustix::process::{Signal, pidfd_send_signal};
use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_bucketfs::Session;
use sandbank_guest::protocol::INLINE_BYTES;
use sandbank_jail::{Guest, Holders, LateMount, SandboxGroup};
use sandbank_network::Gateway;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::sync::{RwLockReadGuard, Semaphore, watch};

use crate::room::Share;
use crate::{Cancel, unless_cancelled};
pub use groups::{PreparedGroup, Processes};
pub use holders::{Hold, Use};
pub use link::{Link, unexpected};
use pause::Pauses;
pub use privilege::{enforceable, file_owners, has_overlays, has_single_id, require_enforceable};
use size::ShownSize;
use slot::Gate;
pub use slot::{MachineSlot, Stillness};
pub use stream::GuestStream;
use stream::MAX_STREAMS;
pub use usage::Meter;

pub struct Machine {
    pub link: Arc<Link>,
    /// How many of the kills for memory a command has been charged with.
    explained_kills: AtomicU64,
    /// Cancelled when the guest is told to end; streams then close, so that it can.
    pub ending: Cancel,
    /// Where a write waits whose own filesystem has no unnamed files.
    pub spool: PathBuf,
    /// What file calls may write to the server's disk.
    pub share: Share,
    pub meter: Mutex<Meter>,
    pub shown: ShownSize,
    pub tools: sandbank_jail::ToolOverlays,
    group: Arc<SandboxGroup>,
    holders: Holders,
    /// The guest's pidfd.
    process: AsyncFd<OwnedFd>,
    /// Each stream occupies a thread of the guest.
    streams: Arc<Semaphore>,
    /// The buckets that it shows.
    attachments: Mutex<Vec<Attachment>>,
    way_out: Mutex<Option<sandbank_network::Attachment>>,
    prepared: Arc<Mutex<Option<PreparedGroup>>>,
    pauses: watch::Sender<Pauses>,
    gate: Arc<Gate>,
    /// The ids of the mounts that hold its files.
    data_mounts: Vec<u64>,
}

/// A mount's place in one guest.
struct Attachment {
    id: String,
    handle: LateMount,
    _session: Option<Session>,
}

impl Machine {
    pub fn new(
        (guest, group): (Guest, SandboxGroup),
        slot: &MachineSlot,
        spool: PathBuf,
        share: Share,
    ) -> Result<Arc<Self>> {
        let process = crate::register(guest.process, Interest::READABLE)?;
        let link = Link::new(guest.socket)?;
        Ok(Arc::new(Self {
            ending: link.closed.child_token(),
            link,
            explained_kills: 0.into(),
            spool,
            share,
            meter: Mutex::default(),
            shown: ShownSize::new(guest.size),
            tools: guest.tools,
            group: Arc::new(group),
            holders: guest.holders,
            process,
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            attachments: Mutex::default(),
            way_out: Mutex::default(),
            prepared: Arc::default(),
            pauses: watch::Sender::default(),
            gate: Arc::clone(&slot.gate),
            data_mounts: guest.data_mounts,
        }))
    }

    /// Waits while a snapshot or a restore holds the files still. Keep the pass until the guest has
    /// replied to the change.
    pub async fn pass_gate(&self, cancel: &Cancel) -> Result<RwLockReadGuard<'_, ()>> {
        let pass = self.ending.run_until_cancelled(self.gate.pass());
        let pass = async { pass.await.ok_or_else(|| self.link.interruption()) };
        unless_cancelled(cancel, pass).await.inspect(|_| self.gate.note_change())
    }

    /// Sends its connections through `gateway`, if they do not go there yet. It blocks.
    pub fn connect_to(&self, gateway: &Gateway) -> Result<()> {
        let mut way_out = self.way_out.lock();
        if way_out.is_none() && !self.ending.is_cancelled() {
            *way_out = Some(gateway.attach(self.process.as_fd())?);
        }
        Ok(())
    }

    pub async fn connect_port(&self, port: u16) -> Result<TcpStream> {
        sandbank_network::connect(self.process.as_fd(), port).await
    }

    /// Shows the mount `id` at `point`, a folder that the guest opened. It blocks, as does the next.
    pub fn attach(
        &self,
        id: String,
        (handle, session): (LateMount, Option<Session>),
        point: BorrowedFd,
    ) -> Result<()> {
        handle.attach(self.process.as_fd(), point)?;
        self.attachments.lock().push(Attachment { id, handle, _session: session });
        Ok(())
    }

    pub fn detach(&self, id: &str) -> Result<()> {
        let mut attachments = self.attachments.lock();
        if let Some(index) = attachments.iter().position(|attachment| attachment.id == id) {
            attachments[index].handle.detach(self.process.as_fd())?;
            attachments.remove(index);
        }
        Ok(())
    }

    /// The top of the mount `id`, if it is attached.
    pub fn open_attached(&self, id: &str) -> Result<Option<OwnedFd>> {
        let attachments = self.attachments.lock();
        let found = attachments.iter().find(|attachment| attachment.id == id);
        Ok(found.map(|found| found.handle.as_fd().try_clone_to_owned()).transpose()?)
    }

    /// Accepts a descriptor only if it is a regular file among the sandbox's own. One from `/proc`
    /// would act on the server's namespaces, and one of another kind could block for ever.
    pub fn accept_file(&self, descriptor: Option<OwnedFd>) -> Result<File> {
        let descriptor = descriptor.ok_or_else(|| unexpected("no file"))?;
        let (flags, wanted) =
            (AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::MNT_ID);
        let found = statx(descriptor.as_fd(), "", flags, wanted).typed()?;
        if FileType::from_raw_mode(found.stx_mode.into()).is_file()
            && self.data_mounts.contains(&found.stx_mnt_id)
        {
            Ok(descriptor.into())
        } else {
            let message =
                format!("in /dev and /sys, only files of up to {INLINE_BYTES} bytes can be moved");
            Err(Error::new(ErrorCode::Unsupported, message))
        }
    }

    /// Ends every process, once the commits that are under way have finished.
    pub async fn end(&self, reason: Error) {
        self.link.close(reason);
        self.ending.cancel();
        // A frozen process cannot always be killed.
        self.group.thaw();
        self.link.closed.cancelled().await;
        // Gone already, unless the link closed because the guest misbehaved.
        let _ = pidfd_send_signal(self.process.get_ref(), Signal::KILL);
        let _ = self.process.readable().await;
        let (group, attachments) =
            (Arc::clone(&self.group), std::mem::take(&mut *self.attachments.lock()));
        let (way_out, prepared) = (self.way_out.lock().take(), Arc::clone(&self.prepared));
        let clear_up = move || {
            drop((attachments, way_out, prepared.lock().take()));
            group.remove()
        };
        let _ = tokio::task::spawn_blocking(clear_up).await;
    }
}
