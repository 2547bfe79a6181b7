//! The paths that a snapshot leaves out, and that a diff or a restore leaves alone.

use sandbank_api::{RawPath, Result, WORKSPACE};
use sandbank_archive::Exclude;

#[derive(Default)]
pub struct Exclusions {
    /// Kept apart, so that a `!` in one snapshot's rules does not undo another's.
    rules: Vec<Exclude>,
    terms: Terms,
}

/// What exclusions were made from.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Terms {
    rule_sets: Vec<Vec<String>>,
    mounts: Vec<RawPath>,
}

impl Exclusions {
    /// Takes each snapshot's `exclude`, and the absolute paths at which something is mounted.
    pub fn new(rule_sets: &[&[String]], mut mounts: Vec<RawPath>) -> Result<Self> {
        mounts.sort();
        let compile = |rules: &Vec<String>| Exclude::new(&Self::anchored(rules, &WORKSPACE.into()));
        let rule_sets = rule_sets.iter().filter(|rules| !rules.is_empty());
        let rule_sets: Vec<_> = rule_sets.map(|rules| rules.to_vec()).collect();
        let rules = rule_sets.iter().map(compile).collect::<Result<_>>()?;
        Ok(Self { rules, terms: Terms { rule_sets, mounts } })
    }

    /// Leaves these absolute paths alone too, as it does mounts.
    pub(crate) fn add_paths(&mut self, paths: &[RawPath]) {
        self.terms.mounts.extend_from_slice(paths);
    }

    pub(crate) fn terms(&self) -> &Terms {
        &self.terms
    }

    /// Why `path` itself is left out, if it is. The folders above it are not considered.
    pub fn reason(&self, path: &RawPath, is_folder: bool) -> Option<&'static str> {
        let below_root = path.as_bytes().get(1..).unwrap_or_default();
        if self.terms.mounts.binary_search(path).is_ok() {
            return Some("a mount");
        }
        self.rules.iter().any(|rules| rules.matches(below_root, is_folder)).then_some("excluded")
    }

    /// Whether a file is left out, by itself or with a folder above it.
    pub fn covers(&self, file: &RawPath) -> bool {
        let below_root = file.as_bytes().get(1..).unwrap_or_default();
        self.terms.mounts.iter().any(|mount| file.is_within(mount))
            || self.rules.iter().any(|rules| rules.excluded_part(below_root, false).is_some())
    }

    /// The same rules, one a line, with each relative path starting at `folder`.
    pub fn anchored(rules: &[String], folder: &RawPath) -> Vec<String> {
        let mut start = String::new();
        for letter in String::from_utf8_lossy(folder.as_bytes()).trim_end_matches('/').chars() {
            start.extend(r"\*?[".contains(letter).then_some('\\'));
            start.push(letter);
        }
        let lines = rules.iter().flat_map(|text| text.trim_start_matches('\u{feff}').lines());
        lines.map(|line| from_root(line, &start)).collect()
    }

    pub fn has_mount_within(&self, folder: &RawPath) -> bool {
        self.terms.mounts.iter().any(|mount| mount.is_within(folder))
    }

    pub fn may_match_within(&self, folder: &RawPath) -> bool {
        !self.rules.is_empty() || self.has_mount_within(folder)
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.terms.mounts.is_empty()
    }
}

/// Rules are matched from `/`, so a relative path needs its folder before it.
fn from_root(line: &str, folder: &str) -> String {
    let (sign, rule) = line.strip_prefix('!').map_or(("", line), |rule| ("!", rule));
    let is_relative_path = rule.trim_end().trim_end_matches('/').contains('/')
        && !["/", "**/", "#"].iter().any(|start| rule.starts_with(start));
    match is_relative_path {
        true => format!("{sign}{folder}/{}", rule.trim_start_matches("./")),
        false => line.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_starts_at_the_root_or_the_workspace_or_anywhere() {
        let rules = ["/tmp", "build/out", "./top", "*.log\n!keep.log"].map(String::from);
        let exclusions = Exclusions::new(&[&rules], Vec::new()).unwrap();
        for path in ["/tmp/a", "/workspace/build/out/a", "/workspace/top", "/home/user/a.log"] {
            assert!(exclusions.covers(&path.into()), "{path}");
        }
        for path in ["/workspace/tmp/a", "/build/out", "/workspace/a/top", "/workspace/keep.log"] {
            assert!(!exclusions.covers(&path.into()), "{path}");
        }
    }
}
