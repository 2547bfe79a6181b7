//! The tools that run a program in the sandbox.

use std::io::Write;

use rmcp::schemars::{self, JsonSchema};
use sandbank_api::{Error, Exit, Result, StartCommand};
use sandbank_client::{Control, Output, Stdin};
use serde::Deserialize;

use super::bounded::{Ends, Lines};
use super::history::changes;
use super::{Action, Bench};
use crate::steps::uncovered;

const DEFAULT_SECONDS: f64 = 120.0;
const MAX_MATCHES: u64 = 200;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// A bash script.
    command: String,
    /// The folder to start in. The default is the working folder.
    cwd: Option<String>,
    /// Seconds after which it is killed, with its children. The default is 120.
    timeout: Option<f64>,
}

impl Action for Run {
    const NAME: &str = "run";
    const DESCRIPTION: &str =
        "Run a shell command. Gives its exit code, its output and the files that it changed.";
    const CHANGES_FILES: bool = true;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let mut request = StartCommand::default();
        (request.script, request.cwd) = (Some(self.command.into()), self.cwd.map(Into::into));
        (request.timeout, request.track) = (self.timeout.or(Some(DEFAULT_SECONDS)), true);
        let (mut id, mut outputs) = (String::new(), [Ends::default(), Ends::default()]);
        let mut keep = |output| {
            match output {
                Output::Started(info) => id = info.id,
                Output::Stdout(bytes) => outputs[0].push(&bytes),
                Output::Stderr(bytes) => outputs[1].push(&bytes),
                _ => {}
            }
            Ok(())
        };
        let mut text = ending(bench.sandbox.run(&request, Stdin::None, &mut keep, control)?);
        for (name, output) in ["stdout", "stderr"].into_iter().zip(outputs.map(Ends::text)) {
            if !output.is_empty() {
                text += &format!("\n--- {name}\n{}", output.strip_suffix('\n').unwrap_or(&output));
            }
        }
        let changed = changed_by(bench, &id, control);
        Ok(text
            + "\n--- "
            + &changed.unwrap_or_else(|error| format!("its changes are not known: {error}")))
    }
}

fn ending(exit: Exit) -> String {
    let cause = match exit {
        Exit { timed_out: true, .. } => " (killed at its timeout)",
        Exit { out_of_memory: true, .. } => " (out of memory)",
        _ => "",
    };
    format!("exit code {}{cause}", exit.code)
}

fn changed_by(bench: &Bench, command: &str, control: &Control) -> Result<String> {
    let info = bench.sandbox.command(command).info(control)?;
    let untracked = || info.gap.map_or_else(|| Error::internal("it was not tracked"), |gap| *gap);
    let tracking = *info.tracking.ok_or_else(untracked)?;
    let after = tracking.after.ok_or_else(|| tracking.error.unwrap_or_else(Error::cancelled))?;
    let text = match changes(bench, &tracking.before.id, Some(after.id), control)? {
        None => "no file changed, mounts aside; undo passes over this command".into(),
        Some(lines) => format!("changed files (before: {})\n{lines}", tracking.before.id),
    };
    Ok(match uncovered(&tracking.uncovered) {
        Some(mounts) => format!("{}\n{mounts}", text.trim_end()),
        None => text,
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// An extended regular expression, as for grep -E.
    pattern: String,
    /// A file or a folder. The default is the working folder.
    path: Option<String>,
    /// Only files whose names match this, such as *.py.
    glob: Option<String>,
    #[serde(default)]
    ignore_case: bool,
    /// Take the pattern as plain text.
    #[serde(default)]
    literal: bool,
}

impl Action for Search {
    const NAME: &str = "search";
    const DESCRIPTION: &str = "Find the lines that match a pattern, as PATH:LINE:TEXT. Binary files and .git are passed over.";
    const CHANGES_FILES: bool = false;

    fn act(self, bench: &Bench, control: &Control) -> Result<String> {
        let path = self.path.unwrap_or_else(|| ".".into());
        let path = if path.starts_with('-') { format!("./{path}") } else { path };
        let glob = self.glob.as_deref().unwrap_or("*").trim_start_matches("**/");
        if glob.contains('/') {
            return Err(Error::invalid("glob is for names alone; give the folder as path"));
        }
        let flags = format!(
            "-nHI{}{}",
            if self.literal { "F" } else { "E" },
            if self.ignore_case { "i" } else { "" }
        );
        // Through find, since BusyBox's grep cannot choose among files.
        let find =
            ["find", "-H", &path, "-name", ".git", "-prune", "-o", "-type", "f", "-name", glob];
        let grep = ["-exec", "grep", &flags, "-e", &self.pattern, "--", "{}", "+"];
        let mut request = StartCommand::default();
        request.argv = find.into_iter().chain(grep).map(Into::into).collect();
        request.timeout = Some(DEFAULT_SECONDS);
        let (mut lines, mut complaints) = (Lines::new(0, MAX_MATCHES, false), Ends::default());
        let mut keep = |output| {
            match output {
                Output::Stdout(bytes) => lines.write_all(&bytes)?,
                Output::Stderr(bytes) => complaints.push(&bytes),
                Output::Exited(exit) if exit.timed_out => {
                    complaints.push(b"[cut: the search took too long]")
                }
                _ => {}
            }
            Ok(())
        };
        let ran = bench.sandbox.run(&request, Stdin::None, &mut keep, control);
        lines.finish(ran)?;
        match (complaints.text(), lines.seen) {
            (_, seen) if lines.is_cut => {
                Ok(format!("{}[cut: more than {seen} lines match]", lines.text))
            }
            (complaints, 0) if complaints.is_empty() => Ok("[nothing matches]".into()),
            (complaints, 0) => Err(Error::invalid(complaints)),
            (complaints, _) => Ok(lines.text + &complaints),
        }
    }
}
