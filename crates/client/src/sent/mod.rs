//! Sends what has changed in a local folder since the server last got it.

mod cache;
mod scan;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{AtFlags, statat};
use sandbank_api::{Context, ErrorCode, RawPath, Removals, Result, SendFolder, SentFolder};
use sandbank_archive::{PackOptions, Screen, Screened};

use crate::call::Call;
use crate::{Client, Control};
use cache::{Cache, Entry, LastSend};
use scan::scan;
pub use scan::{Filter, Scan, Stamp};

/// The kernel stamps files with a clock that ticks at least every 10 ms. Two writes within a tick
/// leave one stamp, so files are read only once the tick of their stamps is over.
const CLOCK_TICK: Duration = Duration::from_millis(20);
/// That of the filesystems which keep whole seconds, at worst. It is too long to wait for, so such
/// files are sent again next time.
const COARSE_TICK_NS: u64 = 2_000_000_000;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub struct LocalFolder<'a> {
    pub path: &'a Path,
    /// The open folder.
    pub top: BorrowedFd<'a>,
    /// The text behind `is_excluded`. Other rules have another cache.
    pub rules: &'a [String],
    pub is_excluded: Filter<'a>,
    pub screen: Option<Arc<dyn Screen>>,
}

pub struct Delivery {
    pub sent: SentFolder,
    /// From before the files were read.
    pub scan: Scan,
    /// Why the next send will be whole.
    pub cache_failure: Option<std::io::Error>,
    last: Option<LastSend>,
}

impl Delivery {
    /// Whether the folder had `path` when it was last sent.
    pub fn had(&self, path: &RawPath) -> bool {
        self.last.as_ref().is_some_and(|last| last.entries.contains_key(path.as_bytes()))
    }
}

/// Lets only the changed paths into the pack, and notes what each turned out to be.
#[derive(Debug)]
struct Changes {
    /// Each is set to whether it was packed as a folder.
    paths: HashMap<Vec<u8>, OnceLock<bool>>,
    screen: Option<Arc<dyn Screen>>,
}

impl Screen for Changes {
    fn judge(&self, path: &[u8], file: &File, size: u64) -> Result<Screened> {
        self.screen.as_ref().map_or(Ok(Screened::Keep), |it| it.judge(path, file, size))
    }

    fn wants(&self, path: &[u8]) -> bool {
        self.paths.contains_key(path)
    }

    fn packed(&self, path: &[u8], is_folder: bool) {
        let _ = self.paths.get(path).map(|packed| packed.set(is_folder));
    }
}

fn parent(path: &[u8]) -> Option<&[u8]> {
    Some(&path[..path.iter().rposition(|byte| *byte == b'/')?])
}

impl Changes {
    /// Also gives what must go first: all that is gone, and each file that may yet be left out.
    fn since(last: &LastSend, scan: &Scan, screen: Option<Arc<dyn Screen>>) -> (Self, Removals) {
        let is_changed = |(path, stamp): &(&Vec<u8>, &Stamp)| {
            last.entries.get(*path) != Some(&Entry { stamp: **stamp, is_settled: true })
        };
        let changed: Vec<_> = scan.stamps.iter().filter(is_changed).collect();
        // A pack knows hard links only among its own files.
        let linked = changed.iter().filter(|(_, stamp)| stamp.links > 1 && !stamp.is_folder());
        let linked: HashSet<_> = linked.map(|(_, stamp)| stamp.inode).collect();
        let other_names = scan.stamps.iter().filter(|(_, stamp)| linked.contains(&stamp.inode));
        let mut paths = HashMap::new();
        for (path, _) in changed.into_iter().chain(other_names) {
            for path in std::iter::successors(Some(&path[..]), |path| parent(path)) {
                if paths.insert(path.to_vec(), OnceLock::new()).is_some() {
                    break;
                }
            }
        }
        let is_folder = |path: &[u8]| scan.stamps.get(path).is_some_and(Stamp::is_folder);
        let goes = |(path, old): &(&Vec<u8>, &Entry)| {
            (paths.contains_key(*path) || !scan.stamps.contains_key(*path))
                && !(old.stamp.is_folder() && is_folder(path))
                && parent(path).is_none_or(is_folder)
        };
        let removed = last.entries.iter().filter(goes).map(|(path, _)| path[..].into()).collect();
        (Self { paths, screen }, Removals { removed })
    }

