"""Snapshots of the reference workspace, and sandboxes that start from them.

As in the `folders` group, no unpacked tree is removed until the end.
"""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench import memory
from bench.context import Bench, Group, expect
from bench.groups.folders import count_members, import_tar
from bench.measure import Row, Side
from bench.processes import run
from bench.server import Server, serve
from bench.workspace import workspace, workspace_tar

if TYPE_CHECKING:
    from sandbank import Sandbox


def take_snapshot(box: Sandbox) -> str:
    return box.snapshot().id


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Project:
    """A server with an empty store, and a sandbox that holds the workspace."""

    def __init__(self, bench: Bench, archive: Path, cleanup: ExitStack) -> None:
        self.store = bench.new_folder()
        self.server = cleanup.enter_context(serve(bench.new_folder(), store=self.store))
        self.box = self.server.create()
        self.snapshots: list[str] = []
        import_tar(archive, self.box, "/workspace")
        os.sync()

    def snapshot(self) -> None:
        self.snapshots.append(take_snapshot(self.box))


class History:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.folder = workspace(quick=bench.quick)
        self.archive = workspace_tar(bench.scratch, quick=bench.quick)

    @cached_property
    def project(self) -> Project:
        """With its first snapshot taken. Its server is stopped, since a change journal slows
        whatever makes files on the same filesystem."""
        with ExitStack() as cleanup:
            project = Project(self.bench, self.archive, cleanup)
            project.snapshot()
        os.sync()
        return project

    def first_snapshot(self) -> Iterator[Row]:
        projects: list[Project] = []
        this_round = self.bench.cleanup.enter_context(ExitStack())
        repository, password = self.bench.scratch / "restic", self.bench.scratch / "password"
        password.write_text(secrets.token_hex(16))
        options = ["--quiet", "--no-cache", "--repo", repository, "--password-file", password]
        settings = [f"--unset={name}" for name in os.environ if name.startswith("RESTIC_")]
        restic = partial(run, "env", *settings, "restic", *map(str, options))

        def prepare_ours() -> None:
            projects.append(Project(self.bench, self.archive, this_round))

        def check_ours() -> None:
            project = projects.pop()
            # No store can hold the random bytes in less.
            least = (self.folder / "data.bin").stat().st_size
            expect("whether the store holds the data", bytes_in(project.store) > least, True)
            this_round.close()
            shutil.rmtree(project.store)

        def prepare_restic() -> None:
            restic("init")
            os.sync()

        yield self.bench.compare(
            "first snapshot",
            Side(lambda: projects[-1].snapshot(), prepare_ours, check_ours),
            Side(
                partial(restic, "backup", self.folder),
                prepare_restic,
                partial(shutil.rmtree, repository),
            ),
            peer_name="restic",
            rounds=3,
            max_ratio=0.15,
        )
        fill = partial(import_tar, self.archive, folder="/workspace")
        yield from memory.growth(
            self.bench, "first snapshot", take_snapshot, limit_mib=150, fill=fill, client=False
        )

    def cold_start(self) -> Iterator[Row]:
        servers: list[Server] = []
        boxes: list[Sandbox] = []
        this_round = self.bench.cleanup.enter_context(ExitStack())
        members = count_members(self.archive)

        def start_server() -> None:
            server = serve(self.bench.new_folder(), store=self.project.store)
            servers.append(this_round.enter_context(server))
            os.sync()

        def check() -> None:
            with this_round:
                count = int(boxes.pop().run("find . -printf x | wc -c").stdout)
                expect("the number of files in the sandbox", count, members)

        def untar() -> None:
            run("tar", "-xpf", self.archive, "--no-same-owner", "-C", self.bench.new_folder())

        yield self.bench.compare(
            "start from a snapshot, cold cache",
            Side(lambda: boxes.append(self.start(servers.pop())), start_server, check),
            Side(untar, os.sync),
            peer_name="GNU tar",
            rounds=3,
            max_ratio=0.8,
        )

    def start(self, server: Server) -> Sandbox:
        """From the newest snapshot, to a finished command."""
        box = server.create(snapshot=self.project.snapshots[-1])
        expect("the exit code of true", box.run("true").exit_code, 0)
        return box


def measure(bench: Bench) -> Iterator[Row]:
    history = History(bench)
    yield from history.first_snapshot()
    yield from history.cold_start()


GROUP = Group(
    "snapshot the reference workspace and start from that, against restic and GNU tar",
    ("restic", "tar"),
    measure,
)
