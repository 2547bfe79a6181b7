//! What the server and the guest say to each other. Both are always the same build.

use std::collections::BTreeMap;

use rustix::fs::Stat;
use sandbank_api::{
    ChangeMode, EventKind, ExportTar, ImportTar, ListFolder, MakeFolder, MakeSymlink, RawPath,
    ReadFile, RemoveFile, RenameFile, Result, StatFile, TerminalSize, WatchFiles, WriteFile,
};
use serde::{Deserialize, Serialize};

/// File content up to this size travels inside a message, which saves a round trip.
pub const INLINE_BYTES: usize = 32 * 1024;
/// Where a command finds [`Spawn::long_script`]. It is the highest that every shell can name.
pub const SCRIPT_DESCRIPTOR: i32 = 9;

#[derive(Debug, Serialize, Deserialize)]
pub struct ToGuest {
    pub id: u64,
    pub request: Request,
}

/// A request that carries a stream is cancelled by closing the stream; its reply still comes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Replies [`Opened`].
    Read(ReadFile),
    /// Writes [`Opened`], as a line, and then a file's content to a stream.
    Pump(ReadFile),
    /// Replies with a hidden file that [`Request::Write`] can commit. If the target's filesystem
    /// can have none, any file of the server's will do.
    Stage(WriteFile),
    /// Carries a staged file that has a name, to take that away.
    Unstage,
    /// Commits the payload, or a staged file. Replies `FileInfo`.
    Write(WriteFile),
    Stat(StatFile),
    Remove(RemoveFile),
    MakeFolder(MakeFolder),
    Rename(RenameFile),
    ChangeMode(ChangeMode),
    MakeSymlink(MakeSymlink),
    ChangeOwner(sandbank_api::ChangeOwner),
    RealPath(sandbank_api::RealPath),
    /// Has a stream, on which nothing is sent. Replies with the hash.
    Fingerprint(sandbank_api::FingerprintFolder),
    /// Replies with the id, as does the next.
    AddUser(sandbank_api::AddUser),
    AddGroup(sandbank_api::AddGroup),
    /// Writes one `FileInfo` a line to a stream.
    List(ListFolder),
    /// Writes a tar to a stream with a [`ring`](crate::ring). Replies `TransferReport`.
    Export(ExportTar),
    /// Reads an archive from a stream with a ring. Only an empty piece ends it well. Replies
    /// `TransferReport`.
    Import(Import),
    /// Clears up after an import that an earlier guest did not end. Replies with what became of
    /// it, in words, unless it left nothing.
    UndoImport {
        import: Import,
        machine_restarted: bool,
    },
    /// Writes one [`Noticed`] a line to a stream. Each byte read from it asks for a
    /// [`Noticed::CaughtUp`].
    Watch(WatchFiles),
    /// Carries the descriptors that [`Spawn::placement`] describes. Replies [`Spawned`].
    Spawn(Spawn),
    /// Replies with the [`Account`](crate::Account) that has this name or number.
    Account(String),
    /// Replies with the name of another account that has the id of `user`, if there is one.
    SecondName,
    /// Signals the first process of a command, unless it has ended.
    Signal {
        pid: u32,
        signal: i32,
    },
    /// Moves all processes, and those to come, to these cores.
    Pin(Vec<usize>),
    /// Replies with the folder, made first if it is missing.
    MountPoint(MountPoint),
    /// Carries a mount, and has the kernel write out what was stored in mappings of these files in it.
    WriteBack(Vec<RawPath>),
}

/// The server also keeps this on disk while the import runs, so a later build may read it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Import {
    pub request: ImportTar,
    pub staging_name: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MountPoint {
    pub path: RawPath,
    /// Nothing has been mounted there before, so it must be empty, and not be reached by a link.
    pub is_new: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToServer {
    Reply {
        id: u64,
        result: Result<serde_json::Value>,
    },
    /// The command that the request `id` started has ended. This may overtake the reply.
    Exited {
        id: u64,
        status: ExitStatus,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    pub delivery: Delivery,
    pub size: u64,
    pub mode: u32,
    pub modified_ns: i64,
    pub version: String,
}

impl Opened {
    /// How many of the file's bytes `request` asks for.
    pub fn length_of(&self, request: &ReadFile) -> u64 {
        self.size.saturating_sub(request.offset).min(request.length.unwrap_or(u64::MAX))
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// The payload is the range asked for.
    Inline,
    /// The reply carries the open file.
    Descriptor,
    /// The kernel generates the content, in the reader's namespaces: use [`Request::Pump`].
    Generated,
    /// It is on FUSE, where the server must hold no file: use [`Request::Pump`].
    Pumped,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Noticed {
    /// Always first.
    Armed,
    Event {
        kind: EventKind,
        path: RawPath,
        old_path: Option<RawPath>,
        is_directory: bool,
        moved_out: bool,
    },
    /// All that happened before the server asked has been reported.
    CaughtUp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Spawn {
    pub program: Program,
    /// Text that the program reads from [`SCRIPT_DESCRIPTOR`].
    pub long_script: Option<RawPath>,
    pub user: String,
    pub cwd: RawPath,
    pub env: BTreeMap<String, String>,
    /// The image's `PATH`, on which the default one is built.
    pub image_path: Option<String>,
    /// Setuid bits and file capabilities do nothing, for it and all that it starts.
    pub no_new_privileges: bool,
    pub stdin: bool,
    pub pty: Option<TerminalSize>,
    pub placement: Placement,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Program {
    Argv(Vec<RawPath>),
    Script(RawPath),
}

/// How a new command gets into its cgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// Each descriptor is a version 1 `tasks` file, to which it writes `0`.
    TaskFiles,
    /// The descriptor is a version 2 folder, into which it is cloned.
    Folder,
    /// There is no cgroup. The descriptor is a socket, on which the guest sends the command's
    /// cgroup namespace. A tag becomes the command's limit on file locks.
    Namespace { tag: Option<u64> },
}

/// Comes with the terminal; or else with standard output, standard error and, if asked, input.
#[derive(Debug, Serialize, Deserialize)]
pub struct Spawned {
    pub pid: u32,
}

pub fn modified_ns(stat: &Stat) -> i64 {
    nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64)
}

pub fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(fraction)
}

/// A file's version. It rests on the change time, which no user can set, and leaves out the
/// device, which differs after a restart.
pub fn version_of(stat: &Stat) -> String {
    let mut hasher = blake3::Hasher::new();
    let changed = [stat.st_ctime, stat.st_ctime_nsec as i64];
    for field in [stat.st_ino as i64, stat.st_size, modified_ns(stat), changed[0], changed[1]] {
        hasher.update(&field.to_le_bytes());
    }
    sandbank_api::hex(&hasher.finalize().as_bytes()[..12])
}
