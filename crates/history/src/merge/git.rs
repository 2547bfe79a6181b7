//! Git's own folders, whose files make sense only together.
//!
//! If only one side has added to a repository's history, the result has that side's. If both have,
//! it has ours, with their objects beside ours and their refs under `refs/sandbank/NAME`.

use std::collections::{BTreeMap, HashMap};

use sandbank_api::{RawPath, Result};
use sandbank_store::Meta;

use super::changes::{Change, Sides, are_alike, differences, is_folder};
use super::draft::put_bytes;
use super::merger::Merger;
use crate::{Body, Exclusions, FileData, Node, Scope, Stop, View};

const MAX_PACKED_REFS_BYTES: u64 = 256 << 20;
const MAX_REF_BYTES: u64 = 4096;

/// The id of an object in hex, by the ref's path in the repository.
type Refs = BTreeMap<RawPath, Vec<u8>>;

#[derive(PartialEq)]
enum Part {
    /// Merged like any other file.
    Independent,
    /// Rewritten even by commands that only look.
    Scratch,
    Objects,
    History,
}

/// A linked worktree keeps its `HEAD` and its index in `worktrees/NAME`. One that a side has added
/// or removed comes or goes whole.
fn part(repository: &RawPath, path: &RawPath, sides: Sides) -> Part {
    let mut inside = path.names().skip(repository.names().count());
    let mut name = inside.next().unwrap_or_default();
    if let Some(worktree) = inside.next().filter(|_| name == b"worktrees") {
        let head = repository.join("worktrees").join(worktree).join("HEAD");
        let all = [sides.base, sides.ours, sides.theirs];
        if all.iter().all(|view| matches!(view.lookup(&head), Ok(Some(_)))) {
            name = inside.next().unwrap_or_default();
        }
    }
    match name {
        b"" | b"config" | b"description" | b"hooks" | b"info" | b"lfs" | b"modules"
        | b"shallow" | b"worktrees" | b"config.worktree" | b"gitdir" | b"locked" => {
            Part::Independent
        }
        b"index" | b"index.lock" | b"COMMIT_EDITMSG" | b"FETCH_HEAD" | b"ORIG_HEAD" | b"gc.log" => {
            Part::Scratch
        }
        b"objects" => Part::Objects,
        _ => Part::History,
    }
}

fn is_repository(view: &View, folder: &RawPath) -> Result<bool> {
    Ok(is_folder(&view.lookup(&folder.join("objects"))?)
        && view.lookup(&folder.join("HEAD"))?.is_some())
}

fn only(path: RawPath) -> Scope {
    Scope::new(Some(vec![path]), Exclusions::default())
}

/// Not the indexes over objects, which describe one side's.
fn is_object(objects: &RawPath, path: &RawPath) -> bool {
    !path.is_within(&objects.join("info"))
        && path.names().next_back().is_some_and(|name| !name.starts_with(b"multi-pack-index"))
}

/// Those that name an object, with `HEAD` if it is detached.
fn refs(view: &View, repository: &RawPath, stop: Stop) -> Result<Refs> {
    let is_id = |id: &[u8]| [40, 64].contains(&id.len()) && id.iter().all(u8::is_ascii_hexdigit);
    let mut refs = Refs::new();
    let packed = view.lookup(&repository.join("packed-refs"))?;
    let packed = view.read_whole(packed.as_ref(), MAX_PACKED_REFS_BYTES)?.unwrap_or_default();
    for line in packed.split(|byte| *byte == b'\n') {
        let mut words = line.split(|byte| *byte == b' ');
        if let (Some(id), Some(name)) = (words.next(), words.next().map(RawPath::from))
            && is_id(id)
            && name.check().is_ok()
            && name.as_bytes().starts_with(b"refs/")
            && name
                .as_bytes()
                .split(|byte| *byte == b'/')
                .all(|it| it.first().is_some_and(|it| *it != b'.'))
        {
            refs.insert(name, id.into());
        }
    }
    let loose = Some(vec![repository.join("HEAD"), repository.join("refs")]);
    let (nothing, loose) = (view.emptied(), Scope::new(loose, Exclusions::default()));
    for file in differences(&nothing, view, &loose, stop) {
        let file = file?;
        let text = view.read_whole(file.new.as_ref(), MAX_REF_BYTES)?.unwrap_or_default();
        let name = &file.path.as_bytes()[repository.as_bytes().len() + 1..];
        if is_id(text.trim_ascii()) && !name.ends_with(b".lock") {
            refs.insert(name.into(), text.trim_ascii().into());
        }
    }
    Ok(refs)
}

