//! `sandbank metrics`

use sandbank_api::{Metrics, Result};

use crate::signals;
use crate::stdio::{print_json, print_table, size, timestamp};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// Show the last hour, not only the present
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { id, all, json }: Arguments) -> Result<u8> {
    let samples = crate::client()?.sandbox(&id).metrics(&signals::control())?;
    let shown = if all { &samples } else { &samples[samples.len().saturating_sub(1)..] };
    let heading = ["TIME", "CPUS", "MEMORY", "CACHED", "DISK"].map(String::from);
    let rows = || [heading].into_iter().chain(shown.iter().map(row)).collect::<Vec<_>>();
    if json { print_json(&shown) } else { print_table(&rows()) }.map(|()| 0)
}

fn row(sample: &Metrics) -> [String; 5] {
    [
        timestamp(sample.at_ms as i64),
        format!("{:.2} of {}", sample.cpus_used, sample.cpus_total),
        format!("{} of {}", size(sample.memory_used), size(sample.memory_total)),
        size(sample.memory_cached),
        format!("{} of {}", size(sample.disk_used), size(sample.disk_total)),
    ]
}
