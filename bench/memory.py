"""How much the client and the server grow during one call.

Both are new processes, since memory that an earlier call left in the allocator would hide growth.
The figures are the kernel's high-water marks, so no peak falls between two samples.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bench.context import Bench
from bench.measure import Row, below
from bench.processes import family
from bench.server import Server, serve

if TYPE_CHECKING:
    from sandbank import Sandbox

SAMPLE_SECONDS = 0.05


def growth(
    bench: Bench,
    name: str,
    call: Callable[[Sandbox], object],
    *,
    limit_mib: float,
    fill: Callable[[Sandbox], object] | None = None,
    client: bool = True,
) -> Iterator[Row]:
    """`call` runs in another process, so it must pickle. `fill` first gives it files to read."""
    if bench.peers_only:
        return
    folder = bench.new_folder()
    with serve(folder) as server:
        box = server.create()
        if fill:
            fill(box)
    spawn = multiprocessing.get_context("spawn")
    with serve(folder) as server, ProcessPoolExecutor(1, mp_context=spawn) as pool:
        client_mib, server_mib = pool.submit(_measure, server, box.id, call).result()
    if client:
        yield below(f"{name}: client grows by", client_mib, limit=limit_mib, unit="MiB")
    yield below(f"{name}: server grows by", server_mib, limit=limit_mib, unit="MiB")


def _measure(
    server: Server, sandbox_id: str, call: Callable[[Sandbox], object]
) -> tuple[float, float]:
    with server.connect(sandbox_id) as box:
        box.files.exists(".")  # Starts the sandbox's guest, which counts as part of the server.
        client_before = _reset_peak(os.getpid())
        server_growth = server_growth_during(server, lambda: call(box))
        return peak_mib(os.getpid()) - client_before, server_growth


def server_growth_during(server: Server, work: Callable[[], object]) -> float:
    with ThreadPoolExecutor(1) as caller:
        before = {pid: _reset_peak(pid) for pid in family(server.pid)}
        running = caller.submit(work)
        peaks = dict(before)
        finished = False
        while not finished:
            finished = bool(wait([running], SAMPLE_SECONDS).done)
            # Sampled as well, for processes that come and go during the call.
            for pid in family(server.pid):
                with suppress(OSError):
                    peaks[pid] = max(peaks.get(pid, 0), peak_mib(pid))
        running.result()
    return sum(peaks.values()) - sum(before.values())


def _reset_peak(pid: int) -> float:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_mib(pid)


def peak_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(b"VmHWM:")) / 1024