impl Merger<'_> {
    /// Takes out of `changes` those in repositories, and merges them. Gives the refs that it made.
    pub fn merge_repositories(
        &mut self,
        changes: &mut Vec<Change>,
        scope: &Scope,
        name: Option<&str>,
    ) -> Result<Vec<RawPath>> {
        let (mut known, mut repositories) = (HashMap::new(), BTreeMap::<_, Vec<_>>::new());
        for change in std::mem::take(changes) {
            let is_asked_for = |folder: &RawPath| {
                scope.paths.as_ref().is_none_or(|all| all.iter().any(|it| folder.is_within(it)))
            };
            match self.repository_of(&change.path, &mut known)?.filter(is_asked_for) {
                Some(repository) => repositories.entry(repository).or_default().push(change),
                None => changes.push(change),
            }
        }
        let mut made = Vec::new();
        for (repository, inside) in repositories {
            let (inside, both_have_history) = self.sort_out(&repository, inside)?;
            changes.extend(inside);
            if both_have_history {
                made.extend(self.bring_refs(&repository, name)?);
            }
        }
        changes.sort_by(|one, other| one.path.names().cmp(other.path.names()));
        Ok(made)
    }

    /// The innermost repository that holds `path`: `.git`, a submodule's in that, `NAME.git` or `.bare`.
    fn repository_of(
        &self,
        path: &RawPath,
        known: &mut HashMap<RawPath, bool>,
    ) -> Result<Option<RawPath>> {
        let (mut folder, mut is_in_git, mut found) = (RawPath::from("/"), false, None);
        for name in path.names() {
            folder = folder.join(name);
            is_in_git |= name.ends_with(b".git") || name == b".bare";
            if is_in_git && !known.contains_key(&folder) {
                let Sides { base, theirs, .. } = self.sides;
                let is_one = is_repository(theirs, &folder)? || is_repository(base, &folder)?;
                known.insert(folder.clone(), is_one);
            }
            if is_in_git && known[&folder] {
                found = Some(folder.clone());
            }
        }
        Ok(found)
    }

    /// Gives the changes to make in a repository, and whether their refs must go beside ours.
    fn sort_out(
        &mut self,
        repository: &RawPath,
        mut changes: Vec<Change>,
    ) -> Result<(Vec<Change>, bool)> {
        let sides @ Sides { base, ours, theirs } = self.sides;
        let part_of = |path: &RawPath| part(repository, path, sides);
        let is_history = |path: &RawPath| matches!(part_of(path), Part::Objects | Part::History);
        if !changes.iter().any(|change| is_history(&change.path)) {
            return Ok((changes, false));
        }
        let (whole, over_ours) = (only(repository.clone()), Sides { base: ours, ours, theirs });
        let our_first = differences(base, ours, &whole, self.stop)
            .find(|difference| difference.as_ref().map_or(true, |it| is_history(&it.path)));
        if our_first.transpose()?.is_none() {
            let index = repository.join("index");
            // Our index would not fit their commits, and we have staged nothing in it.
            if changes.iter().any(|change| part_of(&change.path) == Part::History) {
                let scratch = changes.iter_mut().filter(|it| part_of(&it.path) == Part::Scratch);
                scratch.for_each(|change| change.base.clone_from(&change.ours));
            } else if !are_alike(ours, &base.lookup(&index)?, &ours.lookup(&index)?, self.stop)? {
                // Our index stays, so the objects that it may name do too.
                changes.retain(|it| it.theirs.is_some() || !is_history(&it.path));
            }
            return Ok((changes, false));
        } else if !is_repository(theirs, repository)? {
            self.kept.extend(is_repository(ours, repository)?.then(|| repository.clone()));
            return Ok((Vec::new(), false));
        } else if !is_repository(ours, repository)?
            || ours.lookup(&repository.join("reftable"))?.is_some()
        {
            // There is no place for their refs.
            let is_replaced = self.conflict(repository);
            let changes = is_replaced.then(|| over_ours.their_changes(&whole, self.stop));
            return Ok((changes.transpose()?.unwrap_or_default(), false));
        }
        let objects = repository.join("objects");
        let mut chosen = over_ours.their_changes(&only(objects.clone()), self.stop)?;
        chosen.retain(|change| change.ours.is_none() && is_object(&objects, &change.path));
        for change in changes {
            match part_of(&change.path) {
                Part::Independent => chosen.push(change),
                Part::Objects => {}
                _ if is_folder(&change.theirs)
                    || are_alike(ours, &change.ours, &change.theirs, self.stop)? => {}
                _ => drop(self.kept.insert(change.path)),
            }
        }
        Ok((chosen, true))
    }

    /// A new branch or tag of theirs also gets its own name, if that is free.
    fn bring_refs(&mut self, repository: &RawPath, name: Option<&str>) -> Result<Vec<RawPath>> {
        let Sides { base, ours, theirs } = self.sides;
        let [old, own, other] = [base, ours, theirs].map(|view| refs(view, repository, self.stop));
        let (old, own, mut made) = (old?, own?, Vec::new());
        let folder = ours.lookup(repository)?.map(|folder| folder.meta).unwrap_or_default();
        for (path, id) in other? {
            if old.get(&path) == Some(&id) || own.get(&path) == Some(&id) {
                continue;
            }
            let short = path.as_bytes().strip_prefix(b"refs/").unwrap_or(path.as_bytes());
            let is_free = !old.contains_key(&path)
                && (short.starts_with(b"heads/") || short.starts_with(b"tags/"))
                && !own.keys().any(|taken| taken.is_within(&path) || path.is_within(taken));
            let beside = name.map(|name| RawPath::from("refs/sandbank").join(name).join(short));
            for new in beside.into_iter().chain(is_free.then(|| path.clone())) {
                let content = put_bytes(self.writer, &[&id[..], b"\n"].concat(), self.stop)?;
                let meta = Meta { mode: folder.mode & 0o666, xattrs: Vec::new(), ..folder.clone() };
                let (file, new) = (Body::File(FileData::Stored(content)), repository.join(new));
                self.draft.put(&new, Some(Node { meta, body: file }), &|_| Ok(folder.clone()))?;
                self.kept.remove(&new);
                made.push(new);
            }
        }
        Ok(made)
    }
}
