//! Our tree with a merge's edits over it. Only the folders on the way to an edit are in memory.
//!
//! Folders refer to each other by number, each to later ones, so nothing recurses.

use std::collections::{BTreeMap, HashSet};

use sandbank_api::{Error, RawPath, Result};
use sandbank_store::{Content, Entry, Id, Kind, Meta, Under, Writer};

use crate::{Body, FileData, Folder, Node, Stop, View, check_stop};

pub struct Draft<'a> {
    ours: &'a View,
    /// `/` is first.
    folders: Vec<Opened>,
    /// Files with this content keep the time that they are put with.
    pub backdated: HashSet<FileData>,
}

struct Opened {
    meta: Meta,
    /// What it holds, but for the edits.
    content: Folder,
    edits: BTreeMap<Vec<u8>, Edit>,
    has_new_names: bool,
}

enum Edit {
    Folder(usize),
    Leaf(Node),
    Removed,
}

/// What stands where a folder is needed.
pub enum Obstacle {
    Missing,
    NotAFolder(RawPath),
}

impl Opened {
    fn new(meta: Meta, content: Folder) -> Self {
        Self { meta, content, edits: BTreeMap::new(), has_new_names: false }
    }

    fn node(&self) -> Node {
        Node { meta: self.meta.clone(), body: Body::Folder(self.content.clone()) }
    }
}

impl<'a> Draft<'a> {
    pub fn new(ours: &'a View) -> Result<Self> {
        let root = ours.root()?;
        let content = root.folder().cloned().unwrap_or_default();
        let folders = vec![Opened::new(root.meta, content)];
        Ok(Self { ours, folders, backdated: HashSet::new() })
    }

    /// Goes down `path` while there are folders. Gives the last path reached, and what is there.
    fn descend(&self, path: &RawPath) -> Result<(RawPath, Option<Node>)> {
        let (mut reached, mut node) = (RawPath::from("/"), Some(self.folders[0].node()));
        let mut opened = Some(&self.folders[0]);
        for name in path.names() {
            let Some(folder) = node.as_ref().and_then(Node::folder) else { break };
            (node, opened) = match opened.and_then(|opened| opened.edits.get(name)) {
                Some(Edit::Folder(number)) => {
                    (Some(self.folders[*number].node()), Some(&self.folders[*number]))
                }
                Some(Edit::Leaf(leaf)) => (Some(leaf.clone()), None),
                Some(Edit::Removed) => (None, None),
                None => (self.ours.child(folder, name)?, None),
            };
            reached = reached.join(name);
        }
        Ok((reached, node))
    }

    pub fn get(&self, path: &RawPath) -> Result<Option<Node>> {
        self.descend(path).map(|(reached, node)| node.filter(|_| reached == *path))
    }

    /// What keeps something from being put at `path`.
    pub fn obstacle(&self, path: &RawPath) -> Result<Option<Obstacle>> {
        Ok(match self.descend(path)? {
            (reached, _) if reached == *path => None,
            (_, None) => Some(Obstacle::Missing),
            (reached, Some(_)) => Some(Obstacle::NotAFolder(reached)),
        })
    }

    /// Whether the file at `path` is still ours, with no look at the store.
    pub fn is_unedited(&self, path: &RawPath) -> bool {
        let mut opened = &self.folders[0];
        for name in path.names() {
            match opened.edits.get(name) {
                Some(Edit::Folder(number)) => opened = &self.folders[*number],
                Some(_) => return false,
                None => return opened.content != Folder::default(),
            }
        }
        false
    }

    /// For a path at which there is a folder.
    pub fn is_empty(&mut self, path: &RawPath) -> Result<bool> {
        let number = self.open(path.names(), &|_| Ok(Meta::default()))?;
        let Opened { content, edits, .. } = &self.folders[number];
        Ok(edits.values().all(|edit| matches!(edit, Edit::Removed))
            && self.ours.children(content)?.iter().all(|(name, _)| edits.contains_key(name)))
    }

    /// Puts `node` in place of what is there. A folder comes empty, or else keeps the content of the
    /// one that is there. Folders above are made as needed, with the attributes that `above` gives.
    pub fn put(
        &mut self,
        path: &RawPath,
        node: Option<Node>,
        above: &dyn Fn(&RawPath) -> Result<Meta>,
    ) -> Result<()> {
        let edit = match node {
            Some(Node { meta, body: Body::Folder(_) }) => {
                let number = self.open(path.names(), above)?;
                let own = &mut self.folders[number].meta;
                *own = Meta { modified_ns: own.modified_ns, ..meta };
                return Ok(());
            }
            Some(leaf) => Edit::Leaf(leaf),
            None => Edit::Removed,
        };
        let mut names = path.names();
        let name = names.next_back().ok_or_else(|| Error::internal("/ must be a folder"))?;
        let parent = self.open(names, above)?;
        self.folders[parent].edits.insert(name.into(), edit);
        self.folders[parent].has_new_names = true;
        Ok(())
    }

    /// As [`Self::put`] for a folder, which takes the time in `meta` too.
    pub fn put_folder(
        &mut self,
        path: &RawPath,
        meta: Meta,
        above: &dyn Fn(&RawPath) -> Result<Meta>,
    ) -> Result<()> {
        let number = self.open(path.names(), above)?;
        self.folders[number].meta = meta;
        Ok(())
    }

