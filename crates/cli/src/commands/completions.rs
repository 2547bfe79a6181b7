//! `sandbank completions`

use clap::CommandFactory;
use sandbank_api::Result;

use crate::stdio::STDOUT;

#[derive(clap::Args)]
pub struct Arguments {
    shell: clap_complete::Shell,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut crate::Cli::command(), "sandbank", &mut script);
    STDOUT.send(&script).map(|()| 0)
}
