//! Trees and link tables. A server that runs as root acts on these, so both directions check them.

use std::collections::HashSet;

use sandbank_api::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};
use sandbank_api::{Error, RawPath, Result};

use super::{Input, put_bytes, put_content, put_count};
use crate::{Content, Entry, Kind, Links, Meta, Under, corrupt};

/// Room for about six million entries in one folder.
pub const MAX_TABLE_BYTES: u64 = 512 << 20;
/// Linux's bound on one value, and on all the names of one file.
const MAX_XATTR_BYTES: usize = 65_536;

/// The blob that a table's id names.
pub enum Head<'a> {
    Whole(&'a [u8]),
    Split(Content),
}

impl<'a> Head<'a> {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Whole(table) => [&[0], *table].concat(),
            Self::Split(content) => {
                let mut out = vec![1];
                put_content(&mut out, content);
                out
            }
        }
    }

    pub fn decode(blob: &'a [u8]) -> Result<Self> {
        let mut input = Input(blob);
        match input.u8()? {
            0 => Ok(Self::Whole(input.0)),
            1 => match input.content()? {
                content if content.size > MAX_TABLE_BYTES => Err(corrupt("it is too large")),
                content => input.end().map(|()| Self::Split(content)),
            },
            _ => Err(corrupt("it is not a table")),
        }
    }
}

/// What is wrong with a value. Whether that is bad input or damage depends on the direction.
type Checked = Result<(), String>;

fn require(holds: bool, fault: &str) -> Checked {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

fn is_text(bytes: &[u8], max: usize) -> bool {
    (1..=max).contains(&bytes.len()) && !bytes.contains(&0)
}

fn is_name(name: &[u8]) -> bool {
    is_text(name, MAX_NAME_BYTES) && !name.contains(&b'/') && name != b"." && name != b".."
}

fn is_below_root(path: &RawPath) -> bool {
    let names = path.as_bytes().strip_prefix(b"/");
    names.is_some_and(|names| names.split(|byte| *byte == b'/').all(is_name))
}

pub(super) fn check_meta(meta: &Meta) -> Checked {
    require(meta.mode <= 0o7777, "its mode has more than permission bits")?;
    // To chown, this id means "leave it": the file would stay root's.
    require(meta.uid != u32::MAX && meta.gid != u32::MAX, "its owner is -1")?;
    let mut names = HashSet::new();
    for (name, value) in &meta.xattrs {
        require(is_text(name, MAX_NAME_BYTES), "an attribute has an impossible name")?;
        require(value.len() <= MAX_XATTR_BYTES, "an attribute is larger than 64 KiB")?;
        require(names.insert(name), "it has an attribute twice")?;
    }
    let listed: usize = names.iter().map(|name| name.len() + 1).sum();
    require(listed <= MAX_XATTR_BYTES, "the names of its attributes take more than 64 KiB")
}

pub(crate) fn check_entry(entry: &Entry, previous: Option<&Entry>) -> Checked {
    let check = || {
        require(is_name(&entry.name), "no file can have this name")?;
        let follows = previous.is_none_or(|previous| previous.name < entry.name);
        require(follows, "it is there twice, or out of order")?;
        check_meta(&entry.meta)?;
        match &entry.kind {
            Kind::Symlink(target) => {
                require(is_text(target, MAX_PATH_BYTES), "no link can have its target")
            }
            Kind::Folder { under: Under::At(path), .. } => require(
                path.as_bytes() == b"/" || is_below_root(path),
                "what it lies over is not a plain absolute path",
            ),
            _ => Ok(()),
        }
    };
    check().map_err(|fault| {
        let shown = &entry.name[..entry.name.len().min(MAX_NAME_BYTES)];
        format!("the entry {:?}: {fault}", RawPath::from(shown))
    })
}

fn check_entries<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Checked {
    let mut previous = None;
    entries.into_iter().try_for_each(|entry| check_entry(entry, previous.replace(entry)))
}

fn check_links(links: &Links) -> Checked {
    let mut paths = HashSet::new();
    for group in links {
        require(group.len() >= 2, "a group of hard links has fewer than two paths")?;
        for path in group {
            require(is_below_root(path), "a hard link's path is not plain and absolute")?;
            require(paths.insert(path), "a hard link's path is there twice")?;
        }
    }
    let is_sorted = links.is_sorted() && links.iter().all(|group| group.is_sorted());
    require(is_sorted, "the hard links are out of order")
}

pub(super) fn put_meta(out: &mut Vec<u8>, meta: &Meta) {
    for number in [meta.mode, meta.uid, meta.gid] {
        out.extend(number.to_le_bytes());
    }
    out.extend(meta.modified_ns.to_le_bytes());
    let mut xattrs: Vec<_> = meta.xattrs.iter().collect();
    xattrs.sort();
    put_count(out, xattrs.len());
    for (name, value) in xattrs {
        put_bytes(out, name);
        put_bytes(out, value);
    }
}

impl Input<'_> {
    pub(super) fn meta(&mut self) -> Result<Meta> {
        let (mode, uid, gid) = (self.u32()?, self.u32()?, self.u32()?);
        let modified_ns = i64::from_le_bytes(self.array()?);
        let mut xattrs: Vec<(Vec<u8>, Vec<u8>)> = Vec::new();
        for _ in 0..self.u32()? {
            let name = self.bytes()?;
            if xattrs.last().is_some_and(|(previous, _)| **previous >= *name) {
                return Err(corrupt("its attributes are out of order"));
            }
            xattrs.push((name.into(), self.bytes()?.into()));
        }
        Ok(Meta { mode, uid, gid, modified_ns, xattrs })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, meta) = (self.bytes()?.into(), self.meta()?);
        let kind = match self.u8()? {
            0 => Kind::File(self.content()?),
            1 => Kind::Symlink(self.bytes()?.into()),
            2 => Kind::Fifo,
            3 => Kind::Removed,
            4 => Kind::Folder { tree: self.id()?, under: Under::Nothing },
            5 => Kind::Folder { tree: self.id()?, under: Under::Same },
            6 => Kind::Folder { tree: self.id()?, under: Under::At(self.bytes()?.into()) },
            other => return Err(corrupt(format!("it has an entry of kind {other}"))),
        };
        Ok(Entry { name, meta, kind })
    }
}

