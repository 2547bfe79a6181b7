//! A snapshot laid over an image: the tree that a sandbox started from it would show.

use std::io::{Read, Seek};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use sandbank_api::limits::MAX_PATH_BYTES;
use sandbank_api::{FileKind, RawPath, Result};
use sandbank_store::{Content, Entry, Id, Kind, Links, Meta, Root, Store, Tree, Under};

use crate::Image;

#[derive(Clone)]
pub struct View {
    pub store: Store,
    pub(crate) image: Arc<Image>,
    root: Option<Root>,
    is_empty: bool,
    has_links: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub meta: Meta,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    File(FileData),
    Symlink(Vec<u8>),
    Fifo,
    Folder(Folder),
}

/// Where a file's bytes are. Two that are not equal may still hold the same bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileData {
    Stored(Content),
    /// `shared_inode` is the same for all the hard links of one file.
    Image {
        path: RawPath,
        size: u64,
        shared_inode: Option<u64>,
    },
}

/// The entries of `tree`, over those of the image's folder `image`. Equal folders hold equal trees.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Folder {
    pub tree: Option<Id>,
    pub image: Option<RawPath>,
}

/// The bytes of a file.
pub trait Reader: Read + Seek + Send {}
impl<T: Read + Seek + Send> Reader for T {}

impl Node {
    pub fn folder(&self) -> Option<&Folder> {
        if let Body::Folder(folder) = &self.body { Some(folder) } else { None }
    }

    pub fn kind(&self) -> FileKind {
        match self.body {
            Body::File(_) => FileKind::File,
            Body::Symlink(_) => FileKind::Symlink,
            Body::Fifo => FileKind::Fifo,
            Body::Folder(_) => FileKind::Directory,
        }
    }
}

impl FileData {
    pub fn size(&self) -> u64 {
        match self {
            Self::Stored(content) => content.size(),
            Self::Image { size, .. } => *size,
        }
    }
}

impl Folder {
    /// What a stored entry of this folder is. `None` for a removal.
    pub fn node_of(&self, entry: &Entry) -> Option<Node> {
        let body = match &entry.kind {
            Kind::File(content) => Body::File(FileData::Stored(content.clone())),
            Kind::Symlink(target) => Body::Symlink(target.clone()),
            Kind::Fifo => Body::Fifo,
            Kind::Folder { tree, under } => {
                let image = match under {
                    Under::Nothing => None,
                    Under::Same => self.image.as_ref().map(|above| above.join(&entry.name)),
                    Under::At(path) => Some(path.clone()),
                };
                let image = image.filter(|path| path.as_bytes().len() <= MAX_PATH_BYTES);
                Body::Folder(Folder { tree: Some(*tree), image })
            }
            Kind::Removed => return None,
        };
        Some(Node { meta: entry.meta.clone(), body })
    }
}

impl View {
    /// With no `root`, the bare image.
    pub fn new(store: Store, image: Arc<Image>, root: Option<Root>) -> Self {
        Self { store, image, root, is_empty: false, has_links: true }
    }

    /// Another snapshot over the same image.
    pub fn with_root(&self, root: Option<Root>) -> Self {
        Self::new(self.store.clone(), Arc::clone(&self.image), root)
    }

    /// A `/` with nothing in it, not even the image.
    pub(crate) fn emptied(&self) -> Self {
        Self { is_empty: true, ..self.with_root(None) }
    }

    /// The same files, with each hard link a file of its own.
    pub(crate) fn unlinked(&self) -> Self {
        Self { has_links: false, ..self.clone() }
    }

    /// `/`.
    pub fn root(&self) -> Result<Node> {
        if self.is_empty {
            return Ok(Node { meta: Meta::default(), body: Body::Folder(Folder::default()) });
        }
        let Some(root) = &self.root else { return self.image.root() };
        let folder = Folder { tree: Some(root.tree), image: Some("/".into()) };
        Ok(Node { meta: root.meta.clone(), body: Body::Folder(folder) })
    }

