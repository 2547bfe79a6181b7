//! `RUN`, and the sandbox in which it runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use sandbank_api::{
    BuildEvent, CreateSandbox, DEFAULT_USER, Error, ErrorCode, Exit, NetworkRules, Result,
    StartCommand, TakeSnapshot, TemplateSettings, WriteFile,
};
use sandbank_store::{Root, Snapshot};

use super::mounts::{Layout, Mount, MountKind, place_in_memory};
use super::store::marked;
use super::{Builder, Stage};
use crate::Cancel;
use crate::commands::{OutputItem, OutputReader};
use crate::history::Occasion;
use crate::machine::{has_overlays, has_single_id};
use crate::sandbox::Sandbox;
use crate::services::{BaseImage, HOST_IMAGE};

const SCRIPT: &str = "/dev/shm/.script";
/// Of a failed command's output, this much is in the error.
const TAIL_BYTES: usize = 2048;

#[derive(Clone, Default)]
pub struct RunStep {
    pub argv: Vec<String>,
    /// Written to a file, whose path is added to `argv`.
    pub script: Option<String>,
    /// The default is the stage's, or else root.
    pub user: Option<String>,
    /// Added to the stage's.
    pub env: BTreeMap<String, String>,
    /// As `env`, but in no snapshot and no key.
    pub passing_env: BTreeMap<String, String>,
    /// The ids of the secrets in `passing_env`, by variable.
    pub secret_ids: BTreeMap<String, String>,
    /// The stage's variables that the snapshot of a failure is not to have.
    pub withheld: Vec<String>,
    pub is_offline: bool,
    pub mounts: Vec<Mount>,
    /// The command may want the name or the id of `user` for an account of its own.
    pub hides_user: bool,
}

/// A sandbox, which serves the next step too if that starts from the files that it has.
pub struct Workshop {
    sandbox: Arc<Sandbox>,
    /// `None` once it must not serve again.
    shows: Option<Shown>,
}

/// An image, the files over it, and rules.
type Shown = (String, Option<Root>, Option<NetworkRules>);

fn shown(stage: &Stage, network: &Option<NetworkRules>) -> Shown {
    let root = stage.snapshot.as_ref().map(|snapshot| snapshot.root.clone());
    (stage.base.layer().into(), root, network.clone())
}

impl Builder {
    /// If the command fails, the error has a snapshot of the files as it left them.
    pub async fn run(&mut self, stage: &mut Stage, mut step: RunStep) -> Result<()> {
        self.make_folder(stage, stage.cwd(), None).await?;
        let user = step.user.take().or(stage.settings.user.clone()).unwrap_or("root".into());
        let is_root = matches!(user.split(':').next(), Some("root" | "0"));
        let mut settings = stage.settings.clone();
        settings.user = Some(if is_root && has_single_id() { DEFAULT_USER.into() } else { user });
        (settings.cwd, settings.sudo) = (Some(stage.cwd()), None);
        settings.env.append(&mut step.env);
        settings.services.clear();
        let mut network = self.network(stage);
        if step.is_offline {
            network.get_or_insert_default().enabled = false;
        }
        let (mounts, hides_user) = (step.mounts.clone(), step.hides_user && has_overlays());
        let mut layout = self.work(move |job| Layout::new(&job, mounts, hides_user)).await?;
        let key = stage.key_for((
            ("run", &step.argv, &step.script, &layout.inputs, &step.secret_ids, hides_user),
            (&settings.user, &settings.cwd, &settings.env, &network, has_overlays()),
        ));
        if self.reuse(stage, &key).await? {
            stage.last_run = stage.snapshot.clone();
            return Ok(());
        }

        let mut during = stage.clone();
        if !layout.is_empty() {
            (layout, during) = self
                .work(move |job| {
                    during.snapshot = Some(layout.lay_out(&job, &during)?);
                    Ok((layout, during))
                })
                .await?;
        }
        let sandbox = self.enter_workshop(&during, &network).await?;
        self.has_run = true;
        let is_tainted = self.write_to_memory(&sandbox, &step).await?;
        let withheld = std::mem::take(&mut step.withheld);
        let failure = self.execute(&sandbox, step, &settings).await?;
        settings.env.retain(|name, _| !withheld.contains(name));
        settings.withheld.extend(withheld);

        let mut request = TakeSnapshot::default();
        request.metadata = marked(if layout.is_empty() && failure.is_none() { &key } else { "" });
        request.exclude = layout.exclusions();
        let is_tainted = is_tainted || !request.exclude.is_empty();
        let taken = sandbox.history.take_snapshot(request, Occasion::Passing, &self.cancel).await?;
        during.snapshot = Some(taken.clone());
        if let Some(workshop) = self.workshop.as_mut().filter(|_| !is_tainted) {
            workshop.shows = Some(shown(&during, &network));
        }
        let (before, mark) = (stage.clone(), key.clone());
        let snapshot = self.work(move |job| {
            layout.keep_caches(&job, &during)?;
            match failure {
                Some(mut error) => {
                    (during.settings, during.network) = (settings, network);
                    error.snapshot = Some(layout.keep_failure(&job, [&before, &during])?.info.id);
                    Err(error)
                }
                // If the command changed nothing, the sandbox gave its last snapshot again.
                None if taken.info.metadata == marked(&mark) => Ok(taken),
                None => layout.clear_away(&job, [&before, &during], &mark),
            }
        });
        stage.advance(key, snapshot.await?);
        stage.last_run = stage.snapshot.clone();
        Ok(())
    }

