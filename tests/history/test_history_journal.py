"""The change journal misses nothing, and gives way to a walk where it might."""

import contextlib
import io
import os
import signal
import subprocess
from pathlib import Path

import pytest

from sandbank import Sandbox, errors
from support import CHECKOUT
from support.data import MIB, member, noise, sh, tar_of
from support.history import compared, kinds, state
from support.journal import scanning, settle, start_journal

MEDDLER = (CHECKOUT / "tests/support/meddler.py").read_text()
TREE = "mkdir -p {x,y}/{x,y}; echo zero | tee {x,y}/{z,{x,y}/{u,v}}; ln x/z z; ln y/z y/x/w"
MANY = "mkdir -p {0..9}/{0..9}; echo zero | tee {0..9}/{0..9}/{a..f}"

STORE_WHEN_TOLD = """
import mmap, os, sys
with open("file", "r+b") as file, mmap.mmap(file.fileno(), 4) as memory:
    os.write(1, b".")
    for line in sys.stdin:
        memory[:] = line.strip().encode()
        os.write(1, b".")
"""

WRITE_BY_AIO = """
import ctypes, os, platform, struct, sys
setup, submit, wait = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}[platform.machine()]
call, context, file = ctypes.CDLL(None).syscall, ctypes.c_ulong(), os.open("file", os.O_WRONLY)
assert call(setup, 1, ctypes.byref(context)) == 0
os.write(1, b".")
for line in sys.stdin:
    data = ctypes.create_string_buffer(line.encode())
    block = struct.pack("16xHxxIQQ24x", 1, file, ctypes.addressof(data), 4)
    assert call(submit, context, 1, ctypes.byref(ctypes.c_char_p(block))) == 1
    assert call(wait, context, 1, 1, ctypes.create_string_buffer(32), None) == 1
    os.write(1, b".")
"""


def read(box, snapshot, path="file"):
    return box.store.files(snapshot).read(path)


def with_journal(box):
    box.files.write("file", "zero")
    start_journal(box)
    settle(box)
    return box


@contextlib.contextmanager
def immutable(folder):
    subprocess.run(["chattr", "+i", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["chattr", "-i", folder], check=True)


def overflow(server, folder):
    """Fills the server's queue while it cannot read, from a folder on the same filesystem."""
    assert folder.stat().st_dev == server.data_dir.stat().st_dev
    room = int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text())
    os.kill(server.pid, signal.SIGSTOP)
    try:
        os.waitpid(server.pid, os.WUNTRACED)
        for _ in range(room + 1):
            file = os.open(folder, os.O_TMPFILE | os.O_WRONLY)
            os.fchmod(file, 0o600)
            os.close(file)
    finally:
        os.kill(server.pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("seed", "forked", "method"),
    [(0, False, "journal"), (1, True, "journal"), (2, False, "small"), (3, True, "small")],
)
def test_quiet_changes_agree_with_the_tree(server, box, seed, forked, method):
    sh(box, TREE)
    with box.fork() if forked else box as box, server.create() as mirror:
        if method == "journal":
            start_journal(box)
        meddler = box.start(["python3", "-BISc", MEDDLER], stdin=True)
        output, then, changed = meddler.output(), state(box, "/workspace"), 0
        for turn in range(15):
            with scanning(server, method):
                before = settle(box)
                # An automatic snapshot may serve again with no scan.
                assert box.diff(before) == []
                meddler.send(f"{seed} {turn}\n")
                assert next(output).text == "."
                changes, after = box.diff(before), box.snapshot()
            # Only now, since a file that is read gets another look.
            now = state(box, "/workspace")
            assert kinds(changes) == kinds(box.diff(before, after)) == compared(then, now), turn
            changed, then = changed + len(compared(then, now)), now
            if turn % 5 == 4:
                mirror.restore(after)
                assert state(mirror, "/workspace") == now, turn
        assert changed > 15


@pytest.mark.parametrize("disk", [None, 32 * MIB])
def test_history_looks_only_where_something_changed(server, disk):
    with server.create(disk=disk) as box:
        with scanning(server, "small"):
            box.snapshot()
        sh(box, MANY)
        with scanning(server, "first"):
            first = settle(box)
        edited = {"/workspace/3/4/a": "modified"}
        with scanning(server, "journal", max_names=60):
            assert kinds(box.run("find >/dev/null; echo 1 >3/4/a", track=True).changes) == edited
            assert kinds(box.diff(first)) == edited
            fork = box.fork()
            box.restore(first)
            assert box.diff(first) == []
        with fork, scanning(server, "small", max_names=10):
            sh(fork, "echo 2 >>3/4/a")
            assert read(fork, fork.snapshot(), "3/4/a") == "1\n2\n"
        with scanning(server, "journal", max_names=120):
            moved = box.run("mv 5 6/moved; echo 3 >6/moved/7/b", track=True)
        assert len(moved.changes) == 2 * 71 and read(box, moved.after, "6/moved/7/b") == "3\n"


