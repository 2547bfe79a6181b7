//! Makes a walk of a plain folder read like one of an overlay's upper folder over the bare image.
//! So a snapshot says the same, whichever kind of server took it.

use sandbank_api::Result;
use sandbank_store::{Kind, Meta};

use super::folder::{Item, UpperFolder};
use crate::{Body, Node, Owners, View};

/// Leaves out what is still the image's, and gives the image's names that `folder` lacks.
pub fn compare_with_image(
    folder: &mut UpperFolder,
    in_image: &Node,
    bare: &View,
    read_only: &[Vec<u8>],
) -> Result<Vec<Vec<u8>>> {
    // With a single id nothing can change hands, so owners are the image's.
    let owned_as = |meta: &Meta, image: &Node| match bare.image.ids.owners {
        Owners::Single => Meta { uid: image.meta.uid, gid: image.meta.gid, ..meta.clone() },
        _ => meta.clone(),
    };
    folder.meta = owned_as(&folder.meta, in_image);
    folder.looks_like_image = folder.meta == in_image.meta;
    let mut removed = Vec::new();
    for name in bare.image_names(&folder.lower)? {
        let Some(item) = folder.entries.get_mut(&name[..]) else {
            removed.extend((!read_only.contains(&name)).then_some(name));
            continue;
        };
        if let Item::Other(inode, other) = item
            && let (meta, Kind::Symlink(target)) = &**other
            && let Some(image) = bare.child(&folder.lower, &name)?
            && !inode.has_other_names
            && matches!(&image.body, Body::Symlink(its_target) if its_target == target)
            && owned_as(meta, &image) == image.meta
        {
            *item = Item::AsInImage(*inode);
        }
    }
    Ok(removed)
}