    /// Gives whether it wrote anything.
    async fn write_to_memory(&self, sandbox: &Sandbox, step: &RunStep) -> Result<bool> {
        let mut files =
            Vec::from_iter(step.script.as_deref().map(|it| (SCRIPT.into(), it, 0o755, "0:0")));
        for (number, Mount { kind, mode, owner, .. }) in step.mounts.iter().enumerate() {
            if let MountKind::Secret { id } = kind
                && let Some(secret) = self.options.secrets.get(id)
            {
                files.push((place_in_memory(number), secret.expose(), *mode, owner));
            }
        }
        for (path, content, mode, owner) in &files {
            let mut request = WriteFile::new(&**path);
            (request.mode, request.user) =
                (Some(*mode), (!has_single_id()).then(|| owner.to_string()));
            let content = stream::iter([Ok(Bytes::copy_from_slice(content.as_bytes()))]);
            sandbox.files.write(request, content, &self.cancel).await?;
        }
        Ok(!files.is_empty())
    }

    /// Gives the command's failure, once none of its processes is left.
    async fn execute(
        &self,
        sandbox: &Sandbox,
        step: RunStep,
        settings: &TemplateSettings,
    ) -> Result<Option<Error>> {
        let mut request = StartCommand::default();
        let script = step.script.map(|_| SCRIPT.to_owned());
        request.argv = step.argv.into_iter().chain(script).map(Into::into).collect();
        request.env = settings.env.clone().into_iter().chain(step.passing_env).collect();
        (request.user, request.cwd) = (settings.user.clone(), settings.cwd.clone());
        // As in Docker, a number needs no account, and then has root's group.
        if let Some(user) = request.user.as_mut().filter(|user| user.parse::<u32>().is_ok())
            && sandbox.files.account(user).await.is_err()
        {
            *user += ":0";
        }
        let (command, output) = sandbox.commands.start_unlisted(request, &self.cancel).await?;
        let ended = crate::unless_cancelled(&self.cancel, self.pass_on(output)).await;
        command.signal(None).await?;
        let (exit, tail) = ended?;
        let how = match exit {
            Exit { code: 0, .. } => return Ok(None),
            Exit { out_of_memory: true, .. } => "the command ran out of memory".into(),
            Exit { code, .. } => format!("the command exited with {code}"),
        };
        let is_barred = !has_overlays() && tail.contains("Read-only file system");
        let why =
            if is_barred { "; a server without root cannot change system folders" } else { "" };
        Ok(Some(Error::new(ErrorCode::BuildFailed, format!("{how}{why}\n{tail}").trim_end())))
    }

