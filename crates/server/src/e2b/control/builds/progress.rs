//! One tenant's builds on this node, with their logs. They are in memory only.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::http::StatusCode;
use parking_lot::Mutex;
use sandbank_api::now_ms;
use sandbank_engine::Cancel;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::e2b::control::built::Built;
use crate::e2b::control::reference::Reference;
use crate::e2b::control::time;
use crate::e2b::failure::{Failure, Outcome};

const MAX_RUNNING: usize = 64;
/// Of builds that do not run, the oldest are forgotten past either of these.
const MAX_REMEMBERED: usize = 1000;
const MAX_REMEMBERED_BYTES: usize = 32 << 20;
/// Past this, a log takes no more of commands' output.
const MAX_LOG_BYTES: usize = 4 << 20;
/// How many of its last lines a failure quotes.
const REASON_LINES: usize = 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Status {
    #[default]
    Waiting,
    Building,
    Ready,
    Error,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Error => "error",
        }
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

struct Entry {
    at_ms: u64,
    level: Level,
    step: Arc<str>,
    message: String,
}

impl Entry {
    fn describe(&self) -> Value {
        let Self { at_ms, level, step, message } = self;
        json!({ "timestamp": time(*at_ms), "level": level, "step": **step, "message": message })
    }
}

#[derive(Default)]
struct State {
    status: Status,
    /// `base`, a step's number from 1, or `finalize`. The SDKs find the program's line by it.
    step: Arc<str>,
    log: Vec<Entry>,
    log_bytes: usize,
    is_cut: bool,
    reason: Option<String>,
    cancel: Option<Cancel>,
}

impl State {
    fn add(&mut self, level: Level, message: String) {
        self.log_bytes += size_of::<Entry>() + message.len();
        self.log.push(Entry { at_ms: now_ms(), level, step: Arc::clone(&self.step), message });
    }
}

pub struct Build {
    pub built: Built,
    pub alias: String,
    /// The alias with each tag.
    pub names: Vec<Reference>,
    pub created_at_ms: u64,
    state: Mutex<State>,
}

impl Build {
    pub fn status(&self) -> Status {
        self.state.lock().status
    }

    pub fn enter(&self, step: &str, heading: String) {
        let mut state = self.state.lock();
        state.step = step.into();
        state.add(Level::Info, heading);
    }

    pub fn say(&self, line: &str) {
        let mut state = self.state.lock();
        if state.log_bytes < MAX_LOG_BYTES {
            state.add(Level::Info, line.into());
        } else if !std::mem::replace(&mut state.is_cut, true) {
            let limit = MAX_LOG_BYTES >> 20;
            state
                .add(Level::Warn, format!("The log is over {limit} MiB, and shows no more output"));
        }
    }

    pub fn succeed(&self) {
        let mut state = self.state.lock();
        state.add(Level::Info, "The template is ready".into());
        state.status = Status::Ready;
    }

    pub fn fail(&self, reason: String) {
        let mut state = self.state.lock();
        state.add(Level::Error, format!("Build failed: {}", reason.lines().next().unwrap_or("")));
        (state.status, state.reason) = (Status::Error, Some(reason));
    }

    /// The fields of a status that tell how far it is.
    pub fn describe(&self, offset: usize, limit: usize, level: Level) -> Value {
        let state = self.state.lock();
        let shown = state.log.iter().filter(|entry| entry.level >= level).skip(offset).take(limit);
        let reason = state.reason.as_ref().map(|message| {
            let last = &state.log[state.log.len().saturating_sub(REASON_LINES)..];
            let entries = last.iter().filter(|entry| entry.step == state.step).map(Entry::describe);
            json!({ "message": message, "step": *state.step, "logEntries": Vec::from_iter(entries) })
        });
        let entries = Vec::from_iter(shown.map(Entry::describe));
        json!({ "status": state.status.name(), "logEntries": entries, "reason": reason })
    }
}

/// Oldest first.
#[derive(Default)]
pub struct Builds(Mutex<VecDeque<Arc<Build>>>);

impl Builds {
    pub fn add(&self, built: Built, alias: String, names: Vec<Reference>) {
        let (mut all, mut count, mut bytes) = (self.0.lock(), 1, 0);
        for place in (0..all.len()).rev() {
            if all[place].status() != Status::Building {
                (count, bytes) = (count + 1, bytes + all[place].state.lock().log_bytes);
                if count > MAX_REMEMBERED || bytes > MAX_REMEMBERED_BYTES {
                    all.remove(place);
                }
            }
        }
        let (created_at_ms, state) = (now_ms(), Mutex::default());
        all.push_back(Arc::new(Build { built, alias, names, created_at_ms, state }));
    }

    pub fn of(&self, alias: &str) -> Vec<Arc<Build>> {
        self.0.lock().iter().filter(|build| build.alias == alias).cloned().collect()
    }

    pub fn find(&self, alias: &str, id: &str) -> Option<Arc<Build>> {
        self.of(alias).into_iter().find(|build| build.built.id == id)
    }

    /// False if it has begun before, as when a client repeats a request whose reply was lost.
    pub fn begin(&self, build: &Build, cancel: &Cancel) -> Outcome<bool> {
        let all = self.0.lock();
        if build.status() != Status::Waiting {
            return Ok(false);
        } else if all.iter().filter(|it| it.status() == Status::Building).count() >= MAX_RUNNING {
            // Harbor waits for its turn when it reads these words.
            let message =
                format!("this key has the maximum number of concurrent builds, {MAX_RUNNING}");
            return Err(Failure::invalid(message).with_status(StatusCode::TOO_MANY_REQUESTS));
        }
        let mut state = build.state.lock();
        (state.status, state.cancel) = (Status::Building, Some(cancel.clone()));
        Ok(true)
    }

    /// Cancels and forgets a template's builds. Says whether any had yet to end.
    pub fn forget(&self, alias: &str) -> bool {
        let mut was_under_way = false;
        for build in self.of(alias) {
            let state = build.state.lock();
            state.cancel.iter().for_each(Cancel::cancel);
            was_under_way |= matches!(state.status, Status::Waiting | Status::Building);
        }
        self.0.lock().retain(|build| build.alias != alias);
        was_under_way
    }
}
