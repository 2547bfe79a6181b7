//! The tool that lists a sandbox's steps.

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{LogEntry, ReadLog, Result};
use sandbank_client::Control;
use serde::Deserialize;

use super::bounded::{MAX_BYTES, MAX_LINE_BYTES};
use super::{Action, Bench};
use crate::steps::{describe, remarks};
use crate::summary::of_step;

const DEFAULT_STEPS: u64 = 20;
const MAX_STEPS: u64 = 200;
const MAX_LISTED: usize = 10;
/// Enough to say where a step's noise is.
const MAX_CHANGES: u64 = 500;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Log {
    /// Only the steps that changed this file, or something in this folder.
    path: Option<String>,
    /// How many of the newest steps. The default is 20, and the most is 200.
    limit: Option<u64>,
    /// Only the steps before the one with this id.
    older_than: Option<String>,
}

impl Action for Log {
    const NAME: &str = "log";
    const DESCRIPTION: &str =
        "List the steps taken in the sandbox, oldest first, each with its id and what it changed.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let most = self.limit.unwrap_or(DEFAULT_STEPS).clamp(1, MAX_STEPS);
        let mut request = ReadLog::default();
        (request.path, request.older_than) = (self.path.map(Into::into), self.older_than);
        // One more than is shown, to learn whether there are older ones.
        (request.limit, request.max_changes) = (Some(most + 1), Some(MAX_CHANGES));
        let (mut text, mut oldest) = (String::new(), "");
        let log = bench.sandbox.log(&request, control)?;
        for (count, entry) in (0..).zip(log.iter().rev()) {
            let told = tell(entry);
            if count == most || (count > 0 && text.len() + told.len() > MAX_BYTES) {
                return Ok(format!("[cut: for earlier steps, give older_than {oldest}]\n{text}"));
            }
            (text, oldest) = (told + &text, &entry.id);
        }
        Ok(if text.is_empty() { "[no steps]".into() } else { text })
    }
}

fn tell(entry: &LogEntry) -> String {
    let (event, mut detail) = describe(entry);
    detail.truncate(detail.floor_char_boundary(MAX_LINE_BYTES));
    let mut lines = vec![format!("{} {event} {detail}", entry.id)];
    lines.extend(remarks(entry).into_iter().chain(of_step(entry, MAX_LISTED)));
    lines.join("\n  ") + "\n"
}
