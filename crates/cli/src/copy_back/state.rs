//! What is at a path, on the host or in the merged snapshot, as far as copying back cares.

use std::collections::HashSet;

use sandbank_api::{FileInfo, FileKind, RawPath, Result};

/// No setuid, setgid or sticky bit is compared or copied.
pub const PERMISSIONS: u32 = 0o777;

#[derive(Clone, PartialEq)]
pub enum State {
    Absent,
    File { mode: u32, size: u64 },
    Link(RawPath),
    Folder { mode: u32 },
    Special,
}

impl State {
    pub fn of(info: FileInfo) -> Self {
        let mode = info.mode & PERMISSIONS;
        match info.kind {
            FileKind::File => Self::File { mode, size: info.size },
            FileKind::Directory => Self::Folder { mode },
            FileKind::Symlink => Self::Link(info.symlink_target.unwrap_or_default()),
            FileKind::Fifo | FileKind::Socket | FileKind::Device => Self::Special,
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }
}

/// What is to become of one path on the host.
pub struct Step {
    /// From the top of the origin.
    pub path: RawPath,
    pub remote: RawPath,
    pub old: State,
    pub new: State,
    pub modified_ns: i64,
}

impl Step {
    /// Whether the old thing must go first, since no rename can put the new one in its place.
    pub fn clears(&self) -> bool {
        let (old, new) = (&self.old, &self.new);
        *old != State::Absent && (*new == State::Absent || old.is_folder() != new.is_folder())
    }

    pub fn is_only_a_mode(&self) -> bool {
        self.old.is_folder() && self.new.is_folder()
    }
}

pub fn parent(path: &RawPath) -> &[u8] {
    let bytes = path.as_bytes();
    &bytes[..bytes.iter().rposition(|byte| *byte == b'/').unwrap_or(0)]
}

/// Takes out of `steps` those that `goes` picks, and unasked all that cannot be made without them.
/// Each folder must be before its content.
pub fn set_aside(
    steps: &mut Vec<Step>,
    mut goes: impl FnMut(&mut Step) -> Result<bool>,
) -> Result<Vec<Step>> {
    let (mut aside, mut closed) = (Vec::new(), HashSet::<Vec<u8>>::new());
    for mut step in std::mem::take(steps) {
        let is_closed = closed.contains(parent(&step.path));
        if is_closed || goes(&mut step)? {
            closed
                .extend((is_closed || !step.is_only_a_mode()).then(|| step.path.as_bytes().into()));
            aside.push(step);
        } else {
            steps.push(step);
        }
    }
    Ok(aside)
}
