"""A store that has been in use for long, beside an empty one.

Its packs and records are written here, in version 1 of the format, since a server would take
hours to make them.
"""

from __future__ import annotations

import json
import os
import random
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.steps import sh
from bench.measure import Row, Side, below
from bench.memory import peak_mib
from bench.server import Server, serve

if TYPE_CHECKING:
    from sandbank import Sandbox

# About what a step stores: a chunk, and the trees above it.
BLOBS_IN_A_PACK = 4
EMPTY_TABLE = b"\0"
# Enough for several new files of hints.
ROUNDS = 400


def digest(data: bytes) -> bytes:
    from blake3 import blake3

    return blake3(data).digest()


def pack(blobs: list[bytes]) -> bytes:
    slots = b"".join(digest(blob) + struct.pack("<II", len(blob), len(blob)) for blob in blobs)
    summed = slots + struct.pack("<II", len(slots), 1)
    return b"".join(blobs) + summed + digest(summed) + b"sandpack"


def record(number: int) -> bytes:
    """Of an empty tree. One in ten has a name."""
    info: dict[str, object] = {
        "id": f"sn{number:016x}",
        "name": None if number % 10 else f"name-{number}",
        "parent": None,
        "sandbox": None,
        "automatic": False,
        "image": "host",
        "image_fingerprint": "",
        "created_at_ms": number,
        "exclude": [],
        "skipped": [],
        "skipped_count": 0,
        "stored_bytes": 0,
    }
    root = digest(EMPTY_TABLE) * 2 + struct.pack("<IIIqI", 0o755, 0, 0, 0, 0)
    text = f"sandbank-snapshot 1\n{json.dumps({'info': info, 'root': root.hex()})}\n".encode()
    return text + digest(text).hex().encode() + b"\n"


def fill(store: Path, *, packs: int, snapshots: int) -> None:
    generator = random.Random(1)
    (store / "sandbank-store").write_text("sandbank-store 1\n")
    for group in "packs", "snapshots":
        (store / group).mkdir()
    (store / f"packs/{0:032}").write_bytes(pack([EMPTY_TABLE]))
    for _ in range(1, packs):
        blobs = [generator.randbytes(50) for _ in range(BLOBS_IN_A_PACK)]
        with open(f"{store}/packs/{generator.randbytes(16).hex()}", "wb", buffering=0) as file:
            file.write(pack(blobs))
    for number in range(snapshots):
        (store / f"snapshots/sn{number:016x}").write_bytes(record(number))
    os.sync()


def first_snapshot(bench: Bench, store: Path, cleanup: ExitStack) -> tuple[Server, Sandbox]:
    server = cleanup.enter_context(serve(bench.new_folder(), store=store))
    box = server.create()
    sh(box, "for number in $(seq 100); do echo $number >file_$number; done")
    box.snapshot(name="wanted")
    return server, box


def unjudged(name: str, value: float, unit: str) -> Row:
    return Row(name=name, unit=unit, sandbank=value, target="", met=None)


def measure(bench: Bench) -> Iterator[Row]:
    if bench.peers_only:
        return
    store, packs = bench.new_folder(), 1000 if bench.quick else 1_000_000
    fill(store, packs=packs, snapshots=packs // 10)
    with ExitStack() as once:
        took = Side(partial(first_snapshot, bench, store, once)).milliseconds()
    yield unjudged("the upgrade from version 1, once", took, "ms")

    os.sync()
    began = time.perf_counter()
    server, aged = first_snapshot(bench, store, bench.cleanup)
    took = (time.perf_counter() - began) * 1000
    yield below("a start, until the first snapshot is done", took, limit=5000, unit="ms")
    yield below("the server's peak memory by then", peak_mib(server.pid), limit=256, unit="MiB")

    def snapshot(box: Sandbox) -> Side:
        return Side(box.snapshot, partial(sh, box, "echo line >>file_5"))

    def look_up(box: Sandbox) -> Side:
        return Side(lambda: expect("the name", box.store.get("wanted").name, "wanted"))

    _, empty = first_snapshot(bench, bench.new_folder(), bench.cleanup)
    compare = partial(bench.compare, peer_name="an empty store", rounds=ROUNDS, max_ratio=1.5)
    yield compare("a look-up by name", look_up(aged), look_up(empty))
    yield compare("a snapshot after one change", snapshot(aged), snapshot(empty))
    yield unjudged("gc, of nearly every pack", Side(aged.store.gc).milliseconds(), "ms")
    yield unjudged("gc: the server's peak memory", peak_mib(server.pid), "MiB")


GROUP = Group(
    "a store with 100,000 snapshots and a million packs, against an empty one",
    (),
    measure,
    packages=("blake3",),
)