def test_the_servers_own_writes_are_seen(server, box):
    with_journal(box)
    with scanning(server, "journal"):
        for seed, options in enumerate([{}, {"overwrite": "replace"}, {"append": True}]):
            for size in [4, MIB]:
                settle(box)
                box.files.write("file", noise(size, seed), **options)
                saved = box.store.files(box.snapshot()).read("file", encoding=None)
                assert saved == box.files.read("file", encoding=None)
        before = settle(box)
        box.files.import_tar(".", io.BytesIO(tar_of(member("file", b"imported"))))
        assert kinds(box.diff(before)) == {"/workspace/file": "modified"}


@pytest.mark.parametrize("script", [STORE_WHEN_TOLD, WRITE_BY_AIO], ids=["mapping", "aio"])
def test_a_file_that_was_opened_snapshots_ago_is_still_followed(server, box, script):
    writer = with_journal(box).start(["python3", "-BISc", script], stdin=True)
    output = writer.output()
    assert next(output).text == "."
    with scanning(server, "journal"):
        for word in ["1111", "2222"]:
            settle(box), settle(box)
            writer.send(word + "\n")
            assert next(output).text == "."
            assert read(box, box.snapshot()) == word


def test_an_overflow_brings_a_walk_that_finds_open_files(start_server, open_folder):
    server = start_server()
    box = with_journal(server.create())
    writer = box.start(["python3", "-BISc", STORE_WHEN_TOLD], stdin=True)
    output = writer.output()
    assert next(output).text == "."
    overflow(server, open_folder)
    box.files.write("other", "new")
    with scanning(server, "overflow"):
        assert read(box, settle(box), "other") == "new"
    writer.send("1111\n")
    assert next(output).text == "."
    with scanning(server, "journal"):
        assert read(box, box.snapshot()) == "1111"


def test_other_exclusions_bring_a_walk(server, box):
    sh(box, TREE)
    with with_journal(box.fork()) as box:
        with scanning(server, "exclusions"):
            before = box.snapshot(exclude=["u"])
        sh(box, "echo 1 | tee x/x/u x/x/v; mv y/y moved; mkdir y/x/new; touch y/x/new/u")
        with scanning(server, "journal"):
            after = box.snapshot(exclude=["u"])
        left_out = ["moved/u", "x/x/u", "x/y/u", "y/x/new/u", "y/x/u"]
        assert [one.path for one in after.skipped] == [f"/workspace/{path}" for path in left_out]
        assert len(box.diff(before, after)) == 6 and read(box, after, "x/x/v") == "1\n"
        with scanning(server, "exclusions"):
            assert read(box, box.snapshot(), "x/x/u") == "1\n"


def test_a_failure_a_collection_and_a_restart_lose_nothing(start_server):
    server = start_server()
    box = with_journal(server.create())
    sh(box, MANY + "; echo 1 >file")
    # The capture succeeds, and its commit does not.
    records = server.data_dir / "store/snapshots"
    with immutable(records), scanning(server, "journal"), pytest.raises(errors.SandbankError):
        box.snapshot()
    box.store.gc()
    with scanning(server, "first"):
        kept = settle(box)
    assert read(box, kept) == "1\n"

    for snapshot in box.store.list():
        if snapshot.id != kept.id:
            box.store.delete(snapshot)
    assert box.store.gc().bytes_freed > 0
    with scanning(server, "journal"):
        assert box.diff(kept) == []
    for snapshot in box.store.list(all=True):
        box.store.delete(snapshot)
    # Until a collection, the data of a deleted snapshot still serves.
    with scanning(server, "journal"):
        kept = box.snapshot()
    box.store.gc()
    assert read(box, kept) == "1\n" and box.store.verify().ok
    box.store.delete(kept)
    box.store.gc()
    with scanning(server, "first"):
        kept = settle(box)

    sh(box, "echo 2 >file")
    server.kill()
    server = start_server(data_dir=server.data_dir)
    box = Sandbox.connect(box.id, **server.access)
    with scanning(server, "first"):
        assert kinds(box.diff(kept)) == {"/workspace/file": "modified"}
    assert box.store.verify().ok


@pytest.mark.parametrize(
    "options", [{"config": "[history]\njournal = false"}, {"user": "single"}], ids=["off", "user"]
)
def test_without_a_journal_each_snapshot_walks(start_server, options):
    server = start_server(**options)
    box = server.create()
    sh(box, MANY)
    with scanning(server, "unavailable"):
        changes = box.run("echo 1 >3/4/a", track=True).changes
    assert kinds(changes) == {"/workspace/3/4/a": "modified"}
