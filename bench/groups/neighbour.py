"""Small reads in one sandbox, while another takes its first snapshot."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.history import Project
from bench.groups.small_files import CONTENT
from bench.measure import Row, versus
from bench.workspace import workspace_tar

if TYPE_CHECKING:
    from sandbank import Sandbox

IDLE_SECONDS = 1.5


def p99_of_reads(box: Sandbox, is_over: Callable[[], bool]) -> float:
    samples: list[float] = []
    while len(samples) < 2 or not is_over():
        start = time.perf_counter()
        content = box.files.read("small", encoding=None)
        samples.append((time.perf_counter() - start) * 1000)
        expect("the file", content, CONTENT)
    return statistics.quantiles(samples, n=100, method="inclusive")[-1]


def busy_and_idle(bench: Bench, archive: Path) -> tuple[float, float]:
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as pool:
        project = Project(bench, archive, cleanup)
        box = project.server.create()
        box.files.write("small", CONTENT)
        end = time.perf_counter() + IDLE_SECONDS
        idle = p99_of_reads(box, lambda: time.perf_counter() > end)
        snapshot = pool.submit(project.snapshot)
        busy = p99_of_reads(box, snapshot.done)
        snapshot.result()
        return busy, idle


def measure(bench: Bench) -> Iterator[Row]:
    if not bench.peers_only:
        archive = workspace_tar(bench.scratch, quick=bench.quick)
        rounds = [busy_and_idle(bench, archive) for _ in range(1 if bench.quick else 3)]
        busy, idle = map(list, zip(*rounds, strict=True))
        yield versus("read 1 KiB beside a snapshot, p99", busy, idle, peer_name="idle", max_ratio=5)


GROUP = Group("read 1 KiB while another sandbox takes a first snapshot", ("tar",), measure)
