"""Many sandboxes that do nothing. Spares are off, so that each create does all of its work."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bench.context import Bench, Group
from bench.groups.start import create_and_run, run_true
from bench.measure import Row, below, versus
from bench.processes import family
from bench.server import serve

NO_SPARES = "spare_sandboxes = 0"


def pss_mib(pid: int) -> float:
    """Of a process and all its descendants."""
    lines: list[str] = []
    for member in family(pid):
        # One that has just ended holds no memory.
        with suppress(FileNotFoundError, ProcessLookupError):
            lines += Path(f"/proc/{member}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def measure(bench: Bench) -> Iterator[Row]:
    if bench.peers_only:
        return
    count = 10 if bench.quick else 1000
    empty, crowded = (
        bench.cleanup.enter_context(serve(bench.new_folder(), config=NO_SPARES)) for _ in range(2)
    )
    # Before the crowd comes, since it weighs on the whole machine and not only on its server.
    alone = create_and_run(empty, 0)
    rounds = 2 if bench.quick else 50
    with_none = [alone.milliseconds() for _ in range(1 + rounds)][1:]

    before = pss_mib(crowded.pid)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_true(crowded.create()), range(count)))
    each = (pss_mib(crowded.pid) - before) / count
    yield below(f"{count:,} idle sandboxes: PSS of each", each, limit=2, unit="MiB")

    among = create_and_run(crowded, 0)
    yield versus(
        f"create and run true beside {count:,} idle",
        [among.milliseconds() for _ in range(rounds)],
        with_none,
        peer_name="with none",
        max_ratio=2,
    )


GROUP = Group("the memory of 1,000 idle sandboxes, and a create beside them", (), measure)
