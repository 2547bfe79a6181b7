//! A capture for a restore on a disk too full for a whole one. It leaves out the files that do not fit.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};

use sandbank_api::{RawPath, Result, random_hex};
use sandbank_store::{Root, Writer};

use super::folder::Item;
use super::known::KnownFiles;
use super::scan::Scanner;
use super::survey::{Lesson, Survey};
use super::{Captured, Files, Subject, assemble, contents, links};
use crate::Stop;

pub struct Partial {
    /// Without the files that were left out. Its lesson must not outlive the restore.
    pub captured: Captured,
    /// With them, each holding bytes that no snapshot has. It is for planning, and must get no record.
    pub present: Root,
    pub left_out: Vec<RawPath>,
}

/// Adds at most about `budget` bytes of data to the store. A file may take half of what is left,
/// so that small ones are the last to be left out.
pub fn capture_partly(
    Subject { files, base, exclusions, .. }: Subject,
    budget: u64,
    writer: &Writer,
    stop: Stop,
) -> Result<Partial> {
    let known = &KnownFiles::default();
    let scanner = Scanner { files, base, exclusions, known, stop, examined: 0.into() };
    let mut survey = Survey::new(&scanner, None, None)?;
    if let Files::Overlay(overlay) = files
        && links::copy_up_other_names(overlay, base, &survey.upper, stop)?
    {
        survey.repeat(&scanner)?;
    }
    let unique = random_hex(16);
    let whole = 0..unique.len() as u64;
    let stand_in =
        writer.put_stream(&mut unique.as_bytes(), whole.end, std::slice::from_ref(&whole), stop)?;
    let budget = AtomicU64::new(budget);
    let put = |file: &File, size: u64| {
        if let Some(content) = writer.find_file(file, size, stop)? {
            return Ok(content);
        }
        let cost = size.min(file.metadata()?.blocks() * 512);
        let pay = |left: u64| (cost <= left / 2).then(|| left - cost);
        match budget.fetch_update(Ordering::Relaxed, Ordering::Relaxed, pay) {
            Ok(_) => writer.put_file(file, size, stop),
            Err(_) => Ok(stand_in.clone()),
        }
    };
    let upper = &mut survey.upper;
    let read = contents::read(&scanner, upper, None, &put)?.files;
    let store_root = |upper: &mut _| -> Result<Root> {
        let links = links::table(base, upper, exclusions, writer)?;
        let (meta, tree) = assemble::trees(base, upper, &read, writer, stop)?;
        Ok(Root { meta, tree, links })
    };
    let present = store_root(upper)?;

    let mut left_out = Vec::new();
    for folder in upper.folders.values_mut() {
        (folder.tree, folder.stored) = (None, None);
        for (name, item) in &mut folder.entries {
            let file = item.inode().and_then(|inode| read.0.get(&inode.number));
            if matches!(item, Item::File(_)) && file.is_some_and(|file| file.content == stand_in) {
                left_out.push(folder.place.path().join(name));
                *item = Item::Absent;
            }
        }
    }
    left_out.sort();
    upper.links = None;
    let (root, mut report) = (store_root(upper)?, upper.report());
    left_out.iter().for_each(|path| report.skip(path.clone(), "no room on the disk"));
    let captured = Captured {
        root,
        report,
        method: survey.method,
        lesson: Lesson::default(),
        examined: scanner.examined.into_inner(),
    };
    Ok(Partial { captured, present, left_out })
}
