//! What a new sandbox starts with. A program inside it does the fetching, under its network rules.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{iter, try_unfold};
use futures_util::{StreamExt, TryStreamExt};
use percent_encoding::percent_decode_str;
use sandbank_api::{Context, Error, ImportTar, Result, Secret, StartCommand};
use sandbank_engine::{Cancel, Outflow, Output, OutputItem, Sandbox};
use serde::Deserialize;

use super::WORKING_FOLDER;
use super::failure::unsupported;

const COMPLAINT_BYTES: usize = 4096;

#[derive(Deserialize)]
#[serde(tag = "type", deny_unknown_fields, rename_all = "lowercase")]
pub enum Source {
    #[serde(rename_all = "camelCase")]
    Snapshot {
        snapshot_id: String,
    },
    Git(Repository),
    Tarball {
        url: Secret,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Repository {
    url: Secret,
    depth: Option<u32>,
    revision: Option<String>,
    username: Option<Secret>,
    password: Option<Secret>,
}

/// A script, the lines that it reads, and what its errors must not show.
struct Job {
    script: &'static str,
    lines: Vec<String>,
    secrets: Vec<String>,
}

impl Source {
    pub fn check(&self) -> Result<()> {
        self.job().map(drop)
    }

    pub async fn fetch(&self, sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
        let Some(job) = self.job()? else { return Ok(()) };
        let fetched = async {
            let printed = job.run(sandbox, cancel).await?;
            if let Self::Tarball { .. } = self {
                return sandbox
                    .files
                    .import_tar(ImportTar::new(WORKING_FOLDER), printed, cancel)
                    .await
                    .map(drop);
            }
            let ended = cancel.run_until_cancelled(printed.try_for_each(async |_| Ok(())));
            ended.await.unwrap_or_else(|| Err(Error::cancelled()))
        };
        fetched.await.during("cannot fetch the source")
    }

    fn job(&self) -> Result<Option<Job>> {
        let job = match self {
            Self::Snapshot { .. } => return Ok(None),
            Self::Git(repository) => repository.job()?,
            Self::Tarball { url } => {
                let (_, credentials) = split_url(url.expose())?;
                let query = url.expose().split_once('?').map_or("", |(_, query)| query);
                let secrets = vec![credentials.into(), query.into()];
                Job {
                    script: include_str!("download.sh"),
                    lines: vec![url.expose().into()],
                    secrets,
                }
            }
        };
        if job.lines.iter().any(|line| line.contains(char::is_control)) {
            return Err(Error::invalid("a field of source holds a control character"));
        }
        Ok(Some(job))
    }
}

impl Repository {
    /// As on Vercel, the clone is a folder named after the repository.
    fn job(&self) -> Result<Job> {
        let (url, credentials) = split_url(self.url.expose())?;
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let [user, password] = [(&self.username, user), (&self.password, password)].map(
            |(given, in_url)| match given {
                Some(given) => given.expose().to_owned(),
                None => percent_decode_str(in_url).decode_utf8_lossy().into_owned(),
            },
        );
        let last = url.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let folder = last.strip_suffix(".git").unwrap_or(last).to_owned();
        let revision = self.revision.clone().unwrap_or_default();
        if matches!(&*folder, "" | "." | "..") {
            return Err(Error::invalid("source.url must end in the repository's name"));
        } else if revision.starts_with(['-', '+']) || revision.contains([':', '*']) {
            return Err(Error::invalid("source.revision must be a branch, a tag or a commit"));
        }
        let depth = self.depth.map(|depth| depth.to_string()).unwrap_or_default();
        // With no password, the user's name is a token.
        let secrets = vec![if password.is_empty() { user.clone() } else { password.clone() }];
        let lines = vec![url, folder, revision, depth, user, password];
        Ok(Job { script: include_str!("clone.sh"), lines, secrets })
    }
}

/// The URL without its user and password, and those.
fn split_url(url: &str) -> Result<(String, &str)> {
    let parts = url.split_once("://").filter(|(scheme, _)| matches!(*scheme, "http" | "https"));
    let (scheme, rest) =
        parts.ok_or_else(|| unsupported("source.url must start with https:// or http://"))?;
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    Ok(match authority.rsplit_once('@') {
        Some((credentials, _)) => {
            (format!("{scheme}://{}", &rest[credentials.len() + 1..]), credentials)
        }
        None => (url.into(), ""),
    })
}

impl Job {
    /// What it prints. If it fails, that ends in an error with its complaint.
    async fn run(self, sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<Outflow<Bytes>> {
        let mut request = StartCommand::default();
        (request.script, request.cwd) = (Some(self.script.into()), Some(WORKING_FOLDER.into()));
        request.stdin = true;
        let (command, reader) = sandbox.commands.start(request, cancel).await?;
        let input = Bytes::from(self.lines.join("\n") + "\n");
        command.send_input(iter([Ok(input)]), true, cancel).await?;
        let start = (reader, Vec::new(), self.secrets);
        let printed = try_unfold(start, async |(mut reader, mut complaint, secrets)| {
            loop {
                match reader.next().await {
                    OutputItem::Bytes(Output::Stdout, bytes) => {
                        return Ok(Some((bytes.into(), (reader, complaint, secrets))));
                    }
                    OutputItem::Bytes(_, bytes) if complaint.len() < COMPLAINT_BYTES => {
                        complaint.extend(bytes);
                    }
                    OutputItem::Ended(ended) => {
                        return match ended?.code {
                            0 => Ok(None),
                            code => Err(failure(code, &complaint, &secrets)),
                        };
                    }
                    _ => {}
                }
            }
        });
        Ok(printed.boxed())
    }
}

fn failure(code: i32, complaint: &[u8], secrets: &[String]) -> Error {
    let mut complaint = String::from_utf8_lossy(complaint).into_owned();
    for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
        complaint = complaint.replace(secret, "***");
    }
    Error::invalid(format!("exit code {code}: {}", complaint.trim()))
}
