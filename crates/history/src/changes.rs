//! A diff as callers get it: each change says whether it is noise.

use sandbank_api::{Change, NoiseKind, Noisy, RawPath, Result};

use crate::{Diff, Difference, Node, Noise, Scope, Stop, View};

/// In the order of a [`Diff`].
pub fn changes<'a>(
    old: &'a View,
    new: &'a View,
    scope: &'a Scope,
    stop: Stop<'a>,
) -> impl Iterator<Item = Result<Change>> {
    let mut labels = Labels::new(old, new, scope.paths.clone().unwrap_or_default());
    Diff::new(old, new, scope, stop).filter_map(move |difference| {
        let labelled = difference.and_then(|difference| match difference.change() {
            Some(change) => Ok(Some(Change { noise: labels.of(&difference)?, ..change })),
            None => Ok(None),
        });
        labelled.transpose()
    })
}

/// Tells which differences are noise to a reader.
pub(crate) struct Labels<'a> {
    noise: Noise<'a>,
    /// Whoever asks for a path in a cache wants to see what is there.
    asked: Vec<RawPath>,
    last: Option<Noisy>,
}

impl<'a> Labels<'a> {
    pub fn new(old: &'a View, new: &'a View, asked: Vec<RawPath>) -> Self {
        Self { noise: Noise::new(&[old, new]), asked, last: None }
    }

    pub fn of(&mut self, Difference { path, old, new, .. }: &Difference) -> Result<Option<Noisy>> {
        // All that is below noise is noise, but for a repository in a temporary folder.
        let covers = |last: &Noisy| last.kind != NoiseKind::Temporary && path.is_within(&last.top);
        if !self.last.as_ref().is_some_and(covers) {
            let is_folder = new.as_ref().or(old.as_ref()).and_then(Node::folder).is_some();
            self.last = self.noise.of(path, is_folder)?.map(|(top, kind)| Noisy { kind, top });
        }
        let is_asked_for = |it: &Noisy| self.asked.iter().any(|asked| asked.is_within(&it.top));
        Ok(self.last.clone().filter(|noisy| !is_asked_for(noisy)))
    }
}
