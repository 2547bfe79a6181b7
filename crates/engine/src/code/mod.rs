//! Code that runs in the image's Jupyter kernels.
//!
//! The server speaks no ZeroMQ. Each kernel has a bridge, a Python program that runs beside it as
//! the same user, and exchanges lines of JSON with the server.

mod context;
mod kernel;
mod run;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandbank_api::limits::{MAX_CONTEXTS, MAX_SCRIPT_BYTES};
use sandbank_api::{
    CodeContext, CodeEvent, CodeOutcome, CreateContext, DEFAULT_USER, Error, ErrorCode, RawPath,
    Result, RunCode, WORKSPACE, random_hex,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::commands::Commands;
use crate::history::History;
use crate::lender::{Lifecycle, OwnerRef};
use crate::machine::Machine;
use crate::record::{Note, Record};
use crate::settings::{check_environment, check_timeout};
use crate::{Cancel, detached};
use context::{Context, Definition, not_found};
use run::Run;

/// How a door wants the contexts that its calls make.
#[derive(Default)]
pub struct ContextStyle {
    /// In place of the sandbox's folder.
    pub cwd: Option<RawPath>,
    /// A picture that Pillow saves is also a result.
    pub shows_saved_images: bool,
}

/// The contexts outlast a restart of the server, though their variables do not.
#[derive(Default, Serialize, Deserialize)]
struct Stored(Vec<Definition>);

impl Note for Stored {
    const KEY: &'static str = "contexts";
}

/// The contexts of one sandbox.
pub struct Interpreter {
    owner: OwnerRef<dyn Lifecycle>,
    commands: Arc<Commands>,
    history: Arc<History>,
    stopping: Cancel,
    /// Oldest first.
    contexts: Mutex<Vec<Arc<Context>>>,
}

impl Interpreter {
    pub(crate) fn new(
        owner: OwnerRef<dyn Lifecycle>,
        record: &Record,
        commands: Arc<Commands>,
        history: Arc<History>,
        stopping: Cancel,
    ) -> Self {
        let Stored(stored) = record.notes.get().unwrap_or_default();
        let contexts = Mutex::new(stored.into_iter().map(|it| Context::new(it, true)).collect());
        Self { owner, commands, history, stopping, contexts }
    }

    /// Runs code to its end, and sends its output to `events`. A cancel interrupts it.
    pub async fn run(
        &self,
        request: RunCode,
        style: &ContextStyle,
        events: mpsc::Sender<CodeEvent>,
        cancel: &Cancel,
    ) -> Result<CodeOutcome> {
        let timeout = check_timeout(request.timeout)?;
        check_environment(&request.env)?;
        if request.code.len() > MAX_SCRIPT_BYTES {
            let message = format!("the code is longer than {} MiB", MAX_SCRIPT_BYTES >> 20);
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let machine = self.machine().await?;
        let context = match (&request.context, &request.language) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("give either a context or a language, not both"));
            }
            (Some(id), None) => self.get(id)?,
            (None, language) => {
                let mut like = CreateContext::default();
                like.language = language.clone();
                let mut definition = self.define(like, style)?;
                definition.info.id = definition.info.language.clone();
                self.ensure(definition, &machine, cancel).await?
            }
        };
        let (commands, history) = (Arc::clone(&self.commands), Arc::clone(&self.history));
        let run = Run {
            request,
            timeout,
            context,
            commands,
            history,
            machine,
            events,
            cancel: cancel.clone(),
        };
        tokio::select! {
            biased;
            outcome = detached(run.perform()) => outcome,
            () = async { cancel.cancelled().await; self.standstill().await } => {
                Err(Error::cancelled().after_changing("the code may have begun to run"))
            }
        }
    }

    /// Starts a kernel of its own for a new context.
    pub async fn create(
        &self,
        request: CreateContext,
        style: &ContextStyle,
        cancel: &Cancel,
    ) -> Result<CodeContext> {
        let definition = self.define(request, style)?;
        Ok(self.ensure(definition, &*self.machine().await?, cancel).await?.info().clone())
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<CodeContext> {
        self.contexts.lock().iter().map(|context| context.info().clone()).collect()
    }

    /// Interrupts the code that runs in a context, if any does, and waits until it has stopped.
    pub async fn interrupt(&self, id: &str, cancel: &Cancel) -> Result<CodeContext> {
        let context = self.get(id)?;
        let running = context.running.lock().clone();
        if let Some((interrupt, over)) = running.filter(|(_, over)| !over.is_cancelled()) {
            self.owner.get()?.require_running()?;
            interrupt.cancel();
            cancel.run_until_cancelled(over.cancelled()).await;
        }
        Ok(context.info().clone())
    }

    /// Ends a context's kernel. Its next run starts another.
    pub async fn restart(&self, id: &str) -> Result<CodeContext> {
        let context = self.get(id)?;
        context.reset().await;
        Ok(context.info().clone())
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        let context = self.get(id)?;
        self.store(|stored| stored.retain(|one| one.info.id != id)).await?;
        self.discard(&context).await;
        Ok(())
    }

    fn get(&self, id: &str) -> Result<Arc<Context>> {
        let found = self.contexts.lock().iter().find(|one| one.info().id == id).cloned();
        found.ok_or_else(|| not_found(id))
    }

    async fn machine(&self) -> Result<Arc<Machine>> {
        self.owner.get()?.ensure_running().await?;
        self.owner.machine().await
    }

    /// Resolves once no code can answer an interrupt. A paused kernel gets it when it resumes.
    async fn standstill(&self) {
        let is_running = || self.owner.get().is_ok_and(|owner| owner.require_running().is_ok());
        while is_running() && !self.stopping.is_cancelled() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    fn define(&self, request: CreateContext, style: &ContextStyle) -> Result<Definition> {
        let defaults = self.owner.get()?.defaults();
        let start = style.cwd.clone().or(defaults.cwd).unwrap_or_else(|| WORKSPACE.into());
        let cwd = request.cwd.map(|asked| asked.starting_at(Some(&start))).unwrap_or(start);
        let info = CodeContext {
            id: format!("cx{}", random_hex(8)),
            language: language_of(request.language.as_deref())?,
            cwd: cwd.absolute(),
            user: request.user.or(defaults.user).unwrap_or_else(|| DEFAULT_USER.into()),
        };
        Ok(Definition { info, shows_saved_images: style.shows_saved_images })
    }

    /// Gives the context with this id. If it is new, it stays only once its kernel has started.
    async fn ensure(
        &self,
        definition: Definition,
        machine: &Machine,
        cancel: &Cancel,
    ) -> Result<Arc<Context>> {
        let new = Context::new(definition.clone(), false);
        let mut slot = new.kernel.lock().await;
        loop {
            let existing = {
                let mut contexts = self.contexts.lock();
                match contexts.iter().find(|one| one.info().id == definition.info.id) {
                    Some(existing) => Arc::clone(existing),
                    None if contexts.len() >= MAX_CONTEXTS => {
                        let message = format!("the sandbox already has {MAX_CONTEXTS} contexts");
                        return Err(Error::new(ErrorCode::LimitExceeded, message));
                    }
                    None => break contexts.push(Arc::clone(&new)),
                }
            };
            // If another call is making it and fails, this one tries for itself.
            let settled = cancel.run_until_cancelled(existing.settled.cancelled()).await;
            settled.ok_or_else(Error::cancelled)?;
            if !existing.removed.is_cancelled() {
                return Ok(existing);
            }
        }
        let made = async {
            *slot = Some(new.start_kernel(&self.commands, machine, cancel).await?);
            self.store(|stored| stored.push(definition)).await
        };
        let made = made.await;
        drop(slot);
        if made.is_err() {
            self.discard(&new).await;
        }
        new.settled.cancel();
        made.map(|()| new)
    }

    async fn discard(&self, context: &Arc<Context>) {
        self.contexts.lock().retain(|one| !Arc::ptr_eq(one, context));
        context.removed.cancel();
        context.reset().await;
    }

    async fn store(&self, change: impl FnOnce(&mut Vec<Definition>) + Send) -> Result<()> {
        let change = Box::new(|record: &mut Record| {
            let mut stored: Stored = record.notes.get().unwrap_or_default();
            change(&mut stored.0);
            record.notes.set(&stored);
        });
        self.owner.get()?.update(change).await
    }
}

/// One spelling for each language. Jupyter allows a kernel's name the same characters.
fn language_of(given: Option<&str>) -> Result<String> {
    let name = given.unwrap_or_default().trim().to_ascii_lowercase();
    let is_plain =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+#".contains(&byte));
    if !is_plain || name.len() > 100 || name.starts_with('.') {
        return Err(Error::invalid(format!("{name:?} is not the name of a language or a kernel")));
    }
    Ok(match &*name {
        "" | "py" | "python3" => "python".into(),
        "js" => "javascript".into(),
        "ts" => "typescript".into(),
        _ => name,
    })
}
