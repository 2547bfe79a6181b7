"""Work in a mounted bucket. Every sample has a new mount, and so an empty cache."""

from __future__ import annotations

import os
import secrets
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench import MIB, memory
from bench.context import Bench, Group, expect
from bench.measure import Row, Side, versus
from bench.minio import Endpoint, minio, proxied
from bench.peer_mounts import PEERS
from bench.processes import run
from bench.workspace import write_random

if TYPE_CHECKING:
    from sandbank import Sandbox

MOUNT = "/mnt/bucket"
SMALL_BYTES = 4096
DELAY_MS = 20
ROUNDS = 3
MAX_RATIO_TO_CURL = 1.2
# A mount may need minutes. It is cut off once it has had this long, and is too slow for the target.
PATIENCE_SECONDS = 12


@dataclass(frozen=True)
class Work:
    name: str
    script: str
    """Runs in a folder with `large` and `small.tar`."""
    bucket: str | None
    """None for a new one, which must then hold `size` bytes. Else the script prints `size`."""
    size: int
    curl: tuple[str, ...] = ()


def prepare_large(bench: Bench, store: Endpoint, inputs: Path) -> list[Work]:
    mib, large = (8, "8 MiB") if bench.quick else (1024, "1 GiB")
    write_random(inputs / "large", mib=mib)
    store.make_bucket("large")
    store.curl("large/large", "--upload-file", inputs / "large")
    count_bytes = "2>&1 | tail -1 | cut -d' ' -f1"
    return [
        Work(
            f"read {large}",
            f'LC_ALL=C dd if="$MOUNT/large" of=/dev/null bs=1M {count_bytes}',
            "large",
            mib * MIB,
            ("--output", os.devnull),
        ),
        Work(
            f"write {large}",
            'dd if=large of="$MOUNT/large" bs=1M status=none',
            None,
            mib * MIB,
            ("--upload-file", str(inputs / "large")),
        ),
    ]


def prepare_small(bench: Bench, store: Endpoint, inputs: Path) -> list[Work]:
    listed, small = (2, 1) if bench.quick else (50, 20)
    for number in range(small * 100):
        path = inputs / "small" / f"d{number // 100}" / f"f{number % 100}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(SMALL_BYTES))
    run("tar", "-cf", inputs / "small.tar", "-C", inputs, "small")
    for bucket, folders in [("listed", listed), ("small", small)]:
        store.make_bucket(bucket)
        put = ["--parallel", "--parallel-max", "8", "--no-progress-meter", "--request", "PUT"]
        store.curl(f"{bucket}/d[1-{folders}]/f[1-100]", *put, "--data-binary", f"@{path}")
    shutil.rmtree(inputs / "small")
    return [
        Work(f"ls -lR of {listed * 100:,}", 'ls -lR "$MOUNT" | grep -c ^-', "listed", listed * 100),
        Work(
            f"read {small * 100:,} files",
            'find "$MOUNT" -type f -exec cat {} + | wc -c',
            "small",
            small * 100 * SMALL_BYTES,
        ),
        Work(
            f"untar {small * 100:,} files",
            'tar --no-same-owner -xf small.tar -C "$MOUNT"',
            None,
            small * 100 * SMALL_BYTES,
        ),
    ]


@contextmanager
def bucket_for(work: Work, store: Endpoint) -> Iterator[str]:
    bucket = work.bucket or f"new-{secrets.token_hex(6)}"
    if not work.bucket:
        store.make_bucket(bucket)
    os.sync()
    yield bucket
    if not work.bucket:
        store.remove_bucket(bucket)


def check(work: Work, store: Endpoint, bucket: str, output: str) -> None:
    size = int(output) if work.bucket else store.stored_bytes(bucket)
    expect(f"the amount after '{work.name}'", size, work.size)


def mount(box: Sandbox, endpoint: Endpoint, bucket: str) -> None:
    from sandbank import S3Mount

    url, key, secret = endpoint.url, endpoint.key, endpoint.secret
    box.mount(MOUNT, S3Mount(bucket, None, url, "us-east-1", key, secret, read_only=False))


def do(box: Sandbox, script: str) -> str:
    result = box.run(f"set -eo pipefail; {script}", env={"MOUNT": MOUNT})
    expect(f"the outcome of {script}", (result.exit_code, result.stderr), (0, ""))
    box.flush()
    return result.stdout


