//! Makes the next version of a sent folder. No name in the stream reaches a filesystem here.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};
use std::thread;

use parking_lot::Mutex;
use sandbank_api::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};
use sandbank_api::{Error, RawPath, Removals, Result, TransferReport, WORKSPACE};
use sandbank_archive::stream::{
    Kind, Member, Owner, Receiver, Remarks, link_to_no_member, read_tar, shown, too_large,
};
use sandbank_store::{Content, Links, Meta, Root, Writer};

use crate::archive::meta_of;
use crate::attributes::USER_ID;
use crate::merge::Draft;
use crate::{Body, FileData, Folder, Node, Stop, View, check_stop};

const MAX_REMOVALS_BYTES: u64 = 128 << 20;
/// About a million files.
const MAX_LIST_BYTES: usize = 1 << 30;
/// About what a member costs here, besides its path, target and xattrs.
const MEMBER_BYTES: usize = 768;
/// A larger file is stored as it streams in. Smaller ones are gathered for other threads.
const MAX_GATHERED_FILE_BYTES: u64 = 8 << 20;
const BATCH_BYTES: u64 = 1 << 20;
const QUEUED_BATCHES: usize = 4;
const MAX_THREADS: usize = 4;

/// `last` is the folder as it was last sent, or else the bare image.
pub fn receive(
    last: &View,
    source: &mut dyn Read,
    writer: &Writer,
    stop: Stop,
) -> Result<(Root, TransferReport)> {
    let (mut source, mut line) = (BufReader::new(source), Vec::new());
    (&mut source).take(MAX_REMOVALS_BYTES).read_until(b'\n', &mut line)?;
    let Removals { removed } = serde_json::from_slice(&line).map_err(|error| {
        Error::invalid(format!("the body must start with a line that lists removals: {error}"))
    })?;
    let (members, mut contents, report) = read_members(&mut source, writer, stop)?;

    let top = RawPath::from(WORKSPACE);
    let plain = Meta { mode: 0o755, uid: USER_ID, gid: USER_ID, ..Meta::default() };
    let (mut draft, above) = (Draft::new(last)?, |_: &RawPath| Ok(plain.clone()));
    if last.lookup(&top)?.is_none_or(|it| it.folder().is_none_or(|it| it.image.is_some())) {
        let empty = Node { meta: plain.clone(), body: Body::Folder(Folder::default()) };
        draft.put_whole(&top, empty, &above)?;
    }
    let mut replaced = HashSet::new();
    for path in removed.iter().filter(|path| path.names().next().is_some()) {
        let path = top.join(path).absolute();
        if draft.get(&path)?.is_some() {
            draft.put(&path, None, &above)?;
        }
    }
    let mut groups = BTreeMap::<RawPath, Vec<RawPath>>::new();
    for (number, (path, meta, kind)) in members.into_iter().enumerate() {
        check_stop(stop)?;
        let whole = top.join(&path).absolute();
        let body = match kind {
            Kind::Folder => {
                draft.put_folder(&whole, meta, &above)?;
                continue;
            }
            Kind::HardLink(first) => {
                let found = draft.get(&top.join(&first))?.filter(|it| it.folder().is_none());
                let node = found.ok_or_else(|| link_to_no_member(&path, &first))?;
                draft.put(&whole, Some(node), &above)?;
                groups.entry(top.join(&first)).or_default().push(whole.clone());
                replaced.insert(whole);
                continue;
            }
            Kind::File(_) => {
                Body::File(FileData::Stored(contents.remove(&number).unwrap_or_default()))
            }
            Kind::Symlink(target) => Body::Symlink(target),
            Kind::Fifo => Body::Fifo,
        };
        draft.put(&whole, Some(Node { meta, body }), &above)?;
        replaced.insert(whole);
    }
    let old = last.links()?;
    let old = old.iter().map(|names| names.iter().filter(|it| !replaced.contains(*it)).cloned());
    let new = groups.into_iter().map(|(first, others)| [vec![first], others].concat());
    let links = sound_links(&draft, old.map(Iterator::collect).chain(new))?;
    let (meta, tree) = draft.store(None, writer, stop)?;
    Ok((Root { meta, tree, links: writer.put_links(&links)? }, report))
}

/// Keeps the names that are equal files in `draft`, each in the first group that has it.
pub(super) fn sound_links(
    draft: &Draft,
    groups: impl Iterator<Item = Vec<RawPath>>,
) -> Result<Links> {
    let (mut links, mut taken) = (Links::new(), HashSet::new());
    for names in groups {
        let (mut file, mut group) = (None, Vec::new());
        for name in names {
            if let Some(node) = draft.get(&name)?.filter(|it| it.folder().is_none())
                && *file.get_or_insert_with(|| node.clone()) == node
                && taken.insert(name.clone())
            {
                group.push(name);
            }
        }
        group.sort();
        links.extend((group.len() > 1).then_some(group));
    }
    links.sort();
    Ok(links)
}

type Members = Vec<(Vec<u8>, Meta, Kind)>;
/// By the number of the member.
type Contents = BTreeMap<usize, Content>;

struct Gathered {
    number: usize,
    size: u64,
    ranges: Vec<Range<u64>>,
    bytes: Vec<u8>,
}

