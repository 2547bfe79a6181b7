//! Builds a Dockerfile: the target stage, and the stages that it needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::StreamExt;
use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{BuildEvent, BuildImage, Context, Error, ErrorCode, ImageInfo, Result};
use sandbank_archive::DockerIgnore;
use sandbank_dockerfile::{Action, Dockerfile, Expander, Instruction, at_line};
use sandbank_network::check_rules;
use tokio::sync::mpsc;

use super::copy::Origin;
use super::scope::{Scope, Variables, check_platform, is_proxy_arg, platform_args};
use super::{BuildOptions, Builder, SCRATCH, Stage};
use crate::engine::{Engine, built_image};
use crate::operations::Operation;
use crate::services::{BUILT_SIZE, HOST_IMAGE, check_name, without_latest};
use crate::settings::{check_environment, check_limits};
use crate::{Outflow, detached};

const QUEUED_EVENTS: usize = 16;
/// Of an instruction, an error shows this much.
const SHOWN_CHARACTERS: usize = 80;

/// What a `FROM` or a `--from` names.
enum Reference {
    Stage(usize),
    Image(String),
}

struct Plan {
    file: Dockerfile,
    given: Variables,
    /// The `ARG`s before the first `FROM`, and those that Docker defines.
    globals: Variables,
    /// In order. The last is the target.
    needed: BTreeSet<usize>,
}

impl Plan {
    fn new(request: &BuildImage) -> Result<Self> {
        let file = Dockerfile::parse(&request.dockerfile)?;
        let target = match request.target.as_deref().filter(|name| !name.is_empty()) {
            None => file.stages.len() - 1,
            Some(name) => (file.stage_named(name)).ok_or_else(|| {
                Error::invalid(format!("the Dockerfile has no stage named {name:?}"))
            })?,
        };
        let (given, mut globals) = (request.args.clone(), platform_args());
        let name = file.stages[target].from.does.name.clone();
        globals.insert("TARGETSTAGE".into(), name.unwrap_or("default".into()));
        globals
            .iter_mut()
            .for_each(|(name, value)| *value = given.get(name).unwrap_or(value).clone());
        for Instruction { line, does, .. } in &file.preamble {
            let Action::Arg(declared) = does else { continue };
            for (name, default) in declared {
                let words = Expander { variables: &globals, escape: file.escape };
                let value =
                    given.get(name).cloned().map(Ok).or(default.as_ref().map(|it| words.word(it)));
                globals.extend(
                    value.transpose().map_err(at_line(*line))?.map(|it| (name.clone(), it)),
                );
            }
        }
        let mut plan = Self { file, given, globals, needed: [target].into() };
        for index in (0..=target).rev() {
            if plan.needed.contains(&index) {
                plan.needed.extend(plan.needs_of(index)?);
            }
        }
        Ok(plan)
    }

    fn word(&self, text: &str) -> Result<String> {
        Expander { variables: &self.globals, escape: self.file.escape }.word(text)
    }

    fn needs_of(&self, index: usize) -> Result<Vec<usize>> {
        let stage = &self.file.stages[index];
        let platform =
            stage.from.does.platform.iter().try_for_each(|it| check_platform(&self.word(it)?));
        let mut all = vec![platform.and(self.base_of(index)).map_err(at_line(stage.from.line))?];
        for Instruction { line, does, .. } in &stage.instructions {
            let names: Vec<_> = match does {
                Action::Copy(copy) => copy.from.iter().collect(),
                Action::Run(run) => run.mounts.iter().filter_map(|it| it.get("from")).collect(),
                _ => continue,
            };
            for name in names {
                all.push(self.source_of(index, name).map_err(at_line(*line))?);
            }
        }
        let stage_of = |it| if let Reference::Stage(index) = it { Some(index) } else { None };
        Ok(all.into_iter().filter_map(stage_of).collect())
    }

    fn name(&self, text: &str) -> Result<String> {
        let empty = || {
            Error::invalid(format!(
                "{text} is empty; an ARG for it must come before the first FROM"
            ))
        };
        Some(self.word(text)?).filter(|name| !name.is_empty()).ok_or_else(empty)
    }

    fn base_of(&self, index: usize) -> Result<Reference> {
        let name = self.name(&self.file.stages[index].from.does.base)?;
        let earlier = self.file.stage_named(&name).filter(|found| *found < index);
        Ok(earlier.map_or(Reference::Image(name), Reference::Stage))
    }

    fn source_of(&self, index: usize, text: &str) -> Result<Reference> {
        let name = self.name(text)?;
        match self.file.stage_named(&name).or(name.parse().ok()) {
            Some(found) if found < index => Ok(Reference::Stage(found)),
            Some(_) => Err(Error::invalid(format!("{name:?} is not a stage before this one"))),
            None => Ok(Reference::Image(name)),
        }
    }

