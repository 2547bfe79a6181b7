//! New sandboxes, and forks.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandbank_api::{
    CreateSandbox, Error, ErrorCode, ForkSandbox, Result, SandboxState, random_hex,
};
use sandbank_engine::{Cancel, DoorOptions, Notes, Sandbox, SetUp};
use tokio::sync::oneshot;

use super::door::Door;
use super::extract::{Document, InProject, Last, Query};
use super::failure::{Failure, Outcome, Reply, unsupported};
use super::note::{Setup, Vercel};
use super::policy::Policy;
use super::settings::{Settings, seconds};
use super::source::Source;
use super::{PATIENCE, drives, files, sandboxes, snapshots};

/// Routes have these where a sandbox's name would be.
const RESERVED_NAMES: [&str; 3] = ["sessions", "snapshots", "drives"];
const MANAGED_IMAGES: &str = "vercel/sandbox/";

pub async fn create(door: Door, Document(settings): Document<Settings>) -> Reply {
    settings.allow_only(&["projectId", "name", "image", "source"])?;
    make(door, settings, None).await
}

pub async fn fork(
    door: Door,
    Last(name): Last,
    Query(InProject { project_id }): Query<InProject>,
    Document(settings): Document<Settings>,
) -> Reply {
    settings.allow_only(&["name", "image"])?;
    let original = door.find(project_id.as_deref(), &name).await?;
    snapshots::catch_up(&door, Arc::clone(&original)).await?;
    make(door, settings, Some(original)).await
}

/// A source that takes long is fetched behind a reply that says `pending`, which the SDK polls.
async fn make(door: Door, mut settings: Settings, original: Option<Arc<Sandbox>>) -> Reply {
    let name = settings.name.get_or_insert_with(|| format!("sandbox-{}", random_hex(6))).clone();
    if RESERVED_NAMES.contains(&&*name) {
        return Err(Error::invalid(format!("a sandbox cannot have the name {name:?}")).into());
    }
    let ((announce, announced), replied) = (oneshot::channel(), Cancel::new());
    let _replying = replied.clone().drop_guard();
    let made = door.change(|door, cancel| async move {
        let source = settings.source.take();
        source.iter().try_for_each(Source::check)?;
        let is_fetched = matches!(source, Some(Source::Git(_) | Source::Tarball { .. }));
        let over = Cancel::new();
        let (_fetching, fetch_over) = (over.clone().drop_guard(), is_fetched.then_some(over));
        let set_up: SetUp = Box::new(|new, cancel| Box::pin(set_up(new, fetch_over, cancel)));
        let sandbox = start(&door, settings, source.as_ref(), original, set_up, &cancel).await?;
        let _ = announce.send(Arc::clone(&sandbox));
        if let Some(source) = source.filter(|_| is_fetched)
            && let Err(error) = fetch(&sandbox, source, &cancel).await
        {
            give_up(&door, &sandbox, &error, replied.is_cancelled(), &cancel).await;
            return Err(Failure::recoded(ErrorCode::NotRunning, 400, "bad_request")(error));
        }
        Ok(())
    });
    tokio::pin!(made);
    let in_time = tokio::time::timeout(PATIENCE, &mut made).await.ok().transpose()?;
    let sandbox = announced.await;
    if in_time.is_none() && sandbox.is_err() {
        made.await?;
    }
    Ok(door.envelope(&*sandbox.map_err(|_| Error::cancelled())?).await?)
}

