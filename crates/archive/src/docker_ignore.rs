//! Docker's wildcards and `.dockerignore`. Unlike git's, a pattern always starts at the top, and
//! an exception reaches into an ignored folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use globset::{Glob, GlobBuilder, GlobMatcher, GlobSet, GlobSetBuilder};
use sandbank_api::{Error, Result};

use crate::exclude::escape_braces;
use crate::member::without_dots;

const SPECIAL: [char; 4] = ['*', '?', '[', '\\'];

#[derive(Clone, Default)]
pub struct DockerIgnore {
    set: GlobSet,
    /// For each pattern that starts with `!`, the rest of it.
    exceptions: Vec<Option<String>>,
}

pub struct Wildcard(GlobMatcher);

fn invalid(error: globset::Error) -> Error {
    Error::invalid(error.to_string())
}

fn glob(pattern: &str) -> Result<Glob> {
    // In Docker, `**.log` crosses folders too.
    let crossing = |name: &str| match name.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => name.to_owned(),
    };
    let pattern = escape_braces(&pattern.split('/').map(crossing).collect::<Vec<_>>().join("/"));
    let glob = GlobBuilder::new(&pattern).literal_separator(true).backslash_escape(true).build();
    glob.map_err(invalid)
}

impl Wildcard {
    /// `None` if it is a plain name.
    pub fn new(pattern: &str) -> Option<Self> {
        pattern.contains(SPECIAL).then(|| Some(Self(glob(pattern).ok()?.compile_matcher())))?
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.0.is_match(OsStr::from_bytes(name))
    }
}

impl DockerIgnore {
    pub fn new(text: &str) -> Result<Self> {
        let (mut set, mut exceptions) = (GlobSetBuilder::new(), Vec::new());
        for line in text.trim_start_matches('\u{feff}').lines().filter(|it| !it.starts_with('#')) {
            let exception = line.trim().strip_prefix('!');
            let pattern = without_dots(exception.unwrap_or(line).trim().as_bytes());
            let pattern = String::from_utf8_lossy(&pattern.unwrap_or_default()).into_owned();
            if !pattern.is_empty() {
                set.add(glob(&pattern)?);
                exceptions.push(exception.and(Some(pattern)));
            }
        }
        Ok(Self { set: set.build().map_err(invalid)?, exceptions })
    }

    /// The last pattern that matches `path`, or a folder above it, decides.
    pub fn ignores(&self, path: &[u8]) -> bool {
        let ends = (1..=path.len()).filter(|end| matches!(path.get(*end), None | Some(b'/')));
        let ends = ends.take_while(|_| !self.set.is_empty());
        let last = ends.flat_map(|end| self.set.matches(OsStr::from_bytes(&path[..end]))).max();
        last.is_some_and(|index| self.exceptions[index].is_none())
    }

    /// Whether `path` and all that may be below it are ignored.
    pub fn ignores_whole(&self, path: &[u8], is_folder: bool) -> bool {
        let reaches_in = |pattern: &String| {
            let (inside, start) = ([path, b"/"].concat(), pattern.split(SPECIAL).next());
            let start = start.unwrap_or_default().as_bytes();
            start.starts_with(&inside)
                || (pattern[start.len()..].contains('/') && inside.starts_with(start))
                || (pattern.contains("**") && inside.starts_with(start))
        };
        self.ignores(path) && !(is_folder && self.exceptions.iter().flatten().any(reaches_in))
    }
}
