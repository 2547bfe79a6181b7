//! Lets an edit follow a file that the other side moved without changing its bytes.

use std::cmp::Reverse;
use std::collections::HashMap;

use sandbank_api::{OnConflict, RawPath, Result};

use super::changes::{Change, are_alike, differences, is_folder};
use super::merger::{Merger, merge_meta};
use crate::diff::same_bytes;
use crate::{Body, Difference, FileData, Node, Scope, View, check_stop};

/// With more copies of one file than this, none counts as moved.
const MAX_COPIES: usize = 1000;

/// An empty file is like too many others to be followed.
fn data(node: &Option<Node>) -> Option<&FileData> {
    match node {
        Some(Node { body: Body::File(data), .. }) if data.size() > 0 => Some(data),
        _ => None,
    }
}

/// The one candidate that ends most like `path`.
fn closest<'p>(path: &RawPath, candidates: &'p [RawPath]) -> Option<&'p RawPath> {
    let likeness = |other: &RawPath| {
        path.names().rev().zip(other.names().rev()).take_while(|(one, other)| one == other).count()
    };
    let mut ranked: Vec<_> = candidates.iter().map(|it| (Reverse(likeness(it)), it)).collect();
    ranked.sort_by_key(|(likeness, _)| *likeness);
    match ranked[..] {
        [(first, _), (second, _), ..] if first == second => None,
        _ => ranked.first().map(|(_, candidate)| *candidate),
    }
}

impl Merger<'_> {
    /// Rewrites `changes` so that each moved file is merged under its new name.
    pub fn follow_renames(&mut self, changes: &mut [Change], scope: &Scope) -> Result<()> {
        let mut disputed = Vec::new();
        for (number, Change { path, base, ours, theirs }) in changes.iter().enumerate() {
            if data(base).is_some()
                && (ours.is_none() || theirs.is_none())
                && !are_alike(self.sides.ours, base, ours, self.stop)?
                && self.noise.of(path, false)?.is_none()
            {
                disputed.push(number);
            }
        }
        if disputed.is_empty() {
            return Ok(());
        }
        let by_us = self.renames([self.sides.ours, self.sides.theirs], &Scope::default())?;
        let by_them = self.renames([self.sides.theirs, self.sides.ours], scope)?;
        let numbers: HashMap<_, _> = changes.iter().map(|it| it.path.clone()).zip(0..).collect();
        for old in disputed {
            let [our_name, their_name] = [&by_us, &by_them].map(|it| it.get(&changes[old].path));
            let Change { base, ours, theirs, .. } = &changes[old];
            let (base, ours, is_theirs_gone) = (base.clone(), ours.clone(), theirs.is_none());
            // Their change at the new name, if they have a file there.
            let new = their_name.or(our_name).and_then(|name| numbers.get(name)).copied();
            match (ours, our_name, new) {
                (None, Some(name), None) if data(theirs).is_some() => {
                    changes[old].ours = self.sides.ours.lookup(name)?;
                    changes[old].path = name.clone();
                }
                (Some(ours @ Node { body: Body::File(_), .. }), _, Some(new)) => {
                    let (Some(base), None, Some(moved)) =
                        (&base, &changes[new].ours, &changes[new].theirs)
                    else {
                        continue;
                    };
                    let (meta, has_conflict) =
                        merge_meta(Some(&base.meta), [&ours.meta, &moved.meta], &ours.meta);
                    if !has_conflict {
                        changes[new].theirs = Some(Node { meta, body: ours.body.clone() });
                        changes[old].base = Some(ours);
                    }
                }
                // Both moved it to the same name.
                (None, _, Some(new)) if is_theirs_gone && changes[new].ours.is_some() => {
                    changes[new].base = base;
                }
                // One moved it, and the other removed it or moved it elsewhere.
                (None, _, _) if is_theirs_gone && our_name.or(their_name).is_some() => {
                    if self.conflict(&changes[old].path) {
                        our_name.map(|name| self.take(name, None)).transpose()?;
                    } else if let (OnConflict::Ours, Some(new)) = (self.on_conflict, new) {
                        changes[new].theirs = None;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether `side` has put a file where `path` needs a folder. An edit that followed a move to
    /// there would be lost when that conflict is settled.
    fn blocks(&self, side: &View, path: &RawPath) -> Result<bool> {
        let mut above = RawPath::from("/");
        for name in path.names() {
            let node = side.lookup(&above)?;
            if node.is_some() && !is_folder(&node) {
                return Ok(!are_alike(side, &self.sides.base.lookup(&above)?, &node, self.stop)?);
            }
            above = above.join(name);
        }
        Ok(false)
    }

    /// The files that the first side moved to where the second can follow, by their old names.
    fn renames(&mut self, sides: [&View; 2], scope: &Scope) -> Result<HashMap<RawPath, RawPath>> {
        let [side, follower] = sides;
        let (mut removed, mut added) = (HashMap::new(), HashMap::new());
        for difference in differences(self.sides.base, side, scope, self.stop) {
            let Difference { path, old, new, .. } = difference?;
            let (files, data) = match (data(&old), data(&new)) {
                (Some(data), _) if new.is_none() => (&mut removed, data),
                (_, Some(data)) if old.is_none() => (&mut added, data),
                _ => continue,
            };
            files.entry(data.clone()).or_insert_with(Vec::new).push(path);
        }
        let mut by_size: HashMap<_, Vec<_>> = HashMap::new();
        added.keys().for_each(|data| by_size.entry(data.size()).or_default().push(data));
        let mut renames = HashMap::new();
        for (data, old_names) in &removed {
            let mut found = added.get(data);
            // A file of the image is stored once it has moved, so only its bytes can tell.
            if matches!(data, FileData::Image { .. }) {
                for other in by_size.get(&data.size()).into_iter().flatten() {
                    if found.is_none() && same_bytes([side; 2], data, other, self.stop)? {
                        found = added.get(*other);
                    }
                }
            }
            let Some(new_names) = found.filter(|it| it.len().max(old_names.len()) <= MAX_COPIES)
            else {
                continue;
            };
            for old in old_names {
                check_stop(self.stop)?;
                // To move a file among the noise is to throw it away.
                if let Some(new) = closest(old, new_names)
                    && closest(new, old_names) == Some(old)
                    && self.noise.of(new, false)?.is_none()
                    && !self.blocks(follower, new)?
                {
                    renames.insert(old.clone(), new.clone());
                }
            }
        }
        Ok(renames)
    }
}