    /// Also gives the end of the output.
    async fn pass_on(&self, mut output: OutputReader) -> Result<(Exit, String)> {
        let (mut unsent, mut tail) = ([Vec::new(), Vec::new()], String::new());
        loop {
            let (text, exit) = match output.next().await {
                OutputItem::Bytes(which, bytes) => {
                    unsent[which as usize].extend(bytes);
                    (take_whole_characters(&mut unsent[which as usize]), None)
                }
                OutputItem::Dropped(_) => continue,
                OutputItem::Ended(exit) => {
                    let rest = String::from_utf8_lossy(&unsent.concat()).into_owned();
                    let is_mid_line =
                        !rest.is_empty() || !(tail.is_empty() || tail.ends_with('\n'));
                    (if is_mid_line { rest + "\n" } else { rest }, Some(exit?))
                }
            };
            tail += &text;
            tail.drain(..tail.ceil_char_boundary(tail.len().saturating_sub(TAIL_BYTES)));
            if !text.is_empty() {
                self.tell(BuildEvent::Output { text }).await?;
            }
            if let Some(exit) = exit {
                return Ok((exit, tail));
            }
        }
    }

    /// A sandbox with the stage's files, which the caller may change.
    async fn enter_workshop(
        &mut self,
        stage: &Stage,
        network: &Option<NetworkRules>,
    ) -> Result<Arc<Sandbox>> {
        if let Some(workshop) = &mut self.workshop
            && workshop.shows.take() == Some(shown(stage, network))
        {
            return Ok(Arc::clone(&workshop.sandbox));
        }
        self.leave_workshop().await;
        // With a layer of its own, what the last `RUN` made is not written out again each time
        // that a `COPY` after it changes.
        let (last_run, image) = (stage.last_run.clone().filter(|_| has_overlays()), stage.clone());
        let footing = self.work(move |job| {
            let (layers, image) =
                (&job.services.history.layers, (image.base.layer(), &image.image.bare));
            let build = |snapshot: Snapshot| {
                job.services
                    .room
                    .bounded(job.stop, |stop| layers.stack_for(&snapshot, image, None, stop))
            };
            last_run.map(build).transpose()
        });
        let _footing = footing.await?;
        let mut request = CreateSandbox::default();
        match (&stage.snapshot, &stage.base) {
            (Some(snapshot), _) => request.snapshot = Some(snapshot.info.id.clone()),
            (None, BaseImage::Host(_)) => request.image = Some(HOST_IMAGE.into()),
            (None, BaseImage::Oci(image)) => request.image = Some(image.layer.clone()),
        }
        (request.network, request.replace_network) = (network.clone(), true);
        (request.limits, request.durable, request.track) =
            (self.options.limits, Some(false), Some(false));
        request.metadata = [("sandbank.purpose".into(), "build".into())].into();
        let sandbox = self.engine.create_for_build(request, &self.cancel).await?;
        self.workshop = Some(Workshop { sandbox: Arc::clone(&sandbox), shows: None });
        Ok(sandbox)
    }

    pub(super) async fn leave_workshop(&mut self) {
        if let Some(Workshop { sandbox, .. }) = self.workshop.take()
            && let Err(error) = self.engine.delete(&sandbox.id, &Cancel::new()).await
            && error.code != ErrorCode::SandboxGone
        {
            tracing::warn!(sandbox = sandbox.id, %error, "cannot delete a build's sandbox");
        }
    }

    /// Without root, no sandbox starts from a snapshot that changes a system folder. Trying now
    /// blames the right step, and keeps it out of the cache.
    pub(super) async fn require_writable(&mut self, stage: &Stage, new: &Snapshot) -> Result<()> {
        if has_overlays() {
            return Ok(());
        }
        let (next, network) =
            (Stage { snapshot: Some(new.clone()), ..stage.clone() }, self.network(stage));
        let Err(mut error) = self.enter_workshop(&next, &network).await else {
            self.workshop.iter_mut().for_each(|it| it.shows = Some(shown(&next, &network)));
            return Ok(());
        };
        let id = new.info.id.clone();
        self.engine.with_snapshots(move |access| access.history.store.remove_snapshot(&id)).await?;
        if let Some((_, rest)) = error.message.split_once("it changes ") {
            let paths = rest.split_once("; ").map_or(rest, |(paths, _)| paths);
            error.message = format!("it changes {paths}; build on a server that runs as root");
        }
        Err(error)
    }
}

/// Leaves in `bytes` the start of a character whose rest is still to come.
fn take_whole_characters(bytes: &mut Vec<u8>) -> String {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    let rest = bytes.split_off(bytes.len() - if is_unfinished { last.len() } else { 0 });
    String::from_utf8_lossy(&std::mem::replace(bytes, rest)).into_owned()
}
