"""What history costs after a small change, in a sandbox that wrote all of its files itself."""

from __future__ import annotations

import itertools
import os
import tarfile
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.folders import import_tar
from bench.groups.history import bytes_in
from bench.groups.start import BWRAP
from bench.measure import Row, Side, below
from bench.processes import run
from bench.server import serve
from bench.workspace import workspace, workspace_tar

if TYPE_CHECKING:
    from sandbank import Sandbox

EDITED = "repository/package_0/part_0/module_0.py"
ROUNDS = 15


def without_content(archive: Path) -> Path:
    """The same names, so that ten times the files do not take ten times the disk."""
    hollow = archive.with_name("hollow.tar")
    with tarfile.open(archive) as full, tarfile.open(hollow, "w", format=tarfile.GNU_FORMAT) as out:
        for member in full:
            member.size = 0
            out.addfile(member)
    return hollow


class Project:
    """A server of its own, and a sandbox that holds `trees` times the workspace's files."""

    def __init__(self, bench: Bench, archive: Path, trees: int) -> None:
        self.bench, self.archive, self.trees = bench, archive, trees
        self.store = bench.new_folder()
        self.edits = itertools.count()
        self.last = ""
        self.growths: list[int] = []

    @cached_property
    def box(self) -> Sandbox:
        server = serve(self.bench.new_folder(), store=self.store)
        box = self.bench.cleanup.enter_context(server).create()
        import_tar(self.archive, box, "/workspace")
        if self.trees > 1:
            hollow = without_content(self.archive)
            for number in range(1, self.trees):
                import_tar(hollow, box, f"/workspace/tree_{number}")
        self.last = box.snapshot().id
        box.fork().delete()
        os.sync()
        return box

    def edit(self) -> None:
        done = self.box.run(f"echo '# edit {next(self.edits)}' >> {EDITED}")
        expect("the exit code of the edit", done.exit_code, 0)

    def snapshot(self) -> Side:
        taken: list[str] = []
        sizes: list[int] = []

        def edit() -> None:
            self.edit()
            sizes.append(bytes_in(self.store))

        def check() -> None:
            self.growths.append(bytes_in(self.store) - sizes.pop())
            before, self.last = self.last, taken.pop()
            changed = [change.path for change in self.box.diff(before, self.last)]
            expect("what the snapshot saw change", changed, [f"/workspace/{EDITED}"])

        return Side(lambda: taken.append(self.box.snapshot().id), edit, check)

    def undo(self) -> Side:
        def check() -> None:
            saved = self.box.store.files(self.last).read(EDITED)
            expect("the restored file", self.box.files.read(EDITED), saved)

        return Side(lambda: self.box.restore(self.last), self.edit, check)

    def fork(self) -> Side:
        forks: list[Sandbox] = []

        def fork_and_run() -> None:
            forks.append(self.box.fork())
            expect("the exit code of true", forks[-1].run("true").exit_code, 0)

        def check() -> None:
            with forks.pop() as fork:
                edited = self.box.files.read(EDITED)
                expect("the edited file in the fork", fork.files.read(EDITED), edited)

        return Side(fork_and_run, self.edit, check)


def measure(bench: Bench) -> Iterator[Row]:
    archive = workspace_tar(bench.scratch, quick=bench.quick)
    project, tenfold = Project(bench, archive, 1), Project(bench, archive, 10)
    find = partial(run, "find", workspace(quick=bench.quick), "-fprintf", os.devnull, "%s %T@")
    for name, side, peer, peer_name, max_ratio in [
        ("snapshot after a one-file change", Project.snapshot, find, "find", 0.05),
        ("undo a one-file change", Project.undo, find, "find", 0.05),
        ("fork after one, and run true", Project.fork, partial(run, *BWRAP, "true"), "bwrap", 2),
    ]:
        compare = partial(bench.compare, rounds=ROUNDS)
        yield compare(name, side(project), Side(peer), peer_name=peer_name, max_ratio=max_ratio)
        if not bench.peers_only:
            name = f"{name}, 10x the files"
            yield compare(name, side(tenfold), side(project), peer_name="1x", max_ratio=1.5)
    if project.growths:
        growth = max(project.growths) / 1024
        yield below("one-file change: store grows by", growth, limit=64, unit="KiB")


GROUP = Group(
    "snapshot, undo and fork after a one-file change, against find and bubblewrap",
    ("bwrap", "find", "tar"),
    measure,
)