    fn unused_args(&self) -> Vec<&str> {
        let all =
            self.file.stages.iter().flat_map(|it| &it.instructions).chain(&self.file.preamble);
        let declared =
            all.filter_map(|it| if let Action::Arg(all) = &it.does { Some(all) } else { None });
        let declared: BTreeSet<_> = declared.flatten().map(|(name, _)| name).collect();
        let is_unused = |name: &&String| {
            !declared.contains(name) && !is_proxy_arg(name) && !self.globals.contains_key(*name)
        };
        self.given.keys().filter(is_unused).map(String::as_str).collect()
    }
}

struct Progress<'a> {
    builder: &'a mut Builder,
    plan: &'a Plan,
    context: Origin,
    built: HashMap<usize, Scope>,
    begun: usize,
}

impl Engine {
    /// The last event says how it ended, as does `operation`. Dropping the events cancels it.
    pub fn build_image(&self, request: BuildImage, operation: Operation) -> Outflow<BuildEvent> {
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let (engine, cancel) = (self.clone(), operation.cancel.clone());
        let stop_on_drop = cancel.clone().drop_guard();
        let outcome = detached(async move {
            let BuildImage { network, limits, no_cache, secrets, .. } = request.clone();
            let options = BuildOptions { network, limits, no_cache, secrets };
            let mut builder = engine.builder(options, sender, cancel);
            let built = build(&mut builder, request).await;
            builder.close().await;
            operation.finish(built.as_ref());
            built
        });
        let progress = futures_util::stream::unfold(events, async |mut events| {
            let next = tokio::time::timeout(KEEPALIVE_INTERVAL, events.recv()).await;
            Some((next.unwrap_or(Some(BuildEvent::Keepalive))?, events))
        });
        let last = futures_util::stream::once(async move {
            let _stop_on_drop = stop_on_drop;
            match outcome.await {
                Ok(image) => BuildEvent::Done { image },
                Err(error) => BuildEvent::Failed { error },
            }
        });
        progress.chain(last).map(Ok).boxed()
    }
}

fn check_image_name(engine: &Engine, name: &str) -> Result<()> {
    check_name(Some(name)).during("the image's name")?;
    if [HOST_IMAGE, SCRATCH, ""].contains(&without_latest(name)) {
        return Err(Error::invalid(format!("a build cannot be named {name:?}")));
    } else if engine.access()?.viewer.owner().is_none() && engine.has_image(name) {
        let message =
            format!("{name:?} is a pulled or imported image; remove it, or choose another name");
        return Err(Error::invalid(message));
    }
    Ok(())
}

async fn build(builder: &mut Builder, request: BuildImage) -> Result<ImageInfo> {
    check_image_name(&builder.engine, &request.name)?;
    check_limits(&request.limits)?;
    check_environment(&request.args).during("args")?;
    request.network.iter().try_for_each(check_rules)?;
    let name = request.name.clone();
    let prepared = builder.work(move |job| {
        let plan = Plan::new(&request)?;
        let Some(id) = request.context else { return Ok((plan, Origin::Nothing)) };
        let source = Origin::Context(id.clone()).open(&job)?.source;
        let text = request.ignore.map_or_else(|| source.ignore_file(), Ok)?;
        Ok((plan, Origin::Screened(id, DockerIgnore::new(&text).during(".dockerignore")?)))
    });
    let (plan, context) = prepared.await?;
    for name in plan.unused_args() {
        builder
            .tell(BuildEvent::Output { text: format!("no ARG takes the value of {name}\n") })
            .await?;
    }
    let mut progress = Progress { builder, plan: &plan, context, built: HashMap::new(), begun: 0 };
    let mut last = None;
    for index in &plan.needed {
        let scope = progress.build_stage(*index).await?;
        progress.built.insert(*index, last.insert(scope).clone());
    }
    let Scope { stage, mut labels, .. } =
        last.ok_or_else(|| Error::internal("no stage was built"))?;
    let measured = stage.clone();
    labels.insert(
        BUILT_SIZE.into(),
        builder.work(move |job| job.size_of(&measured)).await?.to_string(),
    );
    // A `FROM` may have pulled an image of this name, which would hide the build.
    check_image_name(&builder.engine, &name)?;
    Ok(built_image(&builder.commit(&stage, Some(name), labels).await?))
}

/// Names the instruction. What its author can mend becomes `build_failed`.
fn failed<T>(instruction: &Instruction<T>, mut error: Error) -> Error {
    use ErrorCode::*;
    let is_authors = [NotFound, InvalidArgument, InvalidPath, IsADirectory, NotADirectory];
    if is_authors.contains(&error.code) || [ChecksumMismatch, UnsafeArchive].contains(&error.code) {
        error.code = BuildFailed;
    }
    let mut shown: String = instruction.text.chars().take(SHOWN_CHARACTERS).collect();
    if shown.len() < instruction.text.len() {
        shown.push('…');
    }
    at_line(instruction.line)(error.during(shown))
}

