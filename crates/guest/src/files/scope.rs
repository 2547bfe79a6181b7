//! The user and the roots of one request.

use std::sync::Arc;

use rustix::io::Errno;
use sandbank_api::{Access, Context, DEFAULT_USER, Error, ErrorCode, FileRequest, RawPath, Result};

use super::walk::{Follow, Place, walk};
use crate::accounts::Accounts;
use crate::identity;

pub struct Scope {
    pub accounts: Arc<Accounts>,
    pub uid: u32,
    pub gid: u32,
    /// It has root's power over files.
    pub is_privileged: bool,
    roots: Vec<Root>,
}

struct Root {
    real: RawPath,
    read_only: bool,
}

/// Does `work` as the request's user, and names the call and its path in any error.
pub fn scoped<T>(
    verb: &str,
    request: &impl FileRequest,
    work: impl FnOnce(&Scope) -> Result<T>,
) -> Result<T> {
    request.path().check()?;
    let outcome =
        Scope::enter(request.access(), request.is_privileged()).and_then(|scope| work(&scope));
    outcome
        .map_err(|error| error.during(format_args!("cannot {verb} {}", request.path().absolute())))
}

/// Whether the path is spelt so that only a folder can match it.
pub fn names_a_folder(path: &RawPath) -> bool {
    path.as_bytes().ends_with(b"/") || path.as_bytes().ends_with(b"/.")
}

impl Scope {
    fn enter(access: Access, is_privileged: bool) -> Result<Self> {
        let accounts = Accounts::current();
        let account = accounts.find(access.user.as_deref().unwrap_or(DEFAULT_USER))?;
        identity::act_as(&account, is_privileged)?;
        let writable = access.roots.iter().map(|root| (root, false));
        let roots = (writable.chain(access.read_only_roots.iter().map(|root| (root, true))))
            .map(|(root, read_only)| {
                root.check()?;
                // A root that is closed to the user must not fail calls about the others.
                let place = match walk(root, Follow::Yes) {
                    Err(error) if error.code == ErrorCode::PermissionDenied => {
                        identity::with_file_powers(|| walk(root, Follow::Yes))?
                    }
                    walked => walked,
                };
                let place = place.during(format_args!("the root {root}"))?;
                Ok(Root { real: place.real, read_only })
            })
            .collect::<Result<_>>()?;
        let (uid, gid) = (account.uid, account.gid);
        Ok(Self { accounts, uid, gid, is_privileged: is_privileged || uid == 0, roots })
    }

    /// Resolves a path that will only be looked at.
    pub fn to_read(&self, path: &RawPath, follow: Follow) -> Result<Place> {
        let place = walk(path, follow)?;
        if !self.roots.is_empty() && self.root_over(&place).is_none() {
            let message = format!("it leads to {}, outside the request's roots", place.real);
            return Err(Error::new(ErrorCode::OutsideRoots, message));
        }
        if names_a_folder(path) && place.found.as_ref().is_some_and(|found| !found.kind().is_dir())
        {
            return Err(Errno::NOTDIR).typed();
        }
        Ok(place)
    }

    /// Resolves a path that will be changed.
    pub fn to_change(&self, path: &RawPath, follow: Follow) -> Result<Place> {
        let place = self.to_read(path, follow)?;
        match self.root_over(&place) {
            Some(root) if root.read_only => Err(root.refusal()),
            _ => Ok(place),
        }
    }

    /// Resolves a path that will be changed with all that is below it.
    pub fn to_change_tree(&self, path: &RawPath, follow: Follow) -> Result<Place> {
        let place = self.to_change(path, follow)?;
        match self.roots.iter().find(|root| root.read_only && root.real.is_within(&place.real)) {
            Some(root) => Err(root.refusal()),
            None => Ok(place),
        }
    }

    fn root_over(&self, place: &Place) -> Option<&Root> {
        let over = self.roots.iter().filter(|root| place.real.is_within(&root.real));
        over.max_by_key(|root| (root.real.as_bytes().len(), root.read_only))
    }
}

impl Root {
    fn refusal(&self) -> Error {
        Error::new(ErrorCode::ReadOnly, format!("the request's root {} is read-only", self.real))
    }
}
