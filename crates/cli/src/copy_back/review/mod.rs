//! Holds back the changes that a person must review first: those with which the host's git would
//! run the command's code, and links that lead out of the folder.
//!
//! Paths here are absolute, and are compared as [`fold`] spells them. The host is only read.

mod git_folder;
mod git_settings;
mod links;
mod survey;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbank_api::{RawPath, Result};

use super::plan::Merge;
use super::state::{State, Step, set_aside};
use super::tally::Tally;
use git_folder::GitFolders;
use git_settings::Trusted;

/// A step, and where it would be on the host.
struct Placed<'a> {
    path: PathBuf,
    folded: PathBuf,
    old: &'a State,
    new: &'a State,
}

/// Takes out the steps that need review, names them, and gives them.
pub fn hold_back(merge: &Merge, steps: &mut Vec<Step>, tally: &mut Tally) -> Result<Vec<Step>> {
    if steps.is_empty() {
        return Ok(Vec::new());
    }
    let mut hold = |step: &Step, reason: Option<&str>| {
        Ok(reason.inspect(|reason| tally.hold(merge.origin, &step.path, reason)).is_some())
    };
    let reasons = reasons(merge, steps)?;
    let mut held = set_aside(steps, |step| hold(step, reasons.get(&step.path).copied()))?;
    // What may have moved to a place that is held must stay, or neither copy would be left.
    let mut arrivals = HashMap::<_, Vec<_>>::new();
    for step in &held {
        arrivals.entry(mark(&step.path, &step.new)).or_default().push(&step.new);
    }
    arrivals.remove(&None);
    let moved = set_aside(steps, |step| {
        let arrived = arrivals.get(&mark(&step.path, &step.old));
        let has_moved =
            step.new == State::Absent && arrived.is_some_and(|it| it.contains(&&step.old));
        hold(step, has_moved.then_some("it moved to a place that is held back"))
    })?;
    held.extend(moved);
    Ok(held)
}

/// What a move keeps: a link's target, or the name of a file whose folder moved.
fn mark<'a>(path: &'a RawPath, state: &'a State) -> Option<&'a OsStr> {
    match state {
        State::Link(target) => Some(as_path(target).as_os_str()),
        State::File { .. } => as_path(path).file_name(),
        _ => None,
    }
}

fn reasons(merge: &Merge, steps: &[Step]) -> Result<HashMap<RawPath, &'static str>> {
    let origin = merge.origin;
    let placed = steps.iter().map(|step| {
        let path = origin.real_path(&step.path);
        Placed { folded: fold(&path), path, old: &step.old, new: &step.new }
    });
    let placed: Vec<_> = placed.collect();
    let top = origin.real_path(&origin.start);
    let is_excluded = |inside: &Path| merge.sent.excluded.contains(&inside.into());
    let survey = survey::survey(&top, |folder| folder.strip_prefix(&top).is_ok_and(is_excluded))?;
    let trusted = Trusted::read(&survey.repositories)?;
    let git_folders = GitFolders::new(&trusted, &placed);
    let outward = links::leading_out(&top, &survey.links, &placed);
    let reason = |(index, step): (usize, &Placed)| {
        if git_folders.goes_with_its_repository(step) {
            return None;
        }
        (git_folders.objection(step).or_else(|| trusted.objection(step)))
            .or_else(|| outward.get(&index).copied())
    };
    let reasons = placed.iter().enumerate().map(reason).zip(steps);
    Ok(reasons.filter_map(|(reason, step)| Some((step.path.clone(), reason?))).collect())
}

fn as_path(path: &RawPath) -> &Path {
    Path::new(OsStr::from_bytes(path.as_bytes()))
}

/// One spelling for the names that some filesystem takes for the same. Besides case, HFS+ ignores
/// some invisible characters, and Windows' filesystems a final dot or space.
fn fold(path: &Path) -> PathBuf {
    let is_invisible = |letter: char| matches!(letter, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let text = path.to_string_lossy();
    let text = match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        false => text.replace(is_invisible, "").to_uppercase().to_lowercase(),
    };
    let names = text.split('/').map(|name| match name.trim_end_matches(['.', ' ']) {
        "" => name,
        "git~1" => ".git",
        trimmed => trimmed,
    });
    names.collect::<Vec<_>>().join("/").into()
}
