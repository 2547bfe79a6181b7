//! Carries out a plan with the engine's builder, by E2B's rules.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::TryStreamExt;
use sandbank_api::{
    BuildEvent, Context, DEFAULT_USER, Error, PullEvent, PullImage, Ready, Result, Service,
    TemplateSettings,
};
use sandbank_engine::{
    BuildOptions, Builder, Cancel, CopyStep, Engine, Origin, RunStep, Stage, expand_variables,
    looks_like_credential,
};
use tokio::sync::mpsc;

use super::output::Output;
use super::plan::{Action, Base, Files, Plan};
use super::progress::Build;
use super::{scripts, uploads};
use crate::e2b::control::built::Built;
use crate::e2b::control::reference::Template;

const ROOT: &str = "root";
const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The service that the start command becomes.
const START: &str = "start";
/// As long as E2B waits.
const READY_SECONDS: f64 = 600.0;
const QUEUED_EVENTS: usize = 64;
const SHOWN_CHARACTERS: usize = 500;

struct Runner {
    engine: Arc<Engine>,
    build: Arc<Build>,
    builder: Builder,
    output: Output,
    cancel: Cancel,
    /// The variables that steps have set.
    own_variables: BTreeSet<String>,
}

pub async fn run(engine: Arc<Engine>, build: Arc<Build>, plan: Plan, cancel: Cancel) -> Result<()> {
    let (sender, events) = mpsc::channel::<BuildEvent>(QUEUED_EVENTS);
    let (limits, no_cache) = (build.built.limits, plan.skips_cache);
    let options = BuildOptions { limits, no_cache, ..BuildOptions::default() };
    let builder = engine.builder(options, sender, cancel.clone());
    let (output, own_variables) = (Output::new(Arc::clone(&build), events), BTreeSet::new());
    let mut runner = Runner { engine, build, builder, output, cancel, own_variables };
    let outcome = runner.carry_out(plan).await;
    runner.builder.close().await;
    outcome
}

fn abridged(text: &str) -> String {
    let cut = text.char_indices().nth(SHOWN_CHARACTERS);
    cut.map_or(text.into(), |(end, _)| format!("{}…", &text[..end]))
}

impl Runner {
    async fn carry_out(&mut self, Plan { base, steps, start, ready, .. }: Plan) -> Result<()> {
        let (mut stage, hides_folder) = self.begin(base).await?;
        let count = steps.len();
        for (number, step) in (1..).zip(steps) {
            let heading = format!("[{number}/{count}] {}", abridged(&step.text));
            self.build.enter(&number.to_string(), heading);
            self.builder.options.no_cache |= step.skips_cache;
            self.take_step(&mut stage, step.action).await?;
        }
        self.build.enter("finalize", "Finalizing the template".into());
        self.furnish(&mut stage).await?;
        let has_changed_start = self.set_start(&mut stage, start, ready).await?;
        self.withhold_credentials(&mut stage.settings);
        if hides_folder && stage.settings.cwd.is_none() {
            stage.settings.cwd = Some(self.builder.home(&stage).await?.into());
        }
        if has_changed_start {
            self.build.say("Running the start command until it is ready");
            let services = self.builder.try_services(&stage).await?;
            let said = services.iter().flat_map(|service| service.output.lines());
            said.for_each(|line| self.build.say(line));
        }
        self.commit(&stage).await
    }

    /// Also says whether the base has a folder that E2B would not take from it.
    async fn begin(&mut self, base: Base) -> Result<(Stage, bool)> {
        let (name, is_template) = match base {
            Base::Image(request) => {
                self.build.enter("base", format!("FROM {}", abridged(&request.name)));
                (Some(self.image(request).await?), false)
            }
            Base::Template(name) => {
                self.build.enter("base", format!("FROM TEMPLATE {}", abridged(&name)));
                match Template::find(&self.engine, &name).await? {
                    Template { snapshot: Some(snapshot), .. } => (Some(snapshot.id), true),
                    Template { image, .. } => (image, false),
                }
            }
        };
        let start = self.builder.start(name.as_deref().unwrap_or("host"));
        let (mut stage, mut hides_folder) = (self.output.during(start).await?, false);
        if !is_template {
            (stage.settings.user, hides_folder) = (None, stage.settings.cwd.take().is_some());
        }
        stage.settings.user.get_or_insert(DEFAULT_USER.into());
        self.recover_credentials(&mut stage.settings);
        if name.is_none() {
            self.furnish(&mut stage).await?;
        }
        Ok((stage, hides_folder))
    }

