//! Builds a template, a step at a time.
//!
//! A step that changes files gives an automatic snapshot, marked with a hash of the step before it
//! and of its own inputs. That is the whole cache, so it is a tenant's own, counts in its quota, is
//! shared by a cluster, and goes with a prune. Only `RUN` needs a sandbox.

mod copy;
mod dockerfile;
mod download;
mod host;
mod mounts;
mod run;
mod scope;
mod store;
mod trial;

use std::collections::BTreeMap;
use std::sync::Arc;

use sandbank_api::{
    BuildEvent, Error, Limits, NetworkRules, RawPath, Result, Secret, SnapshotInfo,
    TemplateSettings,
};
use sandbank_dockerfile::Expander;
use sandbank_history::View;
use sandbank_history::build::{home_of, owner_ids};
use sandbank_history::copies::real_path;
use sandbank_store::Snapshot;
use tokio::sync::mpsc;

use crate::engine::Engine;
use crate::machine::has_single_id;
use crate::services::{BaseImage, HOST_IMAGE, OpenImage, check_name};
use crate::settings::check_settings;
use crate::{Cancel, unless_cancelled};
pub use copy::{CopyStep, Origin};
pub use run::RunStep;
use run::Workshop;
use store::Job;

const SCRATCH: &str = "scratch";

#[derive(Clone, Default)]
pub struct BuildOptions {
    /// Where its steps may connect. Rules that only deny add to those of a template that it starts from.
    pub network: Option<NetworkRules>,
    pub limits: Limits,
    pub no_cache: bool,
    pub secrets: BTreeMap<String, Secret>,
}

/// It must be closed, whatever has failed.
pub struct Builder {
    pub options: BuildOptions,
    engine: Engine,
    events: mpsc::Sender<BuildEvent>,
    cancel: Cancel,
    workshop: Option<Workshop>,
    has_run: bool,
}

/// An image as far as it is built.
#[derive(Clone)]
pub struct Stage {
    pub settings: TemplateSettings,
    image_name: String,
    /// That of `host` changes with the machine's software, much of which its fingerprint misses.
    image_id: String,
    base: BaseImage,
    image: OpenImage,
    /// Those of the template that it started from.
    network: Option<NetworkRules>,
    /// `None` while it is the bare image.
    snapshot: Option<Snapshot>,
    /// After the last `RUN`.
    last_run: Option<Snapshot>,
    /// That of the last step.
    key: String,
}

impl Stage {
    fn view(&self) -> View {
        self.image.bare.with_root(self.snapshot.as_ref().map(|snapshot| snapshot.root.clone()))
    }

    /// The files count too, since the step before may have run again and made others.
    fn key_for(&self, inputs: impl std::fmt::Debug) -> String {
        let root = self.snapshot.as_ref().map(|snapshot| &snapshot.root);
        store::key_of((&self.image_id, &self.key, root, has_single_id(), inputs))
    }

    fn advance(&mut self, key: String, snapshot: Snapshot) {
        (self.key, self.snapshot) = (key, Some(snapshot));
    }

    /// A relative path starts at its folder, and `..` is taken by its spelling.
    fn absolute(&self, path: &str) -> RawPath {
        let whole = RawPath::from(path).starting_at(Some(&self.cwd()));
        let mut names = Vec::new();
        for name in whole.names() {
            if name == b".." { _ = names.pop() } else { names.push(name) }
        }
        RawPath::from("/").join(names.join(&b'/'))
    }

    fn cwd(&self) -> RawPath {
        self.settings.cwd.clone().unwrap_or("/".into())
    }

    /// With a single id, all is `user`'s.
    fn owner(&self, owner: Option<&str>) -> Result<Option<(u32, u32)>> {
        let owner = if has_single_id() { Some(sandbank_api::DEFAULT_USER) } else { owner };
        owner.map(|owner| owner_ids(&self.view(), owner)).transpose()
    }
}

/// Puts in the variables as a Dockerfile's `ENV` would, and leaves quotes as they are.
pub fn expand_variables(text: &str, variables: &BTreeMap<String, String>) -> Result<String> {
    Expander { variables, escape: '\\' }.document(text)
}

impl Engine {
    /// The build waits whenever `events` is full.
    pub fn builder(
        &self,
        options: BuildOptions,
        events: mpsc::Sender<BuildEvent>,
        cancel: Cancel,
    ) -> Builder {
        Builder { options, engine: self.clone(), events, cancel, workshop: None, has_run: false }
    }
}

