//! The sandboxes that an agent may touch: the one that it was given, and its forks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandbank_api::{
    CreateSandbox, Error, ErrorCode, ForkSandbox, ReadLog, Result, SandboxState, TakeSnapshot,
    UpdateSandbox, is_sandbox_id,
};
use sandbank_client::{Client, Control, Sandbox};
use sandbank_manifest::Manifest;

use crate::arguments::secret_changes;
use crate::commands::create::warn;
use crate::copies::Copies;
use crate::stdio::note;

/// How the first sandbox is made, if there is none of the request's name.
pub struct Plan {
    pub request: CreateSandbox,
    pub manifest: Manifest,
    pub copies: Copies,
}

pub struct Workshop {
    client: Client,
    plan: Plan,
    /// Empty until the first call, since hosts start servers that they never use.
    places: Mutex<Vec<Arc<Place>>>,
    /// The agent's names for snapshots. In the store, they would be taken for the user's own.
    names: Mutex<HashMap<String, String>>,
}

pub struct Place {
    pub sandbox: Sandbox,
    /// The snapshot of how the agent found it.
    pub start: String,
    is_new: bool,
    /// Earlier steps are not the agent's, so a plain `undo` stops here.
    pub since_ms: u64,
    turn: Mutex<()>,
}

/// One sandbox, for one call.
pub struct Bench<'a> {
    workshop: &'a Workshop,
    place: Arc<Place>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives a snapshot of the present, and a time that is after all steps so far.
fn mark(sandbox: &Sandbox, control: &Control) -> Result<(String, u64)> {
    let (mut automatic, mut newest) = (TakeSnapshot::default(), ReadLog::default());
    (automatic.automatic, newest.limit, newest.max_changes) = (true, Some(1), Some(0));
    let start = sandbox.snapshot(&automatic, control)?.id;
    Ok((start, sandbox.log(&newest, control)?.last().map_or(0, |step| step.at_ms + 1)))
}

impl Place {
    fn new(sandbox: Sandbox, is_new: bool, control: &Control) -> Result<Arc<Self>> {
        let undo = |error| if is_new { sandbox.delete_after(error, control) } else { error };
        let (start, since_ms) = mark(&sandbox, control).map_err(undo)?;
        Ok(Arc::new(Self { sandbox, start, is_new, since_ms, turn: Mutex::default() }))
    }
}

impl Workshop {
    pub fn new(client: Client, plan: Plan) -> Self {
        Self { client, plan, places: Mutex::default(), names: Mutex::default() }
    }

    pub fn bench(&self, id: Option<&str>, control: &Control) -> Result<Bench<'_>> {
        let mut places = lock(&self.places);
        if places.is_empty() {
            places.push(self.first(control)?);
        }
        let place = places.iter().find(|place| id.is_none_or(|id| id == place.sandbox.id()));
        let foreign = || Error::invalid("sandbox must be an id that fork has given");
        Ok(Bench { workshop: self, place: Arc::clone(place.ok_or_else(foreign)?) })
    }

    fn first(&self, control: &Control) -> Result<Arc<Place>> {
        let Plan { request, manifest, copies } = &self.plan;
        if let Some(name) = &request.name {
            match self.client.sandbox(name).info(control) {
                Err(error) if error.code == ErrorCode::SandboxGone && !is_sandbox_id(name) => {}
                found => {
                    let found = found?;
                    let sandbox = self.client.sandbox(&found.id);
                    if let Some(mut rules) = request.network.clone() {
                        if !request.replace_network {
                            rules = rules.over(sandbox.network(control)?.into());
                        }
                        sandbox.set_network(&rules, control)?;
                    }
                    if found.state != SandboxState::Running {
                        sandbox.resume(control)?;
                    }
                    let mut update = UpdateSandbox::default();
                    update.track = Some(true);
                    update.secrets = secret_changes(request.secrets.clone());
                    sandbox.update(&update, control)?;
                    return Place::new(sandbox, false, control);
                }
            }
        }
        let sandbox = copies.create(&self.client, request.clone(), manifest, control)?;
        warn(sandbox.warnings());
        note(format_args!("working in the sandbox {}", sandbox.id()));
        Place::new(sandbox, true, control)
    }

    pub fn close(&self, delete: bool) -> Result<()> {
        let places = lock(&self.places);
        let made = places.iter().filter(|place| delete && place.is_new);
        let outcomes: Vec<_> =
            made.map(|place| place.sandbox.delete(&Control::default())).collect();
        outcomes.into_iter().collect()
    }
}

impl std::ops::Deref for Bench<'_> {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.place
    }
}

impl Bench<'_> {
    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    pub fn is_own_sandbox(&self, id: &str) -> bool {
        lock(&self.workshop.places).iter().any(|place| place.sandbox.id() == id)
    }

    pub fn fork(&self, request: &ForkSandbox, control: &Control) -> Result<String> {
        let place = Place::new(self.sandbox.fork(request, control)?, true, control)?;
        lock(&self.workshop.places).push(Arc::clone(&place));
        Ok(place.sandbox.id().into())
    }

    pub fn name(&self, name: String, snapshot: String) {
        lock(&self.workshop.names).insert(name, snapshot);
    }

    /// The id of a snapshot, if it is of one of the agent's sandboxes.
    pub fn own_snapshot(&self, id_or_name: &str, control: &Control) -> Result<String> {
        let named = lock(&self.workshop.names).get(id_or_name).cloned();
        let info =
            self.workshop.client.snapshot(named.as_deref().unwrap_or(id_or_name)).info(control)?;
        match info.sandbox.is_some_and(|id| self.is_own_sandbox(&id)) {
            true => Ok(info.id),
            false => {
                Err(Error::invalid(format!("{id_or_name:?} is a snapshot of another sandbox")))
            }
        }
    }
}
