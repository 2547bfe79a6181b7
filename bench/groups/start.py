"""From nothing to a finished command."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.processes import run

if TYPE_CHECKING:
    from sandbank import Sandbox

BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]


def measure(bench: Bench) -> Iterator[Row]:
    boxes: list[Sandbox] = []

    def create_and_run() -> None:
        boxes.append(bench.server.create())
        expect("the exit code of true", boxes[-1].run("true").exit_code, 0)

    yield bench.compare(
        "create and run true",
        Side(create_and_run, after=lambda: boxes.pop().delete()),
        Side(lambda: run(*BWRAP, "true")),
        peer_name="bwrap",
        rounds=50,
        max_ratio=3,
    )


GROUP = Group("create a sandbox and run `true`, against bubblewrap", ("bwrap",), measure)