def time_sandbank(box: Sandbox, work: Work, store: Endpoint, endpoint: Endpoint) -> float:
    with bucket_for(work, store) as bucket:
        # The mount call counts too, since it may start to list the bucket.
        start = time.perf_counter()
        mount(box, endpoint, bucket)
        output = do(box, work.script)
        elapsed = time.perf_counter() - start
        check(work, store, bucket, output)
        box.unmount(MOUNT)
    return elapsed * 1000


def time_curl(work: Work, store: Endpoint, endpoint: Endpoint) -> float:
    with bucket_for(work, store) as bucket:
        return Side(lambda: endpoint.curl(f"{bucket}/large", *work.curl)).milliseconds()


@dataclass(frozen=True)
class Trial:
    bench: Bench
    inputs: Path
    store: Endpoint
    """With no proxy, for setting up and checking."""

    def rows(self, work: Work, label: str, endpoint: Endpoint, plain: Endpoint) -> Iterator[Row]:
        variants = {work.name + label: endpoint}
        if work.bucket == "listed":
            variants[f"{work.name}, plain S3{label}"] = plain
        ours: dict[str, list[float]] = {name: [] for name in variants}
        curl = []
        for _ in range(1 if self.bench.quick else ROUNDS):
            # On loopback, curl has a group of its own.
            if work.curl and endpoint != self.store:
                curl.append(time_curl(work, self.store, endpoint))
            for name, through in variants.items():
                if not self.bench.peers_only and sum(ours[name]) < PATIENCE_SECONDS * 1000:
                    ours[name].append(time_sandbank(self.bench.box, work, self.store, through))
        if curl:
            name = work.name + label
            yield versus(name, ours[name], curl, peer_name="curl", max_ratio=MAX_RATIO_TO_CURL)
        slowest = max(statistics.median(times or [0]) for times in ours.values()) / 1000
        for peer in PEERS:
            took, cut = self.time_peer(peer, work, endpoint, max(PATIENCE_SECONDS, 2.1 * slowest))
            peer_name = f"{peer}, cut off" if cut else peer
            for name, times in ours.items():
                yield versus(name, times, [took], peer_name=peer_name, max_ratio=0.5)

    def time_peer(
        self, peer: str, work: Work, endpoint: Endpoint, seconds: float
    ) -> tuple[float, bool]:
        folder, many_writes = self.bench.new_folder(), not (work.bucket or work.curl)
        with (
            bucket_for(work, self.store) as bucket,
            PEERS[peer](folder, endpoint, bucket, many_writes) as mounted,
        ):
            start = time.perf_counter()
            output = mounted.run(work.script, self.inputs, seconds=seconds)
            elapsed = min(time.perf_counter() - start, seconds)
            if output is not None:
                check(work, self.store, bucket, output)
        shutil.rmtree(folder)
        return elapsed * 1000, output is None


def send_inputs(inputs: Path, box: Sandbox) -> None:
    box.files.upload(inputs, ".")


def use_one_mount(store: Endpoint, works: list[Work], box: Sandbox) -> None:
    """Reads the large object, then writes as much again and the small files beside it."""
    mount(box, store, "large")
    read, write, *_, untar = works
    for work in (read, write, untar):
        do(box, work.script)


def measure(bench: Bench) -> Iterator[Row]:
    inputs = bench.new_folder()
    inputs.chmod(0o755)
    with minio(bench.new_folder()) as store:
        works = prepare_large(bench, store, inputs) + prepare_small(bench, store, inputs)
        if not bench.peers_only:
            send_inputs(inputs, bench.box)
        trial = Trial(bench, inputs, store)
        with (
            proxied(bench.new_folder(), store, delay_ms=0, hide_minio=True) as plain,
            proxied(bench.new_folder(), store, delay_ms=DELAY_MS, hide_minio=False) as far,
            proxied(bench.new_folder(), store, delay_ms=DELAY_MS, hide_minio=True) as far_plain,
        ):
            for work in works:
                yield from trial.rows(work, "", store, plain)
            for work in works:
                yield from trial.rows(work, f", +{DELAY_MS} ms", far, far_plain)
        use, fill = partial(use_one_mount, store, works), partial(send_inputs, inputs)
        yield from memory.growth(bench, "one mount", use, limit_mib=256, fill=fill, client=False)


GROUP = Group(
    "read, write and list a bucket, near and far, against s3fs, rclone and curl",
    ("curl", "fusermount3", "minio", "nginx", "nsenter", "rclone", "s3fs", "tar", "unshare"),
    measure,
)
