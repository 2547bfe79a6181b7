//! `sandbank export`

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use sandbank_api::{Compression, Error, ExportSnapshot, Result};

use crate::arguments::{Format, raw};
use crate::output::write_whole;
use crate::progress::{tell_skipped, with_bar};
use crate::stdio::STDOUT;

#[derive(clap::Args)]
pub struct Arguments {
    /// The snapshot's id or name
    snapshot: String,
    /// The tar to make, or - for standard output
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Only all that is in this folder, as a plain tar [default: the whole snapshot, for `import`]
    #[arg(long)]
    path: Option<OsString>,
    /// Compress the tar [default: by FILE's ending: .gz, .tgz, .zst or .tzst]
    #[arg(long, value_name = "FORMAT")]
    compress: Option<Format>,
}

pub fn main(Arguments { snapshot, file, path, compress }: Arguments) -> Result<u8> {
    let to_stdout = file == Path::new("-");
    if to_stdout && STDOUT.is_terminal() {
        return Err(Error::invalid("a tar is not for a terminal; name a file, or redirect it"));
    }
    let mut request = ExportSnapshot::default();
    request.path = path.as_deref().map(raw);
    request.compression = match (compress, file.extension().and_then(|ending| ending.to_str())) {
        (Some(format), _) => format.into(),
        (None, Some("gz" | "tgz")) => Compression::Gzip,
        (None, Some("zst" | "tzst")) => Compression::Zstd,
        (None, _) => Compression::None,
    };
    let snapshot = crate::client()?.snapshot(&snapshot);
    let export =
        |into: &mut dyn Write| with_bar(|control| snapshot.export(&request, into, control));
    tell_skipped(&if to_stdout { export(&mut { STDOUT }) } else { write_whole(&file, export) }?);
    Ok(0)
}
