//! What the user sees of a transfer.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use sandbank_api::{Result, TransferReport};
use sandbank_client::Control;
use sandbank_manifest::CredentialScreen;

use crate::signals;
use crate::stdio::{note, printable};

/// A transfer that ends sooner shows no bar.
const QUIET_START: Duration = Duration::from_millis(500);

/// Runs `transfer` with a bar on standard error, if that is a terminal and it takes a while.
pub fn with_bar<T>(transfer: impl FnOnce(&Control) -> Result<T>) -> Result<T> {
    with_bar_in(&signals::control(), transfer)
}

/// As [`with_bar`], for a transfer that `control` stops.
pub fn with_bar_in<T>(
    control: &Control,
    transfer: impl FnOnce(&Control) -> Result<T>,
) -> Result<T> {
    let mut control = control.clone();
    let bar = Arc::new(OnceLock::new());
    if io::stderr().is_terminal() {
        let (bar, began) = (bar.clone(), Instant::now());
        control.progress = Some(Arc::new(move |done, total| {
            if began.elapsed() > QUIET_START {
                bar.get_or_init(|| new_bar(done, total)).set_position(done);
            }
            Ok(())
        }));
    }
    let result = transfer(&control);
    bar.get().inspect(|bar| bar.finish_and_clear());
    result
}

fn new_bar(done: u64, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (
            ProgressBar::new(total),
            "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bar.with_style(style).with_position(done);
    bar.reset_eta();
    bar
}

/// A bar for each layer of an image, on standard error if that is a terminal.
#[derive(Default)]
pub struct LayerBars {
    all: MultiProgress,
    by_layer: HashMap<String, ProgressBar>,
}

impl LayerBars {
    pub fn show(&mut self, layer: &str, done: u64, total: u64) {
        let bar = self.by_layer.entry(layer.into()).or_insert_with(|| {
            let style =
                ProgressStyle::with_template("{prefix} {wide_bar} {bytes:>11} of {total_bytes:11}");
            let bar = self.all.add(ProgressBar::new(total));
            let bar = bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            bar.with_prefix(short_digest(layer))
        });
        bar.set_position(done);
    }
}

pub fn short_digest(digest: &str) -> String {
    let digits = digest.split_once(':').map_or(digest, |(_, digits)| digits);
    printable(&digits.chars().take(12).collect::<String>())
}

/// Names the credentials that `--copy` left out.
pub fn tell_withheld(screen: &CredentialScreen) {
    let withheld = screen.withheld();
    withheld.iter().for_each(|(path, what)| note(what.describe(path)));
    if !withheld.is_empty() {
        note("to bring one in, pass --include PATH");
    }
}

/// Names what was skipped. What the user excluded is only counted, lest it bury the surprises.
pub fn tell_skipped(report: &TransferReport) {
    let (excluded, others): (Vec<_>, Vec<_>) =
        report.skipped.iter().partition(|skipped| skipped.reason == "excluded");
    if !excluded.is_empty() {
        note(format_args!("skipped {} by --exclude", excluded.len()));
    }
    for skipped in others {
        note(format_args!("skipped {}: {}", skipped.path, printable(&skipped.reason)));
    }
    let unlisted = report.skipped_count.saturating_sub(report.skipped.len() as u64);
    if unlisted > 0 {
        note(format_args!("skipped {unlisted} more"));
    }
}
