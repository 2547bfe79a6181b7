//! Packs a folder: each folder before its content, and names in the order of their bytes.

mod content;
mod inspect;
pub(crate) mod output;
mod portable;
mod screen;
mod walk;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{Stat, Timespec};
use sandbank_api::{Compression, Context, Error, ErrorCode, RawPath, Result, TransferReport};
use sandbank_folder::{Identity, open_folder};

use crate::exclude::Exclude;
use crate::member::{Kind, Layout, Member, shown};
use crate::pace::Pace;
use crate::tar_format::{END_MARKER, Extras, Owner, padding, write_header};
use inspect::{Body, Item, inspect_folder};
use output::Output;
pub use screen::{Screen, Screened};
use walk::{Found, Walk};

/// The pax comment of an export's first member. It says that the owners are a sandbox's.
pub(crate) const EXPORT_MARK: &[u8] = b"sandbank-export";

#[derive(Clone, Debug, Default)]
pub enum Form {
    #[default]
    Exact,
    /// Only files, folders and symlinks. Links that start with one of the folder's own absolute
    /// paths become relative.
    Portable { own_paths: Vec<RawPath> },
    /// Every time is 0, so that equal content gives equal bytes.
    Timeless,
}

#[derive(Clone, Debug, Default)]
pub struct PackOptions {
    /// What to leave out, as the lines of a `.gitignore` at the top of the folder.
    pub exclude: Vec<String>,
    pub compression: Compression,
    pub form: Form,
    /// The folder is a sandbox's, so another sandbox may keep the owners.
    pub is_export: bool,
    pub screen: Option<Arc<dyn Screen>>,
}

/// Writes the content of `folder`, which may be an `O_PATH` handle, as a pax tar.
///
/// Links are stored, never followed. A file that changes while it is read is a `VersionConflict`,
/// unless it only grew: then it is cut at its first size. After a failure, the stream has no end
/// marker.
pub fn pack(
    folder: BorrowedFd,
    options: &PackOptions,
    into: &mut dyn Write,
    cancelled: &(dyn Fn() -> bool + Sync),
) -> Result<TransferReport> {
    let exclude = Exclude::new(&options.exclude)?;
    let mut packer = Packer {
        options,
        output: Output::new(into, options.compression)?,
        pace: Pace::new(cancelled),
        report: TransferReport::default(),
        first_names: HashMap::new(),
        header: Vec::new(),
    };
    packer.pace.check()?;
    let top =
        open_folder(folder, b".").and_then(inspect_folder).during("cannot pack the folder")?;
    let mut top =
        top.map_err(|what| Error::new(ErrorCode::Unsupported, format!("cannot pack {what}")))?;
    let inside = top.inside.take();
    packer.add(Vec::new(), top)?;
    if let Some((folder, names)) = inside {
        Walk::new(folder.as_fd(), names, &exclude, options.screen.as_deref())
            .run(|found| packer.take(found))?;
    }
    packer.pace.check()?;
    packer.output.write(&END_MARKER)?;
    packer.output.finish()?;
    Ok(packer.report)
}

pub(crate) fn failed(path: &[u8]) -> impl Fn(Error) -> Error {
    move |error| error.during(format_args!("cannot pack {}", shown(path)))
}

struct Packer<'a> {
    options: &'a PackOptions,
    output: Output<'a>,
    pace: Pace<'a>,
    report: TransferReport,
    /// For each file with more names to come: the name it was packed under, and how many are left.
    first_names: HashMap<FileVersion, (Vec<u8>, u64)>,
    header: Vec<u8>,
}

/// With the size and the mtime, since a deleted file's inode number is soon used again.
type FileVersion = (Identity, i64, i64, i64);

