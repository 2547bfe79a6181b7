//! Stores the trees: each upper folder laid over what the sandbox started with.

use sandbank_api::{Error, Result};
use sandbank_store::{Entry, Id, Kind, Meta, Under, Writer};

use super::KnownFiles;
use super::scan::{Item, Upper, UpperFolder};
use crate::{Stop, View, check_stop};

/// The attributes and the tree of `/`.
pub fn trees(
    base: &View,
    upper: &Upper,
    files: &KnownFiles,
    writer: &Writer,
    stop: Stop,
) -> Result<(Meta, Id)> {
    let mut finished_below: Vec<Vec<Entry>> = vec![Vec::new(); upper.folders.len()];
    // Backwards, so that each folder comes after all that are in it.
    for (index, folder) in upper.folders.iter().enumerate().rev() {
        check_stop(stop)?;
        let mut entries = std::mem::take(&mut finished_below[index]);
        add_own_entries(base, folder, files, &mut entries)?;
        if index > 0 && folder.looks_like_image && entries.is_empty() {
            continue;
        }
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        let (meta, tree) = (folder.meta.clone(), writer.put_tree(&entries)?);
        if index == 0 {
            return Ok((meta, tree));
        }
        let usual =
            upper.folders[folder.parent].lower.image.as_ref().map(|above| above.join(&folder.name));
        let under = match &folder.lower.image {
            None => Under::Nothing,
            image if *image == usual => Under::Same,
            Some(path) => Under::At(path.clone()),
        };
        let name = folder.name.clone();
        finished_below[folder.parent].push(Entry {
            name,
            meta,
            kind: Kind::Folder { tree, under },
        });
    }
    Err(Error::internal("the walk found no root"))
}

fn add_own_entries(
    base: &View,
    folder: &UpperFolder,
    files: &KnownFiles,
    entries: &mut Vec<Entry>,
) -> Result<()> {
    entries.extend(
        base.stored(&folder.lower)?.iter().filter(|entry| !folder.has(&entry.name)).cloned(),
    );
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
            (Item::Absent | Item::Folder | Item::LeftOut, _) => continue,
        };
        entries.push(Entry { name: name.clone(), meta, kind });
    }
    Ok(())
}
