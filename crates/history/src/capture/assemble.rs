//! Stores the trees: each upper folder laid over what the sandbox started with.

use std::sync::Arc;

use sandbank_api::{Error, Result};
use sandbank_store::{Edit, Entry, Id, Kind, Meta, Under, Writer};

use super::folder::{Item, TOP, UpperFolder};
use super::known::KnownFiles;
use super::upper::Upper;
use crate::{Stop, View, check_stop};

/// Stores those that have yet to be. Gives the attributes and the tree of `/`.
pub fn trees(
    base: &View,
    upper: &mut Upper,
    files: &KnownFiles,
    writer: &Writer,
    stop: Stop,
) -> Result<(Meta, Id)> {
    // Backwards, so that each folder comes after all that are in it.
    for id in upper.unstored.clone().into_iter().rev() {
        check_stop(stop)?;
        let folder = &upper.folders[&id];
        let (old, edits) =
            (folder.tree.or(folder.lower.tree), edits_of(folder, base, upper, files)?);
        let says_nothing = id != TOP
            && folder.looks_like_image
            && edits.iter().all(|(_, entry)| entry.is_none())
            && old
                .map_or(Ok(Arc::default()), |old| base.store.tree(&old))?
                .iter()
                .all(|entry| folder.changed.contains(&entry.name[..]));
        let tree = if says_nothing { None } else { Some(writer.edit_tree(old, edits)?) };
        let (parent, name, meta) = (folder.parent, folder.name.clone(), folder.meta.clone());
        let above = upper.folders[&parent].lower.image.as_ref();
        let under = match &folder.lower.image {
            None => Under::Nothing,
            image if *image == above.map(|above| above.join(&name)) => Under::Same,
            Some(path) => Under::At(path.clone()),
        };
        let folder = upper.folder_mut(id);
        folder.tree = tree;
        if let (TOP, Some(tree)) = (id, tree) {
            return Ok((meta, tree));
        }
        let kind = tree.map(|tree| Kind::Folder { tree, under });
        folder.stored = kind.map(|kind| Box::new(Entry { name: name.to_vec(), meta, kind }));
        upper.folder_mut(parent).changed.insert(name);
    }
    Err(Error::internal("the walk found no root"))
}

fn edits_of<'a>(
    folder: &'a UpperFolder,
    base: &View,
    upper: &Upper,
    files: &KnownFiles,
) -> Result<Vec<Edit<'a>>> {
    let entry_for = |name: &[u8], item: Option<&Item>| {
        let (meta, kind) = match (item, &folder.lower.image) {
            (None, _) => return Ok(base.stored(&folder.lower)?.find(name).cloned()),
            (Some(Item::File(inode)), _) => {
                let file = files.0.get(&inode.number);
                let file = file.ok_or_else(|| Error::internal("a file was not read"))?;
                (file.meta.clone(), Kind::File(file.content.clone()))
            }
            (Some(Item::Other(_, other)), _) => (**other).clone(),
            (Some(Item::Absent | Item::Skipped(_)), Some(image))
                if base.image.child(image, name)?.is_some() =>
            {
                (Meta::default(), Kind::Removed)
            }
            (Some(Item::Folder(id, _) | Item::LowerFolder(id)), _) => {
                return Ok(upper.folders[id].stored.as_deref().cloned());
            }
            (Some(Item::Absent | Item::Skipped(_) | Item::LeftOut(_) | Item::AsInImage(_)), _) => {
                return Ok(None);
            }
        };
        Ok::<_, Error>(Some(Entry { name: name.into(), meta, kind }))
    };
    folder.changes().map(|(name, item)| Ok((&name[..], entry_for(name, item)?))).collect()
}
