//! New sandboxes: from the image, from a snapshot, or as a fork of another.

use std::sync::Arc;

use futures_util::future::{BoxFuture, try_join_all};
use sandbank_api::{
    Context, CreateSandbox, Error, ErrorCode, ForkSandbox, Limits, Mount, Result, SandboxInfo,
    SandboxState, TemplateSettings, now_ms, random_hex,
};
use sandbank_history::Stop;
use sandbank_jail::MAX_GRANTS;
use sandbank_store::Snapshot;

use super::Engine;
use crate::Cancel;
use crate::machine::has_single_id;
use crate::mounts::cannot_mount;
use crate::record::{
    Clock, HeaderRules, Notes, Record, StoredMount, StoredNetwork, StoredSecrets, check_lifetime,
};
use crate::sandbox::{Asked, Parts, Phase, RootState, Sandbox};
use crate::services::{BaseImage, HOST_IMAGE, Services};
use crate::settings::{
    check_environment, check_limits, check_sandbox_name, check_timeout, settle_settings,
};
use crate::spares::Spare;
use crate::tenant::{Owner, Viewer};
use crate::volumes::Volumes;

/// Finishes a new sandbox before anyone else can find it. If it fails, so does the create.
pub type SetUp = Box<dyn FnOnce(Arc<Sandbox>, Cancel) -> BoxFuture<'static, Result<()>> + Send>;

/// What a front door adds to a create.
#[derive(Default)]
pub struct DoorOptions {
    /// The engine's own ids have a digit after `sb`, so a door's must have a letter there.
    pub id: Option<String>,
    pub notes: Notes,
    /// Without them, a fork has those of its original.
    pub header_rules: Option<HeaderRules>,
    pub set_up: Option<SetUp>,
    /// It has no timeout, and is deleted by the server's next start or a node that takes it over.
    pub is_temporary: bool,
}

/// What a fork takes from its original beyond what a request can say.
struct Original {
    /// Its id, and that of its family's first sandbox. `None` for the sandbox of a build.
    ids: Option<(String, String)>,
    /// A snapshot that is likely to be close to the one that the fork starts from.
    relative: Option<Snapshot>,
    /// In place of those of the snapshot and the image.
    settings: TemplateSettings,
}

fn new_id() -> String {
    loop {
        let digits = random_hex(8);
        if digits.starts_with(|first: char| first.is_ascii_digit()) {
            return format!("sb{digits}");
        }
    }
}

impl Engine {
    /// Those of a sandbox that asks for none.
    pub fn default_limits(&self) -> Limits {
        self.services.default_limits()
    }

    /// Fails as a create with these would, if they are out of range or over the quota.
    pub fn check_limits(&self, limits: Limits) -> Result<()> {
        check_limits(&limits)?;
        self.services.limits_for(&self.viewer.owner(), limits, self.default_limits()).map(drop)
    }

    pub async fn create(&self, request: CreateSandbox, cancel: &Cancel) -> Result<SandboxInfo> {
        self.create_with(request, DoorOptions::default(), cancel).await
    }

    pub async fn create_with(
        &self,
        request: CreateSandbox,
        options: DoorOptions,
        cancel: &Cancel,
    ) -> Result<SandboxInfo> {
        self.create_near(request, options, None, cancel).await
    }

    /// A sandbox with none of the user, folder and services of its image or snapshot.
    pub(crate) async fn create_for_build(
        &self,
        request: CreateSandbox,
        cancel: &Cancel,
    ) -> Result<Arc<Sandbox>> {
        let bare = Original { ids: None, relative: None, settings: TemplateSettings::default() };
        let options = DoorOptions { is_temporary: true, ..DoorOptions::default() };
        self.sandbox(&self.create_near(request, options, Some(bare), cancel).await?.id)
    }

    /// The fork runs, whatever the state of the original, and has none of its processes.
    pub async fn fork(
        &self,
        id: &str,
        request: ForkSandbox,
        cancel: &Cancel,
    ) -> Result<SandboxInfo> {
        self.fork_adjusted(id, request, |_, _| {}, cancel).await
    }