impl Packer<'_> {
    fn take(&mut self, (path, inspected): Found) -> Result<()> {
        self.pace.count_member()?;
        match inspected {
            Ok(Item { body: Body::Fifo, .. }) if self.is_portable() => {
                self.report.skip(path.into(), "a FIFO");
            }
            Ok(item) => {
                let item = item.refreshed().typed().map_err(failed(&path))?;
                let screened = self.screen(&path, &item).map_err(failed(&path))?;
                if let Some(screen) = &self.options.screen
                    && !matches!(screened, Screened::LeaveOut)
                {
                    screen.packed(&path, matches!(item.body, Body::Folder));
                }
                match screened {
                    Screened::Keep => self.add(path, item)?,
                    Screened::Replace(content) => self.add_replaced(path, item, &content)?,
                    Screened::LeaveOut => return Ok(()),
                }
                self.report.entries += 1;
            }
            Err(reason) => self.report.skip(path.into(), reason),
        }
        Ok(())
    }

    fn screen(&self, path: &[u8], item: &Item) -> Result<Screened> {
        match (&self.options.screen, &item.body) {
            (Some(screen), Body::File(content, layout)) => {
                screen.judge(path, content.file(), layout.size)
            }
            _ => Ok(Screened::Keep),
        }
    }

    fn add_replaced(&mut self, path: Vec<u8>, item: Item, content: &[u8]) -> Result<()> {
        let size = content.len() as u64;
        let member =
            Member { path, kind: Kind::File(Layout::dense(size)), attributes: item.attributes };
        self.header.clear();
        write_header(&mut self.header, &member, &Extras::of(Owner::of(&item.status)))
            .map_err(failed(&member.path))?;
        self.report.bytes = self.report.bytes.saturating_add(size);
        [&self.header[..], content, padding(size)].iter().try_for_each(|it| self.output.write(it))
    }

    fn is_portable(&self) -> bool {
        matches!(self.options.form, Form::Portable { .. })
    }

    /// Writes one member.
    fn add(&mut self, path: Vec<u8>, item: Item) -> Result<()> {
        let Item { status, mut attributes, body, .. } = item;
        let mut content = None;
        let first_name = match body {
            Body::Folder => None,
            _ if self.is_portable() => None,
            _ => self.earlier_name(&status, &path),
        };
        let kind = match (first_name, body) {
            (Some(first_name), _) => {
                attributes.xattrs.clear();
                Kind::HardLink(first_name)
            }
            (None, Body::File(file, layout)) => {
                content = Some(file);
                Kind::File(layout)
            }
            (None, Body::Folder) => Kind::Folder,
            (None, Body::Symlink(target)) => Kind::Symlink(target),
            (None, Body::Fifo) => Kind::Fifo,
        };
        let mut extras = Extras::of(Owner::of(&status));
        if self.options.is_export && path.is_empty() {
            extras.comment = EXPORT_MARK;
        }
        let mut member = Member { path, kind, attributes };
        match &self.options.form {
            Form::Portable { own_paths } if !member.path.is_empty() => {
                if let Kind::Symlink(target) = &mut member.kind {
                    let absolute = std::mem::take(target);
                    *target = portable::relative_target(&member.path, absolute, own_paths);
                }
                member.path.splice(..0, *b"./");
            }
            Form::Timeless => member.attributes.modified = Timespec::default(),
            _ => {}
        }
        self.header.clear();
        write_header(&mut self.header, &member, &extras).map_err(failed(&member.path))?;
        self.output.write(&self.header)?;
        if let (Some(content), Kind::File(layout)) = (content, &member.kind) {
            content.copy(&member.path, layout, &mut self.output, &self.pace)?;
            self.report.bytes = self.report.bytes.saturating_add(layout.size);
        }
        Ok(())
    }

    /// The name under which this file is already in the archive, if it is.
    #[allow(clippy::unnecessary_cast, reason = "the types differ between platforms")]
    fn earlier_name(&mut self, status: &Stat, path: &[u8]) -> Option<Vec<u8>> {
        if status.st_nlink < 2 {
            return None;
        }
        let (seconds, nanos) = (status.st_mtime as i64, status.st_mtime_nsec as i64);
        match self.first_names.entry((status.into(), status.st_size as i64, seconds, nanos)) {
            Entry::Vacant(slot) => {
                slot.insert((path.to_vec(), status.st_nlink as u64 - 1));
                None
            }
            Entry::Occupied(slot) if slot.get().1 == 1 => Some(slot.remove().0),
            Entry::Occupied(mut slot) => {
                slot.get_mut().1 -= 1;
                Some(slot.get().0.clone())
            }
        }
    }
}
