//! The files of a `COPY` or an `ADD` that are in no snapshot: here-documents and URLs.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use sandbank_api::limits::MAX_DOWNLOAD_BYTES;
use sandbank_api::{Context, Error, ErrorCode, Result};
use sandbank_network::Gateway;

use super::store::Job;
use super::{Builder, Stage};
use crate::files::Checksum;
use crate::outlet::Inlet;
use crate::unless_cancelled;

pub struct Loose {
    pub name: String,
    pub mode: u32,
    pub digest: String,
    /// It has no name on the disk.
    file: File,
}

impl Loose {
    pub fn new(job: &Job, name: &str, mode: u32, content: &mut dyn Read) -> Result<Self> {
        let (folder, flags) = (&job.services.settings.data_dir, OFlags::TMPFILE | OFlags::RDWR);
        let mut file =
            File::from(rustix::fs::open(folder, flags | OFlags::CLOEXEC, Mode::RUSR).typed()?);
        let quota = job.services.quota(&job.viewer.owner()).snapshot_bytes;
        let (most, mut size) = (quota.unwrap_or(u64::MAX).min(MAX_DOWNLOAD_BYTES), 0);
        job.services.room.bounded(job.stop, |stop| {
            while let length @ 1.. = io::copy(&mut content.take(1 << 20), &mut file)? {
                size += length;
                if size > most {
                    let message = format!("it has more than the limit of {most} bytes");
                    return Err(Error::new(ErrorCode::LimitExceeded, message));
                } else if stop() {
                    return Err(Error::cancelled());
                }
            }
            Ok(())
        })?;
        file.rewind()?;
        let digest = blake3::Hasher::new().update_reader(&file)?.finalize().to_string();
        Ok(Self { name: name.into(), mode, digest, file })
    }

    /// At its start.
    pub fn open(&self) -> Result<&File> {
        Ok((&self.file).rewind().map(|()| &self.file)?)
    }
}

/// Without its query and its login, which may be tokens.
fn shown(url: &str) -> &str {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    url.split_once("://").map_or(url, |(_, rest)| rest).rsplit('@').next().unwrap_or_default()
}

impl Builder {
    pub(super) async fn download(
        &self,
        stage: &Stage,
        url: &str,
        checksum: Option<&str>,
    ) -> Result<Loose> {
        let checksum = checksum.map(Checksum::parse).transpose()?;
        let (rules, cancel) = (self.network(stage).unwrap_or_default(), self.cancel.clone());
        let name = shown(url).split_once('/').and_then(|(_, path)| path.rsplit('/').next());
        let name =
            name.filter(|it| !matches!(*it, "" | "." | "..")).unwrap_or("download").to_owned();
        let gateway = Gateway::new(Arc::clone(&self.engine.access()?.network), "a build", &rules)?;
        let fetch = async {
            let body = unless_cancelled(&self.cancel, gateway.download(url)).await?;
            self.work(move |job| {
                let loose = Loose::new(&job, &name, 0o600, &mut Inlet::new(body, cancel))?;
                checksum.map_or(Ok(()), |sum| sum.verify(loose.open()?)).map(|()| loose)
            })
            .await
        };
        fetch.await.during(format_args!("cannot fetch {}", shown(url)))
    }
}
