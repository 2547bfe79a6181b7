//! What is at a path, on the host or in a snapshot, as far as copying back cares.

use std::cell::OnceCell;

use sandbank_api::{ChangeKind, FileKind, RawPath, ReadFile, Result};

use super::{Side, Sides, conflict};
use crate::signals;

/// No setuid, setgid or sticky bit is compared or copied.
pub const PERMISSIONS: u32 = 0o777;

#[derive(Clone, PartialEq)]
pub enum State {
    Absent,
    File { mode: u32, size: u64 },
    Link(RawPath),
    Folder { mode: u32 },
    Fifo,
    Special,
}

impl State {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }
}

/// A path in a snapshot. Its content is fetched only if nothing else tells it from another.
pub struct Version {
    pub state: State,
    pub modified_ns: i64,
    digest: OnceCell<blake3::Hash>,
}

impl Version {
    fn of(side: &Side, path: &RawPath, exists: bool) -> Result<Self> {
        if !exists {
            return Ok(Self { state: State::Absent, modified_ns: 0, digest: OnceCell::new() });
        }
        let info = side.stat(path)?;
        let mode = info.mode & PERMISSIONS;
        let state = match info.kind {
            FileKind::File => State::File { mode, size: info.size },
            FileKind::Directory => State::Folder { mode },
            FileKind::Symlink => State::Link(info.symlink_target.unwrap_or_default()),
            FileKind::Fifo => State::Fifo,
            FileKind::Socket | FileKind::Device => State::Special,
        };
        Ok(Self { state, modified_ns: info.modified_ns, digest: OnceCell::new() })
    }

    fn digest(&self, side: &Side, path: &RawPath) -> Result<blake3::Hash> {
        if let Some(digest) = self.digest.get() {
            return Ok(*digest);
        }
        let mut hasher = blake3::Hasher::new();
        side.snapshot.read_into(&ReadFile::new(path.clone()), &mut hasher, &signals::control())?;
        Ok(*self.digest.get_or_init(|| hasher.finalize()))
    }
}

/// What the command did to one path.
pub struct Step {
    /// From the top of the origin.
    pub path: RawPath,
    pub remote: RawPath,
    pub old: Version,
    pub new: Version,
}

impl Step {
    pub fn new(sides: &Sides, path: &RawPath, remote: &RawPath, kind: ChangeKind) -> Result<Self> {
        Ok(Self {
            path: path.clone(),
            remote: remote.clone(),
            old: Version::of(&sides.before, remote, kind != ChangeKind::Added)?,
            new: Version::of(&sides.after, remote, kind != ChangeKind::Removed)?,
        })
    }

    /// Whether only a time, an owner or an attribute changed, none of which is copied alone.
    pub fn is_idle(&self, sides: &Sides) -> Result<bool> {
        Ok(self.old.state == self.new.state
            && (!matches!(self.old.state, State::File { .. })
                || self.old.digest(&sides.before, &self.remote)?
                    == self.new.digest(&sides.after, &self.remote)?))
    }

    /// Whether the old thing must go first, since no rename can put the new one in its place.
    pub fn clears(&self) -> bool {
        let (old, new) = (&self.old.state, &self.new.state);
        *old != State::Absent && (*new == State::Absent || old.is_folder() != new.is_folder())
    }

    /// Whether the host has the old version (true) or already the new one (false). Anything else
    /// is a conflict. `digest` reads the host's file.
    pub fn is_due(
        &self,
        sides: &Sides,
        host: &State,
        digest: impl FnOnce() -> Result<blake3::Hash>,
    ) -> Result<bool> {
        let versions = [(&self.old, &sides.before, true), (&self.new, &sides.after, false)];
        let alike = versions.iter().any(|(version, ..)| version.state == *host);
        let on_host = (alike && matches!(host, State::File { .. })).then(digest).transpose()?;
        for (version, side, due) in versions {
            if version.state == *host
                && (on_host.is_none() || on_host == Some(version.digest(side, &self.remote)?))
            {
                return Ok(due);
            }
        }
        match (&self.old.state, host, &self.new.state) {
            // Both made this folder. It keeps the host's mode, and takes the files of both.
            (State::Absent, State::Folder { .. }, State::Folder { .. }) => Ok(false),
            (State::Absent, ..) => Err(conflict("it appeared on the host meanwhile")),
            (_, State::Absent, _) => Err(conflict("it is not on the host any more")),
            _ => Err(conflict("it changed on the host meanwhile")),
        }
    }
}
