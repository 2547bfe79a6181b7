"""Whether time and memory grow in step with a folder's entries, and with a tree's depth."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator

from bench import memory
from bench.context import Bench, Group, expect
from bench.measure import Row, below, versus
from bench.server import serve

# Ten times the input may cost this much more before it counts as worse than linear.
MAX_RATIO = 20


def costs(bench: Bench, script: str, entries: int) -> dict[str, tuple[float, float]]:
    """The milliseconds and the MiB of each call, on a new server."""
    archive, found = bench.scratch / "tree.tar", {}
    with serve(bench.new_folder(), config="spare_sandboxes = 0") as server, server.create() as box:
        expect("the script's status", box.run(script).exit_code, 0)

        def export() -> None:
            with archive.open("wb") as into:
                box.files.export_tar("tree", into)

        def unpack() -> None:
            with archive.open("rb") as source:
                box.files.import_tar("copy", source)

        calls: dict[str, Callable[[], object]] = {
            "list": lambda: expect("the entries", len(box.files.list("tree", depth=9999)), entries),
            "export": export,
            "snapshot": box.snapshot,
            "import": unpack,
            "remove": lambda: box.files.remove("copy", recursive=True),
        }
        for name, call in calls.items():
            os.sync()
            began = time.perf_counter()
            growth = memory.server_growth_during(server, call)
            found[name] = (time.perf_counter() - began) * 1000, growth
    # Or the next export would be timed with the freeing of this one.
    archive.unlink()
    return found


def measure(bench: Bench) -> Iterator[Row]:
    if bench.peers_only:
        return
    shapes = {
        "entries": (10**6, "mkdir tree; cd tree; seq {} | xargs touch"),
        "deep": (2000, "mkdir -p tree/$(yes d/ | head -{} | tr -d '\\n')"),
    }
    for unit, (most, script) in shapes.items():
        most = most // 100 if bench.quick else most
        few, many = (costs(bench, script.format(count), count) for count in [most // 10, most])
        for name, (ms, mib) in many.items():
            title, peer_name = f"{name}, {most:,} {unit}", f"{most // 10:,}"
            yield versus(title, [ms], [few[name][0]], peer_name=peer_name, max_ratio=MAX_RATIO)
            limit = round(MAX_RATIO * max(few[name][1], 1))
            yield below(f"{title}: server grows by", mib, limit=limit, unit="MiB")


GROUP = Group("a folder of a million entries and a tree 2,000 deep, against a tenth", (), measure)
