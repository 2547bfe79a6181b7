"""The values that the history calls take and give."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeAlias

from sandbank._network import Network
from sandbank._types import (
    ChangeKind,
    CommandInfo,
    FileKind,
    LogKind,
    NoiseKind,
    Reply,
    Skipped,
    _path,
    _time,
    command_info,
    skipped,
)

_MAX_NAMED_PLACES = 3
# A few temporary files or logs are often what a command was run for, so they are listed.
_MAX_UNFOLDED = 5


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Snapshot:
    """Describes a snapshot. Two are equal if their ids are."""

    id: str
    name: str | None
    parent: str | None
    """The id of the snapshot that the sandbox last took, was restored to, or started from."""
    sandbox: str | None
    """The id of the sandbox that it was taken of. None for an import."""
    automatic: bool
    """Taken by another call for its own needs, and removed in time."""
    image: str
    created: datetime
    exclude: list[str]
    skipped: list[Skipped]
    """The first 10,000 things left out, by absolute path."""
    skipped_count: int
    stored_bytes: int
    """How much the store grew by."""
    expires: datetime | None = None
    """When its retention ends."""
    network: Network | None = None
    """The rules that it was taken under, if they closed anything."""

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Snapshot) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Snapshot {self.id}{'' if self.name is None else f' {self.name!r}'}>"


AnySnapshot: TypeAlias = Snapshot | str


def snapshot_info(reply: Reply) -> Snapshot:
    return Snapshot(
        id=reply["id"],
        name=reply["name"],
        parent=reply["parent"],
        sandbox=reply["sandbox"],
        automatic=reply["automatic"],
        image=reply["image"],
        created=_time(reply["created_at_ms"]),
        exclude=reply["exclude"],
        skipped=skipped(reply),
        skipped_count=reply["skipped_count"],
        stored_bytes=reply["stored_bytes"],
        expires=_time(reply["expires_at_ms"]) if reply.get("expires_at_ms") else None,
        network=Network(**reply["network"]) if reply.get("network") else None,
    )


def reference(snapshot: AnySnapshot) -> str:
    if isinstance(snapshot, Snapshot):
        return snapshot.id
    if isinstance(snapshot, str):
        return snapshot
    hint = "; a result has snapshots only with track=True" if snapshot is None else ""
    raise TypeError(f"expected a Snapshot, its id or its name, not {type(snapshot).__name__}{hint}")


def optional_reference(snapshot: AnySnapshot | None) -> str | None:
    return None if snapshot is None else reference(snapshot)


@dataclass(frozen=True, slots=True, kw_only=True)
class Noise:
    """Says that a path is one that programs make along the way."""

    kind: NoiseKind
    top: str
    """The outermost part of the path that is noise, such as the `.git` folder."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    path: str
    """Absolute."""
    kind: ChangeKind
    file_kind: FileKind
    """What is at the path now or, if it was removed, what was."""
    noise: Noise | None = field(default=None, repr=False, compare=False)
    """None for source, which is all else."""


class Changes(list[Change]):
    """A list of every change. It prints source first, and then each kind of noise as one item."""

    def __repr__(self) -> str:
        items = [repr(change) for change in self if change.noise is None]
        folded = []
        for kind in NoiseKind:
            found = [(it, it.noise.top) for it in self if it.noise and it.noise.kind is kind]
            if kind in (NoiseKind.TEMPORARY, NoiseKind.LOG) and len(found) <= _MAX_UNFOLDED:
                items += [repr(change) for change, _ in found]
            elif found:
                tops = list(dict.fromkeys(top for _, top in found))
                named = ", ".join(map(repr, tops[:_MAX_NAMED_PLACES]))
                more = " and more" if len(tops) > _MAX_NAMED_PLACES else ""
                folded.append(f"<{kind.value}: {len(found)} in {named}{more}>")
        return f"[{', '.join(items + folded)}]"


def changes(replies: Iterable[Reply]) -> list[Change]:
    return Changes(
        Change(
            path=_path(reply["path"]),
            kind=ChangeKind(reply["kind"]),
            file_kind=FileKind(reply["file_kind"]),
            noise=_noise(reply["noise"]) if "noise" in reply else None,
        )
        for reply in replies
    )


def _noise(reply: Reply) -> Noise:
    return Noise(kind=NoiseKind(reply["kind"]), top=_path(reply["top"]))


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessInfo:
    pid: int
    """As the sandbox sees it."""
    command: str
    """The start of its command line."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RestoreReport:
    before: Snapshot
    """The files as they were just before. Restoring this undoes the restore."""
    changed: int
    """How many paths were added, changed or removed."""
    stopped: list[ProcessInfo] = field(default_factory=list)
    """What `stop_processes` killed."""
    in_use: list[str] = field(default_factory=list)
    """Files that were left as they are, because a process is writing to them."""


def restore_report(reply: Reply) -> RestoreReport:
    return RestoreReport(
        before=snapshot_info(reply["before"]),
        changed=reply["changed"],
        stopped=[ProcessInfo(pid=it["pid"], command=it["command"]) for it in reply["stopped"]],
        in_use=[_path(path) for path in reply["in_use"]],
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class LogEntry:
    """Something that was done in a sandbox. It names snapshots by id; they may be gone by now."""

    kind: LogKind
    time: datetime
    command: CommandInfo | None = None
    snapshot: str | None = None
    """The one that was taken or restored."""
    paths: list[str] | None = None
    """Of a restore that was not of everything."""
    before: str | None = None
    """The one that undoes a restore or a tracked command."""
    after: str | None = None
    """The one taken after a tracked command."""


def log_entry(reply: Reply) -> LogEntry:
    kind, time = LogKind(reply["kind"]), _time(reply["at_ms"])
    if kind is LogKind.SNAPSHOT:
        return LogEntry(kind=kind, time=time, snapshot=reply["snapshot"]["id"])
    if kind is LogKind.RESTORE:
        paths = None if reply["paths"] is None else [_path(path) for path in reply["paths"]]
        return LogEntry(
            kind=kind, time=time, snapshot=reply["snapshot"], paths=paths, before=reply["before"]
        )
    tracking = reply["command"]["tracking"] or {}
    before, after = ((tracking.get(side) or {}).get("id") for side in ("before", "after"))
    command = command_info(reply["command"])
    return LogEntry(kind=kind, time=time, command=command, before=before, after=after)


@dataclass(frozen=True, slots=True, kw_only=True)
class GcReport:
    snapshots_removed: int
    """Automatic snapshots that were past their retention."""
    bytes_freed: int
    bytes_kept: int


@dataclass(frozen=True, slots=True, kw_only=True)
class VerifyReport:
    snapshots: int
    bytes: int
    """How much was read and checked."""
    problems: list[str]
    """The first 1,000 faults."""
    damaged_snapshots: list[str]
    """The ids of the snapshots that cannot be restored whole."""

    @property
    def ok(self) -> bool:
        return not (self.problems or self.damaged_snapshots)
