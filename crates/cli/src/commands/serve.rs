//! `sandbank serve`

use std::path::PathBuf;

use sandbank_api::local::EXIT_DATA_DIR_IN_USE;
use sandbank_api::{ErrorCode, Result};
use sandbank_server::ServeOptions;

use crate::stdio::note;

#[derive(clap::Args)]
pub struct Arguments {
    /// The address to listen on; port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Where sandboxes are kept [default: SANDBANK_DATA_DIR, else the XDG data folder]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where snapshots are kept: a file://, s3://, gs:// or az:// URL [default: in the data folder]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// A config file, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Listen only on the Unix socket, and end when idle
    #[arg(long, hide = true, conflicts_with = "listen")]
    private: bool,
}

pub fn main(Arguments { listen, data_dir, store, config, private }: Arguments) -> Result<u8> {
    match sandbank_server::serve(ServeOptions { listen, data_dir, store, config, private }) {
        Err(error) if error.code == ErrorCode::Busy => {
            note(error);
            Ok(EXIT_DATA_DIR_IN_USE as u8)
        }
        result => result.map(|()| 0),
    }
}