impl Progress<'_> {
    async fn begin(&mut self, line: usize, text: &str) -> Result<()> {
        self.begun += 1;
        let stages = self.plan.needed.iter().map(|index| &self.plan.file.stages[*index]);
        let steps = stages.map(|stage| 1 + stage.instructions.len()).sum();
        self.builder
            .tell(BuildEvent::Step { number: self.begun, steps, line, text: text.into() })
            .await
    }

    async fn scope_of(&mut self, reference: Reference) -> Result<Scope> {
        Ok(match reference {
            Reference::Stage(index) => Scope { has_cmd: false, ..self.built[&index].clone() },
            Reference::Image(name) => {
                Scope::new(self.builder.start(&name).await?, self.plan.file.escape)
            }
        })
    }

    async fn build_stage(&mut self, index: usize) -> Result<Scope> {
        let stage = &self.plan.file.stages[index];
        self.begin(stage.from.line, &stage.from.text).await?;
        let scope = self.scope_of(self.plan.base_of(index)?).await;
        let mut scope = scope.map_err(|error| failed(&stage.from, error))?;
        for instruction in &stage.instructions {
            self.begin(instruction.line, &instruction.text).await?;
            if let Err(error) = self.apply(index, &mut scope, &instruction.does).await {
                return Err(self.with_snapshot(failed(instruction, error), scope.stage).await);
            }
        }
        Ok(scope)
    }

    /// Sees that the error has a snapshot, and says how to look into it.
    async fn with_snapshot(&mut self, mut error: Error, mut stage: Stage) -> Error {
        if error.code == ErrorCode::BuildFailed && error.snapshot.is_none() {
            stage.settings.services.clear();
            stage.settings.user.get_or_insert("root".into());
            stage.settings.cwd.get_or_insert("/".into());
            error.snapshot =
                self.builder.work(move |job| job.keep(&stage)).await.ok().map(|it| it.info.id);
        }
        if let Some(id) = &error.snapshot {
            let advice = format!("; to look inside: sandbank run --snapshot {id} -- sh");
            error
                .message
                .insert_str(error.message.find('\n').unwrap_or(error.message.len()), &advice);
        }
        error
    }

    async fn origin(&mut self, index: usize, from: Option<&String>) -> Result<Origin> {
        let Some(name) = from else { return Ok(self.context.clone()) };
        Ok(Origin::Stage(Box::new(self.scope_of(self.plan.source_of(index, name)?).await?.stage)))
    }

    async fn apply(&mut self, index: usize, scope: &mut Scope, action: &Action) -> Result<()> {
        let Plan { given, globals, .. } = self.plan;
        match action {
            Action::Arg(declared) => {
                for (name, default) in declared {
                    let value = match (given.get(name), default) {
                        (None, Some(default)) => Some(scope.word(default)?),
                        (given, _) => given.or(globals.get(name)).cloned(),
                    };
                    scope.args.extend(value.map(|value| (name.clone(), value)));
                }
                check_environment(&scope.args)?;
            }
            Action::Env(pairs) => {
                scope.stage.settings.env.append(&mut scope.pairs(pairs)?);
                crate::settings::check_settings(&scope.stage.settings)?;
            }
            Action::Label(pairs) => {
                scope.labels.append(&mut scope.pairs(pairs)?);
                check_labels(&scope.labels)?;
            }
            Action::Run(run) => {
                let mut step = scope.run_step(run, given);
                for fields in &run.mounts {
                    let from = self.origin(index, fields.get("from")).await?;
                    scope.add_mount(&mut step, fields, from, &self.builder.options.secrets)?;
                }
                self.builder.run(&mut scope.stage, step).await?;
            }
            Action::Copy(copy) => {
                let step = scope.copy_step(copy, self.origin(index, copy.from.as_ref()).await?)?;
                self.builder.copy(&mut scope.stage, step).await?;
            }
            Action::Cmd(command) => {
                (scope.stage.settings.cmd, scope.has_cmd) = (Some(scope.argv(command)), true)
            }
            Action::Entrypoint(command) => {
                scope.stage.settings.entrypoint = Some(scope.argv(command));
                if !scope.has_cmd {
                    scope.stage.settings.cmd = Some(Vec::new());
                }
            }
            Action::Shell(words) => scope.shell.clone_from(words),
            Action::User(user) => {
                let user = Some(scope.word(user)?).filter(|user| !user.is_empty());
                scope.stage.settings.user = Some(user.unwrap_or("root".into()));
            }
            Action::Workdir(path) => {
                let path = Some(scope.word(path)?).filter(|path| !path.is_empty());
                self.builder.workdir(&mut scope.stage, path.as_deref().unwrap_or(".")).await?;
            }
            Action::Volume(paths) => {
                for path in paths {
                    let path = scope.stage.absolute(&scope.word(path)?);
                    self.builder.make_folder(&mut scope.stage, path, None).await?;
                }
            }
            Action::Inert(instead) => {
                let text = format!("this has no effect: {instead}\n");
                self.builder.tell(BuildEvent::Output { text }).await?;
            }
        }
        Ok(())
    }
}

fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    const MAX_BYTES: usize = 256 << 10;
    if labels.keys().any(|name| name.starts_with("sandbank.")) {
        return Err(Error::invalid("labels that start with sandbank. are reserved"));
    } else if labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_BYTES
    {
        let message = format!("an image's labels can take {} KiB", MAX_BYTES >> 10);
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}
