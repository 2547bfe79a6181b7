//! `sandbank import`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Error, ImportSnapshot, RawPath, Result};

use super::snapshot::tell;
use crate::progress::with_bar;
use crate::stdio::Stdin;

#[derive(clap::Args)]
pub struct Arguments {
    /// A tar, or - for standard input. One that `export` did not make becomes /workspace
    file: PathBuf,
    /// The snapshot's name [default: the one it was exported with]
    #[arg(long)]
    name: Option<String>,
    /// Print all about the snapshot, as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { file, name, json }: Arguments) -> Result<u8> {
    let shown = RawPath::from(&*file);
    let mut source: Box<dyn Read> = match &*file {
        path if path == Path::new("-") => Box::new(Stdin),
        path if path.is_dir() => {
            return Err(Error::invalid(format!("{shown} is a folder, not a tar")));
        }
        path => Box::new(File::open(path).during(shown)?),
    };
    let mut request = ImportSnapshot::default();
    request.name = name;
    let client = crate::client()?;
    tell(&with_bar(|control| client.import_snapshot(&request, &mut source, control))?, json)
}
