//! The record of a snapshot, and the marker of a store.

use sandbank_api::{Error, ErrorCode, Result, SnapshotInfo, hex};
use serde::{Deserialize, Serialize};

use super::table::{check_meta, put_meta};
use super::{Input, STORE_VERSION, VERSION, check_version, unhex, unhex_any};
use crate::{Id, Root, Snapshot, corrupt, is_snapshot_id};

pub const MAX_RECORD_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Body {
    info: SnapshotInfo,
    root: String,
}

pub fn encode_marker() -> Vec<u8> {
    format!("sandbank-store {STORE_VERSION}\n").into()
}

/// The store's version.
pub fn decode_marker(marker: &[u8]) -> Result<u32> {
    let (version, _) = version_line(marker, "sandbank-store ")?;
    check_version("the store", version, STORE_VERSION).map(|()| version)
}

/// Splits off the first line, which is `label` and a version.
fn version_line<'a>(bytes: &'a [u8], label: &str) -> Result<(u32, &'a str)> {
    let parse = || {
        let (version, rest) = str::from_utf8(bytes).ok()?.strip_prefix(label)?.split_once('\n')?;
        Some((version.parse().ok()?, rest))
    };
    parse().ok_or_else(|| corrupt(format!("it does not start with {label:?} and a version")))
}

pub fn encode(snapshot: &Snapshot) -> Result<Vec<u8>> {
    let Snapshot { info, root } = snapshot;
    if !is_snapshot_id(&info.id) {
        return Err(Error::invalid(format!("{:?} is not the id of a snapshot", info.id)));
    }
    check_meta(&root.meta).map_err(|fault| Error::invalid(format!("the root: {fault}")))?;
    let mut bytes = [root.tree.0, root.links.0].concat();
    put_meta(&mut bytes, &root.meta);
    let body = serde_json::to_string(&Body { info: info.clone(), root: hex(&bytes) })
        .map_err(|error| Error::internal(error.to_string()))?;
    let text = format!("sandbank-snapshot {VERSION}\n{body}\n");
    let record = format!("{text}{}\n", Id::of(text.as_bytes()));
    if record.len() as u64 > MAX_RECORD_BYTES {
        let message = "the description of the snapshot takes more than 64 MiB";
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    Ok(record.into())
}

pub fn decode(record: &[u8]) -> Result<Snapshot> {
    let checked = record.split_last_chunk::<65>().filter(|(text, line)| {
        let sum = str::from_utf8(*line).ok().and_then(|line| unhex(line.strip_suffix('\n')?));
        sum == Some(Id::of(text).0)
    });
    let (text, _) = checked.ok_or_else(|| corrupt("it does not match its checksum"))?;
    let (version, body) = version_line(text, "sandbank-snapshot ")?;
    check_version("it", version, VERSION)?;
    let Body { info, root } =
        serde_json::from_str(body).map_err(|error| corrupt(error.to_string()))?;
    let bytes = unhex_any(&root).ok_or_else(|| corrupt("its root is not hex"))?;
    let mut input = Input(&bytes);
    let root = Root { tree: input.id()?, links: input.id()?, meta: input.meta()? };
    input.end()?;
    check_meta(&root.meta).map_err(corrupt)?;
    if !is_snapshot_id(&info.id) {
        return Err(corrupt("its id is not that of a snapshot"));
    }
    Ok(Snapshot { info, root })
}
