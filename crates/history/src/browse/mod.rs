//! A sandbox's calls that only look, for a view. They answer and fail as those do.

mod owners;
pub(crate) mod resolve;
pub(crate) mod walk;

use std::hash::{Hash, Hasher};
use std::io::{Read, SeekFrom};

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

/// Describes the whole file, and reads the range asked for.
pub fn open(view: &View, request: &ReadFile) -> Result<(FileInfo, Box<dyn Read + Send>)> {
    checked("read", request, || {
        let node = resolve(view, &request.path, Follow::Yes)?.node;
        let mut file = content(view, &node)?;
        let info = describe(request.path.absolute(), &node, &Owners::of(view)?);
        if request.if_version.as_ref().is_some_and(|wanted| *wanted != info.version) {
            return Err(Error::version_conflict(Some(info.version)));
        }
        let start = request.offset.min(info.size);
        let length = (info.size - start).min(request.length.unwrap_or(u64::MAX));
        file.seek(SeekFrom::Start(start))?;
        Ok((info, Box::new(file.take(length)) as _))
    })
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
        ("roots", !access.roots.is_empty()),
        ("read_only_roots", !access.read_only_roots.is_empty()),
    ];
    if let Some((option, _)) = options.iter().find(|(_, is_given)| *is_given) {
        return Err(Error::invalid(format!("{option} does not apply to a snapshot's files")));
    }
    work().during(format_args!("cannot {verb} {}", request.path().absolute()))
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
    let (size, symlink_target) = match &node.body {
        Body::File(file) => (file.size(), None),
        Body::Symlink(target) => (target.len() as u64, Some(target.clone().into())),
        Body::Fifo | Body::Folder(_) => (0, None),
    };
    let name = path.names().next_back().unwrap_or(b"/").into();
    let (owner, group) = (owners.user(uid), owners.group(gid));
    let (kind, version) = (node.kind(), version_of(node));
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
        version,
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
