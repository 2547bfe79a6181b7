//! Puts parts of one tree in another. Whole folders go by reference, so their size costs nothing.

use sandbank_api::{Error, ErrorCode, RawPath, Result, WORKSPACE};
use sandbank_store::{Meta, Root, Writer};

use super::receive::sound_links;
use crate::attributes::USER_ID;
use crate::browse::owners::ids_of;
use crate::browse::resolve::{Follow, resolve};
use crate::merge::Draft;
use crate::{Diff, Difference, Exclusions, Node, Owners, Scope, Stop, View, check_stop};

pub struct Placement<'a> {
    pub sent: View,
    /// Only the file of this name in the sent folder.
    pub file: Option<&'a RawPath>,
    /// Paths in the folder that keep what is there.
    pub unsent: &'a [RawPath],
    /// From [`real_path`].
    pub path: RawPath,
    /// What was at `path` goes. Otherwise folders merge.
    pub replaces: bool,
}

/// `path` with no link and no `..` in it. Its end need not exist.
pub fn real_path(view: &View, path: &RawPath) -> Result<RawPath> {
    path.check()?;
    let path = path.absolute();
    let (mut names, mut missing): (Vec<_>, _) = (path.names().collect(), Vec::new());
    loop {
        match resolve(view, &RawPath::from("/").join(names.join(&b'/')), Follow::Yes) {
            Ok(found) => return Ok(missing.iter().rev().fold(found.real, |at, it| at.join(it))),
            Err(error) => match names.pop() {
                Some(name) if error.code == ErrorCode::NotFound && name != b".." => {
                    missing.push(name)
                }
                _ => return Err(error.during(&path)),
            },
        }
    }
}

/// The ids of `account` in `view`, if sent folders must be given to it first.
pub fn other_owner(view: &View, account: &str) -> Result<Option<(u32, u32)>> {
    let fits = |(uid, gid): &(u32, u32)| *uid != USER_ID && u16::try_from(*uid.max(gid)).is_ok();
    Ok(ids_of(view, account)?.filter(|ids| fits(ids) && view.image.ids.owners != Owners::Single))
}

/// A sent folder in which all has this owner.
pub fn give(sent: &View, (uid, gid): (u32, u32), writer: &Writer, stop: Stop) -> Result<Root> {
    let (top, nothing) = (RawPath::from(WORKSPACE), sent.emptied());
    let scope = Scope::new(Some(vec![top.clone()]), Exclusions::default());
    let (mut draft, above) = (Draft::new(sent)?, |_: &RawPath| Ok(Meta::default()));
    for difference in Diff::new(&nothing, sent, &scope, stop) {
        let Difference { path, new, .. } = difference?;
        let given = |Node { meta, body }| Node { meta: Meta { uid, gid, ..meta }, body };
        if path.is_within(&top) {
            draft.put(&path, new.map(given), &above)?;
        }
    }
    finish(draft, sent.links()?.to_vec(), writer, stop)
}

/// Equal inputs give an equal root, so a later sandbox finds the layer of an earlier one.
pub fn place(onto: &View, all: &[Placement], writer: &Writer, stop: Stop) -> Result<Root> {
    let (mut draft, mut links) = (Draft::new(onto)?, onto.links()?.to_vec());
    for Placement { sent, file, unsent, path, replaces } in all {
        let source = file.iter().fold(RawPath::from(WORKSPACE), |top, name| top.join(name));
        let made = Meta { mode: 0o755, uid: USER_ID, gid: USER_ID, ..Meta::default() };
        let Some(mut node) = sent.lookup(&source)? else {
            draft.put(path, None, &|_| Ok(made.clone()))?;
            continue;
        };
        let Meta { uid, gid, modified_ns, .. } = node.meta;
        let made = Meta { uid, gid, modified_ns, ..made };
        let above = |_: &RawPath| Ok(made.clone());
        // With a single id, `user` owns everything already.
        let is_foreign = |meta: &Meta, right: u32| {
            meta.uid != uid && meta.mode & right == 0 && onto.image.ids.owners != Owners::Single
        };
        let mut way = RawPath::from("/");
        for name in path.names() {
            if let Some(Node { meta, .. }) = draft.get(&way)?.filter(|it| is_foreign(&it.meta, 1)) {
                draft.put_folder(&way, Meta { mode: meta.mode | 1, ..meta }, &above)?;
            }
            way = way.join(name);
        }
        match draft.get(path)?.filter(|_| file.is_none()) {
            Some(old) if old.folder().is_none() => {
                let message = format!("{path} is not a folder");
                return Err(Error::new(ErrorCode::NotADirectory, message));
            }
            Some(Node { meta, .. }) if is_foreign(&meta, 2) => {
                node.meta = Meta { uid, gid, ..meta }
            }
            Some(Node { meta, .. }) => node.meta = meta,
            None => {}
        }
        let merges = !replaces || path.names().next().is_none();
        let mut left = vec![(path.clone(), node)];
        while let Some((path, node)) = left.pop() {
            check_stop(stop)?;
            match node.folder() {
                Some(new)
                    if merges && draft.get(&path)?.is_some_and(|it| it.folder().is_some()) =>
                {
                    left.extend(sent.children(new)?.into_iter().map(|it| (path.join(it.0), it.1)));
                    draft.put_folder(&path, node.meta, &above)?;
                }
                _ => draft.put_whole(&path, node, &above)?,
            }
        }
        for path in unsent.iter().map(|inside| path.join(inside).absolute()) {
            if let (Some(old), None) = (onto.lookup(&path)?, draft.obstacle(&path)?) {
                draft.put_whole(&path, old, &above)?;
            }
        }
        let moved = |name: &RawPath| name.names().skip(1).fold(path.clone(), |at, it| at.join(it));
        let groups = sent.links()?;
        links.splice(..0, groups.iter().map(|names| names.iter().map(moved).collect()));
    }
    finish(draft, links, writer, stop)
}

/// Gives `view` what `other` has at `paths`. A folder brings its content only if `is_whole`.
pub fn put_back(
    [view, other]: [&View; 2],
    paths: &[RawPath],
    is_whole: bool,
    writer: &Writer,
    stop: Stop,
) -> Result<Root> {
    let mut draft = Draft::new(view)?;
    let above = |path: &RawPath| Ok(other.lookup(path)?.map(|it| it.meta).unwrap_or_default());
    for path in paths {
        check_stop(stop)?;
        match (draft.get(path)?, other.lookup(path)?) {
            (_, Some(then)) if then.folder().is_some() && !is_whole => {
                draft.put_folder(path, then.meta, &above)?
            }
            (_, Some(then)) => draft.put_whole(path, then, &above)?,
            (Some(_), None) => draft.put(path, None, &above)?,
            (None, None) => {}
        }
    }
    finish(draft, view.links()?.to_vec(), writer, stop)
}

pub fn finish(draft: Draft, links: Vec<Vec<RawPath>>, writer: &Writer, stop: Stop) -> Result<Root> {
    let links = writer.put_links(&sound_links(&draft, links.into_iter())?)?;
    let (meta, tree) = draft.store(None, writer, stop)?;
    Ok(Root { meta, tree, links })
}
