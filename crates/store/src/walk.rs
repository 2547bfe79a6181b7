//! Going through all the blobs that snapshots need, each shared tree and list only once.

use std::collections::HashSet;
use std::mem::take;

use sandbank_api::Result;

use crate::blobs::{Blobs, IsThere};
use crate::format::table::{decode_links, decode_tree};
use crate::packer::Class;
use crate::{Content, Id, Kind, Root, Stop, check_stop};

const CHECKED_AT_ONCE: usize = 8192;

/// A file can hold the very bytes of a tree, so an id alone does not say what is below it.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Node {
    Tree(Id),
    Links(Id),
    Content(Content),
}

pub struct Walk<'a> {
    blobs: &'a Blobs,
    /// Everything below these has been visited without fault.
    done: HashSet<Node>,
}

impl<'a> Walk<'a> {
    pub fn new(blobs: &'a Blobs) -> Self {
        Self { blobs, done: HashSet::new() }
    }

    /// Tells `uses` of the blobs of `root`, less some that an earlier root had. Reads no file data.
    pub fn visit(
        &mut self,
        root: &Root,
        stop: Stop,
        uses: &mut dyn FnMut(&Id, Class) -> Result<()>,
    ) -> Result<()> {
        let seen = self.traverse(root, stop, uses)?;
        self.done.extend(seen);
        Ok(())
    }

    fn traverse(
        &self,
        root: &Root,
        stop: Stop,
        uses: &mut dyn FnMut(&Id, Class) -> Result<()>,
    ) -> Result<HashSet<Node>> {
        let mut seen = HashSet::new();
        let mut pending = vec![Node::Links(root.links), Node::Tree(root.tree)];
        while let Some(node) = pending.pop() {
            let mut uses_structure = |id: &Id| uses(id, Class::Structure);
            match &node {
                Node::Content(Content { level: Content::HOLE, .. }) => {}
                Node::Content(Content { level: Content::CHUNK, id, .. }) => uses(id, Class::Data)?,
                _ if self.done.contains(&node) || !seen.insert(node.clone()) => {}
                Node::Content(list) => {
                    check_stop(stop)?;
                    pending.extend(self.blobs.parts(list)?.into_iter().map(Node::Content));
                    uses_structure(&list.id)?;
                }
                Node::Links(id) => drop(self.blobs.table(id, decode_links, &mut uses_structure)?),
                Node::Tree(id) => {
                    check_stop(stop)?;
                    for entry in self.blobs.table(id, decode_tree, &mut uses_structure)? {
                        match entry.kind {
                            Kind::File(content) => pending.push(Node::Content(content)),
                            Kind::Folder { tree, .. } => pending.push(Node::Tree(tree)),
                            Kind::Symlink(_) | Kind::Fifo | Kind::Removed => {}
                        }
                    }
                }
            }
        }
        Ok(seen)
    }

    /// Fails unless the store has a copy of every blob of `root` that is not known to be damaged.
    pub fn check(&mut self, root: &Root, is_there: IsThere, stop: Stop) -> Result<()> {
        let (blobs, mut ids) = (self.blobs, Vec::new());
        let seen = self.traverse(root, stop, &mut |id, _| {
            ids.push(*id);
            if ids.len() < CHECKED_AT_ONCE {
                Ok(())
            } else {
                blobs.require(&take(&mut ids), is_there, stop)
            }
        })?;
        blobs.require(&ids, is_there, stop)?;
        self.done.extend(seen);
        Ok(())
    }
}
