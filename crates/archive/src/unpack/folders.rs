//! The staged folders, with the attributes that each gets once nothing more is put in it.

use std::collections::BTreeMap;

use sandbank_api::Result;

use crate::limits::MAX_FOLDER_RECORD_BYTES;
use crate::member::{Attributes, too_large};

/// About what one folder costs here, besides its name and xattrs.
const RECORD_BYTES: usize = 192;

pub type FolderId = usize;

pub struct Folders {
    ids: BTreeMap<(FolderId, Vec<u8>), FolderId>,
    /// `None` for a folder that the archive only implies.
    attributes: Vec<Option<Attributes>>,
    bytes: usize,
}

impl Folders {
    /// Stands for the folder that the staging folder is in.
    pub const TOP: FolderId = 0;

    pub fn new() -> Self {
        Self { ids: BTreeMap::new(), attributes: vec![None], bytes: 0 }
    }

    pub fn child(&self, parent: FolderId, name: &[u8]) -> Option<FolderId> {
        self.ids.get(&(parent, name.to_vec())).copied()
    }

    pub fn children(&self, parent: FolderId) -> impl Iterator<Item = (&[u8], FolderId)> {
        let children = self.ids.range((parent, Vec::new())..(parent + 1, Vec::new()));
        children.map(|((_, name), id)| (&name[..], *id))
    }

    pub fn add(&mut self, parent: FolderId, name: &[u8]) -> Result<FolderId> {
        self.charge(RECORD_BYTES + name.len())?;
        let id = self.attributes.len();
        self.attributes.push(None);
        self.ids.insert((parent, name.to_vec()), id);
        Ok(id)
    }

    /// Returns whether there was such a folder.
    pub fn remove(&mut self, parent: FolderId, name: &[u8]) -> bool {
        self.ids.remove(&(parent, name.to_vec())).is_some()
    }

    pub fn attributes(&self, id: FolderId) -> Option<&Attributes> {
        self.attributes[id].as_ref()
    }

    pub fn set_attributes(&mut self, id: FolderId, attributes: Attributes) -> Result<()> {
        self.charge(attributes.xattr_bytes())?;
        self.attributes[id] = Some(attributes);
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes > MAX_FOLDER_RECORD_BYTES {
            let what = "the list of the archive's folders takes too many bytes of memory";
            return Err(too_large(what, MAX_FOLDER_RECORD_BYTES));
        }
        Ok(())
    }
}
