"""Small filesystems of a test's own, on loop devices, and quick removal of files."""

import contextlib
import errno
import filecmp
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.waiting import wait_until


def format_image(image, megabytes, *options):
    with open(image, "wb") as file:
        file.truncate(megabytes << 20)
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", *options, image], check=True)
    return image


@contextlib.contextmanager
def cloning_disk(image):
    """An XFS that anyone may use."""
    with open(image, "wb") as file:
        file.truncate(1 << 30)
    subprocess.run(["mkfs.xfs", "-q", image], check=True)
    with mounted(image) as top:
        top.chmod(0o777)
        yield top


def remove_files(top):
    """Side by side: a disk mounted with `discard` can take milliseconds for each file."""
    files = [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(os.unlink, files))


@contextlib.contextmanager
def mounted(image):
    with tempfile.TemporaryDirectory(prefix="sandbank-disk-") as folder:
        subprocess.run(["mount", "-o", "loop", image, folder], check=True)
        try:
            yield Path(folder)
        finally:
            # Lazily, since a server that was killed may still be ending.
            subprocess.run(["umount", "--lazy", folder], check=True)


def cut_power(server, image, copy):
    """Copies what has reached the disk, and none of what is only in the kernel's cache."""
    os.kill(server.pid, signal.SIGSTOP)

    def is_of_one_moment():
        subprocess.run(["cp", "--sparse=always", image, copy], check=True)
        filecmp.clear_cache()
        return filecmp.cmp(image, copy, shallow=False)

    wait_until(is_of_one_moment, "the disk to be still")
    server.kill()


@contextlib.contextmanager
def fill(folder, content=bytes(1 << 20)):
    """Takes all room, or with no content all inodes, and then whatever a server gives up."""
    folder.mkdir()
    names, last_gain = itertools.count(), time.monotonic()
    # Nothing says when a server has no more to give, but it looks four times a second.
    while time.monotonic() < last_gain + 1:
        for piece in [content, content[:1024]]:
            try:
                while True:
                    (path := folder / str(next(names))).write_bytes(piece)
                    last_gain = time.monotonic()
            except OSError as error:
                assert error.errno == errno.ENOSPC
                if path.exists() and not path.stat().st_size:
                    path.unlink()
        time.sleep(0.02)
    try:
        yield
    finally:
        shutil.rmtree(folder)
