//! What a guest, a Connect client or a manifest's author writes.

#[allow(dead_code, reason = "only its parser is of use here")]
#[path = "../../server/src/e2b/envd/frames.rs"]
mod frames;

use std::os::fd::AsFd;

use sandbank_api::{Context, Error, Result};
use sandbank_guest::channel;
use sandbank_guest::protocol::{ExitStatus, ToServer};
use sandbank_manifest::Manifest;

pub fn guest(packet: &[u8]) -> Result<bool> {
    let (ours, theirs) = channel::pair()?;
    rustix::io::write(&theirs, packet).typed()?;
    drop(theirs);
    let Ok(Some(message)) = channel::receive::<ToServer>(ours.as_fd()) else { return Ok(false) };
    assert!(packet.ends_with(&message.payload) && message.descriptors.is_empty());
    Ok(true)
}

pub fn guest_seeds() -> Result<Vec<Vec<u8>>> {
    let messages = [
        ToServer::Reply { id: 1, result: Ok(serde_json::json!({ "pid": 7, "path": ["a\0ff"] })) },
        ToServer::Reply { id: 2, result: Err(Error::version_conflict(Some("v".into()))) },
        ToServer::Exited { id: 3, status: ExitStatus::Signal(9) },
    ];
    let packet = |message| {
        let json = serde_json::to_vec(&message).map_err(std::io::Error::from)?;
        Ok([&(json.len() as u32).to_le_bytes(), &json[..], b"payload"].concat())
    };
    messages.into_iter().map(packet).collect()
}

/// The first byte is the size of the pieces in which the rest arrives.
pub fn connect(input: &[u8]) -> Result<bool> {
    let Some((size, stream)) = input.split_first() else { return Ok(false) };
    let (mut parser, mut again) = (frames::Parser::new(1000), Vec::new());
    for piece in stream.chunks(usize::from(*size) + 1) {
        parser.push(piece);
        loop {
            match parser.take() {
                Ok(Some(message)) => frames::encode(frames::MESSAGE, &message, &mut again),
                Ok(None) => break,
                Err(_) => return Ok(false),
            }
        }
    }
    assert!(stream.starts_with(&again) && parser.is_between_frames() == (stream == again));
    Ok(stream == again)
}

pub fn connect_seeds() -> Result<Vec<Vec<u8>>> {
    let mut stream = vec![3];
    for message in [&b"{\"start\":{}}"[..], b"", b"{}"] {
        frames::encode(frames::MESSAGE, message, &mut stream);
    }
    Ok(vec![stream])
}

/// The first byte picks the format.
pub fn manifest(input: &[u8]) -> Result<bool> {
    let Some((format, text)) = input.split_first() else { return Ok(false) };
    let suffix = [".toml", ".yaml", ".json"][usize::from(format % 3)];
    let file = tempfile::Builder::new().suffix(suffix).tempfile()?;
    std::fs::write(&file, text)?;
    Ok(Manifest::read(file.path()).is_ok())
}

pub fn manifest_seeds() -> Result<Vec<Vec<u8>>> {
    let seeds = [
        "\0version = 1\nenv = { A = \"b\" }\nlimits = { memory = \"2 GiB\", cpus = 1.5 }\n\
         [[mounts]]\npath = \"/m\"\nurl = \"s3://bucket/prefix\"\n",
        "\x01version: 1\nnetwork:\n  allow: [&name localhost, *name]\nfiles:\n\
         - path: a.sh\n  mode: \"755\"\n  content: |\n    text\n",
        "\x02{\"version\": 1, \"repositories\": [{\"path\": \"a\", \"url\": \"http://localhost/a.git\"}]}",
    ];
    Ok(seeds.map(Vec::from).into())
}
