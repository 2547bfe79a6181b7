//! `sandbank serve` and `doctor` in a build that is only a client.

use std::ffi::OsString;

use sandbank_api::Result;
use sandbank_api::local::{EXIT_NO_SERVER, NO_SERVER};

use crate::stdio::note;

#[derive(clap::Args)]
#[command(after_help = NO_SERVER)]
pub struct Arguments {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _any: Vec<OsString>,
}

pub fn main(_: Arguments) -> Result<u8> {
    note(NO_SERVER);
    Ok(EXIT_NO_SERVER as u8)
}
