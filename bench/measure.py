"""Rows of results, and the timing of two sides in turn."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


def nothing() -> None:
    pass


@dataclass(frozen=True)
class Side:
    """One way to do a piece of work. Only `work` is timed."""

    work: Callable[[], object]
    before: Callable[[], object] = nothing
    after: Callable[[], object] = nothing

    def milliseconds(self) -> float:
        self.before()
        start = time.perf_counter()
        self.work()
        elapsed = time.perf_counter() - start
        self.after()
        return elapsed * 1000


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    unit: str
    sandbank: float | None
    target: str
    met: bool | None
    peer_name: str | None = None
    peer: float | None = None
    ratio: float | None = None
    samples: dict[str, list[float]] = field(default_factory=dict)


def compare(
    name: str, ours: Side | None, peer: Side, *, peer_name: str, rounds: int, max_ratio: float
) -> Row:
    """Compares medians, after one round to warm up. Who goes first changes with each round."""
    sides = [("peer", peer), *([("sandbank", ours)] if ours else [])]
    samples: dict[str, list[float]] = {label: [] for label, _ in sides}
    for _ in range(1 + rounds):
        for label, side in sides:
            samples[label].append(side.milliseconds())
        sides.reverse()
    samples = {label: times[1:] for label, times in samples.items()}
    medians = {label: statistics.median(times) for label, times in samples.items()}
    ratio = medians["sandbank"] / medians["peer"] if ours else None
    return Row(
        name=name,
        unit="ms",
        sandbank=medians.get("sandbank"),
        peer_name=peer_name,
        peer=medians["peer"],
        ratio=ratio,
        target=f"<= {max_ratio:g}x",
        met=None if ratio is None else ratio <= max_ratio,
        samples=samples,
    )


def below(name: str, value: float, *, limit: float, unit: str) -> Row:
    """A figure that has a limit of its own instead of a peer."""
    target = f"< {limit:g} {unit}"
    return Row(name=name, unit=unit, sandbank=value, target=target, met=value < limit)
