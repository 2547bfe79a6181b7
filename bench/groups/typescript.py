"""The TypeScript SDK, installed from its tarball, in a Node process that waits for orders."""

from __future__ import annotations

import filecmp
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench import REPOSITORY, WORK, BenchError
from bench.context import Bench, Group, expect
from bench.groups.e2b_sdk import sdk_environment
from bench.measure import Row, Side, below, versus
from bench.processes import run, stopping
from bench.workspace import write_random

E2B = "e2b@2.52.0"
PROJECT = WORK / "typescript"
NPM = ("npm", "--loglevel=error", "--no-audit", "--no-fund", "--no-update-notifier")

Order = Callable[[str], tuple[float, float]]
"""Has Node do the named work. Gives its milliseconds, and the MiB by which the process grew."""


def install() -> None:
    package = REPOSITORY / "typescript"
    shutil.rmtree(PROJECT, ignore_errors=True)
    PROJECT.mkdir(parents=True)
    if not (package / "node_modules").exists():
        run(*NPM, "ci", "--prefix", package)
    run(*NPM, "pack", package, "--pack-destination", PROJECT)
    run(*NPM, "install", "--prefix", PROJECT, "--ignore-scripts", E2B, *PROJECT.glob("*.tgz"))
    shutil.copy(Path(__file__).with_suffix(".mjs"), PROJECT)


@contextmanager
def node(bench: Bench, source: Path, copy: Path) -> Iterator[Order]:
    url, key = bench.server.url, bench.server.api_key
    ours = {"SANDBANK_URL": url, "SANDBANK_API_KEY": key}
    theirs = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
    theirs["E2B_DOMAIN"] = url.removeprefix("http://")
    process = subprocess.Popen(
        ["node", PROJECT / "typescript.mjs", bench.box.id, source, copy],
        env=sdk_environment() | ours | theirs,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def order(name: str) -> tuple[float, float]:
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(f"{name}\n".encode())
        process.stdin.flush()
        if not (answer := process.stdout.readline().split()):
            raise BenchError(f"Node failed at {name}")
        return float(answer[0]), float(answer[1])

    with stopping(process):
        yield order


def measure(bench: Bench) -> Iterator[Row]:
    if bench.peers_only:
        return
    install()
    mib, size = (8, "8 MiB") if bench.quick else (1024, "1 GiB")
    source, copy, files = bench.scratch / "source", bench.scratch / "copy", bench.box.files
    write_random(source, mib=mib)

    def remove_remote() -> None:
        files.remove("large", missing_ok=True)
        os.sync()

    def check_and_remove_copy() -> None:
        expect("whether the download equals the upload", filecmp.cmp(source, copy, False), True)
        copy.unlink()

    pythons = {
        "upload": Side(lambda: files.upload(source, "large"), remove_remote),
        "download": Side(lambda: files.download("large", copy), os.sync, check_and_remove_copy),
    }
    for name, python in pythons.items():
        with node(bench, source, copy) as order:
            # First, since memory that an earlier call left in the allocator would hide growth.
            growth = order(name)[1]
            ours, row = Side(partial(order, name), python.before, python.after), f"{name} {size}"
            yield bench.compare(
                f"TypeScript: {row}", ours, python, peer_name="Python", rounds=5, max_ratio=1.3
            )
        yield below(f"TypeScript: {row}: client grows by", growth, limit=64, unit="MiB")

    with node(bench, source, copy) as order:
        order("connect e2b")
        rounds = 2 if bench.quick else 500
        pairs = [(order("read")[0], order("read e2b")[0]) for _ in range(2 * rounds)]
    # The first half warms up the compiler.
    reads, peers = ([pair[side] for pair in pairs[rounds:]] for side in (0, 1))
    yield versus("TypeScript: read 1 KiB", reads, peers, peer_name="E2B's SDK", max_ratio=0.7)


GROUP = Group("the TypeScript SDK, against Python's and E2B's", ("node", "npm"), measure)
