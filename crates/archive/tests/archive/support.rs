use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::UnshareFlags;
use sandbank_api::{Error, Result, TransferReport};
use sandbank_archive::{PackOptions, Target, UnpackOptions, pack, unpack};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub const USER: u32 = 54321;

/// A temporary folder that anyone may write.
pub struct Place(TempDir);

impl Place {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        Self(folder)
    }

    /// Has a folder `source` with one of everything.
    pub fn with_sample() -> Self {
        let place = Self::new();
        place.run(
            r#"mkdir source; cd source
            long=$(printf 'n%.0s' $(seq 200)); odd=$(printf 'caf\351')
            mkdir -p empty locked/in "$long/$long"
            echo plain > plain; : > nothing; echo 'echo hi' > run.sh; echo kept > locked/in/file
            seq 100000 > large; echo 1 > "$odd"; echo 2 > "$long/$long/$odd"; echo 3 > "$long/é"
            echo 4 > "$long/new
line"; echo 5 > 'back\slash'
            ln plain second; ln "$long/é" third; mkfifo pipe
            ln -s /usr/bin/python3 absolute; ln -s ../../up dangling; ln -s "$long/é" far
            for n in $(seq 1 2 60); do
                echo $n | dd of=sparse bs=256K seek=$n conv=notrunc status=none
            done
            truncate -s 20M sparse hole; echo end | dd of="$long/tail" bs=1M seek=9 status=none
            python3 -c 'import os
os.setxattr("plain", "user.note", b"a\n\0\xff"); os.setxattr("locked", "user.d", b"1")'
            chmod 750 run.sh .; chmod 444 plain; chmod 1777 empty; chmod 666 pipe
            chmod 555 locked/in locked"#,
        );
        let tree = place.tree("source");
        assert!(tree[Path::new("sparse")].sparse && !tree[Path::new("plain")].xattrs.is_empty());
        place
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs a shell script here, and returns its output.
    pub fn run(&self, script: &str) -> Vec<u8> {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.0.path()).env("LC_ALL", "C.UTF-8");
        let output = shell.env("GIT_CONFIG_GLOBAL", "/dev/null").output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn mode(&self, name: &str) -> u32 {
        fs::symlink_metadata(self.path(name)).unwrap().mode() & 0o7777
    }

    pub fn handle(&self, name: &str) -> OwnedFd {
        rustix::fs::open(self.path(name), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap()
    }

    pub fn pack(&self, name: &str, options: &PackOptions) -> Result<(Vec<u8>, TransferReport)> {
        let mut archive = Vec::new();
        let report = pack(self.handle(name).as_fd(), options, &mut archive, &|| false)?;
        Ok((archive, report))
    }

    pub fn unpack(&self, name: &str, archive: &[u8]) -> Result<TransferReport> {
        self.unpack_with(name, archive, &UnpackOptions::default(), &|| false)
    }

    pub fn unpack_with(
        &self,
        name: &str,
        mut source: impl Read,
        options: &UnpackOptions,
        cancelled: &(dyn Fn() -> bool + Sync),
    ) -> Result<TransferReport> {
        let (folder, missing) = match self.path(name).exists() {
            true => (self.handle(name), Vec::new()),
            false => (self.handle(""), name.split('/').map(Vec::from).collect()),
        };
        unpack(&mut source, Target { folder: folder.as_fd(), missing }, options, cancelled)
    }

    /// Asserts that `call` fails and that nothing here is different afterwards.
    pub fn fails_cleanly(&self, call: impl FnOnce() -> Result<TransferReport>) -> Error {
        let before = self.tree("");
        let error = call().unwrap_err();
        assert!(!error.partial, "{error}");
        assert_eq!(self.tree(""), before, "{error}");
        error
    }

    pub fn tree(&self, name: &str) -> Tree {
        let mut tree = Tree::new();
        describe(&self.path(name), Path::new(""), &mut tree, &mut HashMap::new());
        tree
    }
}

pub type Tree = BTreeMap<PathBuf, Facts>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub mode: u32,
    pub seconds: i64,
    pub nanos: i64,
    pub content: u64,
    pub sparse: bool,
    pub first_name: PathBuf,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

fn describe(path: &Path, name: &Path, tree: &mut Tree, seen: &mut HashMap<(u64, u64), PathBuf>) {
    let status = fs::symlink_metadata(path).unwrap();
    let (mut content, mut xattrs) = (DefaultHasher::new(), Vec::new());
    if status.is_file() {
        let file = File::open(path).unwrap();
        let bytes = fs::read(path).unwrap();
        let mut checksum = flate2::Crc::new();
        // Hashing megabytes of holes would be most of the tests' time.
        for (index, block) in
            bytes.chunks(4096).enumerate().filter(|(_, block)| *block != [0; 4096])
        {
            checksum.update(block);
            index.hash(&mut content);
        }
        (checksum.sum(), bytes.len()).hash(&mut content);
        xattrs = sandbank_folder::read_xattrs(file.as_fd()).unwrap();
    } else if status.is_symlink() {
        fs::read_link(path).unwrap().as_os_str().hash(&mut content);
    } else if status.is_dir() {
        xattrs = sandbank_folder::read_xattrs(File::open(path).unwrap().as_fd()).unwrap();
        let mut names: Vec<_> =
            fs::read_dir(path).unwrap().map(|e| e.unwrap().file_name()).collect();
        names.sort();
        for child in names {
            describe(&path.join(&child), &name.join(&child), tree, seen);
        }
    }
    let facts = Facts {
        mode: status.mode(),
        seconds: status.mtime(),
        nanos: status.mtime_nsec(),
        content: content.finish(),
        sparse: status.is_file() && status.blocks() * 512 < status.len() / 2,
        first_name: seen.entry((status.dev(), status.ino())).or_insert(name.into()).clone(),
        xattrs,
    };
    tree.insert(name.into(), facts);
}

/// Compares two trees, less what `blur` wipes out.
pub fn assert_alike(actual: Tree, expected: Tree, blur: impl Fn(&mut Facts), label: &str) {
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()), "{label}");
    for ((name, mut actual), mut expected) in actual.into_iter().zip(expected.into_values()) {
        blur(&mut actual);
        blur(&mut expected);
        assert_eq!(actual, expected, "{label}: {name:?}");
    }
}

