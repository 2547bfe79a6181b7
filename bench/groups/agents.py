"""The OpenAI Agents SDK's own calls, on Sandbank and on the SDK's unix-local provider.

Nothing is deleted until the end, for the reason that `folders` gives.
"""

from __future__ import annotations

import asyncio
import io
import multiprocessing
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from bench import memory
from bench.context import Bench, Group, expect
from bench.measure import Row, below, versus
from bench.processes import run
from bench.server import Server, serve
from bench.workspace import workspace

if TYPE_CHECKING:
    from agents.sandbox.session import BaseSandboxClient

T = TypeVar("T")

ROUNDS, PEER_ROUNDS = 3, 2
MAX_RATIOS = {"hydrate": 1 / 5, "persist": 1 / 5, "close after one change": 1 / 30}


def our_client(server: Server) -> BaseSandboxClient[Any]:
    from sandbank.openai_agents import SandbankSandboxClient

    return SandbankSandboxClient(url=server.url, api_key=server.api_key)


def portable_tar(bench: Bench) -> Path:
    """The workspace, less what unix-local refuses: the venv's link to the system's Python."""
    folder, archive = workspace(quick=bench.quick), bench.scratch / "workspace.tar"
    links = run("find", folder, "-lname", "/*", "-printf", "./%P\n").decode().splitlines()
    left_out = ["--anchored", "--no-wildcards", *(f"--exclude={link}" for link in links)]
    run("tar", "-cf", archive, "--hard-dereference", *left_out, "-C", folder, ".")
    return archive


def count_members(archive: io.IOBase, scratch: Path) -> int:
    with archive, (scratch / "persisted.tar").open("wb") as copy:
        shutil.copyfileobj(cast(BinaryIO, archive), copy)
    return run("tar", "-tf", scratch / "persisted.tar").count(b"\n")


async def one_round(bench: Bench, archive: Path, times: dict[str, list[float]], ours: bool) -> None:
    from agents.sandbox import LocalSnapshotSpec, Manifest, SnapshotSpec
    from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

    async def timed(name: str, work: Awaitable[T]) -> T:
        os.sync()
        start = time.perf_counter()
        result = await work
        times[name].append((time.perf_counter() - start) * 1000)
        return result

    client: BaseSandboxClient[Any]
    snapshot: SnapshotSpec
    if ours:
        from sandbank.openai_agents import SandbankSnapshotSpec

        client, snapshot, manifest = our_client(bench.server), SandbankSnapshotSpec(), Manifest()
    else:
        client, snapshot = UnixLocalSandboxClient(), LocalSnapshotSpec(base_path=bench.new_folder())
        manifest = Manifest(root=str(bench.new_folder()))
    session = await client.create(snapshot=snapshot, manifest=manifest, options=None)
    await session.start()
    with archive.open("rb") as source:
        await timed("hydrate", session.hydrate_workspace(source))
    members = count_members(await timed("persist", session.persist_workspace()), bench.scratch)
    expect("the number of persisted members", members, run("tar", "-tf", archive).count(b"\n"))
    # The peer's close does the same work whether or not there was one before.
    if ours:
        await session.aclose()
        session = await client.resume(session.state)
        await session.start()
    await session.write(Path("changed"), io.BytesIO(b"new"))
    await timed("close after one change", session.aclose())
    members_saved = count_members(await session.state.snapshot.restore(), bench.scratch)
    expect("the number of saved members", members_saved, members + 1)


def peak_of_round_trip(server: Server, archive: Path) -> float:
    """In a new process, so the figure has the interpreter and the SDK in it."""
    session = asyncio.run(our_client(server).create(options=None))
    asyncio.run(session.start())

    async def round_trip() -> None:
        with archive.open("rb") as source:
            await session.hydrate_workspace(source)
        (await session.persist_workspace()).close()

    growth = memory.server_growth_during(server, lambda: asyncio.run(round_trip()))
    return memory.peak_mib(os.getpid()) + growth


def measure(bench: Bench) -> Iterator[Row]:
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    archive = portable_tar(bench)
    ours: dict[str, list[float]] = defaultdict(list)
    peer: dict[str, list[float]] = defaultdict(list)
    for number in range(1 if bench.quick else ROUNDS):
        if not bench.peers_only:
            asyncio.run(one_round(bench, archive, ours, ours=True))
        if number < PEER_ROUNDS:
            asyncio.run(one_round(bench, archive, peer, ours=False))
    for name, max_ratio in MAX_RATIOS.items():
        yield versus(name, ours[name], peer[name], peer_name="unix-local", max_ratio=max_ratio)
    if not bench.peers_only:
        spawn = multiprocessing.get_context("spawn")
        with serve(bench.new_folder()) as server, ProcessPoolExecutor(1, mp_context=spawn) as pool:
            peak = pool.submit(peak_of_round_trip, server, archive).result()
        yield below("hydrate and persist: memory", peak, limit=150, unit="MiB")


GROUP = Group(
    "the Agents SDK's persist, hydrate and close, against its unix-local provider",
    ("find", "tar"),
    measure,
    ("openai-agents",),
)
