//! Adds what every sandbox has. Snapshots lie over the result, so it depends on the image alone.

use std::fs::File;
use std::io::Read;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use sandbank_api::{Context, DEFAULT_USER, RESOLVER, Result};
use sandbank_archive::stream::{Layout, split_path, too_large};

use super::{Looks, Tree};

const USER_ID: u64 = 1000;
const HOSTNAME: &str = "sandbox";
const MAX_ACCOUNT_BYTES: u64 = 8 << 20;
/// The first comes earlier in `PATH`, and outlives the installing of a distribution's own sudo.
const SUDO: [&str; 2] = ["usr/local/bin/sudo", "usr/bin/sudo"];

/// Real folders with these modes and owners, whatever the image has there.
const FIXED_FOLDERS: [(&str, u32, u64); 6] = [
    ("dev", 0o755, 0),
    ("proc", 0o555, 0),
    ("sys", 0o555, 0),
    ("tmp", 0o1777, 0),
    ("workspace", 0o755, USER_ID),
    ("home/user", 0o755, USER_ID),
];

impl Tree {
    pub fn adapt(&mut self) -> Result<()> {
        let top = self.top.clone();
        self.dress_folder(&top, &Looks::own(0o755, 0))?;
        for (path, mode, owner) in FIXED_FOLDERS {
            let (above, name) = split_path(path.as_bytes());
            let parent = self.make_way(above).during(path)?;
            self.put_folder(&parent, name, &Looks::own(mode, owner)).during(path)?;
        }
        if top.kind_of(b"root")?.is_none() {
            self.put_folder(&top, b"root", &Looks::own(0o700, 0))?;
        }
        self.add_accounts()?;
        let hosts = format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n");
        self.write("etc/hosts", hosts.as_bytes(), 0o644)?;
        self.write("etc/hostname", format!("{HOSTNAME}\n").as_bytes(), 0o644)?;
        self.write("etc/resolv.conf", format!("nameserver {RESOLVER}\n").as_bytes(), 0o644)?;
        let etc = self.make_way(b"etc")?;
        self.put_symlink(&etc, b"mtab", &Looks::own(0o777, 0), b"/proc/mounts")?;
        SUDO.iter().try_for_each(|path| self.write(path, sandbank_sudo::PROGRAM, 0o4755))
    }

    fn add_accounts(&mut self) -> Result<()> {
        let shell = if self.open("bin/bash")?.is_some() { "/bin/bash" } else { "/bin/sh" };
        // With `*` for its password, an account needs no line in /etc/shadow.
        let root = format!("root:*:0:0:root:/root:{shell}");
        let user = format!("{DEFAULT_USER}:*:{USER_ID}:{USER_ID}::/home/user:{shell}");
        let groups = ("root:x:0:".into(), format!("{DEFAULT_USER}:x:{USER_ID}:"));
        for (path, (root, user)) in [("etc/passwd", (root, user)), ("etc/group", groups)] {
            let mut text = Vec::new();
            if let Some(file) = self.open(path)?
                && file.take(MAX_ACCOUNT_BYTES + 1).read_to_end(&mut text)? as u64
                    > MAX_ACCOUNT_BYTES
            {
                return Err(too_large(
                    format_args!("/{path} has too many bytes"),
                    MAX_ACCOUNT_BYTES,
                ));
            }
            self.write(path, &with_accounts(&text, root.as_bytes(), user.as_bytes()), 0o644)?;
        }
        Ok(())
    }

    /// The regular file that `path` leads to inside the tree, if any.
    fn open(&self, path: &str) -> Result<Option<File>> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        loop {
            match openat2(&self.top.handle, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
                Ok(file) => {
                    let kind = FileType::from_raw_mode(rustix::fs::fstat(&file).typed()?.st_mode);
                    return Ok(kind.is_file().then(|| file.into()));
                }
                // Something was renamed, anywhere on the machine, while `..` was being followed.
                Err(Errno::AGAIN) => {}
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
                Err(errno) => return Err(errno).during(path),
            }
        }
    }

    fn write(&mut self, path: &str, mut content: &[u8], mode: u32) -> Result<()> {
        let (above, name) = split_path(path.as_bytes());
        let (parent, layout) =
            (self.make_way(above).during(path)?, Layout::dense(content.len() as u64));
        self.put_file(&parent, name, &Looks::own(mode, 0), &layout, &mut content).during(path)
    }
}

/// Puts the two accounts first, so that theirs are the names of their ids. The image's own line
/// for root stays if it has root's id.
fn with_accounts(text: &[u8], root: &[u8], user: &[u8]) -> Vec<u8> {
    fn field(line: &[u8], index: usize) -> &[u8] {
        line.split(|byte| *byte == b':').nth(index).unwrap_or_default()
    }
    let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let own_root = lines.clone().find(|line| field(line, 0) == b"root" && field(line, 2) == b"0");
    let others = lines.filter(|line| ![field(root, 0), field(user, 0)].contains(&field(line, 0)));
    let all = [own_root.unwrap_or(root), user].into_iter().chain(others);
    all.flat_map(|line| [line, b"\n"]).flatten().copied().collect()
}
