#![allow(clippy::unwrap_used, reason = "tests")]

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::fs::{Mode, OFlags, RenameFlags, XattrFlags};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::thread::UnshareFlags;
use sandbank_folder::*;
use tempfile::{TempDir, tempdir};

fn top() -> (TempDir, File) {
    let folder = tempdir().unwrap();
    let handle = File::open(folder.path()).unwrap();
    (folder, handle)
}

fn make_chain(top: &File, depth: usize) {
    let mut folder = OwnedFd::from(top.try_clone().unwrap());
    for _ in 0..depth {
        rustix::fs::mkdirat(&folder, "d", Mode::RWXU).unwrap();
        folder = open_folder(folder.as_fd(), b"d").unwrap();
    }
}

fn descend(descent: &mut Descent<()>, levels: usize) {
    for _ in 0..levels {
        descent.enter(b"d", open_folder(descent.folder(), b"d").unwrap(), ()).unwrap();
    }
}

#[test]
fn removes_a_tree_deeper_than_any_path_or_descriptor_limit() {
    let (_folder, handle) = top();
    make_chain(&handle, 25_000);
    remove_tree(handle.as_fd(), b"d").unwrap();
    assert!(names(handle.as_fd()).unwrap().is_empty());
    assert_eq!(remove_tree(handle.as_fd(), b"d").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(remove_tree(handle.as_fd(), b"..").unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn removal_follows_no_link_even_one_swapped_in_meanwhile() {
    let (folder, handle) = top();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("outside")).unwrap();
    fs::write(path("outside/canary"), "").unwrap();
    for _ in 0..100 {
        fs::create_dir_all(path("tree/folder/inner")).unwrap();
        symlink(path("outside"), path("tree/link")).unwrap();
        let (tree, done) = (File::open(path("tree")).unwrap(), AtomicBool::new(false));
        let swap =
            || rustix::fs::renameat_with(&tree, "folder", &tree, "link", RenameFlags::EXCHANGE);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) && swap().is_ok() {
                    std::hint::spin_loop()
                }
            });
            let raced = remove_tree(handle.as_fd(), b"tree");
            done.store(true, Ordering::Relaxed);
            raced
        })
        .or_else(|_| remove_tree(handle.as_fd(), b"tree"))
        .unwrap();
        assert!(path("outside/canary").exists() && !path("tree").exists());
    }
}

#[test]
fn removal_stops_at_a_bind_mount() {
    let (folder, _) = top();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir_all(path("tree/mount")).unwrap();
    fs::create_dir(path("outside")).unwrap();
    fs::write(path("outside/canary"), "").unwrap();
    let in_own_mounts = || {
        // SAFETY: descriptors stay shared with the other threads; only mounts are unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount_bind(path("outside"), path("tree/mount")).unwrap();
        remove_own_tree(File::open(folder.path()).unwrap().as_fd(), b"tree").unwrap_err().kind()
    };
    let kind = thread::scope(|scope| scope.spawn(in_own_mounts).join().unwrap());
    assert_eq!(kind, ErrorKind::ResourceBusy);
    assert!(path("outside/canary").exists());
}

#[test]
fn only_remove_own_tree_unlocks_folders() {
    let (folder, handle) = top();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
    let as_user = || {
        if rustix::process::geteuid().is_root() {
            rustix::thread::set_thread_uid(rustix::fs::Uid::from_raw(54321)).unwrap();
        }
        fs::create_dir_all(folder.path().join("a/b/c")).unwrap();
        fs::set_permissions(folder.path().join("a/b"), Permissions::from_mode(0o000)).unwrap();
        fs::set_permissions(folder.path().join("a"), Permissions::from_mode(0o500)).unwrap();
        let denied = remove_tree(handle.as_fd(), b"a").unwrap_err();
        assert_eq!(denied.kind(), ErrorKind::PermissionDenied);
        remove_own_tree(handle.as_fd(), b"a").unwrap();
    };
    thread::scope(|scope| scope.spawn(as_user).join().unwrap());
    assert!(names(handle.as_fd()).unwrap().is_empty());
}

#[test]
fn a_descent_does_not_climb_out_of_a_moved_folder() {
    let (folder, handle) = top();
    make_chain(&handle, 60);
    let mut descent = Descent::new(handle.as_fd(), ());
    descend(&mut descent, 60);
    fs::rename(folder.path().join("d/d/d"), folder.path().join("moved")).unwrap();
    let error = (0..60).find_map(|_| descent.leave().err()).unwrap();
    assert_eq!((error.kind(), descent.path()), (ErrorKind::ResourceBusy, &b"d/d/d"[..]));
}

#[test]
fn a_descent_comes_back_through_a_link() {
    let (_folder, handle) = top();
    make_chain(&handle, 60);
    let mut descent = Descent::new(handle.as_fd(), ());
    descend(&mut descent, 5);
    let before = Identity::of(descent.folder()).unwrap();
    descent.enter_link(b"link", handle.try_clone().unwrap().into(), ()).unwrap();
    descend(&mut descent, 60);
    let last = (0..61).map(|_| descent.leave().unwrap().unwrap().name).reduce(|_, name| name);
    assert_eq!(last.unwrap(), b"link");
    assert_eq!(Identity::of(descent.folder()).unwrap(), before);
}

#[test]
fn names_are_sorted_and_take_a_path_handle() {
    let (folder, _) = top();
    for name in ["b", "é", "B", ".a"] {
        fs::write(folder.path().join(name), "").unwrap();
    }
    let handle = rustix::fs::open(folder.path(), OFlags::PATH, Mode::empty()).unwrap();
    assert_eq!(names(handle.as_fd()).unwrap(), [".a", "B", "b", "é"].map(str::as_bytes));
}

#[test]
fn reads_holes_and_xattrs() {
    const MIB: u64 = 1 << 20;
    let mut file = tempfile::tempfile().unwrap();
    file.write_all_at(&vec![1; MIB as usize], 2 * MIB).unwrap();
    file.write_all_at(&vec![1; MIB as usize], 6 * MIB).unwrap();
    let ranges = data_ranges(file.as_fd(), 6 * MIB + 5).unwrap();
    assert_eq!(ranges, [2 * MIB..3 * MIB, 6 * MIB..6 * MIB + 5]);
    assert_eq!(file.stream_position().unwrap(), 0);

    rustix::fs::fsetxattr(&file, "user.b", b"\0\n", XattrFlags::empty()).unwrap();
    rustix::fs::fsetxattr(&file, "user.a", b"", XattrFlags::empty()).unwrap();
    let expected = [(b"user.a".to_vec(), vec![]), (b"user.b".to_vec(), b"\0\n".to_vec())];
    assert_eq!(read_xattrs(file.as_fd()).unwrap(), expected);
}