pub fn skipped(report: &TransferReport) -> Vec<String> {
    assert_eq!(report.skipped.len() as u64, report.skipped_count);
    report.skipped.iter().map(|skipped| skipped.path.to_string()).collect()
}

/// A tar from lines like `name=content`, `name/`, `name->symlink` and `name=>hard link`.
pub fn tar_of(members: &[&str]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for member in members {
        let (kind, name, link, content) = if let Some((name, link)) = member.split_once("->") {
            (EntryType::Symlink, name, link, "")
        } else if let Some((name, link)) = member.split_once("=>") {
            (EntryType::Link, name, link, "")
        } else if let Some((name, content)) = member.split_once('=') {
            (EntryType::Regular, name, "", content)
        } else {
            (EntryType::Directory, *member, "", "")
        };
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o750 } else { 0o640 });
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Runs `work` on a thread that is an ordinary user, with a umask of its own.
pub fn as_user<T: Send>(umask: u32, work: impl FnOnce() -> T + Send) -> T {
    on_thread(UnshareFlags::FS, || {
        rustix::process::umask(Mode::from_raw_mode(umask));
        rustix::thread::set_thread_uid(rustix::fs::Uid::from_raw(USER)).unwrap();
        work()
    })
}

/// Runs `work` on a thread whose mounts nobody else sees, and which end with it.
pub fn with_own_mounts(work: impl FnOnce() + Send) {
    on_thread(UnshareFlags::NEWNS, || {
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        work();
    });
}

fn on_thread<T: Send>(own: UnshareFlags, work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        // SAFETY: no caller passes `FILES`, so descriptors stay shared with the other threads.
        unsafe { rustix::thread::unshare_unsafe(own) }.unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}
