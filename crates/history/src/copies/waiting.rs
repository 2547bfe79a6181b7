//! Finds the changes to a copy that do not go back to the client's folder.

use std::collections::BTreeSet;

use sandbank_api::{NoiseKind, RawPath, Result};
use sandbank_archive::Exclude;

use crate::diff::same_bytes;
use crate::{Body, Diff, Difference, Exclusions, Node, Noise, Scope, Sides, Standing};
use crate::{Stop, View};

/// All paths are absolute.
pub struct Wanted<'a> {
    pub top: &'a RawPath,
    /// `.git` and ignored paths too.
    pub everything: bool,
    pub named: &'a [RawPath],
    pub tracked: BTreeSet<RawPath>,
    /// More lines of a `.gitignore` at the top.
    pub ignore: &'a [String],
}

#[derive(Default)]
pub struct LeftBehind {
    /// `ignored`, each `.git`, and the files of which only an owner or an attribute changed.
    pub all: Vec<RawPath>,
    pub ignored: Vec<RawPath>,
    pub git_settings: Vec<RawPath>,
}

impl Wanted<'_> {
    /// `ignored` is the depth of the outermost ignored path around this one.
    fn asks_for(&self, path: &RawPath, ignored: usize) -> bool {
        let is_named = |named: &RawPath| {
            named.is_within(path) || (path.is_within(named) && named.names().count() >= ignored)
        };
        self.named.iter().any(is_named)
            || self.tracked.contains(path)
            || self.tracked.range(path.join("")..).next().is_some_and(|it| it.is_within(path))
    }
}

pub fn left_behind(sides: Sides, scope: &Scope, wanted: &Wanted, stop: Stop) -> Result<LeftBehind> {
    let Sides { base, ours, theirs } = sides;
    let mut noise = Noise::new(&[ours, theirs]).within(Some(wanted.top));
    let ignore = Exclude::new(wanted.ignore)?;
    let (mut left, mut ignored_at) = (LeftBehind::default(), None);
    let (mut diff, top_depth) = (Diff::new(base, theirs, scope, stop), wanted.top.names().count());
    while let Some(Difference { path, depth, standing, old, new }) = diff.next().transpose()? {
        if standing == Standing::Excluded {
            continue;
        } else if differs_only_in_attributes(base, &old, &new, stop)? {
            left.all.push(path);
            continue;
        } else if wanted.everything || depth <= top_depth {
            continue;
        }
        let is_folder = new.as_ref().or(old.as_ref()).is_some_and(|it| it.folder().is_some());
        if path.names().next_back().is_some_and(|name| name.eq_ignore_ascii_case(b".git")) {
            left.git_settings.extend(git_settings(base, theirs, &path, stop)?);
        } else {
            if ignored_at.is_none_or(|outer| depth <= outer) {
                let inside = path.names().skip(top_depth).collect::<Vec<_>>().join(&b'/');
                let is_new_cache = old.is_none()
                    && noise.of(&path, is_folder)? == Some((path.clone(), NoiseKind::Cache));
                let is_ignored = is_new_cache
                    || ignore.matches(&inside, is_folder)
                    || noise.is_ignored(&path, is_folder)?;
                ignored_at = is_ignored.then_some(depth);
            }
            if ignored_at.is_none_or(|outer| wanted.asks_for(&path, outer)) {
                continue;
            }
            left.ignored.push(path.clone());
        }
        diff.skip_content(depth);
        left.all.push(path);
    }
    Ok(left)
}

/// A change of time alone is none to the merge either.
fn differs_only_in_attributes(
    view: &View,
    old: &Option<Node>,
    new: &Option<Node>,
    stop: Stop,
) -> Result<bool> {
    let (Some(old), Some(new)) = (old, new) else { return Ok(false) };
    let [one, other] = [&old.meta, &new.meta].map(|it| (it.mode, it.uid, it.gid, &it.xattrs));
    match (&old.body, &new.body) {
        _ if one == other || (one.0 ^ other.0) & 0o777 != 0 => Ok(false),
        (Body::File(old), Body::File(new)) => same_bytes([view; 2], old, new, stop),
        (Body::Folder(_), _) => Ok(false),
        (old, new) => Ok(old == new),
    }
}

/// Named to the user, who would else take them for applied.
fn git_settings(base: &View, theirs: &View, git: &RawPath, stop: Stop) -> Result<Vec<RawPath>> {
    let paths = vec![git.join("config"), git.join("hooks")];
    let (scope, mut found) = (Scope::new(Some(paths), Exclusions::default()), Vec::new());
    for difference in crate::merge::differences(base, theirs, &scope, stop) {
        let Difference { path, old, new, .. } = difference?;
        if new.or(old).is_some_and(|it| it.folder().is_none())
            && !path.as_bytes().ends_with(b".sample")
        {
            found.push(path);
        }
    }
    Ok(found)
}
