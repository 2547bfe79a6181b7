//! `sandbank create`

use sandbank_api::{Error, Result};
use sandbank_client::Control;

use crate::arguments::{SandboxArguments, environment, parse_seconds};
use crate::signals;
use crate::stdio::{print_json, print_line};

#[derive(clap::Args)]
pub struct Arguments {
    /// Delete the sandbox after this long, like 90s or 2h [default: the server's]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
    /// Set a variable for every command; a bare NAME passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// A note of your own, shown by `ls`
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_note)]
    metadata: Vec<(String, String)>,
    /// Print all about the sandbox, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: SandboxArguments,
}

fn parse_note(text: &str) -> Result<(String, String)> {
    let (key, value) =
        text.split_once('=').ok_or_else(|| Error::invalid("write it as KEY=VALUE"))?;
    Ok((key.to_owned(), value.to_owned()))
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let mut request = arguments.sandbox.request()?;
    request.timeout = arguments.timeout;
    request.env = environment(&arguments.env)?;
    request.metadata = arguments.metadata.into_iter().collect();
    let control = signals::control();
    let sandbox = crate::client()?.create(&request, &control)?;
    let told = match arguments.json {
        true => sandbox.info(&control).and_then(|info| print_json(&info)),
        false => print_line(sandbox.id()),
    };
    // Nobody would delete a sandbox whose id they never saw.
    told.map(|()| 0).inspect_err(|_| drop(sandbox.delete(&Control::default())))
}
