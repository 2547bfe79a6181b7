//! Which pack holds which blob, as far as this process knows.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};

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

#[derive(Default)]
pub struct Index {
    packs: HashSet<PackName>,
    first: HashMap<Id, Place>,
    /// Further copies, which few blobs have.
    more: HashMap<Id, Vec<Place>>,
    damage: HashSet<Damage>,
    /// Goes up whenever a blob may have been lost.
    losses: u64,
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
        self.first.get(id).into_iter().chain(self.more.get(id).into_iter().flatten()).copied()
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

    pub fn remove(&mut self, gone: &HashSet<PackName>) {
        if gone.is_empty() {
            return;
        }
        self.losses += 1;
        self.packs.retain(|pack| !gone.contains(pack));
        self.first.retain(|_, place| !gone.contains(&place.pack));
        self.first.shrink_to(2 * self.first.len());
        for (id, places) in std::mem::take(&mut self.more) {
            for place in places.into_iter().filter(|place| !gone.contains(&place.pack)) {
                self.add_place(id, place);
            }
        }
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
