//! Follows a path through a view, as the kernel would in a sandbox. No link reaches the host.

use rustix::io::Errno;
use sandbank_api::limits::MAX_LINKS_FOLLOWED;
use sandbank_api::{Context, RawPath, Result};

use crate::{Body, Folder, Node, View};

/// Whether a link at the last name is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    Yes,
    No,
}

pub struct Found {
    /// The path with no link and no `..` in it.
    pub real: RawPath,
    pub node: Node,
}

pub fn resolve(view: &View, path: &RawPath, follow: Follow) -> Result<Found> {
    resolve_below(view, view.root()?, path, follow)
}

/// With the folder `root` as `/`.
pub fn resolve_below(view: &View, root: Node, path: &RawPath, follow: Follow) -> Result<Found> {
    let names_a_folder = path.as_bytes().ends_with(b"/") || path.as_bytes().ends_with(b"/.");
    let backwards = |path: &RawPath| path.names().rev().map(<[u8]>::to_vec).collect::<Vec<_>>();
    let (mut ahead, mut links) = (backwards(&path.absolute()), 0);
    let mut behind: Vec<(Vec<u8>, Node)> = Vec::new();
    while let Some(name) = ahead.pop() {
        let folder = as_folder(behind.last().map_or(&root, |(_, node)| node))?;
        if name == b".." {
            behind.pop();
            continue;
        }
        let node = view.child(folder, &name)?.ok_or(Errno::NOENT).typed()?;
        match node.body {
            Body::Symlink(target)
                if follow == Follow::Yes || names_a_folder || !ahead.is_empty() =>
            {
                links += 1;
                if links > MAX_LINKS_FOLLOWED {
                    return Err(Errno::LOOP).typed();
                }
                let target = RawPath::from(target);
                if target.is_absolute() {
                    behind.clear();
                }
                ahead.extend(backwards(&target));
            }
            _ => behind.push((name, node)),
        }
    }
    let names: Vec<_> = behind.iter().map(|(name, _)| &name[..]).collect();
    let real = RawPath::from("/").join(names.join(&b'/'));
    let node = behind.pop().map_or(root, |(_, node)| node);
    if names_a_folder {
        as_folder(&node)?;
    }
    Ok(Found { real, node })
}

pub fn as_folder(node: &Node) -> Result<&Folder> {
    node.folder().ok_or(Errno::NOTDIR).typed()
}
