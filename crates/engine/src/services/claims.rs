//! Which node has each sandbox and volume. `docs/internals/format.md` has the stored form.
//!
//! A claim changes only by compare-and-swap, and only its node changes it while that node has a
//! lease. Whoever takes it over counts a move, by which the last owner's late writes are refused.
//! Every call blocks.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use sandbank_api::{CommandInfo, Error, ErrorCode, Result, is_volume_id};
use sandbank_store::{Ledger, Store, Tag};
use serde::{Deserialize, Serialize};

use crate::record::{Base, Record};
use crate::settings::Node;
use crate::state::Seal;
use crate::tenant::{Owner, check_count};

const CLAIMS: &str = "claims";
/// Few writers compete for an entry, so a few tries settle it.
const TRIES: usize = 50;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Claim {
    /// `None` once it has been handed over, until another node takes it.
    pub node: Option<String>,
    pub moves: u64,
    pub is_deleted: bool,
    /// The key of the entry that holds its name.
    pub name_key: Option<String>,
    /// A volume has none.
    pub record: Option<Record>,
    /// What it would resume from. A hold keeps that in the store.
    pub last: Option<Base>,
    /// The commands that have not ended by themselves, for the next node to list as interrupted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<CommandInfo>,
}

pub struct Claims {
    pub node: Node,
    pub ledger: Ledger,
    store: Store,
    /// A record holds variables, secrets and buckets' keys, which the store must not show.
    seal: Seal,
    /// Some MinIO releases carry out a swap of an entry that is gone, so none may overlap an erase.
    turns: [Mutex<()>; 256],
}

pub fn hold_of(id: &str, snapshot: &str) -> String {
    format!("{id}.{snapshot}")
}

fn group_of(is_volume: bool, owner: &Owner) -> String {
    let owner = owner.as_ref().map_or("main".into(), |tenant| format!("tenant-{tenant}"));
    format!("names/{owner}/{}", if is_volume { "volumes" } else { "sandboxes" })
}

/// Hashed, since stores differ in the names that they take.
pub fn name_key(is_volume: bool, owner: &Owner, name: &str) -> String {
    format!("{}/{}", group_of(is_volume, owner), &blake3::hash(name.as_bytes()).to_hex()[..32])
}

fn contended(id: &str) -> Error {
    Error::new(ErrorCode::Busy, format!("the claim on {id} keeps changing; try again"))
}

impl Claims {
    pub fn open(node: Node, store: &Store) -> Result<Self> {
        let (has_lease, name) = (Arc::clone(&node.has_lease), node.name.clone());
        let ledger = store.share(Arc::new(move || match has_lease() {
            true => Ok(()),
            false => {
                Err(Error::new(ErrorCode::Unavailable, format!("the node {name} has no lease")))
            }
        }))?;
        let seal = Seal::new("claim", &node.secret)?;
        let turns = std::array::from_fn(|_| Mutex::new(()));
        Ok(Self { node, ledger, store: store.clone(), seal, turns })
    }

