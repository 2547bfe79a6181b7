//! `sandbank doctor`

use std::path::PathBuf;

use sandbank_api::{Result, Verdict, local};

use crate::stdio::{print_json, print_table};

#[derive(clap::Args)]
pub struct Arguments {
    /// The data folder to check [default: SANDBANK_DATA_DIR, else the XDG data folder]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let checks =
        sandbank_server::doctor(&arguments.data_dir.map_or_else(local::default_data_dir, Ok)?);
    let mut rows = Vec::new();
    for check in &checks {
        let verdict = match check.verdict {
            Verdict::Ok => "ok",
            Verdict::Limited => "limited",
            Verdict::Missing => "MISSING",
        };
        rows.push([verdict.into(), check.name.clone(), check.detail.clone()]);
        rows.extend(
            check
                .remedy
                .iter()
                .map(|remedy| [String::new(), String::new(), format!("-> {remedy}")]),
        );
    }
    if arguments.json { print_json(&checks) } else { print_table(&rows) }?;
    Ok(checks.iter().any(|check| check.verdict == Verdict::Missing).into())
}