    /// `adjust` may change what the fork would inherit.
    pub async fn fork_adjusted(
        &self,
        id: &str,
        request: ForkSandbox,
        adjust: impl FnOnce(&mut CreateSandbox, &mut DoorOptions),
        cancel: &Cancel,
    ) -> Result<SandboxInfo> {
        check_timeout(request.timeout)?;
        request.name.as_deref().map(check_sandbox_name).transpose()?;
        let original = self.find(id).await?;
        let is_of_now = request.snapshot.is_none();
        let snapshot = original.fork_point(request.snapshot, cancel).await?;
        let parent = Arc::clone(&original.history);
        let forked_at = if is_of_now {
            parent.log.time()
        } else {
            parent.log_time_of(snapshot.clone()).await?
        };
        let mut record = original.record().clone();
        let relative = record.lower().map(Snapshot::from);
        let mut like = CreateSandbox::default();
        (like.name, like.snapshot, like.timeout) = (request.name, Some(snapshot), request.timeout);
        record.settings.env.retain(|name, _| name == "PATH" || record.env.contains_key(name));
        (like.env, like.grants, like.limits) = (record.env, record.grants, record.limits);
        like.mounts = record.mounts.into_iter().map(|stored| stored.mount).collect();
        like.tools = record.tools;
        like.volumes = record.volumes.inherited();
        like.secrets = record.secrets.variables;
        // If the original has none, those of the snapshot hold.
        like.network = record.network.rules.filter(|rules| rules.closes_anything());
        like.replace_network = like.network.is_some();
        like.metadata = record.metadata.into_iter().chain(request.metadata).collect();
        (like.nested, like.durable) = (record.nested, Some(record.durable));
        (like.lifetime, like.track) = (record.clock.lifetime, Some(record.track));
        let mut options = DoorOptions::default();
        adjust(&mut like, &mut options);
        let set_up = options.set_up.take();
        options.set_up = Some(Box::new(move |fork, cancel| {
            Box::pin(async move {
                fork.history.inherit_log(&parent, forked_at).await?;
                let Some(set_up) = set_up else { return Ok(()) };
                set_up(fork, cancel).await
            })
        }));
        options.header_rules.get_or_insert(record.secrets.header_rules);
        let ids = Some((record.id.clone(), record.family.unwrap_or(record.id)));
        let original = Original { ids, relative, settings: record.settings };
        self.create_near(like, options, Some(original), cancel).await
    }

