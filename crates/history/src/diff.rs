//! Walks two views together. Equal subtrees are passed over, so the cost follows the difference.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;
use std::vec;

use sandbank_api::{Change, ChangeKind, RawPath, Result};
use sandbank_store::{Meta, Tree};

use crate::{Body, Exclusions, FileData, Folder, Node, Stop, View, check_stop};

/// Which part of the tree to compare. The default is all of it.
#[derive(Default)]
pub struct Scope {
    /// Only these absolute paths, with all that is below them.
    pub paths: Option<Vec<RawPath>>,
    pub exclusions: Exclusions,
    /// Files that count as changed even if they are equal.
    pub(crate) forced: BTreeSet<RawPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Added, modified or removed.
    Changed,
    /// A folder on both sides, which differs at most in its time and its content.
    Container,
    /// Above one of the scope's paths, and not itself asked for.
    OnTheWay,
    /// Left out by the scope's exclusions, with all that is below it.
    Excluded,
    /// A folder that a rule for folders leaves out, against something else that it does not.
    HalfExcluded,
}

#[derive(Debug)]
pub struct Difference {
    /// Absolute.
    pub path: RawPath,
    /// 0 for `/`.
    pub depth: usize,
    pub standing: Standing,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

/// Yields `/` first, then sorted by name, each folder before its content. What an added or a
/// removed folder holds is yielded too.
pub struct Diff<'a> {
    views: [&'a View; 2],
    scope: &'a Scope,
    stop: Stop<'a>,
    started: bool,
    path: Vec<u8>,
    levels: Vec<Level>,
}

struct Level {
    sides: [(Folder, Arc<Tree>); 2],
    names: vec::IntoIter<Vec<u8>>,
    path_length: usize,
    is_asked_for: bool,
}

impl Scope {
    pub fn new(paths: Option<Vec<RawPath>>, exclusions: Exclusions) -> Self {
        Self { paths, exclusions, forced: BTreeSet::new() }
    }

    fn forces_below(&self, folder: &RawPath) -> bool {
        let start = folder.join(b"");
        self.forced
            .range(&start..)
            .next()
            .is_some_and(|next| next.as_bytes().starts_with(start.as_bytes()))
    }

    /// The names in `folder` that lead to forced files.
    fn forced_names<'a>(&'a self, folder: &RawPath) -> impl Iterator<Item = Vec<u8>> + use<'a> {
        let start = folder.join(b"");
        self.forced.range(start.clone()..).map_while(move |path| {
            let rest = path.as_bytes().strip_prefix(start.as_bytes())?;
            rest.split(|byte| *byte == b'/').next().map(<[u8]>::to_vec)
        })
    }
}

impl Difference {
    /// `None` unless its standing is `Changed` or `HalfExcluded`.
    pub fn change(&self) -> Option<Change> {
        let (kind, node) = match (&self.old, &self.new) {
            _ if !matches!(self.standing, Standing::Changed | Standing::HalfExcluded) => {
                return None;
            }
            (None, Some(new)) => (ChangeKind::Added, new),
            (Some(_), Some(new)) => (ChangeKind::Modified, new),
            (old, None) => (ChangeKind::Removed, old.as_ref()?),
        };
        Some(Change { path: self.path.clone(), kind, file_kind: node.kind(), noise: None })
    }
}

impl<'a> Diff<'a> {
    pub fn new(old: &'a View, new: &'a View, scope: &'a Scope, stop: Stop<'a>) -> Self {
        Self {
            views: [old, new],
            scope,
            stop,
            started: false,
            path: Vec::new(),
            levels: Vec::new(),
        }
    }

    /// Passes over the content of the folder that was just yielded, at `depth`.
    pub fn skip_content(&mut self, depth: usize) {
        self.levels.truncate(depth);
    }

    fn advance(&mut self) -> Result<Option<Difference>> {
        if !std::mem::replace(&mut self.started, true) {
            let [old, new] = self.views.map(View::root);
            return self.compare("/".into(), Some(old?), Some(new?), self.scope.paths.is_none());
        }
        while let Some(level) = self.levels.last_mut() {
            check_stop(self.stop)?;
            let Some(name) = level.names.next() else {
                self.levels.pop();
                continue;
            };
            let [old, new] = [0, 1].map(|side| {
                let (folder, stored) = &level.sides[side];
                self.views[side].child_among(folder, stored, &name)
            });
            let path = RawPath::from(&self.path[..level.path_length]).join(name);
            let is_asked_for = level.is_asked_for;
            if let Some(difference) = self.compare(path, old?, new?, is_asked_for)? {
                return Ok(Some(difference));
            }
        }
        Ok(None)
    }

