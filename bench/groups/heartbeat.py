"""How much a transfer delays the other tasks on its event loop.

The figure is the worst lateness of a 5 ms timer during the transfer, less its worst over as long a
time with nothing to do.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path

from bench.context import Bench, Group
from bench.measure import Row, below
from bench.server import Server
from bench.workspace import workspace_tar

BEAT_SECONDS = 0.005
LIMIT_MS = 15


async def worst_lateness_ms(work: Awaitable[object]) -> float:
    task, worst = asyncio.ensure_future(work), 0.0
    while not task.done():
        due = time.perf_counter() + BEAT_SECONDS
        await asyncio.sleep(BEAT_SECONDS)
        worst = max(worst, time.perf_counter() - due)
    await task
    return worst * 1000


async def delay_by(name: str, work: Awaitable[object]) -> Row:
    os.sync()
    start = time.perf_counter()
    busy = await worst_lateness_ms(work)
    duration = time.perf_counter() - start
    os.sync()
    idle = await worst_lateness_ms(asyncio.sleep(duration))
    return below(f"{name}: heartbeat later by", busy - idle, limit=LIMIT_MS, unit="ms")


async def transfer(server: Server, archive: Path) -> list[Row]:
    from sandbank import AsyncSandbox

    async with await AsyncSandbox.create(url=server.url, api_key=server.api_key) as box:
        with archive.open("rb") as source, archive.with_name("exported.tar").open("wb") as into:
            return [
                await delay_by("import", box.files.import_tar("copy", source)),
                await delay_by("export", box.files.export_tar("copy", into)),
            ]


def measure(bench: Bench) -> Iterator[Row]:
    if not bench.peers_only:
        archive = workspace_tar(bench.scratch, quick=bench.quick)
        yield from asyncio.run(transfer(bench.server, archive))


GROUP = Group("an asyncio timer, while the workspace goes in and out", ("tar",), measure)
