//! `sandbank shell`

use sandbank_api::Result;

use crate::execution::{self, CommandArguments};

pub const BEST_SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];

#[derive(clap::Args)]
pub struct Arguments {
    id: String,
    #[command(flatten)]
    command: CommandArguments,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let request = arguments.command.request(&BEST_SHELL.map(Into::into))?;
    execution::run(&crate::client()?.sandbox(&arguments.id), &request).map(|ended| ended.status)
}
