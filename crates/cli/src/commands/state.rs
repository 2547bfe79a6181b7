//! `sandbank pause`, `stop` and `resume`

use sandbank_api::{Result, SandboxInfo};
use sandbank_client::{Control, Sandbox};

use crate::{failure, signals};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

pub fn main(
    arguments: Arguments,
    change: fn(&Sandbox, &Control) -> Result<SandboxInfo>,
) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    failure::for_each(&arguments.ids, |id| change(&client.sandbox(id), &control).map(drop))
}
