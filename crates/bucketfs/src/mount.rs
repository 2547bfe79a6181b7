//! One mount's state, and the loop that gets an operation what it needs.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::Errno;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use sandbank_api::{Error, ErrorCode, Result};
use sandbank_bucket::{Bucket, Object};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::asking::MAX_PAGES;
use crate::cache::Cache;
use crate::entry::{Body, Meta, now_ns};
use crate::fetching::Fetches;
use crate::files::OpenFile;
use crate::journal::Record;
use crate::ledger::Ledger;
use crate::listing::Cursor;
use crate::nodes::Nodes;
use crate::view::View;
use crate::{Options, recovery};

const MAX_REQUESTS: usize = 64;
const MAX_GUESSED_LISTINGS: usize = 16;
const MAX_GUESSED_FETCHES: usize = 48;
const LONGEST_REFRESH: Duration = Duration::from_secs(1 << 30);
const TIME_TO_ABANDON: Duration = Duration::from_secs(5);

pub type Answer<T> = Result<T, Errno>;
/// Work that goes on whether or not anyone waits for it.
pub type Task = Shared<BoxFuture<'static, Answer<()>>>;
pub type Step<T> = Result<T, Need>;
/// What each key holds, or `None` for nothing.
pub type Objects = BTreeMap<String, Option<Arc<Object>>>;

/// Why an operation stopped, having changed nothing.
pub enum Need {
    Failed(Errno),
    /// To know what has this key, as a file or a folder.
    Name(String),
    Listing(String),
    /// This node's content, in a blob that may be changed.
    Content(u64),
    /// So many free bytes in the cache, and a ledger that is not full.
    Room(u64),
}

impl From<Errno> for Need {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

impl From<io::Error> for Need {
    fn from(error: io::Error) -> Self {
        Self::Failed(disk_errno(error))
    }
}

pub fn errno(error: &Error) -> Errno {
    match error.code {
        ErrorCode::VersionConflict => Errno::ESTALE,
        ErrorCode::PermissionDenied => Errno::EACCES,
        _ => Errno::EIO,
    }
}

pub fn disk_errno(error: io::Error) -> Errno {
    match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => Errno::ENOSPC,
        _ => Errno::EIO,
    }
}

pub struct State {
    pub bucket: Arc<dyn Bucket>,
    pub options: Options,
    pub cache: Arc<Cache>,
    pub nodes: Nodes,
    pub ledger: Ledger,
    pub view: View,
    pub files: HashMap<u64, OpenFile>,
    pub cursors: HashMap<u64, Arc<tokio::sync::Mutex<Cursor>>>,
    /// Requests under way, by key, with when each began.
    pub asking: HashMap<String, (Instant, Task)>,
    /// Folders being listed for a rename, each with the uploads that ended meanwhile.
    pub scans: HashMap<u64, (String, Objects)>,
    pub last_id: u64,
    pub session: Option<(u64, CancellationToken)>,
    pub seals: usize,
    pub opened_ns: i64,
    pub succeeded_at: Option<Instant>,
    pub failed_at: Option<Instant>,
    pub uploader_wakes: Option<Instant>,
}

impl State {
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn require_writable(&self) -> Answer<()> {
        if self.options.read_only || self.seals > 0 { Err(Errno::EROFS) } else { Ok(()) }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.cache.keep_files(true);
    }
}

pub struct Mount {
    pub bucket: Arc<dyn Bucket>,
    pub options: Options,
    pub runtime: Handle,
    pub state: Mutex<State>,
    /// Taken after `state`, if both are.
    pub fetches: Mutex<Fetches>,
    pub request_turns: Semaphore,
    pub guess_turns: Arc<Semaphore>,
    pub fetch_turns: Arc<Semaphore>,
    pub work_added: Notify,
    /// An attempt has ended, or a change is no longer wanted.
    pub progress: Notify,
    pub stopping: CancellationToken,
    background: TaskTracker,
}

impl Mount {
    pub fn open(
        bucket: Arc<dyn Bucket>,
        folder: &Path,
        mut options: Options,
        runtime: Handle,
    ) -> Result<Arc<Self>> {
        options.refresh = options.refresh.min(LONGEST_REFRESH);
        let (ledger, cache) = recovery::recover(&*bucket, folder, options.cache_bytes)?;
        let opened_ns = now_ns();
        let state = State {
            bucket: bucket.clone(),
            options: options.clone(),
            cache,
            nodes: Nodes::new(Meta::of_bare_folder("", &options, opened_ns)),
            ledger,
            view: View::default(),
            files: HashMap::new(),
            cursors: HashMap::new(),
            asking: HashMap::new(),
            scans: HashMap::new(),
            last_id: 0,
            session: None,
            seals: 0,
            opened_ns,
            succeeded_at: None,
            failed_at: None,
            uploader_wakes: None,
        };
        let mount = Arc::new(Self {
            bucket,
            options,
            runtime,
            state: Mutex::new(state),
            fetches: Mutex::default(),
            request_turns: Semaphore::new(MAX_REQUESTS),
            guess_turns: Arc::new(Semaphore::new(MAX_GUESSED_LISTINGS)),
            fetch_turns: Arc::new(Semaphore::new(MAX_GUESSED_FETCHES)),
            work_added: Notify::new(),
            progress: Notify::new(),
            stopping: CancellationToken::new(),
            background: TaskTracker::new(),
        });
        mount.background.spawn_on(mount.clone().upload_until_stopped(), &mount.runtime);
        mount.background.spawn_on(mount.clone().tidy_until_stopped(), &mount.runtime);
        mount.background.close();
        Ok(mount)
    }

