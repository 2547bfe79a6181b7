//! `sandbank update`

use std::time::Duration;

use sandbank_api::{Error, Lifetime, Limits, OnTimeout, Result, UpdateSandbox, parse_size};

use super::create::parse_note;
use crate::arguments::{SECRET_SYNTAX, environment, parse_seconds, secret_changes, secrets};
use crate::signals;
use crate::stdio::print_json;

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// The limit on memory, like 2GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The limit on processor time, in cores, like 0.5
    #[arg(long, value_name = "CORES")]
    cpus: Option<f64>,
    /// The limit on processes and threads
    #[arg(long, value_name = "COUNT")]
    processes: Option<u64>,
    /// Set a variable for later commands; a bare NAME passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Remove a variable
    #[arg(long, value_name = "NAME")]
    unset_env: Vec<String>,
    /// Add a secret, or change one, from your variable NAME
    #[arg(long, value_name = SECRET_SYNTAX)]
    secret: Vec<String>,
    /// Remove a secret
    #[arg(long, value_name = "NAME")]
    unset_secret: Vec<String>,
    /// Add a note, or change one
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_note)]
    metadata: Vec<(String, String)>,
    /// Remove a note
    #[arg(long, value_name = "KEY")]
    unset_metadata: Vec<String>,
    /// Time the sandbox out this long from now, like 90s or 2h, or never
    #[arg(long, value_name = "TIME", value_parser = parse_span)]
    timeout: Option<Span>,
    /// Make every command and file call a step of the log, or with =false stop
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    track: Option<bool>,
    #[command(flatten)]
    lifetime: LifetimeArguments,
    /// Print all about the sandbox, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args, Default, PartialEq)]
pub struct LifetimeArguments {
    /// What its timeout does to the sandbox
    #[arg(long, value_name = "ACTION")]
    on_timeout: Option<Action>,
    /// Let a command, or a connection to a port, resume it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_resume: Option<bool>,
    /// Delete it once it has been paused or stopped for this long, or never
    #[arg(long, value_name = "TIME", value_parser = parse_span)]
    retention: Option<Span>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    Delete,
    Pause,
    Stop,
}

/// Seconds, or never.
#[derive(Clone, Copy, PartialEq)]
struct Span(Option<f64>);

fn parse_span(text: &str) -> Result<Span> {
    (text != "never").then(|| parse_seconds(text)).transpose().map(Span)
}

impl LifetimeArguments {
    pub fn apply(self, lifetime: &mut Lifetime) {
        lifetime.on_timeout = match self.on_timeout {
            Some(Action::Delete) => OnTimeout::Delete,
            Some(Action::Pause) => OnTimeout::Pause,
            Some(Action::Stop) => OnTimeout::Stop,
            None => lifetime.on_timeout,
        };
        lifetime.auto_resume = self.auto_resume.unwrap_or(lifetime.auto_resume);
        lifetime.retention = self.retention.map_or(lifetime.retention, |span| span.0);
    }
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let Arguments { memory, cpus, processes, metadata, unset_metadata, lifetime, .. } = arguments;
    let to_duration = |Span(seconds)| seconds.map(Duration::try_from_secs_f64).transpose();
    let timeout = arguments.timeout.map(to_duration).transpose();
    let timeout = timeout.map_err(|error| Error::invalid(format!("--timeout: {error}")))?;
    let mut request = UpdateSandbox::default();
    request.limits = Limits { memory, cpus, processes, disk: None };
    request.track = arguments.track;
    request.env.extend(arguments.unset_env.into_iter().map(|name| (name, None)));
    request.env.extend(environment(&arguments.env)?.into_iter().map(|(name, to)| (name, Some(to))));
    request.secrets.extend(arguments.unset_secret.into_iter().map(|name| (name, None)));
    request.secrets.extend(secret_changes(secrets(&arguments.secret)?));

    let (sandbox, control) = (crate::client()?.sandbox(&arguments.id), signals::control());
    let before = sandbox.info(&control)?;
    if !(metadata.is_empty() && unset_metadata.is_empty()) {
        let kept = before.metadata.into_iter().filter(|(key, _)| !unset_metadata.contains(key));
        request.metadata = Some(kept.chain(metadata).collect());
    }
    if lifetime != LifetimeArguments::default() {
        lifetime.apply(request.lifetime.insert(before.lifetime));
    }
    let mut after = sandbox.update(&request, &control)?;
    if let Some(timeout) = timeout {
        let set = sandbox.set_timeout(timeout, &control);
        after = set.map_err(|error| error.after_changing("any other changes are made"))?;
    }
    if arguments.json { print_json(&after) } else { Ok(()) }.map(|()| 0)
}
