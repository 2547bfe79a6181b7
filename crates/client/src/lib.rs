//! The Rust client of Sandbank: its public surface. Every call blocks the calling thread.
//!
//! A call that is stopped (cancel, interrupt, timeout, an error from the caller's stream) waits for
//! the server and returns the error that stopped it, or `Ok` if it had passed its commit point.
//! An `api::Error` wrapped in an `io::Error` by a caller's stream comes back unchanged.
#![allow(unused_variables)]

use std::io::{Read, SeekFrom, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use sandbank_api as api;
use sandbank_api::*;

#[derive(Clone, Debug, Default)]
pub struct CancelToken(());
impl CancelToken {
    pub fn new() -> Self { todo!() }
    pub fn cancel(&self) { todo!() }
    pub fn is_cancelled(&self) -> bool { todo!() }
}

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Runs on the calling thread; an error stops the call.
pub type Interrupt = Arc<dyn Fn() -> Result<()> + Send + Sync>;
/// Bytes done, and the total if known. Runs on the calling thread; an error stops the call.
pub type Progress = Arc<dyn Fn(u64, Option<u64>) -> Result<()> + Send + Sync>;

#[derive(Clone)]
#[non_exhaustive]
pub struct Control {
    pub cancel: Option<CancelToken>,
    pub interrupt: Option<Interrupt>,
    /// Time without progress. The default is `Some(DEFAULT_TIMEOUT)`; `None` waits forever.
    pub timeout: Option<Duration>,
    pub chunk_size: Option<usize>,
    pub progress: Option<Progress>,
}
impl Default for Control { fn default() -> Self { todo!() } }

/// What is absent comes from the environment.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ClientOptions {
    pub url: Option<String>,
    pub api_key: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub data_dir: Option<PathBuf>,
    pub program: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Client(());
impl Client {
    /// Connects to nothing yet.
    pub fn new(options: ClientOptions) -> Result<Self> { todo!() }
    pub fn from_env() -> Result<Self> { todo!() }
    pub fn url(&self) -> &str { todo!() }
    pub fn health(&self, control: &Control) -> Result<Health> { todo!() }
    pub fn create(&self, request: &CreateSandbox, control: &Control) -> Result<Sandbox> { todo!() }
    pub fn connect(&self, id: &str, control: &Control) -> Result<Sandbox> { todo!() }
    /// A handle, without asking the server.
    pub fn sandbox(&self, id: &str) -> Sandbox { todo!() }
    pub fn list(&self, control: &Control) -> Result<Vec<SandboxInfo>> { todo!() }
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UploadOptions {
    pub access: Access,
    pub exclude: Vec<String>,
    /// This and the rest are for a single file, and are refused for a folder.
    pub overwrite: Overwrite,
    pub append: bool,
    pub if_version: Option<String>,
    pub mode: Option<u32>,
    pub checksum: Option<String>,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DownloadOptions {
    pub access: Access,
    pub exclude: Vec<String>,
    pub if_version: Option<String>,
}

pub enum Stdin<'a> {
    None,
    Bytes(&'a [u8]),
    /// Read on a second thread, which is joined before the call returns.
    Reader(&'a mut (dyn Read + Send)),
    /// Polled, so that it may stay open and silent past the command's end.
    Descriptor(BorrowedFd<'a>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Always first, and only once.
    Started(CommandInfo),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Dropped(u64),
    /// Always last.
    Exited(Exit),
}

#[derive(Clone, Debug)]
pub struct Sandbox(());
impl Sandbox {
    pub fn id(&self) -> &str { todo!() }
    pub fn client(&self) -> &Client { todo!() }
    pub fn info(&self, control: &Control) -> Result<SandboxInfo> { todo!() }
    pub fn set_timeout(&self, timeout: Option<Duration>, control: &Control) -> Result<SandboxInfo> { todo!() }
    pub fn delete(&self, control: &Control) -> Result<()> { todo!() }

    pub fn read(&self, request: &ReadFile, control: &Control) -> Result<Vec<u8>> { todo!() }
    pub fn read_into(&self, request: &ReadFile, into: &mut dyn Write, control: &Control) -> Result<u64> { todo!() }
    pub fn write(&self, request: &WriteFile, data: &[u8], control: &Control) -> Result<FileInfo> { todo!() }
    pub fn write_from(&self, request: &WriteFile, source: &mut dyn Read, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn write_batch(&self, batch: &WriteBatch, control: &Control) -> Result<Vec<FileInfo>> { todo!() }
    pub fn stat(&self, request: &StatFile, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn exists(&self, request: &StatFile, control: &Control) -> Result<bool> { todo!() }
    pub fn list(&self, request: &ListFolder, control: &Control) -> Result<Vec<FileInfo>> { todo!() }
    pub fn remove(&self, request: &RemoveFile, control: &Control) -> Result<()> { todo!() }
    pub fn make_dir(&self, request: &MakeFolder, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn rename(&self, request: &RenameFile, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn chmod(&self, request: &ChangeMode, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn symlink(&self, request: &MakeSymlink, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn export_tar(&self, request: &ExportTar, into: &mut dyn Write, control: &Control) -> Result<TransferReport> { todo!() }
    pub fn import_tar(&self, request: &ImportTar, source: &mut dyn Read, control: &Control) -> Result<TransferReport> { todo!() }
    pub fn upload(&self, local: &Path, remote: &RawPath, options: &UploadOptions, control: &Control) -> Result<TransferReport> { todo!() }
    pub fn download(&self, remote: &RawPath, local: &Path, options: &DownloadOptions, control: &Control) -> Result<TransferReport> { todo!() }
    pub fn open_reader(&self, request: &ReadFile, control: &Control) -> Result<FileReader> { todo!() }
    pub fn open_writer(&self, request: &WriteFile, control: &Control) -> Result<FileWriter> { todo!() }
    pub fn watch(&self, request: &WatchFiles, control: &Control) -> Result<Watch> { todo!() }

    /// `sink` gets every `Output`, from `Started` to `Exited`. Stopping the call kills the command.
    pub fn run(&self, request: &StartCommand, stdin: Stdin<'_>, sink: &mut dyn FnMut(Output) -> Result<()>, control: &Control) -> Result<Exit> { todo!() }
    pub fn start(&self, request: &StartCommand, control: &Control) -> Result<CommandInfo> { todo!() }
    /// A handle, without asking the server.
    pub fn command(&self, id: &str) -> Command { todo!() }
    pub fn commands(&self, control: &Control) -> Result<Vec<CommandInfo>> { todo!() }
}

#[derive(Clone, Debug)]
pub struct Command(());
impl Command {
    pub fn id(&self) -> &str { todo!() }
    pub fn info(&self, control: &Control) -> Result<CommandInfo> { todo!() }
    /// `Timeout` after `limit`; the command goes on.
    pub fn wait(&self, limit: Option<Duration>, control: &Control) -> Result<Exit> { todo!() }
    pub fn output(&self, offset: u64, control: &Control) -> Result<OutputStream> { todo!() }
    /// Like `run`, but stopping the call leaves the command running.
    pub fn attach(&self, offset: u64, stdin: Stdin<'_>, sink: &mut dyn FnMut(Output) -> Result<()>, control: &Control) -> Result<Exit> { todo!() }
    pub fn send_stdin(&self, data: &[u8], control: &Control) -> Result<()> { todo!() }
    pub fn close_stdin(&self, control: &Control) -> Result<()> { todo!() }
    pub fn resize(&self, size: TerminalSize, control: &Control) -> Result<()> { todo!() }
    pub fn signal(&self, signal: i32, control: &Control) -> Result<CommandInfo> { todo!() }
    pub fn kill(&self, control: &Control) -> Result<CommandInfo> { todo!() }
}

/// Send + Sync. A stopped `next_with` loses nothing.
pub struct OutputStream(());
impl OutputStream {
    /// `None` after `Exited`.
    pub fn next_with(&mut self, control: &Control) -> Result<Option<Output>> { todo!() }
    pub fn offset(&self) -> u64 { todo!() }
}

/// Send + Sync; also `Read + Seek`, under the control given at open. A stopped read loses nothing.
pub struct FileReader(());
impl FileReader {
    /// May be short; 0 only at the end.
    pub fn read_with(&mut self, buffer: &mut [u8], control: &Control) -> Result<usize> { todo!() }
    /// Does no I/O.
    pub fn seek_to(&mut self, target: SeekFrom) -> Result<u64> { todo!() }
    pub fn position(&self) -> u64 { todo!() }
    /// `None` for a generated file (`/proc`).
    pub fn size(&self) -> Option<u64> { todo!() }
    pub fn version(&self) -> &str { todo!() }
}

/// Send + Sync; also `Write`, under the control given at open. Any failure aborts the write.
/// Dropping it aborts too, which blocks for one request.
pub struct FileWriter(());
impl FileWriter {
    /// Takes all of `data`.
    pub fn write_with(&mut self, data: &[u8], control: &Control) -> Result<()> { todo!() }
    pub fn flush_with(&mut self, control: &Control) -> Result<()> { todo!() }
    pub fn position(&self) -> u64 { todo!() }
    pub fn commit(self, control: &Control) -> Result<FileInfo> { todo!() }
    pub fn abort(self) -> Result<()> { todo!() }
}

/// Send + Sync; also an `Iterator` of `Result<FileEvent>`. A stopped `next_with` loses nothing.
pub struct Watch(());
impl Watch {
    /// `None` once closed, or the folder is gone. `Timeout` if no event comes within `limit`.
    pub fn next_with(&mut self, limit: Option<Duration>, control: &Control) -> Result<Option<FileEvent>> { todo!() }
    pub fn cursor(&self) -> &str { todo!() }
    /// Cancelling this token closes the watch, from any thread.
    pub fn closer(&self) -> CancelToken { todo!() }
}
