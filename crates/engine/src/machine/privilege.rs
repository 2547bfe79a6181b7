//! What the server's privilege means for the files and the limits of its machines.

use sandbank_api::{Limits, Result};
use sandbank_history::Owners;
use sandbank_jail::{Jail, Privilege};

/// Whether a root is an overlay of layers. Otherwise it is a plain copy.
pub fn has_overlays() -> bool {
    Privilege::current() == Privilege::Root
}

/// Whether every file has one owner on the host.
pub fn has_single_id() -> bool {
    Privilege::current() == Privilege::SingleId
}

pub fn file_owners() -> Owners {
    match Privilege::current() {
        Privilege::Root => Owners::Any,
        Privilege::SubordinateIds => Owners::Subordinate,
        Privilege::SingleId => Owners::Single,
    }
}

/// Without those that cannot hold here.
pub fn enforceable(jail: &Jail, limits: Limits) -> Limits {
    jail.cgroups().enforceable(limits)
}

pub fn require_enforceable(jail: &Jail, limits: &Limits) -> Result<()> {
    jail.cgroups().require_enforceable(limits)
}