    /// As [`Self::put`], but a folder comes with its own content.
    pub fn put_whole(
        &mut self,
        path: &RawPath,
        node: Node,
        above: &dyn Fn(&RawPath) -> Result<Meta>,
    ) -> Result<()> {
        let Body::Folder(content) = node.body else { return self.put(path, Some(node), above) };
        self.put(path, None, above)?;
        let number = self.open(path.names(), above)?;
        self.folders[number] = Opened::new(node.meta, content);
        Ok(())
    }

    fn open<'n>(
        &mut self,
        names: impl Iterator<Item = &'n [u8]>,
        meta_of: &dyn Fn(&RawPath) -> Result<Meta>,
    ) -> Result<usize> {
        let (mut number, mut path) = (0, RawPath::from("/"));
        for name in names {
            path = path.join(name);
            let next = self.folders.len();
            let parent = &mut self.folders[number];
            let found = match parent.edits.get(name) {
                Some(Edit::Folder(opened)) => {
                    number = *opened;
                    continue;
                }
                Some(_) => None,
                None => self.ours.child(&parent.content, name)?,
            };
            let opened = match found {
                Some(Node { meta, body: Body::Folder(content) }) => Opened::new(meta, content),
                _ => Opened {
                    has_new_names: true,
                    ..Opened::new(meta_of(&path)?, Folder::default())
                },
            };
            parent.has_new_names |= opened.has_new_names;
            parent.edits.insert(name.into(), Edit::Folder(next));
            self.folders.push(opened);
            number = next;
        }
        Ok(number)
    }

    /// Gives the attributes and the tree of `/`.
    ///
    /// What was edited gets the time `now_ns`, plus a nanosecond for each edited file that was
    /// older. So an output that was behind its source still is. With `None`, all times stay.
    pub fn store(mut self, now_ns: Option<i64>, writer: &Writer, stop: Stop) -> Result<(Meta, Id)> {
        let time_of = |edit: &Edit| match edit {
            Edit::Leaf(leaf) => Some(leaf.meta.modified_ns),
            _ => None,
        };
        let mut times: Vec<_> =
            self.folders.iter().flat_map(|it| it.edits.values()).filter_map(time_of).collect();
        times.sort_unstable();
        times.dedup();
        let mut stored: BTreeMap<usize, (Meta, Id, Option<RawPath>)> = BTreeMap::new();
        while let Some(Opened { mut meta, content, edits, has_new_names }) = self.folders.pop() {
            check_stop(stop)?;
            let inherited = self.ours.stored(&content)?;
            let kept = inherited.iter().filter(|it| !edits.contains_key(&it.name));
            let mut entries: Vec<_> = kept.map(|it| Entry::clone(it)).collect();
            for (name, edit) in edits {
                // An image's own file that is put back as it was needs no copy.
                if let (Edit::Leaf(leaf), Some(at), None) = (&edit, &content.image, now_ns)
                    && let Body::File(FileData::Image { path, shared_inode: None, .. }) = &leaf.body
                    && *path == at.join(&name)
                    && self.ours.image.child(at, &name)?.is_some_and(|it| it.meta == leaf.meta)
                {
                    continue;
                }
                let (meta, kind) = match (edit, &content.image) {
                    (Edit::Leaf(Node { meta, body }), _)
                        if meta.modified_ns < i64::MAX
                            && matches!(&body, Body::File(it) if self.backdated.contains(it)) =>
                    {
                        (meta, kind_of(self.ours, body, writer, stop)?)
                    }
                    (Edit::Leaf(Node { meta, body }), _) => {
                        let rank = times.partition_point(|time| *time < meta.modified_ns);
                        let modified_ns = now_ns.map_or(meta.modified_ns, |now| now + rank as i64);
                        let meta = Meta { modified_ns, ..meta };
                        (meta, kind_of(self.ours, body, writer, stop)?)
                    }
                    (Edit::Folder(number), above) => {
                        let Some((meta, tree, image)) = stored.remove(&number) else { continue };
                        let under = match image {
                            None => Under::Nothing,
                            _ if image == above.as_ref().map(|it| it.join(&name)) => Under::Same,
                            Some(path) => Under::At(path),
                        };
                        (meta, Kind::Folder { tree, under })
                    }
                    (Edit::Removed, Some(at)) if self.ours.image.child(at, &name)?.is_some() => {
                        (Meta::default(), Kind::Removed)
                    }
                    (Edit::Removed, _) => continue,
                };
                entries.push(Entry { name, meta, kind });
            }
            if let Some(now_ns) = now_ns.filter(|_| has_new_names) {
                meta.modified_ns = now_ns;
            }
            stored.insert(self.folders.len(), (meta, writer.put_tree(&entries)?, content.image));
        }
        let root = stored.remove(&0).map(|(meta, tree, _)| (meta, tree));
        root.ok_or_else(|| Error::internal("the merge has no root"))
    }
}

fn kind_of(view: &View, body: Body, writer: &Writer, stop: Stop) -> Result<Kind> {
    Ok(match body {
        Body::File(FileData::Stored(content)) => Kind::File(content),
        Body::File(FileData::Image { path, size, .. }) => {
            Kind::File(writer.put_file(&view.image.open_file(&path)?, size, stop)?)
        }
        Body::Symlink(target) => Kind::Symlink(target),
        Body::Fifo => Kind::Fifo,
        Body::Folder(_) => return Err(Error::internal("a folder was put as a file")),
    })
}

pub fn put_bytes(writer: &Writer, mut bytes: &[u8], stop: Stop) -> Result<Content> {
    let size = bytes.len() as u64;
    writer.put_stream(&mut bytes, size, std::slice::from_ref(&(0..size)), stop)
}
