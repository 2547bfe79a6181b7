//! Tar, with its compressions, and zip.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, symlink};

use sandbank_api::{Compression, Result};
use sandbank_archive::{PackOptions, Target, UnpackOptions, pack};

const BLOCK: usize = 512;
const SUM: std::ops::Range<usize> = 148..156;

/// Nothing appears beside the target, and after a failure nothing in it.
pub fn unpack(input: &[u8]) -> Result<bool> {
    let (outer, mut archive) = (tempfile::tempdir()?, input.to_vec());
    for header in archive.chunks_exact_mut(BLOCK).filter(|block| block[257..].starts_with(b"ustar"))
    {
        header[SUM].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[SUM].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
    }
    let target = outer.path().join("target");
    fs::create_dir(&target)?;
    let options = UnpackOptions {
        max_members: Some(100),
        max_bytes: Some(1 << 20),
        ..UnpackOptions::default()
    };
    let folder = File::open(&target)?;
    let into = Target { folder: folder.as_fd(), missing: Vec::new() };
    let unpacked = sandbank_archive::unpack(&mut &archive[..], into, &options, &|| false);
    assert_eq!(fs::read_dir(&outer)?.count(), 1);
    if let Err(error) = &unpacked {
        assert!(error.partial || fs::read_dir(&target)?.count() == 0, "{error}");
    }
    // The archive may have left folders that their owner cannot read.
    sandbank_folder::remove_own_tree(File::open(&outer)?.as_fd(), b"target")?;
    Ok(unpacked.is_ok())
}

/// With one stored file.
fn zip() -> Vec<u8> {
    let (name, content, mut sum) = (b"d/f", b"text", flate2::Crc::new());
    sum.update(content);
    let (version, size) = ([10, 0], (content.len() as u32).to_le_bytes());
    let about =
        [&version[..], &[0; 6], &[33, 0], &sum.sum().to_le_bytes(), &size, &size, &[3, 0, 0, 0]]
            .concat();
    let local = [&b"PK\x03\x04"[..], &about, name, content].concat();
    let central = [&b"PK\x01\x02"[..], &version, &about, &[0; 14], name].concat();
    let [length, start] = [central.len(), local.len()].map(|number| (number as u32).to_le_bytes());
    [&local[..], &central, b"PK\x05\x06\0\0\0\0\x01\0\x01\0", &length, &start, &[0, 0]].concat()
}

pub fn seeds() -> Result<Vec<Vec<u8>>> {
    let folder = tempfile::tempdir()?;
    let inside = |name: &str| folder.path().join(name);
    fs::create_dir(inside("d"))?;
    File::create(inside("d/f"))?.write_all(b"text")?;
    File::create(inside("sparse"))?.write_all_at(b"end", 100_000)?;
    fs::hard_link(inside("d/f"), inside(&"long".repeat(30)))?;
    symlink("d", inside("link"))?;
    let mut seeds = vec![zip()];
    for compression in [Compression::None, Compression::Gzip, Compression::Zstd] {
        let (options, mut tar) =
            (PackOptions { compression, ..PackOptions::default() }, Vec::new());
        pack(File::open(&folder)?.as_fd(), &options, &mut tar, &|| false)?;
        seeds.push(tar);
    }
    Ok(seeds)
}