    /// The oldest knowledge that a lookup may use.
    pub fn fresh(&self) -> Instant {
        Instant::now() - self.options.refresh
    }

    /// The same for a change, before which the kernel has just looked the name up.
    pub fn fresh_enough(&self) -> Instant {
        self.fresh() - Duration::from_secs(1)
    }

    /// Runs `step` under the lock, and puts what it changed in the journal.
    pub fn try_step<T>(&self, step: impl FnOnce(&mut State) -> Step<T>) -> Step<T> {
        let (result, saved) = self.edit_and_save(step);
        let value = result?;
        saved?;
        Ok(value)
    }

    /// For work that has no one to tell if the journal fails. The next save tries again.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        self.edit_and_save(edit).0
    }

    fn edit_and_save<T>(&self, edit: impl FnOnce(&mut State) -> T) -> (T, io::Result<()>) {
        let mut state = self.state.lock();
        let before = (state.ledger.clock, state.ledger.drafts.len());
        let value = edit(&mut state);
        let saved = state.ledger.save();
        state.nodes.sweep();
        let has_changed = before != (state.ledger.clock, state.ledger.drafts.len());
        if let Some(due) = state.ledger.next_due()
            && state.uploader_wakes.is_none_or(|wakes| due < wakes)
        {
            state.uploader_wakes = Some(due);
            self.work_added.notify_one();
        }
        (value, if has_changed { saved } else { Ok(()) })
    }

    /// Runs `step` until it has all that it needs, knowing the bucket as of `since` or later.
    pub async fn attempt<T>(
        self: &Arc<Self>,
        since: Instant,
        mut step: impl FnMut(&mut State) -> Step<T>,
    ) -> Answer<T> {
        loop {
            match self.try_step(&mut step) {
                Ok(value) => return Ok(value),
                Err(Need::Failed(errno)) => return Err(errno),
                // Boxed, so that the usual request, which needs nothing, stays small.
                Err(need) => self.provide(need, since).boxed().await?,
            }
        }
    }

    async fn provide(self: &Arc<Self>, need: Need, since: Instant) -> Answer<()> {
        match need {
            Need::Failed(errno) => Err(errno),
            Need::Name(key) => self.ask_about(&key, since).await,
            Need::Listing(folder) => self.list(&folder, since, MAX_PAGES).await.map(drop),
            Need::Content(ino) => self.load(ino).await,
            Need::Room(bytes) => self.make_room(bytes).await,
        }
    }

    pub fn spawn(&self, work: impl Future<Output = Answer<()>> + Send + 'static) -> Task {
        let task = self.runtime.spawn(self.stopping.clone().run_until_cancelled_owned(work));
        task.map(|ended| ended.ok().flatten().unwrap_or(Err(Errno::EIO))).boxed().shared()
    }

    pub async fn close(self: &Arc<Self>) {
        self.edit(|state| {
            state.end_session();
            state.seals += 1;
        });
        self.stopping.cancel();
        self.background.wait().await;
        let _ = tokio::time::timeout(TIME_TO_ABANDON, self.abandon_left_over_uploads()).await;
        let mount = self.clone();
        if let Ok(Err(error)) = self.runtime.spawn_blocking(move || mount.sync_to_disk()).await {
            tracing::warn!("could not sync the journal of {}: {error}", self.options.path);
        }
    }

    /// Lets what is still pending outlast a reboot. The folder is then free for another `open`.
    fn sync_to_disk(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.ledger.save()?;
        while state.nodes.evict_one() {}
        state.cache.keep_files(true);
        let journal = state.ledger.journal.take();
        let Some(mut journal) = journal.filter(|_| !state.ledger.changes.is_empty()) else {
            return Ok(());
        };
        for change in state.ledger.changes.values() {
            if let Some(Body::Local(frozen)) = change.body() {
                frozen.blob.file()?.sync_data()?;
            }
        }
        journal.append([Record::Synced].into_iter())?;
        journal.sync()
    }
}
