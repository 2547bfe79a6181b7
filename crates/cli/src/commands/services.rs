//! `sandbank services`

use sandbank_api::{Error, ErrorCode, Result, ServiceInfo, StartServices};

use crate::signals;
use crate::stdio::{print_json, print_line, print_table, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// Print the recent output of this service
    name: Option<String>,
    /// End the service, start it again, and wait until it is ready
    #[arg(long, requires = "name")]
    restart: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { id, name, restart, json }: Arguments) -> Result<u8> {
    let (sandbox, control) = (crate::client()?.sandbox(&id), signals::control());
    let mut request = StartServices::default();
    request.restart = name.clone();
    let services = match restart {
        true => sandbox.start_services(&request, &control)?,
        false => sandbox.services(&control)?,
    };
    let Some(name) = name.filter(|_| !restart) else {
        let heading = ["NAME", "STATE", "RESTARTS", "COMMAND", "ERROR"].map(String::from);
        let rows: Vec<_> = [heading].into_iter().chain(services.iter().map(row)).collect();
        return if json { print_json(&services) } else { print_table(&rows) }.map(|()| 0);
    };
    let service = services.iter().find(|service| service.name == name).ok_or_else(|| {
        Error::new(ErrorCode::NotFound, format!("the sandbox has no service {name:?}"))
    })?;
    match json {
        true => print_json(service)?,
        false => service.output.lines().try_for_each(|line| print_line(printable(line)))?,
    }
    Ok(0)
}

fn row(service: &ServiceInfo) -> [String; 5] {
    [
        printable(&service.name),
        format!("{:?}", service.state).to_lowercase(),
        service.restarts.to_string(),
        printable(&service.command),
        printable(service.error.as_deref().unwrap_or("-")),
    ]
}
