"""What it costs to record a step, in ordinary and in awkward trees, and to read a long log."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.folders import import_tar
from bench.measure import Row, Side, below, versus
from bench.processes import run
from bench.server import Server, serve
from bench.workspace import workspace, workspace_tar

if TYPE_CHECKING:
    from sandbank import Sandbox

MIB = 1 << 20
ROUNDS = 40
EDITED = "repository/package_0/part_0/module_0.py"
# Holds a file open. For each line of input, it prints its longest pause since the last, in ms.
HOLDER = """
import select, sys, time
file, longest, last = open("large", "r+b"), 0, time.monotonic()
while True:
    is_asked = select.select([sys.stdin], [], [], float(sys.argv[1]))[0]
    longest, last = max(longest, time.monotonic() - last), time.monotonic()
    if is_asked and sys.stdin.readline():
        sys.stdout.write(f"{longest * 1000}\\n"), sys.stdout.flush()
        longest = 0
"""


def sh(box: Sandbox, script: str, changes: int | None = None) -> None:
    result = box.run(script)
    expect(f"the exit code of {script}", result.exit_code, 0)
    if changes is not None:
        expect(f"the count of changes by {script}", len(result.changes or []), changes)


def twins(server: Server, script: str) -> tuple[Sandbox, Sandbox]:
    """A tracked sandbox and an untracked one, each of which has run `script`."""
    tracked, untracked = server.create(), server.create()
    tracked.update(track=True)
    for box in tracked, untracked:
        sh(box, script)
    os.sync()
    return tracked, untracked


def tracked_rows(bench: Bench) -> Iterator[Row]:
    def row(name: str, pair: tuple[Sandbox, Sandbox], script: str, max_ratio: float) -> Row:
        ours = Side(partial(sh, pair[0], script, 0 if script == "true" else 1))
        peer = Side(partial(sh, pair[1], script))
        return bench.compare(
            name, ours, peer, peer_name="untracked", rounds=ROUNDS, max_ratio=max_ratio
        )

    fill = "for number in $(seq {}); do echo $number >file_$number; done".format
    pair = twins(bench.server, fill(1000))
    yield row("tracked true", pair, "true", 1.3)
    yield row("tracked edit, 1,000 files", pair, "echo line >>file_5", 2)
    pair = twins(bench.server, fill(5000 if bench.quick else 50_000))
    yield row("tracked edit, 50,000 files in one folder", pair, "echo line >>file_5", 3)
    yield row("the same with sed -i", pair, "sed -i 1s/^/x/ file_5", 3)

    size = (64 if bench.quick else 2048) * MIB
    pair = twins(bench.server, "true")
    for box, its_size in zip(pair, [size, MIB], strict=True):
        sh(box, f"yes | head -c {its_size} >large")
        holder = box.start(["python3", "-c", HOLDER, "600"], stdin=True)
        holder.send("\n")
        next(holder.output())
    os.sync()
    yield row("tracked true, 2 GiB held open", pair, "true", 2)
    pair[0].delete()


def frozen_ms(server: Server, size: int) -> float:
    """The longest pause of a process that holds a large file, over a snapshot of a small write."""
    with server.create() as box:
        sh(box, f"yes | head -c {size} >large")
        holder = box.start(["python3", "-c", HOLDER, "0.001"], stdin=True)
        pauses, output = [], holder.output()
        for _ in range(4):
            sh(box, "echo line >>large")
            os.sync()
            holder.send("\n")
            next(output)
            box.snapshot()
            holder.send("\n")
            pauses.append(float(next(output).text))
        return sorted(pauses[1:])[1]


def used_bytes(folder: Path) -> int:
    found = os.statvfs(folder)
    return (found.f_blocks - found.f_bfree) * found.f_frsize


def cloning_rows(bench: Bench) -> Iterator[Row]:
    size = (64 if bench.quick else 2048) * MIB
    image, top = bench.scratch / "xfs", bench.new_folder()
    run("truncate", "--size=8G", image)
    run("mkfs.xfs", "-q", image)
    run("mount", "-o", "loop", image, top)
    bench.cleanup.callback(run, "umount", "--lazy", top)
    with serve(Path(mkdtemp(dir=top))) as server:
        box = server.create()
        # XFS sets blocks aside at a file's first append.
        sh(box, "head -c 100M /dev/urandom >large; echo line >>large")
        box.snapshot()
        before = used_bytes(top)
        for _ in range(4):
            sh(box, "echo line >>large")
            box.fork()
        grown = (used_bytes(top) - before) / MIB
        yield below("four forks of a 100 MiB file, on XFS", grown, limit=125, unit="MiB")
        frozen = frozen_ms(server, size)
        yield below("frozen after a write to 2 GiB, on XFS", frozen, limit=50, unit="ms")


def log_row(bench: Bench) -> Row:
    def first_page(count: int) -> Side:
        box = bench.server.create()
        box.update(track=True)
        for number in range(count):
            box.files.write(f"{number % 30}", str(number))
        return Side(lambda: expect("the length of the page", len(box.log(limit=30)), 30))

    ours, peer = first_page(300 if bench.quick else 3000), first_page(30)
    name = "first page of a log of 3,000 steps"
    return bench.compare(name, ours, peer, peer_name="30 steps", rounds=ROUNDS, max_ratio=2)


def workspace_rows(bench: Bench) -> Iterator[Row]:
    folder, archive = workspace(quick=bench.quick), workspace_tar(bench.scratch, quick=bench.quick)
    config = "[history]\njournal = false"
    box = bench.cleanup.enter_context(serve(bench.new_folder(), config=config)).create()
    import_tar(archive, box, "/workspace")
    box.snapshot()
    os.sync()
    yield bench.compare(
        "snapshot after one change, no journal",
        Side(box.snapshot, partial(sh, box, f"echo line >>{EDITED}")),
        Side(partial(run, "find", folder, "-fprintf", os.devnull, "%s %T@")),
        peer_name="find",
        rounds=10,
        max_ratio=0.4,
    )
    # Only one fork is the first, so this has one round and no warm-up.
    peer = Side(partial(run, "cp", "-a", folder, bench.new_folder()), os.sync).milliseconds()
    ours = Side(lambda: sh(box.fork(), "true"), os.sync).milliseconds()
    yield versus("first fork", [ours], [peer], peer_name="cp -a", max_ratio=0.1)


def measure(bench: Bench) -> Iterator[Row]:
    if bench.peers_only:
        return
    yield from tracked_rows(bench)
    yield log_row(bench)
    yield from cloning_rows(bench)
    yield from workspace_rows(bench)


GROUP = Group(
    "tracked commands against untracked ones, a long log, a first fork, and no journal",
    ("cp", "find", "mkfs.xfs", "tar"),
    measure,
)
