//! Reading a folder, in bounded memory however large it is.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use fuser::Errno;

use crate::asking::MAX_PAGES;
use crate::entry::{MAX_LINK, Meta};
use crate::keys;
use crate::lookup::Status;
use crate::mount::{Answer, Mount, Need, State, Step, errno};
use crate::view::Known;

/// Names whose attributes are asked for together.
const BATCH: usize = 256;
const DOTS: u64 = 2;

/// How far one open handle has read.
#[derive(Default)]
pub struct Cursor {
    since: Option<Instant>,
    /// How many names came before `names`.
    passed: u64,
    names: Vec<String>,
    next_page: Option<String>,
    /// Given at the start, so later pages must not repeat them.
    local: BTreeSet<String>,
}

/// Takes an entry and the offset of the next. Returns false if there is no room for it.
pub trait Sink: FnMut(&str, &Status, u64) -> bool + Send {}
impl<F: FnMut(&str, &Status, u64) -> bool + Send> Sink for F {}

impl State {
    /// The names in a folder that this mount has added or changed.
    fn local_names(&self, ino: u64, folder: &str) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let mut position = format!("{folder}\0");
        while let Some((key, change)) =
            self.ledger.changes.range::<str, _>(keys::from(&position)).next()
            && let Some(rest) = key.strip_prefix(folder)
        {
            let (name, is_below) =
                rest.split_once('/').map_or((rest, false), |(name, _)| (name, true));
            position = format!("{key}\0");
            if change.want.is_some() {
                names.insert(name.to_owned());
                if is_below {
                    // `0` comes right after `/`, so this passes over the rest of that folder.
                    position = format!("{folder}{name}0");
                }
            }
        }
        let places =
            self.nodes.writing.iter().filter_map(|&open| self.nodes.get(open).ok()?.place.as_ref());
        names.extend(places.filter(|(parent, _)| *parent == ino).map(|(_, name)| name.clone()));
        names
    }

    fn stored_names<'a>(&'a self, folder: &'a str) -> impl DoubleEndedIterator<Item = &'a str> {
        let shown = self.view.peek(folder).into_iter().flat_map(|known| known.shown());
        let kept = shown.filter(move |(name, _)| !self.ledger.removes(&format!("{folder}{name}")));
        kept.map(|(name, _)| keys::bare(name))
    }

    pub fn require_empty(&self, folder: &str, since: Instant) -> Step<()> {
        let is_empty = !self.ledger.adds_below(folder) && !self.nodes.is_writing_within(folder);
        if is_empty && !keys::is_staged(folder) {
            let listing = self.view.peek(folder).and_then(|known| known.listing.as_ref());
            let listing =
                listing.filter(|l| l.at >= since && (l.next.is_none() || l.pages >= MAX_PAGES));
            let listing = listing.ok_or_else(|| Need::Listing(folder.to_owned()))?;
            if listing.next.is_some() || self.stored_names(folder).next().is_some() {
                return Err(Errno::ENOTEMPTY.into());
            }
        }
        if is_empty { Ok(()) } else { Err(Errno::ENOTEMPTY.into()) }
    }

    /// Whether a quick look finds a key that keeps the folder in being.
    pub fn is_surely_occupied(&self, folder: &str) -> bool {
        let last =
            self.view.peek(folder).into_iter().flat_map(|known| known.facts.iter().rev().take(32));
        let mut shown = last.filter(|(_, fact)| fact.known.exists());
        let mut added =
            self.ledger.within(folder).take(32).filter(|(key, _)| !keys::is_staged(key));
        shown.any(|(name, _)| !self.ledger.removes(&format!("{folder}{name}")))
            || added.any(|(_, change)| change.want.is_some())
    }

    /// For a plain readdir, which needs only the kind: what the listing alone tells of `key`.
    fn kind_from_listing(&self, key: &str, since: Instant) -> Option<Status> {
        let folder = format!("{key}/");
        if [key, &folder]
            .iter()
            .any(|key| self.ledger.changes.contains_key(*key) || self.nodes.at(key).is_some())
        {
            return None;
        }
        let known = |key| self.view.get(key, since).map(|(known, _)| known).filter(Known::exists);
        let meta = match known(&folder).or_else(|| known(key))? {
            Known::Object(object)
                if object.attributes.is_some() || !(1..=MAX_LINK).contains(&object.size) =>
            {
                Meta::of_object(&object, &self.options)
            }
            Known::Folder | Known::Bare => Meta::of_bare_folder(&folder, &self.options, 0),
            _ => return None,
        };
        Some(Status { meta, size: 0, is_linked: true, valid_for: Default::default() })
    }
}

impl Mount {
    pub fn open_folder(&self) -> u64 {
        let mut state = self.state.lock();
        let handle = state.new_id();
        state.cursors.insert(handle, Arc::default());
        handle
    }

