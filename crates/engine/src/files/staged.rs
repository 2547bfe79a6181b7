//! A write's bytes in a hidden file, between their arrival and their commit.
//!
//! The server only ever writes this new file, never the target, so its privileges cannot keep a
//! setuid bit alive. The guest commits it, as the user.

use std::fs::File;
use std::io;
use std::io::Seek;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use futures_util::StreamExt;
use rustix::fs::{Mode, OFlags};
use sandbank_api::{Context, Error, FileInfo, Result, WriteFile};
use sandbank_guest::protocol::Request;

use super::Files;
use super::checksum::Checksum;
use super::write::{Part, check_not_past_size, check_size};
use crate::machine::{Link, Machine};
use crate::{Cancel, Source, blocking, unless_cancelled};

pub struct Staged {
    pub request: WriteFile,
    /// How many bytes the file holds.
    pub length: u64,
    file: Closing,
    machine: Arc<Machine>,
}

/// Freeing a large file takes a while, so its last close happens off the runtime.
struct Closing {
    file: Option<Arc<File>>,
    /// The guest, if it gave the file a name that it must take away again.
    named_by: Option<Arc<Link>>,
}

impl Closing {
    fn file(&self) -> Result<Arc<File>> {
        self.file.clone().ok_or_else(Error::cancelled)
    }

    fn close(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let (file, named_by) = (self.file.take()?, self.named_by.take());
        Some(async move {
            // If the guest has ended, the next one clears up.
            if let Some(link) = named_by
                && let Ok(pending) = link.send(Request::Unstage, &[], &[file.as_fd()], None).await
            {
                let _ = pending.reply::<()>().await;
            }
            let _ = tokio::task::spawn_blocking(move || drop(file)).await;
        })
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        if let (Some(closing), Ok(runtime)) = (self.close(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(closing);
        }
    }
}

impl Staged {
    pub async fn begin(machine: Arc<Machine>, request: WriteFile) -> Result<Self> {
        machine.share.admit(0, 1).await?;
        let pending = machine.link.send(Request::Stage(request.clone()), &[], &[], None).await?;
        let file = match pending.reply::<()>().await?.descriptors.pop() {
            Some(file) => machine.accept_file(Some(file))?,
            // The guest will copy from it, so a link in the sandbox can never lead here.
            None => {
                let (folder, flags) =
                    (machine.spool.clone(), OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC);
                blocking(move || rustix::fs::open(folder, flags, Mode::empty()).typed())
                    .await?
                    .into()
            }
        };
        let named_by = (file.metadata()?.nlink() > 0).then(|| Arc::clone(&machine.link));
        let file = Closing { file: Some(Arc::new(file)), named_by };
        Ok(Self { request, length: 0, file, machine })
    }

    /// Adds all of `source`. After a failure, `length` still says exactly what the file holds.
    pub async fn receive(&mut self, source: &mut impl Source, cancel: &Cancel) -> Result<()> {
        let mut writing = None;
        loop {
            // The next chunk arrives while the last one is written.
            let arriving = unless_cancelled(cancel, async {
                tokio::select! {
                    chunk = source.next() => chunk.transpose(),
                    () = self.machine.ending.cancelled() => Err(self.machine.link.interruption()),
                }
            });
            let written = async {
                match writing.take() {
                    Some(write) => write.await,
                    None => Ok(0),
                }
            };
            let (chunk, written) = tokio::try_join!(async { Ok(arriving.await) }, written)
                .map_err(|error: Error| {
                    error.during(format_args!("cannot write {}", self.request.path.absolute()))
                })?;
            self.length += written;
            let Some(chunk) = chunk? else { return Ok(()) };
            check_not_past_size(&self.request, self.length + chunk.len() as u64)?;
            self.machine.share.admit(self.length + chunk.len() as u64, 1).await?;
            let (file, offset) = (self.file.file()?, self.length);
            writing = Some(blocking(move || {
                if let Err(error) = file.write_all_at(&chunk, offset) {
                    file.set_len(offset)?;
                    return Err(error.into());
                }
                Ok(chunk.len() as u64)
            }));
        }
    }

    /// The file is closed on return, so that a new program can be run at once.
    pub async fn commit(self, files: &Files, part: Part, cancel: &Cancel) -> Result<FileInfo> {
        let outcome = self.check_and_commit(files, part, cancel).await;
        outcome.iter().for_each(|_| self.machine.share.spend(self.length, 1));
        self.discard().await;
        outcome
    }

    async fn check_and_commit(
        &self,
        files: &Files,
        part: Part,
        cancel: &Cancel,
    ) -> Result<FileInfo> {
        check_size(&self.request, self.length)?;
        let file = self.file.file()?;
        if let Some(checksum) = &self.request.checksum {
            let (checksum, file, cancel) =
                (Checksum::parse(checksum)?, Arc::clone(&file), cancel.clone());
            blocking(move || {
                (&*file).rewind().typed()?;
                checksum.verify(UnlessCancelled(&file, &cancel))
            })
            .await?;
        }
        files
            .commit(&self.machine, part, self.request.clone(), (&[], &[file.as_fd()]), cancel)
            .await
    }

    /// Returns once the file's space is free.
    pub async fn discard(mut self) {
        if let Some(closing) = self.file.close() {
            closing.await;
        }
    }
}

struct UnlessCancelled<'a>(&'a File, &'a Cancel);

impl io::Read for UnlessCancelled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() { Err(Error::cancelled().into()) } else { self.0.read(buffer) }
    }
}