    /// The snapshot's own hard links.
    pub fn links(&self) -> Result<Arc<Links>> {
        let root = self.root.as_ref().filter(|_| self.has_links);
        root.map_or(Ok(Arc::default()), |root| self.store.links(&root.links))
    }

    /// The snapshot's own entries in `folder`, removals included.
    pub fn stored(&self, folder: &Folder) -> Result<Arc<Tree>> {
        folder.tree.map_or(Ok(Arc::default()), |tree| self.store.tree(&tree))
    }

    pub fn child(&self, folder: &Folder, name: &[u8]) -> Result<Option<Node>> {
        self.child_among(folder, &*self.stored(folder)?, name)
    }

    /// [`Self::child`], for a caller that holds [`Self::stored`] already.
    pub(crate) fn child_among(
        &self,
        folder: &Folder,
        stored: &Tree,
        name: &[u8],
    ) -> Result<Option<Node>> {
        match (stored.find(name), &folder.image) {
            (Some(entry), _) => Ok(folder.node_of(entry)),
            (None, Some(image)) => self.image.child(image, name),
            (None, None) => Ok(None),
        }
    }

    /// All that `folder` shows, sorted by name.
    pub fn children(&self, folder: &Folder) -> Result<Vec<(Vec<u8>, Node)>> {
        let stored = self.stored(folder)?;
        let mut names = self.image_names(folder)?;
        names.extend(stored.iter().map(|entry| entry.name.clone()));
        names.sort();
        names.dedup();
        let child =
            |name: Vec<u8>| Ok(self.child_among(folder, &stored, &name)?.map(|node| (name, node)));
        names.into_iter().map(child).filter_map(Result::transpose).collect()
    }

    pub(crate) fn image_names(&self, folder: &Folder) -> Result<Vec<Vec<u8>>> {
        folder.image.as_ref().map_or(Ok(Vec::new()), |image| self.image.names(image))
    }

    /// What is at an absolute path. No link is followed, and `..` is a name that nothing has.
    pub fn lookup(&self, path: &RawPath) -> Result<Option<Node>> {
        path.names().try_fold(Some(self.root()?), |node, name| {
            match node.as_ref().and_then(Node::folder) {
                Some(folder) if name != b".." => self.child(folder, name),
                _ => Ok(None),
            }
        })
    }

    pub fn reader(&self, file: &FileData) -> Result<Box<dyn Reader>> {
        Ok(match file {
            FileData::Stored(content) => Box::new(self.store.reader(content)),
            FileData::Image { path, .. } => Box::new(self.image.open_file(path)?),
        })
    }

    /// `None` unless `node` is a file of at most `limit` bytes.
    pub(crate) fn read_whole(&self, node: Option<&Node>, limit: u64) -> Result<Option<Vec<u8>>> {
        match node.map(|node| &node.body) {
            Some(Body::File(file)) if file.size() <= limit => {
                let mut bytes = Vec::with_capacity(file.size() as usize);
                self.reader(file)?.read_to_end(&mut bytes)?;
                Ok(Some(bytes))
            }
            _ => Ok(None),
        }
    }

    /// Whether `node` is a file that begins with one of `magics`, of up to 16 bytes each.
    pub(crate) fn starts_with(&self, node: &Option<Node>, magics: &[&[u8]]) -> Result<bool> {
        let Some(Node { body: Body::File(file), .. }) = node else { return Ok(false) };
        let mut start = Vec::new();
        self.reader(file)?.take(16).read_to_end(&mut start)?;
        Ok(magics.iter().any(|magic| start.starts_with(magic)))
    }

    /// The parts of a file that are not holes.
    pub fn data_ranges(&self, file: &FileData) -> Result<Vec<Range<u64>>> {
        match file {
            FileData::Stored(content) => self.store.data_ranges(content),
            FileData::Image { path, size, .. } => {
                Ok(sandbank_folder::data_ranges(self.image.open_file(path)?.as_fd(), *size)?)
            }
        }
    }
}
