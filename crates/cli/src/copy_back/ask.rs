//! `apply -i`: shows each file's change, and asks whether to take it.

use std::collections::HashSet;
use std::io::Read;

use sandbank_api::Result;
use sandbank_client::Client;

use super::plan::Merge;
use super::state::{State, Step, parent, set_aside};
use crate::patch_view::{Colour, show_patch};
use crate::stdio::{STDERR, Stdin};

const HELP: &str = "y: apply this\nn: leave it waiting\na: apply this and all the rest\n\
    q: leave this and all the rest\n";

/// Takes out the steps that the user declines, and gives them.
pub fn ask(client: &Client, merge: &Merge, steps: &mut Vec<Step>) -> Result<Vec<Step>> {
    let filled: HashSet<_> = steps.iter().map(|step| parent(&step.path).to_vec()).collect();
    // A folder comes or goes with what is in it.
    let follows = |step: &Step| {
        filled.contains(step.path.as_bytes()) && [&step.old, &step.new].contains(&&State::Absent)
    };
    let mut for_the_rest = None;
    let mut declined = set_aside(steps, |step| {
        if follows(step) {
            return Ok(false);
        } else if for_the_rest.is_none() && !step.old.is_folder() && !step.new.is_folder() {
            let mut request = merge.comparison();
            (request.root, request.paths) =
                (Some(merge.plan.top.clone()), vec![step.remote.clone()]);
            show_patch(client, &request, Colour::Auto, false)?;
        }
        while for_the_rest.is_none() {
            let verb = match (&step.old, &step.new) {
                (State::Absent, _) => "Add",
                (_, State::Absent) => "Remove",
                _ => "Change",
            };
            STDERR.send(format!("{verb} {} [y,n,a,q,?]? ", step.path).as_bytes())?;
            match read_answer()?.as_deref().map(str::trim) {
                Some("y" | "yes") => return Ok(false),
                Some("n" | "no") => return Ok(true),
                Some("a") => for_the_rest = Some(false),
                Some("q") | None => for_the_rest = Some(true),
                Some(_) => STDERR.send(HELP.as_bytes())?,
            }
        }
        Ok(for_the_rest == Some(true))
    })?;
    let mut needed = HashSet::new();
    for step in std::mem::take(steps).into_iter().rev() {
        if follows(&step) && step.old == State::Absent && !needed.contains(step.path.as_bytes()) {
            declined.push(step);
        } else {
            needed.insert(parent(&step.path).to_vec());
            steps.push(step);
        }
    }
    steps.reverse();
    Ok(declined)
}

/// `None` at the end of the input.
fn read_answer() -> Result<Option<String>> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while Stdin.read(&mut byte)? == 1 {
        line.push(byte[0]);
        if byte == *b"\n" {
            break;
        }
    }
    Ok((!line.is_empty()).then(|| String::from_utf8_lossy(&line).to_lowercase()))
}