async fn start(
    door: &Door,
    mut settings: Settings,
    source: Option<&Source>,
    original: Option<Arc<Sandbox>>,
    set_up: SetUp,
    cancel: &Cancel,
) -> Outcome<Arc<Sandbox>> {
    let inherited = original.as_deref().map(Vercel::of).unwrap_or_default();
    let mut note = Vercel {
        project: settings.project_id.take().unwrap_or_else(|| inherited.project.clone()),
        config: settings.laid_over(inherited.config.clone())?,
        mounts: settings.mounts.take().unwrap_or_default(),
        ..Vercel::default()
    };
    note.begin_session();
    let mut snapshot = None;
    if let Some(Source::Snapshot { snapshot_id }) = source {
        let missing = Failure::recoded(ErrorCode::NotFound, 400, "snapshot_not_found");
        snapshot = Some(door.snapshot(snapshot_id).await.map_err(missing)?.id);
    } else if let Some(current) = inherited.current_snapshot() {
        snapshot = match door.snapshot(current).await {
            Err(error) if error.code == ErrorCode::NotFound => None,
            found => Some(found?.id),
        };
    }
    let image = image_for(door, settings.image.take()).await?;
    let (volumes, _locks) = drives::claim(door, &note).await?;
    let adjust = |request: &mut CreateSandbox, options: &mut DoorOptions| {
        (request.name, request.image, request.volumes) = (settings.name, image, volumes);
        (request.timeout, request.lifetime) =
            (Some(seconds(note.config.timeout_ms)), note.config.lifetime());
        request.network = note.config.policy.as_ref().map(Policy::rules).or(request.network.take());
        options.header_rules = settings.header_rules;
        if let Some(env) = settings.env {
            request.env.retain(|name, _| !inherited.config.env_names.contains(name));
            request.env.extend(env);
        }
        // A source needs an empty folder, which an image's own seldom is.
        if matches!(source, Some(Source::Git(_) | Source::Tarball { .. }))
            && request.image.is_some()
        {
            request.cwd = Some(super::WORKING_FOLDER.into());
        }
        if let Some(tags) = settings.tags {
            request.metadata = tags;
        }
        if let Some(resources) = settings.resources {
            request.limits = resources.laid_over(request.limits);
        }
        (options.notes, options.set_up) = (Notes::of(&note), Some(set_up));
    };
    let made = match original {
        Some(original) => {
            let mut request = ForkSandbox::default();
            request.snapshot = snapshot;
            door.engine.fork_adjusted(&original.id, request, adjust, cancel).await
        }
        None => {
            let (mut request, mut options) = (CreateSandbox::default(), DoorOptions::default());
            request.snapshot = snapshot;
            adjust(&mut request, &mut options);
            door.engine.create_with(request, options, cancel).await
        }
    };
    let info = made.map_err(Failure::recoded(ErrorCode::AlreadyExists, 400, "bad_request"))?;
    Ok(door.sandbox(None, &info.id)?)
}

/// Vercel's own images are in no public registry. A snapshot of that name can stand in for one.
async fn image_for(door: &Door, image: Option<String>) -> Result<Option<String>> {
    let managed = image.as_deref().and_then(|image| {
        image.strip_prefix("vcr.vercel.com/").unwrap_or(image).strip_prefix(MANAGED_IMAGES)
    });
    let (Some(name), Some(managed)) = (&image, managed) else { return Ok(image) };
    match door.snapshot(name).await {
        Err(error) if error.code == ErrorCode::NotFound => {}
        found => return found.map(|_| image),
    }
    if managed.split([':', '@']).next() == Some("universal") {
        return Ok(None);
    }
    Err(unsupported(format!(
        "the image {name:?} is Vercel's own; name an OCI image, leave the image out, or give a \
         snapshot this name"
    )))
}

/// The last step of the create. With `fetch_over`, the sandbox is then pending until that ends.
async fn set_up(new: Arc<Sandbox>, fetch_over: Option<Cancel>, cancel: Cancel) -> Result<()> {
    let (sandbox, cancel) = (&new, &cancel);
    files::make_working_folder(sandbox, cancel).await?;
    let config = Vercel::of(sandbox).config;
    // Rules that came with a snapshot.
    if let (None, inherited @ Some(_)) = (&config.policy, Policy::of(sandbox.network_info())) {
        let adopt = |note: &mut Vercel| {
            (note.config.policy, note.session_policy) = (inherited.clone(), inherited)
        };
        Vercel::change(sandbox, adopt).await?;
    }
    sandboxes::publish(sandbox, &BTreeSet::new(), &config.ports).await?;
    if let Some(over) = fetch_over {
        sandbox.keep_setting_up(over);
        return Ok(());
    }
    Vercel::change(sandbox, |note| note.setup = Setup::Done).await
}

async fn fetch(sandbox: &Arc<Sandbox>, source: Source, cancel: &Cancel) -> Result<()> {
    source.fetch(sandbox, cancel).await?;
    sandbox.set_timeout(Some(seconds(Vercel::of(sandbox).config.timeout_ms))).await?;
    Vercel::change(sandbox, |note| note.setup = Setup::Done).await
}

/// A caller who has been told of the sandbox finds it failed. For any other, it never was.
async fn give_up(
    door: &Door,
    sandbox: &Arc<Sandbox>,
    error: &Error,
    is_known: bool,
    cancel: &Cancel,
) {
    let cleared = if is_known {
        let noted = Vercel::change(sandbox, |note| note.setup = Setup::Failed(error.to_string()));
        noted.await.and(sandbox.set_state(SandboxState::Stopped, cancel).await.map(drop))
    } else {
        door.engine.delete(&sandbox.id, cancel).await
    };
    if let Err(error) = cleared {
        tracing::warn!(sandbox = sandbox.id, %error, "cannot clear up after a failed creation");
    }
}
