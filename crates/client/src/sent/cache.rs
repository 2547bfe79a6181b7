//! The stat cache: which snapshot a folder was last sent as, and the stamp of each path in it.
//!
//! The two are saved in one rename, so they agree whichever of several runs saves last. A file that
//! is damaged, or of another version, counts as absent. It holds names, and no file's content.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandbank_api::{Result, VERSION};

use super::scan::Stamp;
use crate::Client;

const MAGIC: &[u8] = b"sandbank stat cache 1\n";
/// By then the server has dropped the snapshot.
const MAX_AGE: Duration = Duration::from_secs(30 * 86_400);

#[derive(Default, Debug, PartialEq)]
pub struct LastSend {
    pub snapshot: String,
    pub entries: HashMap<Vec<u8>, Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub stamp: Stamp,
    /// While the stamp stays the same, the snapshot has the path as it would be sent.
    pub is_settled: bool,
}

pub struct Cache(PathBuf);

impl Cache {
    /// `None` if the user has no folder for caches.
    pub fn of(client: &Client, real_folder: &Path, exclude: &[String]) -> Result<Option<Self>> {
        let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let home = || Some(std::env::home_dir()?.join(".cache"));
        let Some(caches) = chosen.filter(|it| it.is_absolute()).or_else(home) else {
            return Ok(None);
        };
        // Tenants share a URL, and a server may have several. But a private one has a new key each
        // time it starts. A wrong guess only makes the send whole.
        let key = if client.url().starts_with("unix:") { None } else { client.api_key()? };
        let server = key.unwrap_or(client.url().into());
        let terms = (VERSION, server, real_folder.as_os_str().as_bytes(), exclude);
        let name = blake3::hash(format!("{terms:?}").as_bytes()).to_hex();
        Ok(Some(Self(caches.join("sandbank/sent").join(&name[..32]))))
    }

    pub fn load(&self) -> Option<LastSend> {
        decode(&fs::read(&self.0).ok()?)
    }

    pub fn save(&self, last: &LastSend) -> io::Result<()> {
        let folder = self.0.parent().unwrap_or(&self.0);
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&encode(last))?;
        file.persist(&self.0)?;
        for other in fs::read_dir(folder)?.flatten() {
            let age = other.metadata().and_then(|it| it.modified()).map(|time| time.elapsed());
            if matches!(age, Ok(Ok(age)) if age > MAX_AGE) {
                let _ = fs::remove_file(other.path());
            }
        }
        Ok(())
    }
}

fn encode(last: &LastSend) -> Vec<u8> {
    let mut bytes = [MAGIC, last.snapshot.as_bytes(), b"\0"].concat();
    for (path, Entry { stamp, is_settled }) in &last.entries {
        let Stamp { mode, size, inode, links, modified_ns, changed_ns } = *stamp;
        bytes.extend_from_slice(path);
        bytes.extend_from_slice(&[0, u8::from(*is_settled)]);
        for number in [mode, size, inode, links, modified_ns, changed_ns] {
            bytes.extend_from_slice(&number.to_le_bytes());
        }
    }
    let sum = blake3::hash(&bytes);
    bytes.extend_from_slice(sum.as_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<LastSend> {
    let (content, _) =
        bytes.split_last_chunk::<32>().filter(|(it, sum)| blake3::hash(it) == **sum)?;
    let text = |bytes: &[u8]| Some(bytes[..bytes.iter().position(|byte| *byte == 0)?].to_vec());
    let content = content.strip_prefix(MAGIC)?;
    let snapshot = String::from_utf8(text(content)?).ok()?;
    let mut rest = &content[snapshot.len() + 1..];
    let mut entries = HashMap::with_capacity(rest.len() / 100);
    while !rest.is_empty() {
        let path = text(rest)?;
        let ([_, is_settled, numbers @ ..], after) =
            rest[path.len()..].split_first_chunk::<50>()?;
        let numbers: [[u8; 8]; 6] = numbers.as_chunks().0.try_into().ok()?;
        let [mode, size, inode, links, modified_ns, changed_ns] = numbers.map(u64::from_le_bytes);
        let stamp = Stamp { mode, size, inode, links, modified_ns, changed_ns };
        entries.insert(path, Entry { stamp, is_settled: *is_settled == 1 });
        rest = after;
    }
    Some(LastSend { snapshot, entries })
}
