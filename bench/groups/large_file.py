"""One large file each way. Dirty pages are written out before each sample, so none is inherited."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench import memory
from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.nginx import CURL, nginx
from bench.processes import run
from bench.workspace import write_random

if TYPE_CHECKING:
    from sandbank import Sandbox

REMOTE = "large"


def upload(source: Path, box: Sandbox) -> None:
    box.files.upload(source, REMOTE)


def download(copy: Path, box: Sandbox) -> None:
    box.files.download(REMOTE, copy)


def measure(bench: Bench) -> Iterator[Row]:
    mib, size = (8, "8 MiB") if bench.quick else (1024, "1 GiB")
    source, copy = bench.scratch / "source", bench.scratch / "copy"
    write_random(source, mib=mib)
    compare = partial(bench.compare, peer_name="nginx and curl", rounds=5, max_ratio=1.05)

    def remove_remote() -> None:
        if bench.box.files.exists(REMOTE):
            bench.box.files.remove(REMOTE)
        os.sync()

    def check_and_remove_copy() -> None:
        expect("whether the download equals the upload", filecmp.cmp(source, copy, False), True)
        copy.unlink()

    with nginx(bench.new_folder()) as (url, served):
        put = partial(run, *CURL, "--upload-file", source, f"{url}/{REMOTE}")
        get = partial(run, *CURL, "--output", copy, f"{url}/{REMOTE}")

        def remove_served() -> None:
            (served / REMOTE).unlink(missing_ok=True)
            os.sync()

        yield compare(
            f"upload {size}, new file",
            Side(lambda: upload(source, bench.box), remove_remote),
            Side(put, remove_served),
        )
        yield compare(
            f"upload {size}, overwrite in place",
            Side(lambda: upload(source, bench.box), os.sync),
            Side(put, os.sync),
        )
        yield compare(
            f"upload {size}, overwrite by replacing",
            Side(lambda: bench.box.files.upload(source, REMOTE, overwrite="replace"), os.sync),
            Side(put, os.sync),
        )
        yield compare(
            f"download {size}",
            Side(lambda: download(copy, bench.box), os.sync, check_and_remove_copy),
            Side(get, os.sync, check_and_remove_copy),
        )

    send, fetch = partial(upload, source), partial(download, copy)
    yield from memory.growth(bench, f"upload {size}", send, limit_mib=32)
    yield from memory.growth(bench, f"download {size}", fetch, limit_mib=32, fill=send)


GROUP = Group("upload and download 1 GiB, against nginx with curl", ("nginx", "curl"), measure)
