//! The options that declare a new sandbox's services.

use std::collections::BTreeSet;

use sandbank_api::{CreateSandbox, Error, Ready, Result, Service};

use super::parse_seconds;

#[derive(clap::Args, Clone)]
pub struct ServiceArguments {
    /// Keep this shell command running, and wait until it is ready
    #[arg(long, value_name = "NAME=COMMAND")]
    service: Vec<String>,
    /// Run the image's ENTRYPOINT and CMD, as the service `entrypoint`
    #[arg(long)]
    entrypoint: bool,
    /// How to tell that a service is ready: a port that accepts connections, or a command
    #[arg(long, value_name = "NAME=PORT|COMMAND")]
    ready: Vec<String>,
    /// How long these services may take to get ready [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    ready_timeout: Option<f64>,
    /// Start none of the template's or the manifest's services
    #[arg(long)]
    pub no_services: bool,
}

impl ServiceArguments {
    /// `request` has the manifest's services by now.
    pub fn apply(self, request: &mut CreateSandbox) -> Result<()> {
        if self.entrypoint || (request.entrypoint && !self.ready.is_empty()) {
            request.services.entry("entrypoint".into()).or_insert(Some(Service::default()));
        }
        let mut named = BTreeSet::new();
        for text in &self.service {
            let (name, command) = split("--service", text)?;
            if !named.insert(name) {
                return Err(Error::invalid(format!("--service names {name:?} twice")));
            }
            let service = Service { command: Some(command.into()), ..Service::default() };
            request.services.insert(name.into(), Some(service));
        }
        for text in &self.ready {
            let (name, check) = split("--ready", text)?;
            let service = request.services.get_mut(name).and_then(Option::as_mut);
            let unknown =
                || Error::invalid(format!("--ready names {name:?}, and no --service does"));
            service.ok_or_else(unknown)?.ready = Some(Ready::parse(check)?);
        }
        if self.ready_timeout.is_some() && request.services.is_empty() {
            return Err(Error::invalid("--ready-timeout needs --service or --entrypoint"));
        }
        for service in request.services.values_mut().flatten() {
            service.ready_timeout = self.ready_timeout.or(service.ready_timeout);
        }
        Ok(())
    }
}

fn split<'a>(option: &str, text: &'a str) -> Result<(&'a str, &'a str)> {
    let halves = text.split_once('=').map(|(name, rest)| (name.trim(), rest));
    halves
        .ok_or_else(|| Error::invalid(format!("{option} needs the service's name, and = after it")))
}
