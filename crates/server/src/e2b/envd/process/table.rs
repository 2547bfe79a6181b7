//! The processes that were started through this door, by pid and by tag.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sandbank_engine::Command;
use serde::{Deserialize, Serialize};

use crate::e2b::envd::connect::{Call, number};
use crate::e2b::envd::{Code, Result};

/// How long after its end a process can still be asked how it ended.
const AFTERLIFE: Duration = Duration::from_secs(30);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Selector {
    #[serde(deserialize_with = "number")]
    pid: Option<u32>,
    tag: Option<String>,
}

/// What the service lists of it.
#[derive(Serialize)]
pub struct Listed {
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
    config: Config,
    #[serde(skip)]
    pub has_terminal: bool,
    #[serde(skip)]
    pub was_signalled: AtomicBool,
    #[serde(skip)]
    run: u64,
}

pub struct Process {
    pub command: Arc<Command>,
    pub listed: Arc<Listed>,
}

/// Oldest first. The engine decides how long an ended command is kept.
#[derive(Default)]
struct Table(Mutex<Vec<(Weak<Command>, Arc<Listed>)>>);

impl Process {
    pub fn add(call: &Call, command: Arc<Command>, config: Config, tag: Option<String>) -> Self {
        let (info, run, was_signalled) = (command.info(), call.run(), AtomicBool::new(false));
        let listed = Arc::new(Listed {
            pid: info.pid,
            tag,
            config,
            has_terminal: info.pty,
            was_signalled,
            run,
        });
        let table = call.sandbox.door_state::<Table>();
        let mut table = table.0.lock();
        table.retain(|(command, _)| command.strong_count() > 0);
        table.push((Arc::downgrade(&command), Arc::clone(&listed)));
        Self { command, listed }
    }

    /// Those that run or have just ended, oldest first.
    pub fn recent(call: &Call) -> Vec<Self> {
        let (table, run) = (call.sandbox.door_state::<Table>(), call.run());
        let table = table.0.lock();
        let recent = table.iter().filter_map(|(command, listed)| {
            let command = command.upgrade().filter(|_| listed.run == run)?;
            let is_recent = command.output_closed_at().is_none_or(|at| at.elapsed() < AFTERLIFE);
            is_recent.then(|| Self { command, listed: Arc::clone(listed) })
        });
        recent.collect()
    }

    /// It counts as running while its children hold its output open, unless it was signalled.
    pub fn is_running(&self) -> bool {
        let was_signalled = self.listed.was_signalled.load(Ordering::Relaxed);
        self.command.output_closed_at().is_none()
            && !(was_signalled && self.command.info().exit.is_some())
    }
}

impl Selector {
    pub fn running(&self, call: &Call) -> Result<Process> {
        self.newest(call, Process::is_running)
    }

    pub fn running_or_just_ended(&self, call: &Call) -> Result<Process> {
        self.running(call).or_else(|_| self.newest(call, |_| true))
    }

    fn newest(&self, call: &Call, is_wanted: fn(&Process) -> bool) -> Result<Process> {
        let name = match (self.pid, &self.tag) {
            (Some(pid), _) => format!("pid {pid}"),
            (None, Some(tag)) => format!("tag {tag}"),
            (None, None) => return Err(Code::Unimplemented.with("invalid selector: no pid or tag")),
        };
        let is_named =
            |listed: &Listed| self.pid.map_or(listed.tag == self.tag, |it| it == listed.pid);
        let mut recent = Process::recent(call).into_iter();
        let found = recent.rfind(|process| is_named(&process.listed) && is_wanted(process));
        found.ok_or_else(|| Code::NotFound.with(format!("process with {name} not found")))
    }
}