    /// The name by which the builder finds it.
    async fn image(&self, mut request: PullImage) -> Result<String> {
        // A template that is named after its image must not become its own base.
        let namesake = self.engine.snapshot_info(request.name.clone()).await;
        if namesake.is_ok_and(|info| Built::is_noted_in(&info)) {
            request.name = format!("docker.io/library/{}", request.name);
        }
        if request.password.is_some() {
            let pull =
                self.engine.pull_image(request.clone(), self.engine.operations.begin(None)?)?;
            let pulled = pull.try_for_each(|event| async move {
                if let PullEvent::Failed { error } = event { Err(error) } else { Ok(()) }
            });
            self.cancel.run_until_cancelled(pulled).await.ok_or_else(Error::cancelled)??;
        }
        Ok(request.name)
    }

    async fn take_step(&mut self, stage: &mut Stage, action: Action) -> Result<()> {
        match action {
            Action::Run { command, user } => {
                let script = scripts::in_login_shell(&command, stage.settings.cwd.is_some());
                let ran = self.shell(stage, script, user).await;
                ran.during(format_args!("failed to run command '{}'", abridged(&command)))
            }
            Action::Copy(files) => self.copy(stage, files).await,
            Action::Env(pairs) => {
                let mut expanded = Vec::new();
                for (name, value) in pairs {
                    expanded.push((name.clone(), self.expand(stage, &value).await.during(&name)?));
                    self.own_variables.insert(name);
                }
                stage.settings.env.extend(expanded);
                Ok(())
            }
            Action::Workdir(path) => {
                let path = self.expand(stage, &path).await?;
                self.output.during(self.builder.workdir(stage, &path)).await
            }
            Action::User(user) => {
                let user = self.expand(stage, &user).await?;
                if ![ROOT, DEFAULT_USER].contains(&&*user) {
                    let added =
                        self.shell(stage, scripts::add_user(&user), Some(ROOT.into())).await;
                    added.during(format_args!("cannot add the user {user:?}"))?;
                }
                stage.settings.user = Some(user);
                Ok(())
            }
        }
    }

    async fn shell(
        &mut self,
        stage: &mut Stage,
        script: String,
        user: Option<String>,
    ) -> Result<()> {
        let argv = vec!["/bin/sh".into(), "-c".into(), script];
        let withheld = self.credentials(&stage.settings);
        let step = RunStep { argv, user, withheld, ..RunStep::default() };
        self.output.during(self.builder.run(stage, step)).await
    }

    async fn furnish(&mut self, stage: &mut Stage) -> Result<()> {
        let furnished = self.shell(stage, scripts::furnish(), Some(ROOT.into())).await;
        furnished.during("cannot set up /home/user and /code")
    }

    /// Only `$` is special.
    async fn expand(&self, stage: &Stage, text: &str) -> Result<String> {
        if !text.contains('$') {
            return Ok(text.into());
        }
        let mut variables = stage.settings.env.clone();
        let home = self.builder.home(stage).await?;
        for (name, value) in [("HOME", home), ("PATH", SEARCH_PATH.into())] {
            variables.entry(name.into()).or_insert(value);
        }
        expand_variables(&text.replace('\\', r"\\"), &variables)
    }