    async fn create_near(
        &self,
        mut request: CreateSandbox,
        DoorOptions { id, notes, header_rules, set_up, is_temporary }: DoorOptions,
        original: Option<Original>,
        cancel: &Cancel,
    ) -> Result<SandboxInfo> {
        let timeout = check_timeout(request.timeout)?.or(self.settings().default_timeout);
        let timeout = timeout.filter(|_| !is_temporary);
        self.services.room.settled().await;
        let mut mounts = std::mem::take(&mut request.mounts);
        let mut copies = std::mem::take(&mut request.copies);
        let asked = Asked { user: request.user.is_some(), cwd: request.cwd.is_some() };
        let (defers_services, is_fork) = (request.defer_services, original.is_some());
        let (forked_from, family) = original.as_ref().and_then(|it| it.ids.clone()).unzip();
        let (relative, settings) = original.map(|it| (it.relative, it.settings)).unzip();
        let relative = relative.flatten();
        let (mut record, base_image) = self.new_record(request, settings, cancel).await?;
        let TemplateSettings { user, cwd, services, .. } = &record.settings;
        let paths = mounts.iter_mut().map(|it| &mut it.path);
        record.anchor(paths.chain(copies.iter_mut().map(|it| &mut it.path)));
        let has_set_up =
            set_up.is_some() || user.is_some() || cwd.is_some() || !services.is_empty();
        (record.notes, record.forked_from, record.family) = (notes, forked_from, family);
        record.is_half_made = has_set_up || is_temporary;
        record.secrets.header_rules = header_rules.unwrap_or_default();
        record.mounts = self.check_mounts(mounts, &record, cancel).await?;
        let relative = self.start_with(copies, &mut record, cancel).await?.or(relative);
        let mount_makes_folder = !is_fork && self.mount_makes_folder(&record).await?;
        record.clock.run_ms = timeout.map(|one| one.as_millis() as u64);
        let spare = self.pool.take(&self.services, &record);
        record.id = id.or(spare.as_ref().map(|spare| spare.id.clone())).unwrap_or(record.id);
        let root = RootState { base_image: Some(base_image), relative, ..RootState::default() };
        let admitted = async {
            let parts = Parts { record, phase: Phase::Creating, root, spare: spare.as_ref() };
            let sandbox = self.new_sandbox(parts)?;
            self.registry.admit(&self.services, &sandbox, cancel).await.map(|()| sandbox)
        };
        let sandbox = match admitted.await {
            Ok(sandbox) => sandbox,
            Err(refusal) => {
                if let Some(spare) = spare {
                    spare.discard(&self.services).await;
                }
                return Err(refusal);
            }
        };
        let made = async {
            sandbox.start_new(spare, cancel).await?;
            if !is_fork {
                sandbox.prepare_defaults(asked, cancel).await?;
            }
            if mount_makes_folder {
                sandbox.hand_over_ways_to_mounts(cancel).await?;
            }
            if let Some(set_up) = set_up {
                set_up(Arc::clone(&sandbox), cancel.clone()).await?;
            }
            if has_set_up {
                sandbox.start_first_services(defers_services, is_fork, cancel).await?;
            }
            if has_set_up && !is_temporary {
                sandbox.mark_whole().await?;
            }
            // Counted from here, since a start from a large snapshot takes a while.
            if let Some(timeout) = timeout {
                sandbox.set_timeout(Some(timeout.as_secs_f64())).await?;
            }
            if cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(sandbox.info()) }
        };
        let made = made.await;
        if made.is_ok() {
            sandbox.finish_create();
            tracing::info!(sandbox = sandbox.id, "created a sandbox");
        } else {
            self.readiness.doubt();
            sandbox.undo_create().await;
            self.registry.remove(&sandbox);
        }
        made
    }

    async fn new_record(
        &self,
        request: CreateSandbox,
        inherited: Option<TemplateSettings>,
        cancel: &Cancel,
    ) -> Result<(Record, BaseImage)> {
        let (volumes, owner, cancel) =
            (Arc::clone(&self.volumes), self.viewer.owner(), cancel.clone());
        self.with_services(move |services| {
            new_record(services, &volumes, owner, request, inherited, &|| cancel.is_cancelled())
        })
        .await
    }

    pub(super) async fn start_spare(&self, durable: bool, cancel: &Cancel) -> Result<Spare> {
        let mut request = CreateSandbox::default();
        request.durable = Some(durable);
        let (record, _) = self.new_record(request, None, cancel).await?;
        Spare::start(&self.services, record, cancel).await
    }

    async fn check_mounts(
        &self,
        mounts: Vec<Mount>,
        record: &Record,
        cancel: &Cancel,
    ) -> Result<Vec<StoredMount>> {
        let mut settled = Vec::new();
        for mount in mounts {
            let failure = cannot_mount(&mount);
            settled
                .push(self.services.settle_mount(mount, record, settled.iter()).map_err(failure)?);
        }
        try_join_all(
            settled
                .into_iter()
                .map(|mount| StoredMount::checked(&self.services, &record.tenant, mount, cancel)),
        )
        .await
    }
}

