"""A sandbox's limits and lifetime, and what it uses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias, TypedDict

from sandbank import _native
from sandbank._options import _refuse_unknown
from sandbank._secrets import Secret, secret_requests
from sandbank._types import OnTimeout, Reply, _time

AnyOnTimeout: TypeAlias = OnTimeout | Literal["delete", "pause", "stop"]


class Settings(TypedDict, total=False):
    """What `update` can change."""

    metadata: Mapping[str, str]
    """Replaces all of the metadata."""
    env: Mapping[str, str | None]
    """For commands that start from now on. None removes a variable."""
    secrets: Mapping[str, Secret | None]
    """Adds or changes these, and leaves the others. None removes a secret."""
    memory: int | str
    cpus: float
    processes: int
    on_timeout: AnyOnTimeout
    auto_resume: bool
    retention: float | None
    track: bool
    """Whether every command and file call from now on is a step of the log."""


def size(amount: int | str | None) -> int | None:
    return _native.parse_size(amount) if isinstance(amount, str) else amount


def update_request(settings: Settings, present: Callable[[], Reply]) -> dict[str, object]:
    """`present` describes the sandbox. It is called only if a part of its lifetime changes."""
    _refuse_unknown(settings, Settings.__optional_keys__)
    lifetime = {
        name: value
        for name, value in settings.items()
        if name in ("on_timeout", "auto_resume", "retention")
    }
    return {
        "metadata": dict(settings["metadata"]) if "metadata" in settings else None,
        "env": dict(settings.get("env", {})),
        "track": settings.get("track"),
        "secrets": secret_requests(settings.get("secrets")),
        "limits": {
            "memory": size(settings.get("memory")),
            "cpus": settings.get("cpus"),
            "processes": settings.get("processes"),
        },
        "lifetime": present()["lifetime"] | lifetime if lifetime else None,
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """One moment's use. Sizes are bytes. A total is the sandbox's limit, or else the machine's."""

    time: datetime
    cpus_used: float
    """Cores' worth of processor time, on average since the sample before."""
    cpus_total: float
    memory_used: int
    memory_cached: int
    """Files that the kernel can drop from memory. They are not in `memory_used`."""
    memory_total: int
    disk_used: int
    """Of its own disk. Without a `disk` limit, of the filesystem that it shares with others."""
    disk_total: int


def sample(reply: Reply) -> Metrics:
    figures = {name: reply[name] for name in Metrics.__slots__ if name != "time"}
    return Metrics(time=_time(reply["at_ms"]), **figures)