impl Builder {
    /// `name` is an image, pulled if it is missing, a snapshot, `host` or `scratch`.
    pub async fn start(&mut self, name: &str) -> Result<Stage> {
        let name = name.to_owned();
        self.work(move |Job { services, viewer, stop }| {
            let (base, snapshot) = match &*name {
                SCRATCH => (BaseImage::Oci(services.images.scratch(stop)?), None),
                name => services.starting_point(viewer, Some(name), None, stop)?,
            };
            let info = snapshot.as_ref().map(|it| it.info.clone()).unwrap_or_default();
            let (image_name, below) = match &base {
                BaseImage::Host(_) => (HOST_IMAGE.into(), TemplateSettings::default()),
                BaseImage::Oci(image) if snapshot.is_some() => (info.image, image.settings()),
                BaseImage::Oci(image) => (name, image.settings()),
            };
            let image = services.history.image(&services.jail, &base)?;
            let local = matches!(base, BaseImage::Host(_)).then(host::local_software);
            let image_id = base.layer().to_owned() + &local.unwrap_or_default();
            let (settings, network, key) = (info.settings.over(below), info.network, String::new());
            Ok(Stage {
                settings,
                image_name,
                image_id,
                base,
                image,
                network,
                snapshot,
                last_run: None,
                key,
            })
        })
        .await
    }

    /// Sets the stage's folder, and makes it for the stage's user if it is missing.
    pub async fn workdir(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        let path = stage.absolute(path);
        self.make_folder(stage, path.clone(), stage.settings.user.clone()).await?;
        stage.settings.cwd = Some(path);
        Ok(())
    }

    /// That of the stage's user.
    pub async fn home(&self, stage: &Stage) -> Result<String> {
        let (view, user) = (stage.view(), stage.settings.user.clone());
        self.work(move |_| home_of(&view, user.as_deref().unwrap_or("root"))).await
    }

    async fn make_folder(
        &mut self,
        stage: &mut Stage,
        path: RawPath,
        owner: Option<String>,
    ) -> Result<()> {
        let (view, wanted) = (stage.view(), path.clone());
        let found = self.work(move |_| view.lookup(&real_path(&view, &wanted)?)).await?;
        if found.is_some_and(|node| node.folder().is_some()) {
            return Ok(());
        }
        let key = stage.key_for(("folder", &path, &owner));
        if self.reuse(stage, &key).await? {
            return Ok(());
        }
        self.edit(stage, key, Vec::new(), move |stage, editor| {
            editor.make_folder(&path, stage.owner(owner.as_deref())?.unwrap_or_default()).map(drop)
        })
        .await
    }

    /// Keeps the stage, with its settings, as a snapshot that is not automatic.
    pub async fn commit(
        &mut self,
        stage: &Stage,
        name: Option<String>,
        metadata: BTreeMap<String, String>,
    ) -> Result<SnapshotInfo> {
        check_name(name.as_deref())?;
        check_settings(&stage.settings)?;
        let (stage, has_run) = (stage.clone(), self.has_run);
        self.work(move |job| job.commit(&stage, name, metadata, has_run)).await
    }

    /// Deletes its sandbox.
    pub async fn close(mut self) {
        self.leave_workshop().await;
    }

    /// The rules for a step of `stage`.
    fn network(&self, stage: &Stage) -> Option<NetworkRules> {
        match (self.options.network.clone(), stage.network.clone()) {
            (Some(asked), Some(inherited)) => Some(asked.over(inherited)),
            (asked, inherited) => asked.or(inherited),
        }
    }

    async fn tell(&self, event: BuildEvent) -> Result<()> {
        let send = async { self.events.send(event).await.map_err(|_| Error::cancelled()) };
        unless_cancelled(&self.cancel, send).await
    }

    async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cancel = self.cancel.clone();
        self.engine
            .with_snapshots(move |access| {
                if cancel.is_cancelled() {
                    return Err(Error::cancelled());
                }
                work(Job {
                    services: access,
                    viewer: &access.viewer,
                    stop: &|| cancel.is_cancelled(),
                })
            })
            .await
    }

    /// Takes the step from the cache, if it is there.
    async fn reuse(&mut self, stage: &mut Stage, key: &str) -> Result<bool> {
        let wanted = key.to_owned();
        let found = match self.options.no_cache {
            true => None,
            false => self.work(move |job| job.cached(&wanted)).await?,
        };
        let Some(snapshot) = found else { return Ok(false) };
        stage.advance(key.into(), snapshot);
        self.tell(BuildEvent::Cached).await.map(|()| true)
    }

    /// A step that needs no sandbox. It may refer to the files of `sources`.
    async fn edit(
        &mut self,
        stage: &mut Stage,
        key: String,
        sources: Vec<Snapshot>,
        edit: impl FnOnce(&Stage, &mut sandbank_history::build::Editor) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (before, mark) = (Arc::new(stage.clone()), key.clone());
        let write =
            move |job: Job| job.step(&before, &mark, &sources, |editor| edit(&before, editor));
        let snapshot = self.work(write).await?;
        self.require_writable(stage, &snapshot).await?;
        stage.advance(key, snapshot);
        Ok(())
    }
}