fn new_record(
    services: &Services,
    volumes: &Volumes,
    tenant: Owner,
    mut request: CreateSandbox,
    inherited: Option<TemplateSettings>,
    stop: Stop,
) -> Result<(Record, BaseImage)> {
    if request.grants.len() > MAX_GRANTS {
        return Err(Error::new(
            ErrorCode::LimitExceeded,
            format!("a sandbox can have {MAX_GRANTS} grants"),
        ));
    }
    request.name.as_deref().map(check_sandbox_name).transpose()?;
    let mut clock = Clock::default();
    clock.lifetime = check_lifetime(request.lifetime)?;
    check_environment(&request.env)?;
    let secrets = request.secrets.iter().map(|(name, secret)| (name, Some(secret)));
    let secrets = StoredSecrets::default().changed(secrets, &request.env)?;
    check_limits(&request.limits)?;
    let mut network = StoredNetwork::new(request.network.take())?;
    if !request.grants.is_empty() {
        services.require_host_access(&tenant, "grants")?;
    }
    services.check_tools(&tenant, &request.tools)?;
    let viewer = Viewer::Of(tenant.clone());
    let limits = services.limits_for(&tenant, request.limits, services.default_limits())?;
    if services.stands_for_host(&viewer, request.image.as_deref().unwrap_or_default())? {
        request.image = None;
    }
    let (base_image, base) = services.starting_point(
        &viewer,
        request.image.as_deref(),
        request.snapshot.as_deref(),
        stop,
    )?;
    if let Some(Snapshot { info, .. }) = base.as_ref().filter(|_| !request.replace_network) {
        network.inherit(info.network.clone()).during(&info.id)?;
    }
    let image = base.as_ref().map(|base| base.info.image.clone()).or(request.image.take());
    let (mut of_image, mut warnings) = (TemplateSettings::default(), Vec::new());
    if let BaseImage::Oci(image) = &base_image {
        of_image = image.settings();
        check_environment(&of_image.env).during("the image")?;
    } else if let Some(Snapshot { info, .. }) = &base
        && info.image_fingerprint
            != services.history.image(&services.jail, &base_image)?.fingerprint
    {
        tracing::warn!(snapshot = info.id, "a snapshot is from a host with other software");
        warnings.push(format!(
            "{} was taken on a host with other software, so programs in it may not work the same",
            info.id
        ));
    }
    let inherited = match inherited {
        // The first release kept no settings, so its sandboxes have only the image's variables.
        Some(own) => own.over(TemplateSettings { env: of_image.env, ..Default::default() }),
        None => base.as_ref().map(|it| it.info.settings.clone()).unwrap_or_default().over(of_image),
    };
    let settings = settle_settings(inherited, &request, !has_single_id())?;
    let mut env = settings.env.clone();
    let image_path = env.remove("PATH");
    env.extend(request.env);
    let mut record = Record {
        id: new_id(),
        name: request.name,
        tenant,
        state: SandboxState::Running,
        is_half_made: false,
        image: image.unwrap_or_else(|| HOST_IMAGE.into()),
        image_layer: base_image.layer().into(),
        head: base.as_ref().map(|base| base.info.id.clone()),
        base: base.map(Into::into),
        sealed: None,
        layers: Vec::new(),
        forked_from: None,
        family: None,
        lineage: None,
        links: Vec::new(),
        restoring: None,
        warnings,
        env,
        image_path,
        settings,
        metadata: request.metadata,
        grants: Vec::new(),
        tools: request.tools,
        mounts: Vec::new(),
        volumes: Default::default(),
        network,
        secrets: StoredSecrets::default(),
        sealed_secrets: None,
        limits,
        nested: request.nested,
        durable: request.durable.unwrap_or(true),
        track: request.track.unwrap_or(services.settings.default_track),
        created_at_ms: now_ms(),
        expires_at_ms: None,
        clock,
        notes: Notes::default(),
        moves: services.cluster.as_ref().map(|_| 0),
        unreported_loss: None,
    };
    let paths = request.grants.iter_mut().map(|it| &mut it.path);
    record.anchor(paths.chain(request.volumes.iter_mut().map(|it| &mut it.path)));
    let granted = request.grants.iter().map(|grant| grant.path.absolute()).collect();
    record.volumes = volumes.settle(&viewer, request.volumes, granted)?;
    record.grants = request.grants;
    record.set_secrets(secrets);
    Ok((record, base_image))
}
