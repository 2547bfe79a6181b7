//! Makes the next tree of a build.

use std::collections::HashMap;
use std::fs::File;

use rustix::io::Errno;
use sandbank_api::limits::MAX_LINKS_FOLLOWED;
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result};
use sandbank_store::{Links, Meta, Root, Writer};

use super::mode::ModeChange;
use super::pick::{Item, Picked};
use crate::copies::finish;
use crate::merge::{Draft, put_bytes};
use crate::{Body, FileData, Folder, Node, Stop, View, check_stop};

/// Docker mounts its own over these, so the ones in a copied root filesystem were never meant for use.
const SANDBOXS_OWN: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

pub struct Editor<'a> {
    /// As it was before any edit.
    pub(super) view: &'a View,
    pub(super) draft: Draft<'a>,
    pub(super) links: Links,
    pub(super) writer: &'a Writer,
    pub(super) stop: Stop<'a>,
    /// The time of what it makes.
    now_ns: i64,
    /// The last folder that something was put in: as it was spelt, and as it really is.
    last_folder: Option<(RawPath, RawPath)>,
}

#[derive(Clone, Default)]
pub struct Destination {
    /// Absolute.
    pub path: RawPath,
    /// Files go into it, even if it is not there yet.
    pub is_folder: bool,
    /// The default is each file's own.
    pub owner: Option<(u32, u32)>,
    pub mode: ModeChange,
}

/// A place whose own files are put aside for the length of a command.
#[derive(Clone)]
pub struct Covered {
    pub path: RawPath,
}

impl<'a> Editor<'a> {
    pub fn new(view: &'a View, writer: &'a Writer, now_ns: i64, stop: Stop<'a>) -> Result<Self> {
        let (draft, links) = (Draft::new(view)?, view.links()?.to_vec());
        Ok(Self { view, draft, links, writer, stop, now_ns, last_folder: None })
    }

    pub fn finish(self) -> Result<Root> {
        finish(self.draft, self.links, self.writer, self.stop)
    }

    /// `path` with no link and no `..` in it. Its end need not exist.
    fn real(&self, path: &RawPath) -> Result<RawPath> {
        path.check()?;
        let backwards = |path: &RawPath| path.names().rev().map(<[u8]>::to_vec).collect::<Vec<_>>();
        let (mut real, mut ahead, mut links) = (RawPath::from("/"), backwards(path), 0);
        while let Some(name) = ahead.pop() {
            let next = if name == b".." { parent_of(&real) } else { real.join(name) };
            match self.draft.get(&next)?.map(|node| node.body) {
                Some(Body::Symlink(_)) if links == MAX_LINKS_FOLLOWED => {
                    return Err(Errno::LOOP).during(path);
                }
                Some(Body::Symlink(target)) => {
                    let target = RawPath::from(target);
                    if target.is_absolute() {
                        real = "/".into();
                    }
                    ahead.extend(backwards(&target));
                    links += 1;
                }
                _ => real = next,
            }
        }
        real.check().map(|()| real)
    }

    fn plain(&self, mode: u32, (uid, gid): (u32, u32)) -> Meta {
        Meta { mode, uid, gid, modified_ns: self.now_ns, xattrs: Vec::new() }
    }

    /// As `mkdir -p`. Gives the real path.
    pub fn make_folder(&mut self, path: &RawPath, owner: (u32, u32)) -> Result<RawPath> {
        if let Some((_, real)) = self.last_folder.as_ref().filter(|(spelt, _)| spelt == path) {
            return Ok(real.clone());
        }
        let (real, meta) = (self.real(path)?, self.plain(0o755, owner));
        let mut way = RawPath::from("/");
        for name in real.names() {
            way = way.join(name);
            match self.draft.get(&way)? {
                None => self.draft.put_folder(&way, meta.clone(), &plain_folder)?,
                Some(node) if node.folder().is_some() => {}
                Some(_) => {
                    return Err(Error::new(
                        ErrorCode::NotADirectory,
                        format!("{way} is not a folder"),
                    ));
                }
            }
        }
        self.last_folder = Some((path.clone(), real.clone()));
        Ok(real)
    }

    /// The real place for something named `path`. A link of that name is not followed.
    pub(super) fn place_for(&mut self, path: &RawPath, owner: (u32, u32)) -> Result<RawPath> {
        path.check()?;
        match path.names().next_back() {
            None | Some(b"..") => self.real(path),
            Some(name) => Ok(self.make_folder(&parent_of(path), owner)?.join(name)),
        }
    }

    /// Folders merge, also with one that a link leads to. Anything else replaces what is there.
    /// Gives the real path.
    pub(super) fn put(
        &mut self,
        path: &RawPath,
        mut node: Node,
        to: &Destination,
    ) -> Result<RawPath> {
        check_stop(self.stop)?;
        let path = self.place_for(path, to.owner.unwrap_or_default())?;
        (node.meta.uid, node.meta.gid) = to.owner.unwrap_or((node.meta.uid, node.meta.gid));
        if !matches!(node.body, Body::Symlink(_)) {
            node.meta.mode = to.mode.apply(node.meta.mode, node.folder().is_some());
        }
        match (self.draft.get(&path)?.map(|old| old.body), &node.body) {
            (Some(Body::Symlink(_)), Body::Folder(_)) => {
                return self.make_folder(&path, (node.meta.uid, node.meta.gid));
            }
            (_, Body::Folder(_)) => self.draft.put_folder(&path, node.meta, &plain_folder)?,
            (Some(Body::Folder(_)), _) if !self.draft.is_empty(&path)? => {
                let message = format!("a file cannot replace the folder {path}");
                return Err(Error::new(ErrorCode::IsADirectory, message));
            }
            _ if SANDBOXS_OWN.iter().any(|own| own.as_bytes() == path.as_bytes()) => {}
            _ => self.draft.put(&path, Some(node), &plain_folder)?,
        }
        Ok(path)
    }

