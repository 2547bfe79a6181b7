//! The tree of an import, kept in memory because a tar's members may come in any order.
//!
//! Folders and files refer to each other by number, so nothing recurses, not even a drop. As in a
//! folder's import, a later member replaces an earlier one, and folders merge.

use std::collections::{BTreeMap, HashMap, btree_map};

use sandbank_api::{Error, ErrorCode, RawPath, Result};
use sandbank_archive::stream::{below_link, link_to_no_member, shown, split_path, too_large};
use sandbank_store::{Entry, Id, Kind, Links, Meta, Under, Writer};

use crate::{Stop, check_stop};

/// About two million files.
const MAX_BYTES: usize = 512 << 20;
/// About what each costs here, besides its name, target and xattrs.
const FOLDER_BYTES: usize = 768;
const LEAF_BYTES: usize = 256;

#[derive(Clone, Copy)]
enum Child {
    Folder(usize),
    /// Hard links have the same number.
    Leaf(usize),
}

#[derive(Default)]
struct Folder {
    meta: Meta,
    under: Option<Under>,
    children: BTreeMap<Vec<u8>, Child>,
}

struct Leaf {
    meta: Meta,
    kind: Kind,
    is_linked: bool,
}

pub struct Draft {
    /// The top folder is first.
    folders: Vec<Folder>,
    leaves: Vec<Leaf>,
    /// For a folder that the archive implies but does not list.
    implied: Meta,
    bytes: usize,
}

/// A folder whose tree is being gathered.
struct Open {
    name: Vec<u8>,
    meta: Meta,
    under: Under,
    ahead: btree_map::IntoIter<Vec<u8>, Child>,
    entries: Vec<Entry>,
}

impl Draft {
    pub fn new(implied: Meta) -> Self {
        Self { folders: vec![Folder::default()], leaves: Vec::new(), implied, bytes: 0 }
    }

    pub fn add_folder(&mut self, path: &[u8], meta: Meta, under: Under) -> Result<()> {
        let backdrop = if let Under::At(path) = &under { path.as_bytes().len() } else { 0 };
        self.charge(xattr_bytes(&meta) + backdrop)?;
        let (parent, name) = split_path(path);
        let parent = self.make_folders(parent, path)?;
        let number = match self.folders[parent].children.get(name) {
            Some(Child::Folder(number)) => *number,
            _ => self.new_folder(parent, name)?,
        };
        (self.folders[number].meta, self.folders[number].under) = (meta, Some(under));
        Ok(())
    }

    /// Adds anything but a folder.
    pub fn add_leaf(&mut self, path: &[u8], meta: Meta, kind: Kind) -> Result<()> {
        self.leaves.push(Leaf { meta, kind, is_linked: false });
        self.name_leaf(path, self.leaves.len() - 1)
    }

    pub fn add_hard_link(&mut self, path: &[u8], first: &[u8]) -> Result<()> {
        let found = first.split(|byte| *byte == b'/').try_fold(Child::Folder(0), |at, name| {
            let Child::Folder(number) = at else { return None };
            self.folders[number].children.get(name).copied()
        });
        match found {
            Some(Child::Leaf(number)) if self.leaves[number].kind != Kind::Removed => {
                self.charge(path.len() + first.len())?;
                self.leaves[number].is_linked = true;
                self.name_leaf(path, number)
            }
            _ => Err(link_to_no_member(path, first)),
        }
    }

    /// Stores the trees. Returns the top one, and the hard links as they are with it at `top`.
    pub fn store(mut self, writer: &Writer, top: &str, stop: Stop) -> Result<(Id, Links)> {
        let mut groups: HashMap<usize, Vec<RawPath>> = HashMap::new();
        let (mut open, mut above) = (self.open(Vec::new(), 0), Vec::<Open>::new());
        loop {
            match open.ahead.next() {
                Some((name, Child::Folder(number))) => {
                    above.push(std::mem::replace(&mut open, self.open(name, number)));
                }
                Some((name, Child::Leaf(number))) => {
                    let Leaf { meta, kind, is_linked } = &self.leaves[number];
                    if *is_linked {
                        let folders = above.iter().chain([&open]).skip(1);
                        let mut path = Vec::from(top.trim_end_matches('/'));
                        for name in folders.map(|folder| &folder.name).chain([&name]) {
                            path.push(b'/');
                            path.extend_from_slice(name);
                        }
                        groups.entry(number).or_default().push(path.into());
                    }
                    open.entries.push(Entry { name, meta: meta.clone(), kind: kind.clone() });
                }
                None => {
                    check_stop(stop)?;
                    let tree = writer.put_tree(&open.entries)?;
                    let Some(parent) = above.pop() else { return Ok((tree, sorted(groups))) };
                    let Open { name, meta, under, .. } = std::mem::replace(&mut open, parent);
                    open.entries.push(Entry { name, meta, kind: Kind::Folder { tree, under } });
                }
            }
        }
    }

    fn open(&mut self, name: Vec<u8>, number: usize) -> Open {
        let Folder { meta, under, children } = std::mem::take(&mut self.folders[number]);
        let under = under.unwrap_or(Under::Nothing);
        Open { name, meta, under, ahead: children.into_iter(), entries: Vec::new() }
    }

    fn name_leaf(&mut self, path: &[u8], number: usize) -> Result<()> {
        let (parent, name) = split_path(path);
        let Leaf { meta, kind, .. } = &self.leaves[number];
        let target = if let Kind::Symlink(target) = kind { target.len() } else { 0 };
        self.charge(LEAF_BYTES + name.len() + target + xattr_bytes(meta))?;
        let parent = self.make_folders(parent, path)?;
        self.folders[parent].children.insert(name.to_vec(), Child::Leaf(number));
        Ok(())
    }

    /// Finds the folder at `path`, and makes what is missing of it. Errors name `member`.
    fn make_folders(&mut self, path: &[u8], member: &[u8]) -> Result<usize> {
        let (mut number, mut start) = (0, 0);
        for name in path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            number = match self.folders[number].children.get(name) {
                Some(Child::Folder(child)) => *child,
                Some(Child::Leaf(leaf)) => {
                    let leaf_path = &path[..start + name.len()];
                    if matches!(self.leaves[*leaf].kind, Kind::Symlink(_)) {
                        return Err(below_link(member, leaf_path));
                    }
                    let (member, leaf_path) = (shown(member), shown(leaf_path));
                    let message = format!("cannot unpack {member}: {leaf_path} is not a folder");
                    return Err(Error::new(ErrorCode::NotADirectory, message));
                }
                None => self.new_folder(number, name)?,
            };
            start += name.len() + 1;
        }
        Ok(number)
    }

    fn new_folder(&mut self, parent: usize, name: &[u8]) -> Result<usize> {
        self.charge(FOLDER_BYTES + name.len())?;
        let number = self.folders.len();
        self.folders.push(Folder { meta: self.implied.clone(), ..Folder::default() });
        self.folders[parent].children.insert(name.to_vec(), Child::Folder(number));
        Ok(number)
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            let what = "the list of the archive's members takes too many bytes of memory";
            return Err(too_large(what, MAX_BYTES));
        }
        Ok(())
    }
}

fn xattr_bytes(meta: &Meta) -> usize {
    meta.xattrs.iter().map(|xattr| size_of_val(xattr) + xattr.0.len() + xattr.1.len()).sum()
}

fn sorted(groups: HashMap<usize, Vec<RawPath>>) -> Links {
    let mut links: Links = groups.into_values().filter(|group| group.len() > 1).collect();
    links.iter_mut().for_each(|group| group.sort_unstable());
    links.sort_unstable();
    links
}
