"""Undo and merge, against a shadow git repository: one kept outside the tree, that holds it all."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.changes import without_content
from bench.groups.folders import import_tar
from bench.measure import Row, Side
from bench.processes import run
from bench.server import serve
from bench.workspace import workspace_tar

if TYPE_CHECKING:
    from sandbank import Sandbox

FILES = [f"repository/package_{n % 12}/part_{n}/module_{n}.py" for n in range(11)]
OURS, THEIRS = FILES[0], FILES[1:]
ROUNDS = 9
numbers = itertools.count()


def new_line() -> str:
    return f"# edit {next(numbers)}\n"


class Project:
    """A server of its own, and a tracked sandbox that holds `trees` times the workspace's files."""

    def __init__(self, bench: Bench, archive: Path, trees: int) -> None:
        self.bench, self.archive, self.trees = bench, archive, trees

    @cached_property
    def box(self) -> Sandbox:
        box = self.bench.cleanup.enter_context(serve(self.bench.new_folder())).create()
        import_tar(self.archive, box, "/workspace")
        if self.trees > 1:
            hollow = without_content(self.archive)
            for number in range(1, self.trees):
                import_tar(hollow, box, f"/workspace/tree_{number}")
        box.update(track=True)
        box.fork().delete()
        os.sync()
        return box

    @staticmethod
    def append(box: Sandbox, paths: list[str]) -> None:
        done = box.run(["tee", "-a", *paths], stdin=new_line())
        expect("the exit code of the edit", done.exit_code, 0)

    def undo(self) -> Side:
        texts: list[str] = []

        def edit() -> None:
            texts.append(self.box.files.read(OURS))
            self.append(self.box, [OURS])

        def check() -> None:
            expect("the file after the undo", self.box.files.read(OURS), texts.pop())

        return Side(lambda: self.box.undo(), edit, check)

    def merge(self) -> Side:
        forks: list[Sandbox] = []

        def edit() -> None:
            forks.append(self.box.fork())
            self.append(forks[-1], THEIRS)
            self.append(self.box, [OURS])

        def check() -> None:
            with forks.pop() as fork:
                for path in THEIRS:
                    expect("a merged file", self.box.files.read(path), fork.files.read(path))

        return Side(lambda: self.box.merge(forks[-1]), edit, check)


class Shadow:
    """As in a tracked sandbox, the edits are committed already. The timed work first looks for
    later changes, which it must not lose, and ends with a commit."""

    def __init__(self, bench: Bench, archive: Path) -> None:
        self.ours, self.theirs, self.repository = (bench.new_folder() for _ in range(3))
        # Git would not look inside another repository.
        run("tar", "-xf", archive, "--no-same-owner", "--exclude=.git", "-C", self.ours)
        self.git(self.ours, "init", "-qb", "main", f"--separate-git-dir={self.repository}")
        self.commit(self.ours)
        self.git(self.ours, "worktree", "add", "-qb", "fork", str(self.theirs))
        os.sync()

    @staticmethod
    def git(tree: Path, *arguments: str) -> None:
        clean = [f"--unset={name}" for name in os.environ if name.startswith("GIT_")]
        clean += [f"GIT_CONFIG_{which}={os.devnull}" for which in ("GLOBAL", "SYSTEM")]
        settings = ["user.name=Bench", "user.email=bench@example.org", "gc.auto=0"]
        options = [word for setting in settings for word in ("-c", setting)]
        run("env", *clean, "git", "-C", tree, *options, *arguments)

    def commit(self, tree: Path) -> None:
        self.git(tree, "add", "-Af")
        self.git(tree, "commit", "-qm", "A step")

    def append(self, tree: Path, paths: list[str]) -> None:
        for path in paths:
            with (tree / path).open("a") as file:
                file.write(new_line())
        self.commit(tree)

    def undo(self) -> Side:
        texts: list[str] = []

        def edit() -> None:
            texts.append((self.ours / OURS).read_text())
            self.append(self.ours, [OURS])

        def work() -> None:
            self.git(self.ours, "add", "-Af")
            self.git(self.ours, "revert", "--no-edit", "HEAD")

        def check() -> None:
            expect("the file after git's revert", (self.ours / OURS).read_text(), texts.pop())

        return Side(work, edit, check)

    def merge(self) -> Side:
        def edit() -> None:
            self.git(self.theirs, "reset", "-q", "--hard", "main")
            self.append(self.theirs, THEIRS)
            self.append(self.ours, [OURS])

        def work() -> None:
            for tree in (self.theirs, self.ours):
                self.git(tree, "add", "-Af")
            self.git(self.ours, "merge", "-q", "--no-edit", "fork")

        def check() -> None:
            for path in THEIRS:
                merged, wanted = ((tree / path).read_text() for tree in (self.ours, self.theirs))
                expect("a file that git merged", merged, wanted)

        return Side(work, edit, check)


def measure(bench: Bench) -> Iterator[Row]:
    archive = workspace_tar(bench.scratch, quick=bench.quick)
    project, tenfold = Project(bench, archive, 1), Project(bench, archive, 10)
    shadow = Shadow(bench, archive)
    for name, side, peer in [
        ("undo a one-file step", Project.undo, shadow.undo()),
        ("merge a ten-file fork", Project.merge, shadow.merge()),
    ]:
        ours = side(project)
        yield bench.compare(name, ours, peer, peer_name="shadow git", rounds=ROUNDS, max_ratio=0.1)
        if not bench.peers_only:
            name, larger = f"{name}, 10x the files", side(tenfold)
            yield bench.compare(name, larger, ours, peer_name="1x", rounds=ROUNDS, max_ratio=1.5)


GROUP = Group(
    "undo a step and merge a fork, against a shadow git repository", ("git", "tar"), measure
)