    /// `None` if a folder was replaced during the pack, so that what is below it is in doubt.
    fn entries(&self, scan: &Scan, began_ns: u64) -> Option<HashMap<Vec<u8>, Entry>> {
        let entry = |(path, stamp): (&Vec<u8>, &Stamp)| {
            let is_settled = match self.paths.get(path).map(OnceLock::get) {
                None => true,
                Some(packed) if packed == Some(&stamp.is_folder()) => {
                    !is_racy(stamp, began_ns)
                        && !self.screen.as_ref().is_some_and(|it| it.may_reconsider(path))
                }
                Some(_) if stamp.is_folder() => return None,
                Some(_) => false,
            };
            Some((path.clone(), Entry { stamp: *stamp, is_settled }))
        };
        scan.stamps.iter().map(entry).collect()
    }
}

/// Whether the file could change again after `read_ns`, and keep this stamp.
fn is_racy(stamp: &Stamp, read_ns: u64) -> bool {
    stamp.changed_ns.is_multiple_of(NANOS_PER_SECOND)
        && stamp.changed_ns.saturating_add(COARSE_TICK_NS + CLOCK_TICK.as_nanos() as u64) > read_ns
}

impl Client {
    pub fn send_changes(&self, folder: &LocalFolder, control: &Control) -> Result<Delivery> {
        let cache = Cache::of(self, &folder.path.canonicalize()?, folder.rules)?;
        let mut last = cache.as_ref().and_then(Cache::load);
        let scan = scan(folder.top, folder.is_excluded, &Call::new(control))?;
        let (sent, changes, began_ns) = loop {
            let nothing = LastSend::default();
            let known = last.as_ref().unwrap_or(&nothing);
            let (changes, removals) = Changes::since(known, &scan, folder.screen.clone());
            let is_new =
                |path| known.entries.get(path).map(|it| &it.stamp) != scan.stamps.get(path);
            if changes.paths.keys().any(is_new) {
                std::thread::sleep(CLOCK_TICK);
            }
            let began_ns = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            let (changes, since) = (Arc::new(changes), last.as_ref().map(|it| it.snapshot.clone()));
            match pack(self, since, &removals, (folder.top, &changes), control) {
                Err(error)
                    if matches!(error.code, ErrorCode::NotFound | ErrorCode::Corrupt)
                        && last.take().is_some() => {}
                sent => break (sent?, changes, began_ns),
            }
        };
        let entries = changes.entries(&scan, began_ns);
        let now = entries.map(|entries| LastSend { snapshot: sent.snapshot.clone(), entries });
        let now = now.filter(|now| Some(now) != last.as_ref());
        let cache_failure = cache.zip(now).and_then(|(cache, now)| cache.save(&now).err());
        Ok(Delivery { sent, scan, cache_failure, last })
    }

    /// Sends the one file `name` of the folder `top`, as it is and whole.
    pub fn send_one_file(
        &self,
        top: BorrowedFd,
        name: &RawPath,
        control: &Control,
    ) -> Result<Delivery> {
        let status = statat(top, name.as_bytes(), AtFlags::SYMLINK_NOFOLLOW).ok();
        let stamps = status.map(|status| (name.as_bytes().to_vec(), Stamp::of(&status)));
        let scan = Scan { stamps: stamps.into_iter().collect(), excluded: Vec::new() };
        let (changes, removals) = Changes::since(&LastSend::default(), &scan, None);
        std::thread::sleep(CLOCK_TICK);
        let sent = pack(self, None, &removals, (top, &Arc::new(changes)), control)?;
        Ok(Delivery { sent, scan, cache_failure: None, last: None })
    }
}

fn pack(
    client: &Client,
    since: Option<String>,
    removals: &Removals,
    (top, changes): (BorrowedFd, &Arc<Changes>),
    control: &Control,
) -> Result<SentFolder> {
    let packing = PackOptions { screen: Some(changes.clone()), ..PackOptions::default() };
    client.send_folder(&SendFolder { since }, removals, (top, &packing), control).during("sending")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_in_whole_seconds_is_trusted_only_once_it_is_old() {
        let stamp =
            |changed_ns| Stamp { mode: 0, size: 0, inode: 0, links: 1, modified_ns: 0, changed_ns };
        let second = NANOS_PER_SECOND;
        assert!(is_racy(&stamp(100 * second), 101 * second));
        assert!(is_racy(&stamp(100 * second), 50 * second));
        assert!(!is_racy(&stamp(100 * second), 103 * second));
        assert!(!is_racy(&stamp(100 * second + 1), 100 * second + 2));
    }
}