    async fn copy(&mut self, stage: &mut Stage, files: Files) -> Result<()> {
        let Files { hash, source, destination, owner, mode } = files;
        let missing = || Error::invalid(format!("the files of {source:?} have not been uploaded"));
        let sent = uploads::find(&self.engine, &hash).await?.ok_or_else(missing)?;
        let mut destination = self.expand(stage, &destination).await?;
        if stage.settings.cwd.is_none() && !destination.starts_with('/') {
            destination = format!("{}/{destination}", self.builder.home(stage).await?);
        }
        let owner = match owner {
            Some(owner) => Some(self.expand(stage, &owner).await?),
            None => stage.settings.user.clone(),
        };
        let (from, sources) = (Origin::Context(sent.id), vec![source]);
        let step = CopyStep {
            from,
            sources,
            destination,
            owner,
            mode,
            keeps_link: true,
            ..CopyStep::default()
        };
        self.output.during(self.builder.copy(stage, step)).await
    }

    /// Says whether there is a new service to try.
    async fn set_start(
        &mut self,
        stage: &mut Stage,
        start: Option<String>,
        ready: Option<String>,
    ) -> Result<bool> {
        let has_folder = stage.settings.cwd.is_some();
        if let Some(script) = ready.as_deref().and_then(scripts::require_checker) {
            self.shell(stage, scripts::in_login_shell(&script, has_folder), None).await?;
        }
        let check = ready.map(|it| scripts::in_login_shell(&scripts::ready_check(&it), has_folder));
        let settings = &mut stage.settings;
        if let Some(start) = start {
            let service = Service {
                command: Some(scripts::in_login_shell(&start, has_folder)),
                ready: check.map(Ready::Command),
                ready_timeout: Some(READY_SECONDS),
                user: settings.user.clone(),
                cwd: settings.cwd.clone(),
                ..Service::default()
            };
            settings.services.insert(START.into(), service);
            return Ok(true);
        }
        let Some(check) = check else { return Ok(false) };
        match settings.services.get_mut(START) {
            Some(inherited) => inherited.ready = Some(Ready::Command(check)),
            // Nothing runs that could change its answer, so once is enough.
            None => self.shell(stage, check, None).await.during("the ready command failed")?,
        }
        Ok(stage.settings.services.contains_key(START))
    }

    /// At E2B only steps and the start command get a template's variables, so a program may put a
    /// key there that its sandboxes' commands are not to have.
    fn credentials(&self, settings: &TemplateSettings) -> Vec<String> {
        let is_secret = |name: &&String| {
            settings.env.get(*name).is_some_and(|value| looks_like_credential(name, value))
        };
        self.own_variables.iter().filter(is_secret).cloned().collect()
    }

    fn withhold_credentials(&self, settings: &mut TemplateSettings) {
        settings.withheld = self.credentials(settings);
        let secrets =
            Vec::from_iter(settings.env.extract_if(.., |name, _| settings.withheld.contains(name)));
        for name in &settings.withheld {
            self.build
                .say(&format!("{name} looks like a credential, so commands will not have it"));
        }
        if let Some(service) = settings.services.get_mut(START) {
            service.env.extend(secrets);
        }
    }

    /// Gives steps what the base withheld. Only its start command has kept the values.
    fn recover_credentials(&mut self, settings: &mut TemplateSettings) {
        for name in std::mem::take(&mut settings.withheld) {
            match settings.services.get(START).and_then(|start| start.env.get(&name)) {
                Some(value) => {
                    settings.env.insert(name.clone(), value.clone());
                    self.own_variables.insert(name);
                }
                None => self.build.say(&format!("the base did not keep {name}; set it again")),
            }
        }
    }

    /// Every tag moves, or none.
    async fn commit(&mut self, stage: &Stage) -> Result<()> {
        let mut made = Vec::new();
        for name in &self.build.names {
            let metadata = self.build.built.metadata();
            match self.builder.commit(stage, Some(name.snapshot_name()), metadata).await {
                Ok(snapshot) => made.push(snapshot.id),
                Err(error) => {
                    for id in made {
                        self.engine.delete_snapshot(id).await?;
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
