"""A step costs what it changed, in any tree, and the shortcuts that make it so miss nothing."""

import hashlib
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.data import MIB, noise, sh
from support.disk import cloning_disk
from support.history import compared, kinds, state
from support.journal import scanning, scans, settle, start_journal

SIZE = 2 * MIB
# Holds `large` open and mapped, and runs each line of its input.
HOLDER = """
import mmap, os, sys
file = os.open("large", os.O_RDWR)
memory = mmap.mmap(file, 0)
os.write(1, b".")
for line in sys.stdin:
    exec(line)
    os.write(1, b".")
"""
QUIET_WRITES = [
    "memory[{at}:{at} + 4] = {data}",
    "memory[{at}:{at} + 4] = {data}",
    "memory[{at}]",
    "os.pwrite(file, {data}, {at})",
    "os.pwrite(file, {data}, os.fstat(file).st_size + {at})",
    "memory.flush()",
    "memory.close(); memory = mmap.mmap(file, 0)",
    "memory.madvise(mmap.MADV_REMOVE, {at} & ~4095, 8192)",
    "with mmap.mmap(file, 0) as brief: brief[{at}:{at} + 4] = {data}",
    "pass",
]


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    with cloning_disk(tmp_path_factory.mktemp("xfs") / "disk") as top:
        yield top


@pytest.fixture
def xfs_server(start_server, xfs, request):
    return start_server(config="spare_sandboxes = 0", data_dir=xfs / request.node.name)


def bytes_read(server):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{server.pid}/io").read_text())[1])


def hold(box):
    """Gives a function that has a process, which holds `large`, run a line of Python."""
    holder = box.start(["python3", "-BISc", HOLDER], stdin=True)
    output = holder.output()
    assert next(output).text == "."

    def tell(line):
        holder.send(line + "\n")
        assert next(output).text == "."

    return tell


def quiet_step(box):
    """The next step after this one need not read a file again for having changed within a tick."""
    time.sleep(0.025)
    box.run("true")


@pytest.mark.without_root("single")
def test_a_step_that_changes_nothing_scans_nothing(server):
    with server.create(track=True) as box:
        box.start("sleep 600")
        for script in ["true", "mkdir d; echo 1 >d/f; ln -s f d/l"]:
            sh(box, script)
            quiet_step(box)
            with scanning(server):
                assert box.run("cat d/f; ls -R").changes == []
        for script, path in [
            ("echo 2 1<>d/f", "d/f"),
            ("touch -h d/l", "d/l"),
            ("chmod o= d", "d"),
        ]:
            quiet_step(box)
            assert kinds(box.run(script).changes) == {f"/workspace/{path}": "modified"}


def test_an_edit_in_a_flat_folder_looks_at_few_names_and_stores_little(server):
    with server.create(track=True) as box:
        sh(box, "touch {1..5000}")
        quiet_step(box)
        for script, changes in [
            ("echo 1 >>25", {"25": "modified"}),
            ("sed -i s/1/2/ 25", {"25": "modified"}),
            ("mv 25 new; rm 4999", {"25": "removed", "new": "added", "4999": "removed"}),
        ]:
            with scanning(server, "journal", max_names=10):
                result = box.run(script)
            assert kinds(result.changes) == {f"/workspace/{k}": v for k, v in changes.items()}
            assert result.after.stored_bytes < 20_000
        # More names than a journal notes.
        then = state(box, "/workspace")
        quiet_step(box)
        with scanning(server, "journal"):
            result = box.run("touch x{1..4200}; rm 1?? x1???; mv new 7; echo 3 >8; mkdir 100")
        assert kinds(result.changes) == compared(then, state(box, "/workspace"))


@pytest.mark.without_root("single")
def test_a_large_file_that_is_held_open_is_read_once_for_each_change(start_server):
    server = start_server(config="spare_sandboxes = 0")
    box = server.create(track=True)
    box.files.write("large", noise(SIZE))
    tell = hold(box)
    for line in ["memory[0] ^= 1", "memory[0] ^= 1", "os.pwrite(file, b'text', 9)"]:
        before = bytes_read(server)
        tell(line)
        assert list(kinds(box.diff(box.log()[-1].before))) == ["/workspace/large"]
        for _ in range(3):
            assert box.run("true").changes == []
        assert SIZE <= bytes_read(server) - before < 2 * SIZE


