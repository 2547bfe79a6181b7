//! Finds the files that a `COPY` names.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use sandbank_api::{Error, ErrorCode, RawPath, Result};
use sandbank_archive::{DockerIgnore, Wildcard};

use crate::browse::resolve::{Follow, Found, resolve_below};
use crate::{Body, FileData, Folder, Node, Reader, Stop, View, check_stop};

const MAX_IGNORE_BYTES: u64 = 1 << 20;

/// A build's context, or the `/` of a stage or an image.
#[derive(Clone)]
pub struct Source {
    pub view: View,
    /// No link or `..` leads out of this folder.
    pub top: RawPath,
    pub ignore: DockerIgnore,
    /// Only the snapshot's own files, and none of the image's.
    pub hides_image: bool,
    /// A path that ends in a link means the link itself.
    pub keeps_link: bool,
}

/// A file, or a folder with what is in it.
pub struct Picked {
    /// As it was asked for, from the source's top.
    pub path: RawPath,
    pub(super) view: View,
    /// By their paths below it, each after its folder. It is itself the first.
    pub(super) items: Vec<Item>,
}

pub(super) struct Item {
    pub path: RawPath,
    pub node: Node,
    /// Hard links have the same.
    pub inode: Option<(bool, u64)>,
}

impl Source {
    pub fn whole(view: View, top: &str) -> Self {
        Self {
            view,
            top: top.into(),
            ignore: DockerIgnore::default(),
            hides_image: false,
            keeps_link: false,
        }
    }

    /// The text of its own `.dockerignore`.
    pub fn ignore_file(&self) -> Result<String> {
        let node = self.find(&"/.dockerignore".into())?.map(|found| found.node);
        match (self.view.read_whole(node.as_ref(), MAX_IGNORE_BYTES)?, node) {
            (None, Some(_)) => Err(Error::invalid(".dockerignore must be a file of up to 1 MiB")),
            (bytes, _) => Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()),
        }
    }

    fn find(&self, path: &RawPath) -> Result<Option<Found>> {
        let Some(top) = self.view.lookup(&self.top)? else { return Ok(None) };
        let follow = if self.keeps_link { Follow::No } else { Follow::Yes };
        match resolve_below(&self.view, top, path, follow) {
            Err(error) if matches!(error.code, ErrorCode::NotFound | ErrorCode::NotADirectory) => {
                Ok(None)
            }
            found => found.map(Some).map_err(|error| error.during(path)),
        }
    }

    fn children(&self, folder: &Folder) -> Result<Vec<(Vec<u8>, Node)>> {
        let image = folder.image.clone().filter(|_| !self.hides_image);
        self.view.children(&Folder { tree: folder.tree, image })
    }

    /// All that `pattern` names, less what `exclude` does. With `is_deep`, `**` crosses folders.
    /// A wildcard may match nothing.
    pub fn pick(
        &self,
        pattern: &str,
        is_deep: bool,
        exclude: &DockerIgnore,
        stop: Stop,
    ) -> Result<Vec<Picked>> {
        let (mut paths, mut is_plain) = (vec![RawPath::from("/")], true);
        for name in pattern.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let Some(wildcard) = Wildcard::new(name) else {
                paths.iter_mut().for_each(|path| *path = path.join(name));
                continue;
            };
            let (mut folders, crosses) = (std::mem::take(&mut paths), is_deep && name == "**");
            is_plain = false;
            while let Some(path) = folders.pop() {
                check_stop(stop)?;
                let Some(Body::Folder(folder)) = self.find(&path)?.map(|it| it.node.body) else {
                    continue;
                };
                for (child, node) in self.children(&folder)? {
                    if crosses {
                        folders.extend(node.folder().map(|_| path.join(&child)));
                    } else if wildcard.matches(&child) || child == name.as_bytes() {
                        paths.push(path.join(&child));
                    }
                }
                paths.extend(crosses.then_some(path));
            }
        }
        paths.sort();
        let (mut picked, links) = (Vec::new(), self.view.links()?);
        let groups =
            links.iter().zip(0..).flat_map(|(names, id)| names.iter().map(move |it| (it, id)));
        let groups = groups.collect();
        for path in paths {
            let found = self.find(&path)?.filter(|it| {
                !self.ignore.ignores_whole(&it.real.as_bytes()[1..], it.node.folder().is_some())
            });
            let is_file = found.as_ref().is_some_and(|it| it.node.folder().is_none());
            let name = path.names().next_back().unwrap_or_default();
            if is_file && (exclude.ignores(name) || exclude.ignores(&path.as_bytes()[1..])) {
                continue;
            }
            let items = found.map(|found| self.walk(found, exclude, &groups, stop)).transpose()?;
            match items.filter(|items| !items.is_empty()) {
                Some(items) => picked.push(Picked { path, view: self.view.clone(), items }),
                None if is_plain => return Err(self.missing(pattern)),
                None => {}
            }
        }
        Ok(picked)
    }

    fn missing(&self, pattern: &str) -> Error {
        let message = match self.top.names().next() {
            Some(_) => format!("{pattern:?} is not in the context, or .dockerignore leaves it out"),
            None => format!("{pattern:?} is not in that stage or image"),
        };
        Error::new(ErrorCode::NotFound, message)
    }

    fn walk(
        &self,
        Found { real, node }: Found,
        exclude: &DockerIgnore,
        groups: &HashMap<&RawPath, u64>,
        stop: Stop,
    ) -> Result<Vec<Item>> {
        let (mut items, mut left) = (Vec::new(), vec![(RawPath::default(), node)]);
        // Ignored folders, which come only if an exception finds something in them.
        let mut waiting: Vec<Item> = Vec::new();
        while let Some((path, node)) = left.pop() {
            check_stop(stop)?;
            let in_source = real.join(&path).absolute();
            let rules = [(&self.ignore, &in_source.as_bytes()[1..]), (exclude, path.as_bytes())];
            if rules.iter().any(|(rules, path)| rules.ignores_whole(path, node.folder().is_some()))
            {
                continue;
            }
            let is_ignored = rules.iter().any(|(rules, path)| rules.ignores(path));
            if let Some(folder) = node.folder() {
                let children = self.children(folder)?.into_iter().rev();
                left.extend(children.map(|(name, node)| (path.join(name), node)));
            }
            let inode = match &node.body {
                Body::File(FileData::Image { shared_inode, .. }) => {
                    shared_inode.map(|it| (true, it))
                }
                _ if groups.is_empty() => None,
                _ => groups.get(&self.top.join(&in_source).absolute()).map(|id| (false, *id)),
            };
            waiting.retain(|folder| path.is_within(&folder.path));
            waiting.push(Item { path, node, inode });
            if !is_ignored {
                items.append(&mut waiting);
            }
        }
        Ok(items)
    }
}

