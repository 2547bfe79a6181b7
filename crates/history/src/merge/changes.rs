//! The three sides of a merge, and how they differ once times are set aside.

use sandbank_api::{Error, ErrorCode, RawPath, Result};
use sandbank_store::Meta;

use crate::diff::same_bytes;
use crate::{Body, Diff, Difference, Node, Scope, Standing, Stop, View};

/// Three snapshots in one store, over one image.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    /// What both started from.
    pub base: &'a View,
    pub ours: &'a View,
    pub theirs: &'a View,
}

/// A path that they changed, and what each side has there.
pub struct Change {
    pub path: RawPath,
    pub base: Option<Node>,
    pub ours: Option<Node>,
    pub theirs: Option<Node>,
}

impl Sides<'_> {
    /// Refuses a path of the scope that no merge could change, since it is likely a mistake.
    pub fn require_paths(&self, scope: &Scope) -> Result<()> {
        for path in scope.paths.iter().flatten() {
            let fault = match [self.base, self.ours, self.theirs].map(|view| view.lookup(path)) {
                _ if scope.exclusions.covers(path) => {
                    "is in a mount, or was left out of the snapshot"
                }
                [Ok(None), Ok(None), Ok(None)] => "is on neither side (links are not followed)",
                _ => continue,
            };
            return Err(Error::new(ErrorCode::NotFound, format!("{path} {fault}")));
        }
        Ok(())
    }

    /// Sorted by name, each folder before its content.
    pub(super) fn their_changes(&self, scope: &Scope, stop: Stop) -> Result<Vec<Change>> {
        let with_ours = |difference: Result<Difference>| {
            let Difference { path, old: base, new: theirs, .. } = difference?;
            Ok(Change { ours: self.ours.lookup(&path)?, path, base, theirs })
        };
        differences(self.base, self.theirs, scope, stop).map(with_ours).collect()
    }
}

/// What differs in more than its time.
pub fn differences<'a>(
    old: &'a View,
    new: &'a View,
    scope: &'a Scope,
    stop: Stop<'a>,
) -> impl Iterator<Item = Result<Difference>> + 'a {
    let if_real = move |difference: Result<Difference>| {
        let it = difference?;
        let is_real = it.standing == Standing::Changed && !are_alike(old, &it.old, &it.new, stop)?;
        Ok(is_real.then_some(it))
    };
    Diff::new(old, new, scope, stop).map(if_real).filter_map(Result::transpose)
}

pub fn is_folder(node: &Option<Node>) -> bool {
    node.as_ref().is_some_and(|node| node.folder().is_some())
}

/// Times and a folder's content do not count.
pub fn are_alike(
    view: &View,
    one: &Option<Node>,
    other: &Option<Node>,
    stop: Stop,
) -> Result<bool> {
    let (Some(one), Some(other)) = (one, other) else { return Ok(one == other) };
    if one.meta != (Meta { modified_ns: one.meta.modified_ns, ..other.meta.clone() }) {
        return Ok(false);
    }
    match (&one.body, &other.body) {
        (Body::File(one), Body::File(other)) => same_bytes([view; 2], one, other, stop),
        (Body::Folder(_), Body::Folder(_)) => Ok(true),
        (one, other) => Ok(one == other),
    }
}