    fn turn(&self, id: &str) -> MutexGuard<'_, ()> {
        self.turns[usize::from(blake3::hash(id.as_bytes()).as_bytes()[0])].lock()
    }

    pub fn read(&self, id: &str) -> Result<Option<(Claim, Tag)>> {
        let Some((bytes, tag)) = self.ledger.read(&format!("{CLAIMS}/{id}"))? else {
            return Ok(None);
        };
        let damaged = || {
            let message =
                format!("the claim on {id} is damaged, or is of a cluster with another secret");
            Error::new(ErrorCode::Corrupt, message)
        };
        Ok(Some((self.seal.open(id, &bytes)?.ok_or_else(damaged)?, tag)))
    }

    pub fn swap(&self, id: &str, claim: &Claim, from: Option<&Tag>) -> Result<bool> {
        self.ledger.swap(&format!("{CLAIMS}/{id}"), self.seal.close(id, claim)?, from)
    }

    pub fn ids(&self) -> Result<Vec<String>> {
        self.ledger.names(CLAIMS)
    }

    pub fn named(&self, name_key: &str) -> Result<Option<(String, Tag)>> {
        let entry = self.ledger.read(name_key)?;
        Ok(entry.map(|(id, tag)| (String::from_utf8_lossy(&id).into_owned(), tag)))
    }

    /// Changes a claim of this node's, and gives what it was. `None` if it is not this node's.
    pub fn update(
        &self,
        id: &str,
        moves: u64,
        change: impl Fn(&mut Claim),
    ) -> Result<Option<Claim>> {
        let _turn = self.turn(id);
        let mut tried: Option<(Claim, Claim)> = None;
        for _ in 0..TRIES {
            let Some((before, tag)) = self.read(id)? else { return Ok(None) };
            let stands = |claim: &Claim| (claim.node.clone(), claim.moves, claim.is_deleted);
            if stands(&before) != (Some(self.node.name.clone()), moves, false) {
                // The last try may have worked, with its reply lost.
                return Ok(tried
                    .filter(|(_, after)| stands(after) == stands(&before))
                    .map(|(was, _)| was));
            }
            let mut after = before.clone();
            change(&mut after);
            if self.swap(id, &after, Some(&tag))? {
                return Ok(Some(before));
            }
            tried = Some((before, after));
        }
        Err(contended(id))
    }

    /// Claims something new. After a failure, the caller abandons it.
    pub fn stake(
        &self,
        (id, name): (&str, Option<&str>),
        (owner, quota): (&Owner, Option<u64>),
        record: Option<Record>,
    ) -> Result<()> {
        let is_volume = is_volume_id(id);
        // All of a tenant's have an entry, by which they are counted.
        let key = name.or(owner.as_ref().map(|_| id)).map(|name| name_key(is_volume, owner, name));
        let node = Some(self.node.name.clone());
        self.swap(id, &Claim { node, name_key: key.clone(), record, ..Claim::default() }, None)?;
        let (one, many) = if is_volume { ("volume", "volumes") } else { ("sandbox", "sandboxes") };
        if let Some(key) = key
            && !self.take_name(id, &key)?
        {
            let message = format!("there is already a {one} named {:?}", name.unwrap_or(id));
            return Err(Error::new(ErrorCode::AlreadyExists, message));
        }
        if quota.is_some() {
            let others = self.ledger.names(&group_of(is_volume, owner))?.len().saturating_sub(1);
            check_count(many, others, quota)?;
        }
        Ok(())
    }

    fn take_name(&self, id: &str, key: &str) -> Result<bool> {
        let mut stale = None;
        for _ in 0..TRIES {
            if self.ledger.swap(key, id.into(), stale.take().as_ref())? {
                return Ok(true);
            }
            let Some((holder, tag)) = self.named(key)? else { continue };
            match self.read(&holder)? {
                Some((claim, _)) if claim.is_deleted => self.erase(&holder, &claim)?,
                Some(_) => return Ok(holder == id),
                None => stale = Some(tag),
            }
        }
        Err(contended(id))
    }

    /// Ends a claim of this node's. Says whether it was this node's.
    pub fn abandon(&self, id: &str, moves: u64) -> Result<bool> {
        let Some(claim) = self.update(id, moves, |claim| claim.is_deleted = true)? else {
            return Ok(false);
        };
        if let Err(error) = self.erase(id, &claim) {
            tracing::warn!(id, %error, "a later sweep will remove a claim");
        }
        Ok(true)
    }

    /// For a claim that is marked as deleted.
    pub fn erase(&self, id: &str, claim: &Claim) -> Result<()> {
        if let Some(key) = &claim.name_key
            && self.named(key)?.is_some_and(|(holder, _)| holder == id)
        {
            self.ledger.remove(key)?;
        }
        claim.last.iter().try_for_each(|last| self.store.release(&hold_of(id, &last.info.id)))?;
        self.ledger.remove(&format!("{CLAIMS}/{id}"))
    }
}