impl Picked {
    pub fn is_folder(&self) -> bool {
        self.items[0].node.folder().is_some()
    }

    /// `None` unless it is a regular file.
    pub fn open(&self) -> Result<Option<Box<dyn Reader>>> {
        let Body::File(file) = &self.items[0].node.body else { return Ok(None) };
        self.view.reader(file).map(Some)
    }

    /// Covers all that a copy keeps but the times. It holds for one image only.
    pub fn digest(&self) -> String {
        let (mut sum, mut first_names) = (Sum::default(), HashMap::new());
        self.path.as_bytes().hash(&mut sum);
        for (index, Item { path, node: Node { meta, body }, inode }) in
            self.items.iter().enumerate()
        {
            (path.as_bytes(), meta.uid, meta.gid, &meta.xattrs).hash(&mut sum);
            inode.map(|inode| *first_names.entry(inode).or_insert(index)).hash(&mut sum);
            std::mem::discriminant(body).hash(&mut sum);
            // The mode of a source's top is not copied.
            (index > 0 || self.path.names().next().is_some()).then_some(meta.mode).hash(&mut sum);
            match body {
                Body::File(FileData::Stored(content)) => content.hash(&mut sum),
                // The `host` image changes under its name.
                Body::File(FileData::Image { path, size, .. }) => {
                    (path.as_bytes(), size, meta.modified_ns).hash(&mut sum)
                }
                Body::Symlink(target) => target.hash(&mut sum),
                Body::Fifo | Body::Folder(_) => {}
            }
        }
        sum.0.finalize().to_hex().to_string()
    }
}

#[derive(Default)]
struct Sum(blake3::Hasher);

impl Hasher for Sum {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.finalize().as_bytes()[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
    }
}
