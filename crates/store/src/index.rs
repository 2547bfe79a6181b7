//! Which pack holds which blob, among the packs whose lists this process has read.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};
use std::mem::take;

use crate::Id;
use crate::format::pack::{PackName, Slot, Slots};
use crate::format::unhex;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub pack: PackName,
    pub slot: Slot,
}

/// A copy of a blob, or a whole pack, that failed a check. It is shown as the name of its note.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Damage {
    pub pack: PackName,
    pub blob: Option<Id>,
}

impl Damage {
    pub fn parse(name: &str) -> Option<Self> {
        let (pack, blob) = match name.split_once('-') {
            Some((pack, blob)) => (pack, Some(Id(unhex(blob)?))),
            None => (name, None),
        };
        Some(Self { pack: PackName::parse(pack)?, blob })
    }
}

impl Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.pack)?;
        self.blob.map_or(Ok(()), |blob| write!(formatter, "-{blob}"))
    }
}

/// It is trimmed once it has grown by this many, which take about 64 MiB.
const MAX_BLOBS: usize = 450_000;

#[derive(Default)]
pub struct Index {
    /// A place in any other pack is left over, and does not count.
    packs: HashSet<PackName>,
    first: HashMap<Id, Place>,
    /// Further copies, which few blobs have.
    more: HashMap<Id, Vec<Place>>,
    damage: HashSet<Damage>,
    /// Goes up whenever a blob may have been lost.
    losses: u64,
    size_when_trimmed: usize,
}

impl Index {
    pub fn packs(&self) -> &HashSet<PackName> {
        &self.packs
    }

    pub fn damage(&self) -> &HashSet<Damage> {
        &self.damage
    }

    pub fn losses(&self) -> u64 {
        self.losses
    }

    pub fn places(&self, id: &Id) -> impl Iterator<Item = Place> {
        let all = self.first.get(id).into_iter().chain(self.more.get(id).into_iter().flatten());
        all.filter(|place| self.packs.contains(&place.pack)).copied()
    }

    pub fn is_damaged(&self, pack: PackName, id: &Id) -> bool {
        [None, Some(*id)].into_iter().any(|blob| self.damage.contains(&Damage { pack, blob }))
    }

    /// A copy of the blob that is not known to be damaged.
    pub fn sound_place(&self, id: &Id) -> Option<Place> {
        self.places(id).find(|place| !self.is_damaged(place.pack, id))
    }

    pub fn add(&mut self, pack: PackName, slots: Slots) {
        if self.packs.insert(pack) {
            slots.into_iter().for_each(|(id, slot)| self.add_place(id, Place { pack, slot }));
        }
    }

    fn add_place(&mut self, id: Id, place: Place) {
        match self.first.entry(id) {
            Entry::Vacant(first) => drop(first.insert(place)),
            Entry::Occupied(_) => self.more.entry(id).or_default().push(place),
        }
    }

    /// For a pack that has gone. A collection may have moved its blobs, so this is no loss yet.
    pub fn forget(&mut self, pack: PackName) {
        self.packs.remove(&pack);
    }

    pub fn note_loss(&mut self) {
        self.losses += 1;
    }

    /// Forgets all but these packs. The lists of the others are read again as they are needed.
    pub fn trim(&mut self, kept: &[PackName]) {
        self.packs = kept.iter().filter(|pack| self.packs.contains(pack)).copied().collect();
        let more = take(&mut self.more).into_iter();
        let more = more.flat_map(|(id, places)| places.into_iter().map(move |place| (id, place)));
        for (id, place) in take(&mut self.first).into_iter().chain(more) {
            if self.packs.contains(&place.pack) {
                self.add_place(id, place);
            }
        }
        self.size_when_trimmed = self.size();
    }

    fn size(&self) -> usize {
        self.first.len() + self.more.len()
    }

    pub fn is_full(&self) -> bool {
        self.size() > self.size_when_trimmed + MAX_BLOBS
    }

    /// Says whether this is news.
    pub fn add_damage(&mut self, damage: Damage) -> bool {
        let is_new = self.damage.insert(damage);
        self.losses += u64::from(is_new);
        is_new
    }

    pub fn set_damage(&mut self, damage: HashSet<Damage>) {
        self.losses += u64::from(!damage.is_subset(&self.damage));
        self.damage = damage;
    }
}
