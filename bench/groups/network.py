"""A download from inside a sandbox, against the same one from outside."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from bench import BenchError
from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.nginx import CURL, running_nginx
from bench.processes import run
from bench.server import serve

ADDRESS = "198.51.100.1"
SITE = f"server {{ listen {ADDRESS}:80; root files; }}"
MIN_RATE = 500
CLONE_NEWNET = 0x40000000


@contextmanager
def own_network() -> Iterator[None]:
    """Puts this thread and what it starts where `ADDRESS` is local, and all there is."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net", "rb") as before:
        if libc.unshare(CLONE_NEWNET):
            raise BenchError(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            run("ip", "link", "set", "lo", "up")
            run("ip", "address", "add", ADDRESS, "dev", "lo")
            yield
        finally:
            libc.setns(before.fileno(), CLONE_NEWNET)


def measure(bench: Bench) -> Iterator[Row]:
    size = (64 if bench.quick else 1024) << 20
    site, folder = bench.new_folder(), bench.new_folder()
    (site / "files").mkdir()
    with (site / "files/large").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(size >> 20))
    curl = [*CURL, "-o", "/dev/null", "-w", "%{size_download}", f"http://{ADDRESS}/large"]

    bench.cleanup.enter_context(own_network())
    bench.cleanup.enter_context(running_nginx(site, SITE))
    if not bench.peers_only:
        config = f'[network]\nopen = ["{ADDRESS}"]\n'
        server = bench.cleanup.enter_context(serve(folder, config=config))
        box = bench.cleanup.enter_context(server.create())
    row = bench.compare(
        f"download {size >> 20} MiB",
        Side(lambda: expect("the size", box.run(curl).stdout, str(size))),
        Side(lambda: expect("the size", int(run(*curl)), size)),
        peer_name="curl outside",
        rounds=5,
        max_ratio=3,
    )
    yield row
    if row.sandbank is not None:
        rate = size / 1000 / row.sandbank
        target = f">= {MIN_RATE} MB/s"
        yield Row(
            name="download rate", unit="MB/s", sandbank=rate, target=target, met=rate >= MIN_RATE
        )


GROUP = Group("download in a sandbox, against curl outside", ("nginx", "curl", "ip"), measure)
