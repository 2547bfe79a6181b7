"""Two nodes on this machine, with a real API server, and MinIO as their store."""

from __future__ import annotations

import filecmp
import os
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.context import Bench, Group, expect
from bench.groups.folders import count_members, import_tar
from bench.kubernetes import kubernetes
from bench.measure import Row, Side, versus
from bench.minio import minio
from bench.prepare import find_program
from bench.server import Server, serve
from bench.workspace import workspace_tar, write_random

CONFIG = """
spare_sandboxes = 0
store = "s3://store"
[store_options]
endpoint = "{store.url}"
region = "us-east-1"
access_key_id = "{store.key}"
secret_access_key = "{store.secret}"
[cluster]
name = "sandbank"
node = "node-{number}"
listen = "127.0.0.1:0"
snapshot_interval = "1h"
"""


class Nodes:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.count = bench, 0
        programs = Path(find_program("kube-apiserver") or "").parent
        api = bench.cleanup.enter_context(kubernetes(programs, bench.new_folder()))
        self.store = bench.cleanup.enter_context(minio(bench.new_folder()))
        self.store.make_bucket("store")
        kubeconfig = str(api.kubeconfig("bench", api.install("bench")))
        self.env = {"KUBECONFIG": kubeconfig, "SANDBANK_API_KEY": secrets.token_hex(24)}

    def start(self, cleanup: ExitStack) -> Server:
        """Each has a new data folder, and so no layer."""
        self.count += 1
        config = CONFIG.format(store=self.store, number=self.count)
        return cleanup.enter_context(serve(self.bench.new_folder(), config=config, env=self.env))


def forwarding(bench: Bench, nodes: Nodes) -> Iterator[Row]:
    mib, size = (8, "8 MiB") if bench.quick else (1024, "1 GiB")
    source, copy = bench.scratch / "source", bench.scratch / "copy"
    write_random(source, mib=mib)
    compare = partial(bench.compare, peer_name="direct")
    with ExitStack() as cleanup:
        box = nodes.start(cleanup).create()
        ways = nodes.start(cleanup).connect(box.id).files, box.files
        cleanup.callback(box.delete)
        box.files.write("small", bytes(1024))
        reads = [Side(partial(files.read, "small")) for files in ways]
        yield compare("forwarded read of 1 KiB", reads[0], reads[1], rounds=500, max_ratio=2.5)

        def remove() -> None:
            box.run("rm -f large")
            os.sync()

        def check() -> None:
            expect("whether the download equals the upload", filecmp.cmp(source, copy, False), True)
            copy.unlink()

        ups = [Side(partial(files.upload, source, "large"), remove) for files in ways]
        yield compare(f"forwarded upload of {size}", ups[0], ups[1], rounds=5, max_ratio=1.5)
        downs = [Side(partial(files.download, "large", copy), os.sync, check) for files in ways]
        yield compare(f"forwarded download of {size}", downs[0], downs[1], rounds=5, max_ratio=1.5)


def draining(bench: Bench, nodes: Nodes) -> Iterator[Row]:
    archive = workspace_tar(bench.scratch, quick=bench.quick)
    members, snapshot = count_members(archive), None
    drains: list[float] = []
    starts: list[float] = []
    for _ in range(4):
        with ExitStack() as cleanup:
            old = nodes.start(cleanup)
            os.sync()
            began = time.perf_counter()
            box = old.create(snapshot)
            box.run("true")
            if snapshot:
                starts.append((time.perf_counter() - began) * 1000)
            else:
                import_tar(archive, box, "/workspace")
                snapshot = box.snapshot().id
            box.files.write("last", "the change that the drain must save")
            moved = nodes.start(cleanup).connect(box.id)
            first = moved.info().node
            os.sync()
            began = time.perf_counter()
            os.kill(old.pid, signal.SIGTERM)
            while moved.info().node == first:
                time.sleep(0.002)
            moved.run("true")
            drains.append((time.perf_counter() - began) * 1000)
            expect(
                "the number of files",
                int(moved.run("find . -printf x | wc -c").stdout),
                members + 1,
            )
            moved.delete()
    name = "from SIGTERM until the workspace runs on another node"
    yield versus(name, drains[1:], starts, peer_name="a cold start", max_ratio=1.5)


def measure(bench: Bench) -> Iterator[Row]:
    if not bench.peers_only:
        nodes = Nodes(bench)
        yield from forwarding(bench, nodes)
        yield from draining(bench, nodes)


GROUP = Group(
    "requests through another node, and a drain",
    ("curl", "etcd", "helm", "kube-apiserver", "minio", "openssl", "tar"),
    measure,
)
