//! `sandbank create`

use sandbank_api::{Error, Result};
use sandbank_client::{Control, Sandbox};

use super::update::LifetimeArguments;
use crate::arguments::{DefaultArguments, SandboxArguments, environment, parse_seconds};
use crate::copies::CopyArguments;
use crate::pull::pull_if_missing;
use crate::signals;
use crate::stdio::{note, print_json, print_line, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// A name of its own, which serves wherever its id does
    #[arg(long)]
    name: Option<String>,
    /// Time the sandbox out after this long, like 90s or 2h [default: the server's]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
    /// Set a variable for every command; a bare NAME passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// A note of your own, shown by `ls`
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_note)]
    metadata: Vec<(String, String)>,
    /// Make every command and file call a step of the log [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    track: Option<bool>,
    /// Print all about the sandbox, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    copies: CopyArguments,
    #[command(flatten)]
    lifetime: LifetimeArguments,
    #[command(flatten)]
    defaults: DefaultArguments,
    #[command(flatten)]
    sandbox: SandboxArguments,
}

pub fn parse_note(text: &str) -> Result<(String, String)> {
    let (key, value) =
        text.split_once('=').ok_or_else(|| Error::invalid("write it as KEY=VALUE"))?;
    Ok((key.to_owned(), value.to_owned()))
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let (mut request, manifest) = arguments.sandbox.request()?;
    (request.name, request.timeout) = (arguments.name, arguments.timeout);
    request.track = arguments.track.or(request.track).or(Some(true));
    arguments.lifetime.apply(&mut request.lifetime);
    arguments.defaults.apply(&mut request);
    request.env.extend(environment(&arguments.env)?);
    request.metadata = arguments.metadata.into_iter().collect();
    let copies = arguments.copies.read(&request, &manifest, true)?;
    let client = crate::client()?;
    pull_if_missing(&client, request.image.as_deref())?;
    tell(&copies.create(&client, request, &manifest, &signals::control())?, arguments.json)
}

pub fn warn(warnings: &[String]) {
    for warning in warnings {
        note(format_args!("warning: {}", printable(warning)));
    }
}

/// Prints the id of a new sandbox.
pub fn tell(sandbox: &Sandbox, json: bool) -> Result<u8> {
    warn(sandbox.warnings());
    let told = match json {
        true => sandbox.info(&signals::control()).and_then(|info| print_json(&info)),
        false => print_line(sandbox.id()),
    };
    // Nobody would delete a sandbox whose id they never saw.
    told.map(|()| 0).inspect_err(|_| drop(sandbox.delete(&Control::default())))
}
