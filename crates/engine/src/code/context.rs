//! A context: a place for one kernel, which starts when it is first needed and after it has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use sandbank_api::{CodeContext, Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};

use super::kernel::{self, Kernel, START_TIMEOUT};
use crate::commands::{Command, Commands};
use crate::machine::Machine;
use crate::{Cancel, unless_cancelled};

/// A stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub info: CodeContext,
    pub shows_saved_images: bool,
}

pub struct Context {
    pub definition: Definition,
    /// Runs take turns by this lock, in the order of their arrival.
    pub kernel: tokio::sync::Mutex<Option<Kernel>>,
    /// The kernel's process, to end it out of turn.
    process: Mutex<Option<Arc<Command>>>,
    /// For the run under way: the first token interrupts it, and the second tells of its end.
    pub running: Mutex<Option<(Cancel, Cancel)>>,
    /// Code has run here, and no caller has heard that its variables are gone.
    pub has_state: AtomicBool,
    /// Its first kernel has started, or has failed to.
    pub settled: Cancel,
    pub removed: Cancel,
}

impl Context {
    pub fn new(definition: Definition, was_stored: bool) -> Arc<Self> {
        let settled = Cancel::new();
        if was_stored {
            settled.cancel();
        }
        Arc::new(Self {
            definition,
            kernel: tokio::sync::Mutex::default(),
            process: Mutex::default(),
            running: Mutex::default(),
            has_state: was_stored.into(),
            settled,
            removed: Cancel::new(),
        })
    }

    pub fn info(&self) -> &CodeContext {
        &self.definition.info
    }

    pub fn holds(&self, kernel: &Kernel) -> bool {
        self.process.lock().as_ref().is_some_and(|own| Arc::ptr_eq(own, &kernel.process))
    }

    pub async fn start_kernel(
        &self,
        commands: &Arc<Commands>,
        machine: &Machine,
        cancel: &Cancel,
    ) -> Result<Kernel> {
        self.kill_kernel().await;
        let Definition { info, shows_saved_images } = &self.definition;
        let mut kernel = Kernel::new(commands.start_unlisted(Kernel::command(info), cancel).await?);
        let boot = async {
            tokio::select! {
                biased;
                () = self.removed.cancelled() => Err(not_found(&info.id)),
                booted = kernel.boot(&info.language, *shows_saved_images) => booted,
                () = machine.until(Some(machine.clock() + START_TIMEOUT)) => {
                    let language = &info.language;
                    let message = format!("the {language} kernel did not start in {START_TIMEOUT:?}");
                    Err(Error::new(ErrorCode::Timeout, message))
                }
            }
        };
        let mut booted = unless_cancelled(cancel, boot).await;
        *self.process.lock() = Some(Arc::clone(&kernel.process));
        if self.removed.is_cancelled() {
            booted = Err(not_found(&info.id));
        }
        if booted.is_err() {
            self.kill_kernel().await;
        }
        booted.map(|()| kernel)
    }

    pub async fn kill_kernel(&self) {
        let process = self.process.lock().take();
        if let Some(process) = process {
            kernel::kill(process).await;
        }
    }

    /// As [`Self::kill_kernel`], where a caller knows that the variables go.
    pub async fn reset(&self) {
        self.has_state.store(false, Ordering::Release);
        self.kill_kernel().await;
    }
}

pub fn not_found(id: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("the sandbox has no context {id:?}"))
}