def test_a_file_is_read_again_while_direct_writes_may_be_under_way(start_server):
    server = start_server(config="spare_sandboxes = 0")
    box = server.create()
    box.files.write("large", noise(SIZE))
    hold(box)("direct = os.open('large', os.O_RDWR | os.O_DIRECT)")
    settle(box)
    before = bytes_read(server)
    box.snapshot()
    assert bytes_read(server) - before >= SIZE


def check_quiet_writes(server, seed, *, journal):
    rng, box = random.Random(seed), server.create()
    box.files.write("large", noise(MIB))
    if journal:
        start_journal(box)
    tell, places = hold(box), [rng.randrange(MIB - 9000) for _ in range(3)]
    for turn in range(16):
        for _ in range(rng.randrange(1, 3)):
            tell(rng.choice(QUIET_WRITES).format(at=rng.choice(places), data=rng.randbytes(4)))
        taken = box.run("true", track=True).after
        saved = box.store.files(taken).read("large", encoding=None)
        assert hashlib.sha256(saved).hexdigest() == sh(box, "sha256sum large")[:64], turn
    box.delete()


@pytest.mark.without_root("single")
def test_quiet_writes_to_a_large_file_are_seen(server):
    check_quiet_writes(server, 0, journal=False)


def test_quiet_writes_to_a_large_file_are_seen_by_the_journal(server):
    check_quiet_writes(server, 1, journal=True)


def test_quiet_writes_to_a_large_file_are_seen_in_its_clones(xfs_server):
    check_quiet_writes(xfs_server, 2, journal=True)
    assert scans(xfs_server)["journal"]


def test_processes_run_on_while_a_held_file_is_read_from_its_clone(xfs_server):
    box = xfs_server.create()
    sh(box, "yes | head -c 40M >large")
    tell = hold(box)
    with ThreadPoolExecutor() as pool:
        start, taking, answered_at = bytes_read(xfs_server), pool.submit(box.snapshot), []
        while not taking.done():
            asked_at = bytes_read(xfs_server) - start
            tell("memory[-1] = 0" if asked_at > 10 * MIB else "pass")
            answered_at += [bytes_read(xfs_server) - start] * (asked_at > 10 * MIB)
    assert answered_at[0] < 40 * MIB
    for taken, end in [(taking.result(), "y\n"), (box.snapshot(), "y\0")]:
        assert box.store.files(taken).read("large", offset=40 * MIB - 2) == end


@pytest.mark.without_root("single")
def test_forks_share_the_blocks_of_a_large_file(xfs_server, xfs):
    def used():
        found = os.statvfs(xfs)
        return (found.f_blocks - found.f_bfree) * found.f_frsize

    box = xfs_server.create()
    box.files.write("large", noise(16 * MIB))
    # XFS sets blocks aside at a file's first append.
    sh(box, "echo line >>large")
    box.fork()
    before = used()
    for _ in range(4):
        sh(box, "echo line >>large")
        assert sh(box.fork(), "cksum large") == sh(box, "cksum large")
    assert used() - before < 24 * MIB


@pytest.mark.without_root("single")
def test_a_fork_that_shares_blocks_has_the_snapshots_bytes_and_holes(xfs_server):
    describe = "cksum large; python3 -BISc '{}'".format(
        'import os; file, at = os.open("large", 0), 0\n'
        "try:\n while True: print(at := os.lseek(file, at, 3), at := os.lseek(file, at, 4))\n"
        "except OSError: pass"
    )
    rng, box, past = random.Random(0), xfs_server.create(), []
    box.files.write("large", noise(4 * MIB))
    for turn in range(8):
        scripts = [
            "fallocate --punch-hole -o {at}K -l {length}K large",
            "dd if=/dev/zero of=large bs=1K seek={at} count={length} conv=notrunc",
            "dd if=/dev/urandom of=large bs=1K seek={at} count={length} conv=notrunc",
            "truncate -s $((2048 + {at}))K large",
        ]
        for script in rng.sample(scripts, 2):
            sh(box, script.format(at=rng.randrange(4000), length=rng.randrange(1, 900)))
        if turn % 2:
            sh(box, "cp --sparse=never --reflink=never large whole; mv whole large")
        past.append((box.snapshot(), sh(box, describe)))
    rng.shuffle(past)
    for snapshot, then in past:
        with xfs_server.create(snapshot=snapshot) as fork:
            assert sh(fork, describe) == then
