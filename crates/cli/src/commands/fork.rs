//! `sandbank fork`

use sandbank_api::{ForkSandbox, Result};

use super::create::{parse_note, tell};
use crate::arguments::parse_seconds;
use crate::signals;

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox whose files, variables, grants and limits the new one gets
    id: String,
    /// The fork's own name
    #[arg(long)]
    name: Option<String>,
    /// Take the files from this snapshot [default: as they are now]
    #[arg(long)]
    snapshot: Option<String>,
    /// Time the fork out after this long, like 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
    /// A note of your own, added to the original's
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_note)]
    metadata: Vec<(String, String)>,
    /// Print all about the fork, as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { id, name, snapshot, timeout, metadata, json }: Arguments) -> Result<u8> {
    let mut request = ForkSandbox::default();
    (request.name, request.snapshot, request.timeout) = (name, snapshot, timeout);
    request.metadata = metadata.into_iter().collect();
    tell(&crate::client()?.sandbox(&id).fork(&request, &signals::control())?, json)
}