fn read_members(
    source: &mut dyn Read,
    writer: &Writer,
    stop: Stop,
) -> Result<(Members, Contents, TransferReport)> {
    let stored = Stored { writer, stop, contents: Mutex::new(Ok(Contents::new())) };
    let (queue, batches) = sync_channel(QUEUED_BATCHES);
    let batches = Mutex::new(batches);
    let (members, report) = thread::scope(|scope| {
        let next = || batches.lock().recv().ok();
        let (work, mut helpers) = (&stored, 0);
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
            let help = move || std::iter::from_fn(next).for_each(|batch| work.put_all(batch));
            helpers += usize::from(thread::Builder::new().spawn_scoped(scope, help).is_ok());
        }
        let (members, batch) = Default::default();
        let queue = Some(queue).filter(|_| helpers > 0);
        let mut reader = Reader { stored: work, queue, members, batch, batch_bytes: 0, charged: 0 };
        let report = read_tar(source, &mut reader, stop)?;
        work.put_all(reader.batch);
        Ok::<_, Error>((reader.members, report))
    })?;
    Ok((members, stored.contents.into_inner()?, report))
}

struct Stored<'a> {
    writer: &'a Writer,
    stop: Stop<'a>,
    /// Or the first failure.
    contents: Mutex<Result<Contents>>,
}

impl Stored<'_> {
    fn put(&self, number: usize, size: u64, ranges: &[Range<u64>], bytes: &mut dyn Read) {
        let content = self.writer.put_stream(bytes, size, ranges, self.stop);
        match (&mut *self.contents.lock(), content) {
            (Ok(contents), Ok(content)) => drop(contents.insert(number, content)),
            (outcome @ Ok(_), Err(error)) => *outcome = Err(error),
            (Err(_), _) => {}
        }
    }

    fn put_all(&self, batch: Vec<Gathered>) {
        for Gathered { number, size, ranges, bytes } in batch {
            self.put(number, size, &ranges, &mut &bytes[..]);
        }
    }
}

struct Reader<'a> {
    stored: &'a Stored<'a>,
    queue: Option<SyncSender<Vec<Gathered>>>,
    members: Members,
    batch: Vec<Gathered>,
    batch_bytes: u64,
    charged: usize,
}

impl Reader<'_> {
    fn gather(&mut self, file: Gathered) {
        self.batch_bytes += file.bytes.len() as u64 + MEMBER_BYTES as u64;
        self.batch.push(file);
        if self.batch_bytes < BATCH_BYTES {
            return;
        }
        let batch = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        let Some(queue) = &self.queue else { return self.stored.put_all(batch) };
        if let Err(TrySendError::Full(batch) | TrySendError::Disconnected(batch)) =
            queue.try_send(batch)
        {
            self.stored.put_all(batch);
        }
    }
}

impl Receiver for Reader<'_> {
    fn keeps_privileges(&self) -> bool {
        false
    }

    fn receive(
        &mut self,
        member: Member,
        _: Remarks,
        content: &mut dyn Read,
        report: &mut TransferReport,
    ) -> Result<()> {
        let target = if let Kind::Symlink(target) = &member.kind { target.len() } else { 0 };
        let longest = member.path.split(|byte| *byte == b'/').map(<[u8]>::len).max();
        if longest > Some(MAX_NAME_BYTES) {
            let what = format!("a name in {} has too many bytes", shown(&member.path));
            return Err(too_large(what, MAX_NAME_BYTES));
        } else if target > MAX_PATH_BYTES {
            let what = format!("the target of {} has too many bytes", shown(&member.path));
            return Err(too_large(what, MAX_PATH_BYTES));
        }
        // A member may imply the folders above it, unless it follows one of them.
        let is_listed =
            |folder: &&[u8]| self.members.last().is_some_and(|(last, ..)| last.starts_with(folder));
        let ends = (0..member.path.len()).rev().filter(|end| member.path[*end] == b'/');
        let implied = ends.map(|end| &member.path[..end]).take_while(|it| !is_listed(it)).count();
        self.charged += (1 + implied) * MEMBER_BYTES + 2 * member.path.len() + target;
        self.charged += member.attributes.xattr_bytes();
        if self.charged > MAX_LIST_BYTES {
            let what = "the list of the folder's files takes too many bytes of memory";
            return Err(too_large(what, MAX_LIST_BYTES));
        }
        let mut meta = meta_of(&member, Owner { user: USER_ID, group: USER_ID }, report)?;
        match &member.kind {
            Kind::Symlink(_) => meta.mode = 0o777,
            Kind::File(layout) => {
                let (number, size) = (self.members.len(), layout.size);
                let ranges: Vec<_> = layout.ranges().filter(|range| !range.is_empty()).collect();
                if layout.stored_bytes() > MAX_GATHERED_FILE_BYTES {
                    self.stored.put(number, size, &ranges, content);
                } else {
                    let mut bytes = vec![0; layout.stored_bytes() as usize];
                    content.read_exact(&mut bytes)?;
                    self.gather(Gathered { number, size, ranges, bytes });
                }
            }
            _ => {}
        }
        self.members.push((member.path, meta, member.kind));
        self.stored.contents.lock().as_ref().map(drop).map_err(Error::clone)
    }
}
