//! `ADD` of a tar.

use std::collections::BTreeMap;
use std::io::{self, Read};

use sandbank_api::{Error, ErrorCode, RawPath, Result, TransferReport};
use sandbank_archive::stream::{
    Kind, Member, Owner, Remarks, link_to_no_member, read_layer, shown, too_large,
    with_xz_and_bzip2, without_dots,
};

use super::edit::{Destination, Editor};
use crate::archive::meta_of;
use crate::{Body, FileData, Folder, Node, Stop};

const NOBODY: u16 = 65_534;
/// About a million files.
const MAX_LIST_BYTES: usize = 1 << 30;
/// About what a name in a member's path costs in memory, if it is new.
const NAME_BYTES: usize = 768;

/// By its content, as in Docker.
pub fn is_tar(source: &mut dyn Read, stop: Stop) -> Result<bool> {
    let mut has_member = false;
    let first = |_: Member, _: Remarks, _: &mut dyn Read| {
        has_member = true;
        Err(Error::cancelled())
    };
    // Whatever is wrong with it shows again when it is unpacked or copied.
    let _ = read_layer(&mut with_xz_and_bzip2(source)?, &mut io::sink(), first, stop);
    Ok(has_member)
}

fn inside(top: &RawPath, path: &[u8]) -> Result<RawPath> {
    let outside = || {
        let message = format!("{} would land outside the target", shown(path));
        Error::new(ErrorCode::UnsafeArchive, message)
    };
    Ok(top.join(without_dots(path).ok_or_else(outside)?).absolute())
}

impl Editor<'_> {
    pub fn unpack(&mut self, source: &mut dyn Read, to: &Destination) -> Result<()> {
        let (top, stop) = (self.make_folder(&to.path, to.owner.unwrap_or_default())?, self.stop);
        let (mut groups, mut charged) = (BTreeMap::<RawPath, Vec<RawPath>>::new(), 0);
        let mut last = top.clone();
        let receive = |member: Member, remarks: Remarks, content: &mut dyn Read| {
            let path = inside(&top, &member.path)?;
            let shared = path.names().zip(last.names()).take_while(|(new, old)| new == old).count();
            charged += (1 + path.names().count() - shared) * NAME_BYTES + member.path.len();
            charged += member.attributes.xattr_bytes();
            if charged > MAX_LIST_BYTES {
                return Err(too_large(
                    "the list of its members takes too many bytes",
                    MAX_LIST_BYTES,
                ));
            }
            last = path.clone();
            let id = |id: Option<u64>| u16::try_from(id.unwrap_or(0)).unwrap_or(NOBODY).into();
            let owner = Owner { user: id(remarks.user), group: id(remarks.group) };
            let mut meta = meta_of(&member, owner, &mut TransferReport::default())?;
            let body = match member.kind {
                Kind::Folder if path == top => return Ok(()),
                Kind::Folder => Body::Folder(Folder::default()),
                Kind::Fifo => Body::Fifo,
                Kind::Symlink(target) => {
                    RawPath::from(&target[..]).check().map_err(|error| error.during(&path))?;
                    meta.mode = 0o777;
                    Body::Symlink(target)
                }
                Kind::File(layout) => {
                    let ranges: Vec<_> = layout.ranges().collect();
                    let content = self.writer.put_stream(content, layout.size, &ranges, stop)?;
                    Body::File(FileData::Stored(content))
                }
                Kind::HardLink(name) => {
                    let first = self.place_for(&inside(&top, &name)?, (0, 0))?;
                    let node = self.draft.get(&first)?.filter(|node| node.folder().is_none());
                    let node = node.ok_or_else(|| link_to_no_member(&member.path, &name))?;
                    let real = self.put(&path, node, &Destination::default())?;
                    groups.entry(first.clone()).or_insert(vec![first]).push(real);
                    return Ok(());
                }
            };
            self.put(&path, Node { meta, body }, to).map(drop)
        };
        read_layer(&mut with_xz_and_bzip2(source)?, &mut io::sink(), receive, stop)?;
        self.links.splice(..0, groups.into_values());
        Ok(())
    }
}
