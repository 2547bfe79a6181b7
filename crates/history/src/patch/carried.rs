//! What git can know of one node.

use std::io::Read;

use sandbank_api::Result;
use sandbank_store::{Kind, Meta};

use super::text::{Blob, EXECUTABLE, PLAIN, SYMLINK};
use crate::{Body, Node, View};

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_FILE_LINES: usize = 2_000_000;
const OWNER_MAY_EXECUTE: u32 = 0o100;

/// What a patch carries, or else why it cannot.
pub type Carried<T> = Result<T, &'static str>;

/// A binary file is carried unless there is a `reason_against` that.
pub fn blob(
    view: &View,
    node: &Node,
    reason_against: Option<&'static str>,
) -> Result<Carried<Blob>> {
    let file = match &node.body {
        Body::File(file) if file.size() > MAX_FILE_BYTES => return Ok(Err("a file over 64 MiB")),
        Body::File(file) => file,
        Body::Symlink(target) => return Ok(Ok(Blob { mode: SYMLINK, bytes: target.clone() })),
        _ => return Ok(Err("a FIFO")),
    };
    let (mut reader, mut bytes) = (view.reader(file)?, Vec::new());
    // Most binary files give themselves away at once.
    for length in [8 << 10, MAX_FILE_BYTES] {
        reader.by_ref().take(length).read_to_end(&mut bytes)?;
        if let Some(reason) = reason_against.filter(|_| bytes.contains(&0)) {
            return Ok(Err(reason));
        }
    }
    if !bytes.contains(&0) && bytes.iter().filter(|byte| **byte == b'\n').count() > MAX_FILE_LINES {
        return Ok(Err("a file of over 2,000,000 lines"));
    }
    Ok(Ok(Blob { mode: git_mode(&node.meta), bytes }))
}

pub fn git_mode(meta: &Meta) -> u32 {
    if meta.mode & OWNER_MAY_EXECUTE == 0 { PLAIN } else { EXECUTABLE }
}

/// A change between two nodes of one kind that git has no words for.
pub fn unseen_by_git(old: &Node, new: &Node) -> Option<&'static str> {
    let (before, after) = (&old.meta, &new.meta);
    let is_carried = matches!(old.body, Body::File(_))
        && git_mode(before) != git_mode(after)
        && (before.mode ^ after.mode) & !0o111 == 0;
    if (before.uid, before.gid) != (after.uid, after.gid) {
        Some("its new owner")
    } else if before.xattrs != after.xattrs {
        Some("its new extended attributes")
    } else {
        (before.mode != after.mode && !is_carried).then_some("its new permissions")
    }
}

pub fn is_empty_folder(view: &View, node: Option<&Node>) -> Result<bool> {
    let Some(folder) = node.and_then(Node::folder) else { return Ok(false) };
    let holds_its_own = view.stored(folder)?.iter().any(|entry| entry.kind != Kind::Removed);
    Ok(!holds_its_own && view.children(folder)?.is_empty())
}
