"""From nothing to a finished command, and a command in a sandbox that is there."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.small_files import shell_transport
from bench.measure import Row, Side
from bench.processes import run
from bench.server import Server, serve

if TYPE_CHECKING:
    from sandbank import Sandbox

BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]


def run_true(box: Sandbox, command: str | list[str] = "true") -> None:
    expect("the exit code of true", box.run(command).exit_code, 0)


def create_and_run(server: Server, spares: int) -> Side:
    """Each sample ends with the spares in place again, so that their start slows neither side."""
    boxes: list[Sandbox] = []

    def work() -> None:
        boxes.append(server.create())
        run_true(boxes[-1])

    def clear_up() -> None:
        boxes.pop().delete()
        server.await_spares(spares)

    return Side(work, after=clear_up)


def measure(bench: Bench) -> Iterator[Row]:
    compare = partial(bench.compare, max_ratio=1)
    for name, spares, most in [("from a spare", 2, 1), ("with no spare", 0, 1.2)]:
        ours = Side(lambda: None)
        if not bench.peers_only:
            server = serve(bench.new_folder(), config=f"spare_sandboxes = {spares}")
            ours = create_and_run(bench.cleanup.enter_context(server), spares)
        peer = Side(partial(run, *BWRAP, "true"))
        name = f"create and run true, {name}"
        yield compare(name, ours, peer, peer_name="bwrap", rounds=50, max_ratio=most)

    with shell_transport() as enter:
        peer = Side(partial(run, *enter, "sh", "-c", "true"))
        compare = partial(compare, peer=peer, peer_name="nsenter and sh", rounds=200)
        yield compare("run true, by bash", Side(lambda: run_true(bench.box)))
        yield compare("run true, by sh", Side(lambda: run_true(bench.box, ["sh", "-c", "true"])))


GROUP = Group(
    "create a sandbox and run `true`, against bubblewrap and nsenter",
    ("bwrap", "nsenter", "unshare"),
    measure,
)
