"""The reference workspace as a tar file, in and out.

Each import goes to a new folder, and none is removed until the end: ext4 is slow to reuse the
inodes of files that were just deleted, which would penalise whoever went next.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench import memory
from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.processes import run
from bench.workspace import workspace_tar

if TYPE_CHECKING:
    from sandbank import Sandbox

FIRST = "copy-0"


def import_tar(archive: Path, box: Sandbox, folder: str = FIRST) -> None:
    with archive.open("rb") as source:
        box.files.import_tar(folder, source)


def export_tar(archive: Path, box: Sandbox) -> None:
    with archive.open("wb") as into:
        box.files.export_tar(FIRST, into)


def count_members(archive: Path) -> int:
    return run("tar", "-tf", archive).count(b"\n")


def measure(bench: Bench) -> Iterator[Row]:
    archive = workspace_tar(bench.scratch, quick=bench.quick)
    members, exported = count_members(archive), bench.scratch / "exported.tar"
    our_folders = (f"copy-{number}" for number in itertools.count())
    peer_folders: list[Path] = []

    def untar() -> None:
        peer_folders.append(bench.new_folder())
        # Sandbank restores modes, but not owners.
        run("tar", "-xpf", archive, "--no-same-owner", "-C", peer_folders[-1])

    def check_and_remove_export() -> None:
        expect("the number of exported members", count_members(exported), members)
        exported.unlink()

    yield bench.compare(
        "import the workspace",
        Side(lambda: import_tar(archive, bench.box, next(our_folders)), os.sync),
        Side(untar, os.sync),
        peer_name="GNU tar",
        rounds=5,
        max_ratio=0.7,
    )
    retar = partial(run, "tar", "-cf", exported, "-C", peer_folders[0], ".")
    yield bench.compare(
        "export the workspace",
        Side(lambda: export_tar(exported, bench.box), os.sync, check_and_remove_export),
        Side(retar, os.sync, check_and_remove_export),
        peer_name="GNU tar",
        rounds=5,
        max_ratio=1.0,
    )

    send, fetch = partial(import_tar, archive), partial(export_tar, exported)
    yield from memory.growth(bench, "import", send, limit_mib=64)
    yield from memory.growth(bench, "export", fetch, limit_mib=64, fill=send)


GROUP = Group("import and export the reference workspace, against GNU tar", ("tar",), measure)
