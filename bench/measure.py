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


def in_turn(sides: dict[str, Side], *, rounds: int) -> dict[str, list[float]]:
    """Each side's times, after one round to warm up. Who goes first changes with each round."""
    order = list(sides)
    samples: dict[str, list[float]] = {label: [] for label in order}
    for _ in range(1 + rounds):
        for label in order:
            samples[label].append(sides[label].milliseconds())
        order.reverse()
    return {label: times[1:] for label, times in samples.items()}


def compare(
    name: str, ours: Side | None, peer: Side, *, peer_name: str, rounds: int, max_ratio: float
) -> Row:
    samples = in_turn({"peer": peer, **({"sandbank": ours} if ours else {})}, rounds=rounds)
    timed = samples.get("sandbank", [])
    return versus(name, timed, samples["peer"], peer_name=peer_name, max_ratio=max_ratio)


def versus(
    name: str, ours: list[float], peer: list[float], *, peer_name: str, max_ratio: float
) -> Row:
    """Compares the medians of samples in milliseconds. `ours` may be empty."""
    median, peer_median = statistics.median(ours) if ours else None, statistics.median(peer)
    ratio = None if median is None else median / peer_median
    return Row(
        name=name,
        unit="ms",
        sandbank=median,
        peer_name=peer_name,
        peer=peer_median,
        ratio=ratio,
        target=f"<= {max_ratio:.3g}x",
        met=None if ratio is None else ratio <= max_ratio,
        samples={"peer": peer, **({"sandbank": ours} if ours else {})},
    )


def below(name: str, value: float, *, limit: float, unit: str) -> Row:
    """A figure that has a limit of its own instead of a peer."""
    target = f"< {limit:g} {unit}"
    return Row(name=name, unit=unit, sandbank=value, target=target, met=value < limit)
