"""Runs in a sandbox. For each seed on standard input, it changes a few files in quiet ways."""

import contextlib
import ctypes
import mmap
import os
import random
import shutil
import socket
import sys
from pathlib import Path

HERE, EXCHANGE = -100, 2
libc, rng = ctypes.CDLL(None), random.Random()
descriptors, mappings = [], []
sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def paths(test=os.path.lexists):
    return sorted(str(path) for path in Path().rglob("*") if test(path))


def file():
    return rng.choice(paths(lambda path: path.is_file() and not path.is_symlink()))


def new_path():
    return f"{rng.choice(['.', *paths(Path.is_dir)])}/{rng.choice('uvwxyz')}"


def keep(kept, thing):
    kept.append(thing)
    del kept[:-4]


def some_bytes():
    return rng.randbytes(4)


def opened():
    return open(file(), "r+b", buffering=0)


def write_in_place():
    path = file()
    before = os.stat(path)
    with open(path, "r+b") as stream:
        stream.write(some_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def map_file():
    with opened() as stream:
        keep(mappings, mmap.mmap(stream.fileno(), 4))


def store():
    rng.choice(mappings)[:] = some_bytes()


def map_store_and_unmap():
    with mmap.mmap(rng.choice(descriptors).fileno(), 4) as memory:
        memory[:] = some_bytes()


def park_in_a_socket():
    with opened() as stream:
        socket.send_fds(sender, [b"."], [stream.fileno()])


def fetch_from_the_socket():
    keep(descriptors, os.fdopen(socket.recv_fds(receiver, 1, 1)[1][0], "r+b", buffering=0))


def through_a_passing_link():
    path = file()
    os.mkdir("passing")
    os.link(path, "passing/name")
    rng.choice([lambda path: path.write_bytes(some_bytes()), change_mode])(Path("passing/name"))
    shutil.rmtree("passing")


def change_mode(path):
    os.chmod(path, 0o700 | rng.randrange(0o100))


def link_an_unnamed_file():
    with open(os.open(".", os.O_TMPFILE | os.O_RDWR), "r+b", buffering=0) as stream:
        stream.write(some_bytes())
        libc.linkat(HERE, b"/proc/self/fd/%d" % stream.fileno(), HERE, new_path().encode(), 0x400)
        keep(mappings, mmap.mmap(stream.fileno(), 4))


def copy_in_the_kernel():
    target = rng.choice(descriptors).fileno()
    with open(file(), "rb") as source:
        if rng.random() < 0.5:
            os.sendfile(target, source.fileno(), 0, 4)
        else:
            os.copy_file_range(source.fileno(), target, 4, 0, 0)


def make_file():
    with open(new_path(), "xb") as stream:
        stream.write(some_bytes())


def there_and_back():
    path, elsewhere = rng.choice(paths()), new_path()
    os.rename(path, elsewhere)
    os.rename(elsewhere, path)


def make_folder_anew():
    path = rng.choice(paths(Path.is_dir))
    shutil.rmtree(path)
    os.mkdir(path)
    Path(path, "x").write_bytes(some_bytes())


# No file gets shorter than four bytes, so that a store to a mapping is never a bus error.
CHANGES = [
    *[make_file, store] * 3,
    write_in_place,
    map_file,
    map_store_and_unmap,
    park_in_a_socket,
    fetch_from_the_socket,
    through_a_passing_link,
    link_an_unnamed_file,
    copy_in_the_kernel,
    there_and_back,
    make_folder_anew,
    lambda: keep(descriptors, opened()),
    lambda: os.pwrite(rng.choice(descriptors).fileno(), some_bytes(), 0),
    lambda: os.posix_fallocate(rng.choice(descriptors).fileno(), 0, rng.randrange(4, 9000)),
    lambda: os.truncate(file(), rng.randrange(4, 9000)),
    lambda: os.mkdir(new_path()),
    lambda: os.link(file(), new_path()),
    lambda: os.symlink("nowhere", new_path()),
    lambda: os.unlink(rng.choice(paths())),
    lambda: os.rename(rng.choice(paths()), new_path()),
    lambda: libc.renameat2(HERE, file().encode(), HERE, rng.choice(paths()).encode(), EXCHANGE),
    lambda: change_mode(rng.choice(paths())),
    lambda: os.setxattr(rng.choice(paths()), "user.key", some_bytes()),
    lambda: os.removexattr(rng.choice(paths()), "user.key"),
    lambda: os.utime(rng.choice(paths()), (0, rng.randrange(9000)), follow_symlinks=False),
]

for seed in sys.stdin:
    rng.seed(seed)
    for _ in range(rng.randrange(1, 8)):
        with contextlib.suppress(OSError, IndexError):
            rng.choice(CHANGES)()
    os.write(1, b".")