pub(crate) fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    put_bytes(out, &entry.name);
    put_meta(out, &entry.meta);
    match &entry.kind {
        Kind::File(content) => {
            out.push(0);
            put_content(out, content);
        }
        Kind::Symlink(target) => {
            out.push(1);
            put_bytes(out, target);
        }
        Kind::Fifo => out.push(2),
        Kind::Removed => out.push(3),
        Kind::Folder { tree, under } => {
            out.push(match under {
                Under::Nothing => 4,
                Under::Same => 5,
                Under::At(_) => 6,
            });
            out.extend(tree.0);
            if let Under::At(path) = under {
                put_bytes(out, path.as_bytes());
            }
        }
    }
}

pub fn encode_tree(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut sorted: Vec<_> = entries.iter().collect();
    sorted.sort_by_key(|entry| &entry.name);
    check_entries(sorted.iter().copied()).map_err(Error::invalid)?;
    let mut out = Vec::new();
    sorted.iter().for_each(|entry| put_entry(&mut out, entry));
    Ok(out)
}

pub fn decode_tree(table: &[u8]) -> Result<Vec<Entry>> {
    let entries = Input(table).all(Input::entry)?;
    check_entries(&entries).map_err(corrupt)?;
    Ok(entries)
}

pub fn encode_links(links: &Links) -> Result<Vec<u8>> {
    let mut sorted = links.clone();
    sorted.iter_mut().for_each(|group| group.sort());
    sorted.sort();
    check_links(&sorted).map_err(Error::invalid)?;
    let mut out = Vec::new();
    for group in &sorted {
        put_count(&mut out, group.len());
        group.iter().for_each(|path| put_bytes(&mut out, path.as_bytes()));
    }
    Ok(out)
}

pub fn decode_links(table: &[u8]) -> Result<Links> {
    let group = |input: &mut Input| (0..input.u32()?).map(|_| Ok(input.bytes()?.into())).collect();
    let links = Input(table).all(group)?;
    check_links(&links).map_err(corrupt)?;
    Ok(links)
}
