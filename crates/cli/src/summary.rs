//! Changes as lines for a reader: source first, and then one line for each kind of noise.

use std::collections::{BTreeMap, HashMap};

use sandbank_api::{Change, ChangeKind, FileKind, LogEntry, NoiseKind, Noisy, RawPath};

use crate::stdio::counted;

const MAX_NAMED_PLACES: usize = 3;
/// A few temporary files or logs are often what a command was run for, so they are listed.
const MAX_UNFOLDED: usize = 5;

pub fn line(change: &Change) -> String {
    let kind = match change.kind {
        ChangeKind::Added => "added",
        ChangeKind::Modified => "changed",
        ChangeKind::Removed => "removed",
    };
    format!("{kind:7}  {}", shown(&change.path, change.file_kind == FileKind::Directory))
}

fn shown(path: &RawPath, is_folder: bool) -> RawPath {
    if is_folder { path.join("") } else { path.clone() }
}

/// The noise among some changes. It does not grow with their number.
#[derive(Default)]
pub struct Folds {
    by_kind: BTreeMap<NoiseKind, Fold>,
    /// There are changes that it is not given.
    is_partial: bool,
}

#[derive(Default)]
struct Fold {
    count: u64,
    first: Vec<Change>,
    /// One more than are named, if there are more.
    places: Vec<RawPath>,
}

impl Folds {
    /// Counts the change if it is noise, and says whether it is.
    pub fn take(&mut self, change: &Change) -> bool {
        let Some(Noisy { kind, top }) = &change.noise else { return false };
        let fold = self.by_kind.entry(*kind).or_default();
        fold.count += 1;
        if fold.first.len() < MAX_UNFOLDED {
            fold.first.push(change.clone());
        }
        let place = shown(top, *top != change.path || change.file_kind == FileKind::Directory);
        if fold.places.len() <= MAX_NAMED_PLACES && !fold.places.contains(&place) {
            fold.places.push(place);
        }
        true
    }

    pub fn lines(&self) -> Vec<String> {
        let (mut listed, mut folded) = (Vec::new(), Vec::new());
        let at_least = if self.is_partial { "at least " } else { "" };
        for (kind, Fold { count, first, places }) in &self.by_kind {
            let label = match kind {
                NoiseKind::Temporary | NoiseKind::Log if *count <= MAX_UNFOLDED as u64 => {
                    listed.extend(first.iter().map(line));
                    continue;
                }
                NoiseKind::Git => "git",
                NoiseKind::Cache => "caches",
                NoiseKind::Temporary => "temp",
                NoiseKind::Log => "logs",
                NoiseKind::Ignored => "ignored",
            };
            let named: Vec<_> =
                places.iter().take(MAX_NAMED_PLACES).map(ToString::to_string).collect();
            let more = if places.len() > named.len() { " and more" } else { "" };
            folded.push(format!(
                "{label:7}  {}{more} ({at_least}{})",
                named.join(", "),
                counted(*count, "path")
            ));
        }
        [listed, folded].concat()
    }
}

/// Up to `most` lines of source, what `cut` says of the paths left out, and the noise. What is
/// under `focus` comes first, and is not noise for being there.
pub fn lines(
    changes: &[Change],
    focus: &RawPath,
    most: usize,
    cut: impl FnOnce(usize) -> String,
) -> Vec<String> {
    let mut folds = Folds::default();
    let holds_focus = |change: &Change| {
        change.path.is_within(focus)
            && change.noise.as_ref().is_some_and(|it| focus.is_within(&it.top))
    };
    let source = changes.iter().filter(|change| holds_focus(change) || !folds.take(change));
    let mut source = by_folder(source);
    source.sort_by_key(|(change, _)| !change.path.is_within(focus));
    let (shown, rest) = source.split_at(source.len().min(most));
    let shown = shown.iter().map(|(change, inside)| match inside {
        0 => line(change),
        _ => format!("{} ({inside} inside)", line(change)),
    });
    let rest = (!rest.is_empty()).then(|| cut(rest.iter().map(|(_, inside)| 1 + inside).sum()));
    shown.chain(rest).chain(folds.lines()).collect()
}

/// Leaves out what is in an added or removed folder, and counts it with that folder.
fn by_folder<'a>(changes: impl Iterator<Item = &'a Change>) -> Vec<(&'a Change, usize)> {
    let mut folded: Vec<(&Change, usize)> = Vec::new();
    let mut line_of_folder = HashMap::<&[u8], usize>::new();
    for change in changes {
        let path = change.path.as_bytes();
        let parent = &path[..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0)];
        let line = line_of_folder.get(parent).copied().unwrap_or(folded.len());
        match folded.get_mut(line) {
            Some((_, inside)) => *inside += 1,
            None => folded.push((change, 0)),
        }
        if change.file_kind == FileKind::Directory && change.kind != ChangeKind::Modified {
            line_of_folder.insert(path, line);
        }
    }
    folded
}

/// Up to `most` lines of a step's source, and then its noise.
pub fn of_step(LogEntry { changes, change_count, .. }: &LogEntry, most: usize) -> Vec<String> {
    let mut folds = Folds { is_partial: *change_count > changes.len() as u64, ..Folds::default() };
    let source: Vec<_> = changes.iter().filter(|change| !folds.take(change)).collect();
    let cut = (folds.is_partial || source.len() > most)
        .then(|| format!("[cut: {} changed in all]", counted(*change_count, "path")));
    source.into_iter().take(most).map(line).chain(folds.lines()).chain(cut).collect()
}

/// Each change of source, and then the noise.
pub fn all_lines(changes: &[Change]) -> Vec<String> {
    let mut folds = Folds::default();
    let source: Vec<_> = changes.iter().filter(|change| !folds.take(change)).map(line).collect();
    [source, folds.lines()].concat()
}
