//! What a snapshot's metadata says of the build that made it. It is a stored format.

use std::collections::BTreeMap;

use sandbank_api::{Limits, SnapshotInfo, hex};

const ID: &str = "e2b.build";
const CPUS: &str = "e2b.cpus";
const MEMORY: &str = "e2b.memory";
const DISK: &str = "e2b.disk";

#[derive(Clone)]
pub struct Built {
    pub id: String,
    /// Of a sandbox that asks for no others.
    pub limits: Limits,
}

impl Built {
    /// Any other snapshot counts as a build of its own.
    pub fn of(snapshot: &SnapshotInfo) -> Self {
        let field = |name| snapshot.metadata.get(name);
        let id = field(ID).filter(|id| is_uuid(id)).cloned();
        let limits = Limits {
            cpus: field(CPUS).and_then(|text| text.parse().ok()),
            memory: field(MEMORY).and_then(|text| text.parse().ok()),
            disk: field(DISK).and_then(|text| text.parse().ok()),
            processes: None,
        };
        Self { id: id.unwrap_or_else(|| Self::plain(&snapshot.id).id), limits }
    }

    /// For the image or snapshot of this name.
    pub fn plain(name: &str) -> Self {
        Self { id: uuid(blake3::hash(name.as_bytes()).as_bytes()), limits: Limits::default() }
    }

    pub fn is_noted_in(snapshot: &SnapshotInfo) -> bool {
        snapshot.metadata.contains_key(ID)
    }

    pub fn metadata(&self) -> BTreeMap<String, String> {
        let fields = [
            (ID, Some(self.id.clone())),
            (CPUS, self.limits.cpus.map(|cpus| cpus.to_string())),
            (MEMORY, self.limits.memory.map(|bytes| bytes.to_string())),
            (DISK, self.limits.disk.map(|bytes| bytes.to_string())),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

/// The SDKs demand this form of a build's id.
fn uuid(bytes: &[u8; 32]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex(&bytes[part])).join("-")
}

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
