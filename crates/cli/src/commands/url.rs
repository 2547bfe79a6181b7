//! `sandbank url`

use sandbank_api::Result;

use crate::signals;
use crate::stdio::{print_json, print_line, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// What follows the host in the URL
    #[arg(default_value = "/")]
    path: String,
    /// Let in anyone who can reach the server, with no token
    #[arg(long, conflicts_with = "private")]
    public: bool,
    /// Demand the token again
    #[arg(long)]
    private: bool,
    /// Print the URL and the token apart, as JSON
    #[arg(long, conflicts_with = "path")]
    json: bool,
}

pub fn main(Arguments { id, port, path, public, private, json }: Arguments) -> Result<u8> {
    let (sandbox, control) = (crate::client()?.sandbox(&id), signals::control());
    let public = (public || private).then_some(public);
    match json {
        true => print_json(&sandbox.port(port, public, &control)?),
        false => print_line(printable(&sandbox.url(port, &path, public, &control)?)),
    }
    .map(|()| 0)
}
