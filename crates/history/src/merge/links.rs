//! Which names of the merged tree are hard links of one file.

use std::collections::{BTreeMap, HashMap};

use sandbank_api::{RawPath, Result};
use sandbank_store::{Links, Meta};

use super::merger::{Merger, pick};
use crate::{Node, Scope, check_stop};

fn by_name(links: &Links) -> HashMap<&RawPath, &Vec<RawPath>> {
    links.iter().flat_map(|group| group.iter().map(move |path| (path, group))).collect()
}

impl Merger<'_> {
    /// A name's group is merged like any other attribute. Names then stay linked if the merge has
    /// left them with the same content.
    pub fn links(&mut self, scope: &Scope) -> Result<Links> {
        let tables =
            [self.sides.base.links()?, self.sides.ours.links()?, self.sides.theirs.links()?];
        if tables[0] == tables[2] && tables[1].iter().flatten().all(|it| self.draft.is_unedited(it))
        {
            return Ok(tables[1].to_vec());
        }
        let [base, ours, theirs] = tables.each_ref().map(|links| by_name(links));
        let mut groups: BTreeMap<_, Vec<&RawPath>> = BTreeMap::new();
        for path in ours.keys().chain(theirs.keys().filter(|path| !ours.contains_key(*path))) {
            let is_asked_for = !scope.exclusions.covers(path)
                && scope.paths.as_ref().is_none_or(|all| all.iter().any(|it| path.is_within(it)));
            let merged = pick(Some(base.get(path)), ours.get(path), theirs.get(path));
            if let Some(group) = merged.filter(|_| is_asked_for).unwrap_or(ours.get(path)) {
                groups.entry(*group).or_default().push(path);
            }
        }
        let mut links = Links::new();
        for names in groups.into_values() {
            check_stop(self.stop)?;
            let mut files: Vec<(Node, Vec<RawPath>)> = Vec::new();
            for name in names {
                let Some(node) = self.draft.get(name)?.filter(|it| it.folder().is_none()) else {
                    continue;
                };
                let is_same = |file: &Node| {
                    let meta = Meta { modified_ns: file.meta.modified_ns, ..node.meta.clone() };
                    file.body == node.body && file.meta == meta
                };
                match files.iter_mut().find(|(file, _)| is_same(file)) {
                    Some((_, names)) => names.push(name.clone()),
                    None => files.push((node, vec![name.clone()])),
                }
            }
            for (file, mut names) in files.into_iter().filter(|(_, names)| names.len() > 1) {
                let is_as_ours = |name| {
                    self.draft.is_unedited(name)
                        && ours.get(name).is_some_and(|group| Some(group) == ours.get(&names[0]))
                };
                // One file has one time.
                if !names.iter().all(is_as_ours) {
                    names.iter().try_for_each(|name| self.take(name, Some(file.clone())))?;
                }
                names.sort();
                links.push(names);
            }
        }
        links.sort();
        Ok(links)
    }
}
