//! Stores the trees: each upper folder laid over what the sandbox started with.

use sandbank_api::{Error, Result};
use sandbank_store::{Entry, Id, Kind, Meta, Under, Writer};

use super::contents::KnownFiles;
use super::folder::{Item, TOP, UpperFolder};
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
        let entries = entries_of(folder, base, upper, files)?;
        if id != TOP && folder.looks_like_image && entries.is_empty() {
            continue;
        }
        let (meta, tree) = (folder.meta.clone(), writer.put_tree(&entries)?);
        if id == TOP {
            return Ok((meta, tree));
        }
        let above = upper.folders[&folder.parent].lower.image.as_ref();
        let under = match &folder.lower.image {
            None => Under::Nothing,
            image if *image == above.map(|above| above.join(&folder.name)) => Under::Same,
            Some(path) => Under::At(path.clone()),
        };
        let entry = Entry { name: folder.name.clone(), meta, kind: Kind::Folder { tree, under } };
        upper.folder_mut(id).stored = Some(Box::new(entry));
    }
    Err(Error::internal("the walk found no root"))
}

fn entries_of(
    folder: &UpperFolder,
    base: &View,
    upper: &Upper,
    files: &KnownFiles,
) -> Result<Vec<Entry>> {
    let inherited = base.stored(&folder.lower)?;
    let mut entries: Vec<_> =
        inherited.iter().filter(|entry| !folder.has(&entry.name)).cloned().collect();
    for (name, item) in &folder.entries {
        let (meta, kind) = match (item, &folder.lower.image) {
            (Item::File(inode), _) => {
                let file = files
                    .0
                    .get(&inode.number)
                    .ok_or_else(|| Error::internal("a file was not read"))?;
                (file.meta.clone(), Kind::File(file.content.clone()))
            }
            (Item::Other(_, other), _) => (**other).clone(),
            (Item::Absent, Some(image)) if base.image.child(image, name)?.is_some() => {
                (Meta::default(), Kind::Removed)
            }
            (Item::Folder(id, _) | Item::LowerFolder(id), _) => match &upper.folders[id].stored {
                Some(entry) => (entry.meta.clone(), entry.kind.clone()),
                None => continue,
            },
            (Item::Absent | Item::LeftOut, _) => continue,
        };
        entries.push(Entry { name: name.clone(), meta, kind });
    }
    Ok(entries)
}