    /// With `looks_up`, each entry has its full status and counts as a lookup.
    pub async fn read_folder(
        self: &Arc<Self>,
        ino: u64,
        handle: u64,
        offset: u64,
        looks_up: bool,
        mut sink: impl Sink,
    ) -> Answer<()> {
        let cursor = self.state.lock().cursors.get(&handle).cloned().ok_or(Errno::EBADF)?;
        let mut cursor = cursor.lock().await;
        let folder = self.state.lock().folder_key(ino)?;
        let mut index = offset.saturating_sub(DOTS);
        let since = match cursor.since {
            Some(since) if offset > 0 && index >= cursor.passed => since,
            _ => self.rewind(&mut cursor, ino, &folder).await?,
        };
        let mut has_given = false;
        for (name, next) in [(".", 1), ("..", DOTS)].into_iter().filter(|(_, next)| offset < *next)
        {
            let state = self.state.lock();
            let parent = state.nodes.get(ino)?.place.as_ref().filter(|_| name == "..");
            sink(name, &state.status(parent.map_or(ino, |(parent, _)| *parent))?, next);
        }
        // An empty reply would mean the end, so this goes on past names that have gone.
        while !has_given {
            let start = (index - cursor.passed) as usize;
            if start >= cursor.names.len() {
                if cursor.next_page.is_none() {
                    break;
                }
                self.turn_page(&mut cursor, &folder).await?;
                continue;
            }
            let names = &cursor.names[start..cursor.names.len().min(start + BATCH)];
            self.ask_for_attributes(&folder, names, looks_up, since).await?;
            let mut names = names.iter().peekable();
            self.attempt(since, |state| {
                while let Some(name) = names.peek() {
                    match state.give(ino, name, looks_up, since, |status| {
                        sink(name, status, index + DOTS + 1)
                    }) {
                        Ok(Some(true)) => has_given = true,
                        Ok(None) => {}
                        Err(need) if !has_given => return Err(need),
                        Ok(Some(false)) | Err(_) => {
                            has_given = true;
                            break;
                        }
                    }
                    names.next();
                    index += 1;
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    async fn rewind(
        self: &Arc<Self>,
        cursor: &mut Cursor,
        ino: u64,
        folder: &str,
    ) -> Answer<Instant> {
        let since = self.fresh();
        let is_walking = {
            let mut state = self.state.lock();
            let above = state.view.peek(keys::split(folder).0);
            let is_walking = !folder.is_empty() && above.is_some_and(|above| above.was_read);
            state.view.folder(folder).was_read = true;
            is_walking
        };
        if is_walking {
            self.list_ahead(folder);
        }
        *cursor = self
            .attempt(since, |state| {
                let listing = state.view.peek(folder).and_then(|known| known.listing.as_ref());
                let next_page = match listing.filter(|listing| listing.at >= since) {
                    _ if keys::is_staged(folder) => None,
                    Some(listing) if listing.next.is_none() || listing.pages >= MAX_PAGES => {
                        listing.next.clone()
                    }
                    _ => return Err(Need::Listing(folder.to_owned())),
                };
                let mut local = state.local_names(ino, folder);
                let mut names: BTreeSet<&str> = state.stored_names(folder).collect();
                names.extend(local.iter().map(String::as_str));
                let names: Vec<_> = names.into_iter().map(str::to_owned).collect();
                // The view may also hold single names from beyond the pages that it has.
                local = if next_page.is_some() {
                    names.iter().cloned().collect()
                } else {
                    BTreeSet::new()
                };
                Ok(Cursor { since: Some(since), passed: 0, names, next_page, local })
            })
            .await?;
        if is_walking {
            self.list_ahead(folder);
        }
        Ok(since)
    }

    async fn turn_page(&self, cursor: &mut Cursor, folder: &str) -> Answer<()> {
        self.state.lock().view.folder_with_room(folder).was_read = true;
        let began = Instant::now();
        let page = self.bucket.list(folder, cursor.next_page.as_deref()).await;
        let page = page.map_err(|error| errno(&error))?;
        let found = page.objects.iter().map(|object| &object.key).chain(&page.folders);
        let names = found.filter_map(|key| key.strip_prefix(folder)).map(keys::bare);
        let is_new = |name: &&str| {
            !cursor.local.contains(*name)
                && cursor.names.binary_search_by(|n| n.as_str().cmp(name)).is_err()
        };
        let names: BTreeSet<_> = names.filter(|name| keys::is_shown(name)).filter(is_new).collect();
        cursor.passed += cursor.names.len() as u64;
        cursor.names = names.into_iter().map(str::to_owned).collect();
        cursor.next_page = page.next.clone();
        let mut state = self.state.lock();
        // A page also shows, near enough, that its files are not folders too.
        for name in &cursor.names {
            state.view.set(&format!("{folder}{name}/"), Known::Absent, began);
        }
        state.view.add_page(folder, page, began, None);
        Ok(())
    }

    async fn ask_for_attributes(
        self: &Arc<Self>,
        folder: &str,
        names: &[String],
        of_all: bool,
        since: Instant,
    ) -> Answer<()> {
        let mut lacking = Vec::new();
        {
            let state = self.state.lock();
            for key in names.iter().map(|name| format!("{folder}{name}")) {
                if keys::is_staged(&key)
                    || !of_all && state.kind_from_listing(&key, since).is_some()
                {
                    continue;
                }
                let is_unknown = |key: &String| {
                    state.view.get(key, since).is_none_or(|(k, _)| k.lacks_attributes())
                };
                let both = [format!("{key}/"), key];
                if both.iter().all(|key| state.ledger.want(key).is_none()) {
                    lacking.extend(both.into_iter().filter(is_unknown));
                }
            }
        }
        self.ask_all(lacking, since).await
    }
}

impl State {
    /// Whether the sink took the entry, or `None` if the name has gone.
    fn give(
        &mut self,
        parent: u64,
        name: &str,
        looks_up: bool,
        since: Instant,
        sink: impl FnOnce(&Status) -> bool,
    ) -> Step<Option<bool>> {
        if !looks_up
            && let Some(status) = self.kind_from_listing(&(self.folder_key(parent)? + name), since)
        {
            return Ok(Some(sink(&status)));
        }
        let found = self.find(parent, name, since)?;
        let Some(ino) = found.ino else { return Ok(None) };
        let status = if looks_up { self.hand_out(ino, found.at)? } else { self.status(ino)? };
        let is_taken = sink(&status);
        if looks_up && !is_taken {
            self.nodes.forget(ino, 1);
        }
        Ok(Some(is_taken))
    }
}