    fn compare(
        &mut self,
        path: RawPath,
        old: Option<Node>,
        new: Option<Node>,
        is_below_asked: bool,
    ) -> Result<Option<Difference>> {
        let (scope, depth) = (self.scope, self.levels.len());
        let mut asked = scope.paths.iter().flatten();
        let is_asked_for = is_below_asked || asked.clone().any(|asked| *asked == path);
        let is_forced = scope.forced.contains(&path);
        if (old == new && (old.is_none() || !is_forced) && !scope.forces_below(&path) && depth > 0)
            || !(is_asked_for || asked.any(|asked| asked.is_within(&path)))
        {
            return Ok(None);
        }
        let folders = [&old, &new].map(|node| node.as_ref().and_then(Node::folder).cloned());
        let is_folder = folders.iter().any(Option::is_some);
        let is_excluded = depth > 0 && scope.exclusions.reason(&path, is_folder).is_some();
        let standing = match (&old, &new) {
            (None, None) => return Ok(None),
            (Some(_), Some(_))
                if is_excluded
                    && is_asked_for
                    && folders.contains(&None)
                    && scope.exclusions.reason(&path, false).is_none() =>
            {
                Standing::HalfExcluded
            }
            _ if is_excluded => Standing::Excluded,
            _ if !is_asked_for => Standing::OnTheWay,
            (Some(old), Some(new)) if folders.iter().all(Option::is_some) => {
                let retimed = Meta { modified_ns: old.meta.modified_ns, ..new.meta.clone() };
                if old.meta == retimed { Standing::Container } else { Standing::Changed }
            }
            (Some(old), Some(new)) if !is_forced && self.are_alike(old, new)? => return Ok(None),
            _ => Standing::Changed,
        };
        if is_folder && !is_excluded {
            self.enter(&path, folders.map(Option::unwrap_or_default), is_asked_for)?;
        }
        Ok(Some(Difference { path, depth, standing, old, new }))
    }

    fn enter(&mut self, path: &RawPath, [old, new]: [Folder; 2], is_asked_for: bool) -> Result<()> {
        let [old_view, new_view] = self.views;
        let sides = [(old.clone(), old_view.stored(&old)?), (new.clone(), new_view.stored(&new)?)];
        let [(_, old_tree), (_, new_tree)] = &sides;
        let mut names: Vec<_> = self.scope.forced_names(path).collect();
        // Over one folder of the image, only names that the snapshots store unequally can differ.
        if old.image == new.image {
            names.extend(old_tree.differences(new_tree).into_iter().map(Vec::from));
        } else {
            names.extend(old_tree.iter().chain(new_tree.iter()).map(|entry| entry.name.clone()));
            names.extend(old_view.image_names(&old)?);
            names.extend(new_view.image_names(&new)?);
        }
        names.sort();
        names.dedup();
        self.path = path.as_bytes().to_vec();
        self.levels.push(Level {
            sides,
            names: names.into_iter(),
            path_length: self.path.len(),
            is_asked_for,
        });
        Ok(())
    }

    /// Equal bytes can be stored unequally: in the image, or with their holes in other places.
    fn are_alike(&self, old: &Node, new: &Node) -> Result<bool> {
        match (&old.body, &new.body) {
            _ if old.meta != new.meta => Ok(false),
            (Body::File(old), Body::File(new)) => same_bytes(self.views, old, new, self.stop),
            (old, new) => Ok(old == new),
        }
    }
}

pub(crate) fn same_bytes(
    [old_view, new_view]: [&View; 2],
    old: &FileData,
    new: &FileData,
    stop: Stop,
) -> Result<bool> {
    const PIECE_BYTES: u64 = 256 * 1024;
    if old == new || old.size() != new.size() {
        return Ok(old == new);
    }
    let mut ranges = [old_view.data_ranges(old)?, new_view.data_ranges(new)?].concat();
    ranges.sort_by_key(|range| range.start);
    let mut readers = [old_view.reader(old)?, new_view.reader(new)?];
    let mut compared = 0;
    for range in ranges {
        compared = range.start.max(compared);
        while compared < range.end {
            check_stop(stop)?;
            let length = PIECE_BYTES.min(range.end - compared);
            let mut pieces = [Vec::new(), Vec::new()];
            for (reader, piece) in readers.iter_mut().zip(&mut pieces) {
                reader.seek(std::io::SeekFrom::Start(compared))?;
                reader.take(length).read_to_end(piece)?;
            }
            if pieces[0] != pieces[1] {
                return Ok(false);
            }
            compared += length;
        }
    }
    Ok(true)
}

impl Iterator for Diff<'_> {
    type Item = Result<Difference>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().inspect_err(|_| self.levels.clear()).transpose()
    }
}
