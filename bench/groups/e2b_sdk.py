"""E2B's Python SDK, on Sandbank and on any other server that speaks its protocol."""

from __future__ import annotations

import os
import statistics
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock
from urllib.parse import urlsplit

from bench import MIB, BenchError
from bench.context import Bench, E2bServer, Group, expect
from bench.measure import Row, Side, in_turn
from bench.workspace import write_random

if TYPE_CHECKING:
    from e2b import Sandbox

SMALL = bytes(range(256)) * 4
# Also how long a sandbox outlives a run that was killed.
LIFE_SECONDS = 1800
TRANSFER_SECONDS = 600


@dataclass(frozen=True)
class Inputs:
    large: Path
    checksum: int
    file_count: int


def create(server: E2bServer) -> Sandbox:
    from e2b import Sandbox

    box: Sandbox = Sandbox.create(
        server.template,
        timeout=LIFE_SECONDS,
        api_key=server.api_key,
        api_url=server.api_url,
        sandbox_url=server.sandbox_url,
        domain=urlsplit(server.sandbox_url).netloc,
    )
    return box


def run_true(box: Sandbox) -> None:
    expect("the exit code of true", box.commands.run("true").exit_code, 0)


def works(server: E2bServer, inputs: Inputs, cleanup: ExitStack) -> dict[str, tuple[int, Side]]:
    """Each with its number of rounds. A read needs the write before it."""
    box = cleanup.enter_context(create(server))
    latest = cleanup.enter_context(ExitStack())
    files, count, size = box.files, inputs.file_count, inputs.large.stat().st_size

    def read_small() -> None:
        expect("the file", bytes(files.read("small", format="bytes")), SMALL)

    def upload() -> None:
        with inputs.large.open("rb") as source:
            files.write("large", source, request_timeout=TRANSFER_SECONDS)

    def download() -> None:
        checksum = 0
        for chunk in files.read("large", format="stream", request_timeout=TRANSFER_SECONDS):
            checksum = zlib.crc32(chunk, checksum)
        expect("the download's checksum", checksum, inputs.checksum)

    def write_many() -> None:
        files.write_files([{"path": f"many/{name}", "data": SMALL * 4} for name in range(count)])

    def list_many() -> None:
        expect("the number of entries", len(files.list("many")), count)

    def create_and_run() -> None:
        run_true(latest.enter_context(create(server)))

    return {
        "create and run true": (10, Side(create_and_run, after=latest.close)),
        "run true": (50, Side(lambda: run_true(box))),
        "write 1 KiB": (50, Side(lambda: files.write("small", SMALL))),
        "read 1 KiB": (50, Side(read_small)),
        f"upload {size // MIB} MiB": (3, Side(upload, lambda: box.commands.run("rm -f large"))),
        f"download {size // MIB} MiB": (3, Side(download)),
        f"write {count} files": (5, Side(write_many, lambda: box.commands.run("rm -rf many"))),
        f"list {count} files": (20, Side(list_many)),
    }


def row(name: str, samples: dict[str, list[float]], other: E2bServer | None) -> Row:
    medians = {label: statistics.median(times) for label, times in samples.items()}
    ours, peer = medians.get("sandbank"), medians.get("peer")
    return Row(
        name=f"E2B SDK: {name}",
        unit="ms",
        sandbank=ours,
        peer_name=urlsplit(other.api_url).hostname if other else None,
        peer=peer,
        ratio=ours / peer if ours and peer else None,
        target="",
        met=None,
        samples=samples,
    )


def sdk_environment() -> dict[str, str]:
    """With nothing that would send the SDK's calls for Sandbank elsewhere."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("E2B_")}
    direct = f"127.0.0.1,{kept.get('no_proxy') or kept.get('NO_PROXY', '')}".rstrip(",")
    return {**kept, "no_proxy": direct, "NO_PROXY": direct}


def measure(bench: Bench) -> Iterator[Row]:
    servers = {"peer": bench.e2b_peer} if bench.e2b_peer else {}
    if not bench.peers_only:
        servers["sandbank"] = E2bServer(bench.server.url, bench.server.url, bench.server.api_key)
    if not servers:
        return
    large = bench.scratch / "large"
    write_random(large, mib=4 if bench.quick else 256)
    inputs = Inputs(large, zlib.crc32(large.read_bytes()), 20 if bench.quick else 500)
    step = "the first sandbox"
    try:
        with mock.patch.dict(os.environ, sdk_environment(), clear=True), ExitStack() as cleanup:
            plans = {label: works(server, inputs, cleanup) for label, server in servers.items()}
            for step, (rounds, _) in next(iter(plans.values())).items():
                sides = {label: plan[step][1] for label, plan in plans.items()}
                yield row(step, in_turn(sides, rounds=2 if bench.quick else rounds), bench.e2b_peer)
    except Exception as error:  # The SDK's errors and its transports' have no common base.
        raise BenchError(f"E2B SDK, {step}: {type(error).__name__}: {error}") from error


GROUP = Group("E2B's SDK on Sandbank, against the server at --e2b-url", (), measure, ("e2b",))
