//! Where a journal's events lead, in the picture of an upper folder.

use std::collections::{BTreeSet, HashMap};

use super::folder::{FolderId, Name};
use super::upper::Upper;
use crate::journal::Touched;

/// The folders that need another look.
pub struct Leads(pub HashMap<FolderId, Lead>);

#[derive(Default)]
pub struct Lead {
    pub names: BTreeSet<Name>,
    /// Other names have come or gone too, so it must be listed.
    pub is_crowded: bool,
}

impl Leads {
    pub fn new(upper: &Upper, touched: Touched, unsettled: &[(FolderId, Name)]) -> Self {
        let mut leads = HashMap::<_, Lead>::new();
        let of_inodes = touched.inodes.iter().flat_map(|key| upper.homes_of(*key));
        for (id, name) in of_inodes.chain(unsettled.iter().map(|(id, name)| (*id, name))) {
            let names = &mut leads.entry(id).or_default().names;
            names.extend((!name.is_empty()).then(|| name.clone()));
        }
        for (key, name) in touched.names {
            for (id, _) in upper.homes_of(key) {
                leads.entry(id).or_default().names.insert(name[..].into());
            }
        }
        for (id, _) in touched.crowded.iter().flat_map(|key| upper.homes_of(*key)) {
            leads.entry(id).or_default().is_crowded = true;
        }
        Self(leads)
    }
}
