//! `exclude` patterns, read as the lines of a `.gitignore` at the top of the folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sandbank_api::{Error, Result};

pub const EXCLUDED: &str = "excluded";

#[derive(Debug)]
pub struct Exclude(Gitignore);

impl Exclude {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let invalid = |error| Error::invalid(format!("cannot use an exclude pattern: {error}"));
        let mut builder = GitignoreBuilder::new(".");
        // A pattern may be the whole text of a `.gitignore`, as any editor saved it.
        for line in patterns.iter().flat_map(|text| text.trim_start_matches('\u{feff}').lines()) {
            builder.add_line(None, &escape_braces(line.trim_end_matches('\r'))).map_err(invalid)?;
        }
        builder.build().map(Self).map_err(invalid)
    }

    /// Whether `path` itself is excluded. Its folders are not considered.
    pub fn matches(&self, path: &[u8], is_folder: bool) -> bool {
        !self.0.is_empty() && self.0.matched(OsStr::from_bytes(path), is_folder).is_ignore()
    }

    /// Whether the last pattern that matches `path` itself excludes it. `None` if none matches.
    pub fn verdict(&self, path: &[u8], is_folder: bool) -> Option<bool> {
        let found = self.0.matched(OsStr::from_bytes(path), is_folder);
        (!found.is_none()).then(|| found.is_ignore())
    }

    /// The shortest leading part of `path` that is excluded. As in git, nothing below an excluded
    /// folder can be included again.
    pub fn excluded_part<'p>(&self, path: &'p [u8], is_folder: bool) -> Option<&'p [u8]> {
        if self.0.is_empty() {
            return None;
        }
        let mut folders = (0..path.len()).filter(|end| path[*end] == b'/').map(|end| &path[..end]);
        folders
            .find(|folder| self.matches(folder, true))
            .or_else(|| self.matches(path, is_folder).then_some(path))
    }
}

/// The `ignore` crate reads `{a,b}` as a choice, where git reads it as it stands.
pub fn escape_braces(line: &str) -> String {
    let (mut pattern, mut escaped) = (String::new(), false);
    for character in line.chars() {
        if matches!(character, '{' | '}') && !escaped {
            pattern.push('\\');
        }
        escaped = character == '\\' && !escaped;
        pattern.push(character);
    }
    pattern
}