    /// Whether a file that is copied there would go into it.
    pub fn is_folder(&self, to: &Destination) -> Result<bool> {
        Ok(to.is_folder
            || self.draft.get(&self.real(&to.path)?)?.is_some_and(|it| it.folder().is_some()))
    }

    fn path_of_file(&self, name: &[u8], to: &Destination) -> Result<RawPath> {
        if self.is_folder(to)? { Ok(to.path.join(name)) } else { self.real(&to.path) }
    }

    /// Copies a file, or what is in a folder.
    pub fn copy(&mut self, picked: &Picked, to: &Destination) -> Result<()> {
        let name = picked.path.names().next_back();
        let (mut items, mut top) = (&picked.items[..], to.path.clone());
        if !picked.is_folder() {
            top = self.path_of_file(name.unwrap_or_default(), to)?;
        } else if name.is_none() || self.draft.get(&self.real(&top)?)?.is_some() {
            // A folder that is there stays as it is, and the mode of a context's top means nothing.
            items = &items[1..];
            top = self.make_folder(&top, to.owner.unwrap_or_default())?;
        }
        let mut groups = HashMap::<_, (Node, Vec<RawPath>)>::new();
        for Item { path, node, inode } in items {
            let node = match (inode.and_then(|inode| groups.get(&inode)), &node.body) {
                (Some((first, _)), _) => first.clone(),
                (None, Body::File(FileData::Image { path, size, .. })) => {
                    let file = picked.view.image.open_file(path)?;
                    let content = self.writer.put_file(&file, *size, self.stop)?;
                    Node { meta: node.meta.clone(), body: Body::File(FileData::Stored(content)) }
                }
                (None, _) => node.clone(),
            };
            let real = self.put(&top.join(path).absolute(), node.clone(), to)?;
            if let Some(inode) = inode {
                groups.entry(*inode).or_insert((node, Vec::new())).1.push(real);
            }
        }
        self.links.splice(..0, groups.into_values().map(|(_, names)| names));
        Ok(())
    }

    /// As [`Self::copy`], for a file that is in no tree.
    pub fn add_file(&mut self, name: &str, file: &File, mode: u32, to: &Destination) -> Result<()> {
        let content = self.writer.put_file(file, file.metadata()?.len(), self.stop)?;
        let node =
            Node { meta: self.plain(mode, (0, 0)), body: Body::File(FileData::Stored(content)) };
        self.put(&self.path_of_file(name.as_bytes(), to)?, node, to).map(drop)
    }

    pub(super) fn rewrite(&mut self, path: &RawPath, bytes: &[u8]) -> Result<()> {
        let path = self.real(path)?;
        let Some(Node { meta, body: Body::File(_) }) = self.draft.get(&path)? else {
            return Ok(());
        };
        let body = Body::File(FileData::Stored(put_bytes(self.writer, bytes, self.stop)?));
        self.draft.put(&path, Some(Node { meta, body }), &plain_folder)
    }

    /// Takes away what is at `path`, for something else to be put there.
    pub fn cover(&mut self, path: &RawPath) -> Result<Covered> {
        let path = self.place_for(&self.real(path)?, (0, 0))?;
        if path.names().next().is_none() {
            return Err(Error::invalid("a mount's target cannot be /"));
        }
        self.last_folder = None;
        self.draft.put(&path, None, &plain_folder).map(|()| Covered { path })
    }

    pub fn put_empty_folder(&mut self, path: &RawPath, mode: u32, owner: (u32, u32)) -> Result<()> {
        let node = Node { meta: self.plain(mode, owner), body: Body::Folder(Folder::default()) };
        self.draft.put_whole(path, node, &plain_folder)
    }

    pub fn put_link(&mut self, path: &RawPath, target: &str) -> Result<()> {
        let node = Node { meta: self.plain(0o777, (0, 0)), body: Body::Symlink(target.into()) };
        self.draft.put(path, Some(node), &plain_folder)
    }

    /// Puts back what `before` had there, and removes the folders that were made only to reach it.
    pub fn uncover(&mut self, Covered { path }: &Covered, before: &View) -> Result<()> {
        if self.draft.obstacle(path)?.is_some() {
            return Ok(());
        } else if let Some(node) = before.lookup(path)? {
            let groups = before.links()?;
            let inside = groups.iter().filter(|names| names.iter().any(|it| it.is_within(path)));
            self.links.splice(..0, inside.cloned());
            return self.draft.put_whole(path, node, &plain_folder);
        }
        let mut path = path.clone();
        loop {
            self.draft.put(&path, None, &plain_folder)?;
            path = parent_of(&path);
            if before.lookup(&path)?.is_some() || !self.draft.is_empty(&path)? {
                return Ok(());
            }
        }
    }
}

fn plain_folder(_: &RawPath) -> Result<Meta> {
    Ok(Meta { mode: 0o755, ..Meta::default() })
}

fn parent_of(path: &RawPath) -> RawPath {
    let mut names = path.names();
    names.next_back();
    names.fold(RawPath::from("/"), |above, name| above.join(name))
}
