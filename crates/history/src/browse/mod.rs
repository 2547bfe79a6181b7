//! A sandbox's calls that only look, for a view. They answer and fail as those do.

pub(crate) mod owners;
pub(crate) mod resolve;
pub(crate) mod walk;

use std::hash::{Hash, Hasher};
use std::io::{Read, SeekFrom, Take};

use rustix::io::Errno;
use sandbank_api::{
    Context, Error, ErrorCode, FileInfo, FileRequest, ListFolder, RawPath, ReadFile, Result,
    StatFile,
};
use sandbank_store::Meta;

use crate::{Body, FileData, Node, Reader, View};
use owners::Owners;
use resolve::{Follow, as_folder, resolve};
use walk::Walk;

pub fn stat(view: &View, request: &StatFile) -> Result<FileInfo> {
    checked("look up", request, || {
        refuse_resolve(request.resolve)?;
        let follow = if request.follow_symlinks { Follow::Yes } else { Follow::No };
        let node = resolve(view, &request.path, follow)?.node;
        Ok(describe(request.path.absolute(), &node, &Owners::of(view)?))
    })
}

/// Sorted by name, each folder before its content. An error from `emit` ends the listing.
pub fn list(
    view: &View,
    request: &ListFolder,
    emit: &mut dyn FnMut(FileInfo) -> Result<()>,
) -> Result<()> {
    checked("list", request, || {
        refuse_resolve(request.resolve)?;
        let depth = request.depth.unwrap_or(1) as usize;
        if depth == 0 {
            return Err(Error::invalid("the depth must be at least 1"));
        }
        let top = resolve(view, &request.path, Follow::Yes)?.node;
        let mut walk = Walk::new(view.children(as_folder(&top)?)?);
        let (shown_as, owners) = (request.path.absolute(), Owners::of(view)?);
        while let Some((path, node)) = walk.advance() {
            emit(describe(shown_as.join(&path), &node, &owners))?;
            if let Some(folder) = node.folder().filter(|_| walk.depth() < depth) {
                walk.enter(view.children(folder).during(&path)?);
            }
        }
        Ok(())
    })
}

/// A range of a file, with what a read says of the whole of it.
pub struct Opened {
    pub size: u64,
    pub mode: u32,
    pub modified_ns: i64,
    pub version: String,
    pub range: Take<Box<dyn Reader>>,
}

pub fn open(view: &View, request: &ReadFile) -> Result<Opened> {
    checked("read", request, || {
        let node = resolve(view, &request.path, Follow::Yes)?.node;
        let mut file = content(view, &node)?;
        let (size, version) = (size_of_node(&node), version_of(&node));
        if request.if_version.as_ref().is_some_and(|wanted| *wanted != version) {
            return Err(Error::version_conflict(Some(version)));
        }
        let start = request.offset.min(size);
        file.seek(SeekFrom::Start(start))?;
        let range = file.take((size - start).min(request.length.unwrap_or(u64::MAX)));
        let Meta { mode, modified_ns, .. } = node.meta;
        Ok(Opened { size, mode, modified_ns, version, range })
    })
}

/// What `path` names, and where it leads, in each view: as a diff spells them, without links.
pub fn real_paths(views: [&View; 2], path: &RawPath) -> Result<Vec<RawPath>> {
    use ErrorCode::{InvalidPath, NotADirectory, NotFound};
    let mut paths = Vec::new();
    for view in views {
        for follow in [Follow::No, Follow::Yes] {
            match resolve(view, path, follow) {
                Ok(found) => paths.push(found.real),
                Err(Error { code: NotFound | NotADirectory | InvalidPath, .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }
    match paths.is_empty() {
        true => Err(Error::new(NotFound, format!("neither side has {}", path.absolute()))),
        false => Ok(paths),
    }
}

/// Refuses what only a sandbox can honour, and names the call and its path in any error.
fn checked<T>(
    verb: &str,
    request: &impl FileRequest,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    request.path().check()?;
    let access = request.access();
    let options = [
        ("user", access.user.is_some()),
        ("privileged", request.is_privileged()),
        ("roots", !access.roots.is_empty()),
        ("read_only_roots", !access.read_only_roots.is_empty()),
    ];
    if let Some((option, _)) = options.iter().find(|(_, is_given)| *is_given) {
        return Err(Error::invalid(format!("{option} does not apply to a snapshot's files")));
    }
    work().during(format_args!("cannot {verb} {}", request.path().absolute()))
}

fn refuse_resolve(is_given: bool) -> Result<()> {
    match is_given {
        true => Err(Error::invalid("resolve does not apply to a snapshot's files")),
        false => Ok(()),
    }
}

fn content(view: &View, node: &Node) -> Result<Box<dyn Reader>> {
    match &node.body {
        Body::File(file) => view.reader(file),
        Body::Folder(_) => Err(Errno::ISDIR).typed(),
        _ => Err(Error::new(ErrorCode::NotAFile, "it is a FIFO, not a regular file")),
    }
}

fn describe(path: RawPath, node: &Node, owners: &Owners) -> FileInfo {
    let Meta { mode, uid, gid, modified_ns, .. } = node.meta;
    let symlink_target = match &node.body {
        Body::Symlink(target) => Some(target.clone().into()),
        _ => None,
    };
    let name = path.names().next_back().unwrap_or(b"/").into();
    let (owner, group) = (owners.user(uid), owners.group(gid));
    let (kind, size, version) = (node.kind(), size_of_node(node), version_of(node));
    FileInfo {
        name,
        path,
        kind,
        size,
        mode,
        owner,
        group,
        uid,
        gid,
        modified_ns,
        symlink_target,
        identity: None,
        version,
        resolved: None,
    }
}

fn size_of_node(node: &Node) -> u64 {
    match &node.body {
        Body::File(file) => file.size(),
        Body::Symlink(target) => target.len() as u64,
        Body::Fifo | Body::Folder(_) => 0,
    }
}

fn version_of(node: &Node) -> String {
    let Meta { mode, uid, gid, modified_ns, xattrs } = &node.meta;
    let mut digest = Digest(blake3::Hasher::new());
    (mode, uid, gid, modified_ns, xattrs).hash(&mut digest);
    match &node.body {
        Body::File(FileData::Stored(content)) => ("file", content).hash(&mut digest),
        Body::File(FileData::Image { path, size, .. }) => ("image", path, size).hash(&mut digest),
        Body::Symlink(target) => ("link", target).hash(&mut digest),
        Body::Fifo => "fifo".hash(&mut digest),
        Body::Folder(folder) => ("folder", folder.tree, &folder.image).hash(&mut digest),
    }
    sandbank_api::hex(&digest.0.finalize().as_bytes()[..16])
}

/// Lets BLAKE3 take any value that can be hashed.
struct Digest(blake3::Hasher);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.finalize().as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}
