"""What a group of benchmarks is given. Each group gets a new server and a new scratch folder."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bench import BenchError
from bench.measure import Row, Side, compare
from bench.server import Server, serve

if TYPE_CHECKING:
    from sandbank import Sandbox


@dataclass(frozen=True)
class E2bServer:
    api_url: str
    sandbox_url: str
    api_key: str = field(repr=False)
    template: str | None = None


@dataclass
class Bench:
    quick: bool
    peers_only: bool
    scratch: Path
    """On the same filesystem as the server's data."""
    cleanup: ExitStack
    e2b_peer: E2bServer | None = None

    @cached_property
    def server(self) -> Server:
        return self.cleanup.enter_context(serve(self.new_folder()))

    @cached_property
    def box(self) -> Sandbox:
        return self.cleanup.enter_context(self.server.create())

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def compare(
        self, name: str, ours: Side, peer: Side, *, peer_name: str, rounds: int, max_ratio: float
    ) -> Row:
        return compare(
            name,
            None if self.peers_only else ours,
            peer,
            peer_name=peer_name,
            rounds=2 if self.quick else rounds,
            max_ratio=max_ratio,
        )


@dataclass(frozen=True)
class Group:
    summary: str
    programs: tuple[str, ...]
    run: Callable[[Bench], Iterator[Row]]
    packages: tuple[str, ...] = ()
    """Python packages, of those that tests/requirements.txt pins."""


@contextmanager
def open_bench(
    *, quick: bool, peers_only: bool, e2b_peer: E2bServer | None = None
) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="sandbank-bench-") as scratch, ExitStack() as cleanup:
        yield Bench(quick, peers_only, Path(scratch), cleanup, e2b_peer)


def expect(what: str, actual: object, expected: object) -> None:
    """A time counts only if the work was done."""
    if actual != expected:
        raise BenchError(f"{what} is {actual!r:.200}, not {expected!r:.200}")
