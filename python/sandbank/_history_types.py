"""The values that the history calls take and give."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from sandbank._network import Network
from sandbank._services import Service, service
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

LOG_PAGE = 100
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
    env: dict[str, str] = field(default_factory=dict)
    """This and the next six are what a sandbox that starts from it has."""
    user: str | None = None
    cwd: str | None = None
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    sudo: bool = True
    services: dict[str, Service] = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)
    """The variables that it left out, because they look like credentials."""

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Snapshot) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Snapshot {self.id}{'' if self.name is None else f' {self.name!r}'}>"


AnySnapshot: TypeAlias = Snapshot | str


def snapshot_info(reply: Reply) -> Snapshot:
    settings = reply.get("settings", {})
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
        env=settings.get("env", {}),
        user=settings.get("user"),
        cwd=_path(settings["cwd"]) if "cwd" in settings else None,
        entrypoint=settings.get("entrypoint", []),
        cmd=settings.get("cmd", []),
        sudo=settings.get("sudo", True),
        services={name: service(one) for name, one in settings.get("services", {}).items()},
        withheld=settings.get("withheld", []),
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
    step: str = ""
    """The id of its own entry in the log."""
    uncovered: list[str] = field(default_factory=list)
    """The mounts, in which nothing was put back."""
    conflicts: list[str] = field(default_factory=list)
    """From an undo or a merge: the conflicts that `on_conflict` settled."""
    kept: list[str] = field(default_factory=list)
    """From an undo or a merge: caches, logs and the like that both sides changed. Ours stayed."""
    refs: list[str] = field(default_factory=list)
    """From a merge: the files of the git refs under which the other side's commits are."""


OnConflict: TypeAlias = Literal["fail", "ours", "theirs", "markers"]


def uncovered(reply: Reply) -> list[str]:
    return [_path(path) for path in reply.get("uncovered", ())]


def restore_report(reply: Reply) -> RestoreReport:
    return RestoreReport(
        before=snapshot_info(reply["before"]),
        changed=reply["changed"],
        stopped=[ProcessInfo(pid=it["pid"], command=it["command"]) for it in reply["stopped"]],
        in_use=[_path(path) for path in reply["in_use"]],
        step=reply["step"],
        conflicts=[_path(path) for path in reply.get("conflicts", ())],
        kept=[_path(path) for path in reply.get("kept", ())],
        refs=[_path(path) for path in reply.get("refs", ())],
        uncovered=uncovered(reply),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class LogEntry:
    """One step in a sandbox. It names snapshots by id; they may be gone by now."""

    id: str
    kind: LogKind
    time: datetime
    changes: list[Change]
    """What it changed, if it was tracked: up to 100,000 paths, with noise the first to go."""
    change_count: int
    command: CommandInfo | None
    call: str | None
    """Which file call it was, such as "write", "import" or "remove"."""
    paths: list[str] | None
    """Those that a file call named, or that a restore, an undo or a merge was limited to."""
    snapshot: str | None
    """The one that was taken, restored or merged."""
    undid: str | None
    """The id of the step that an undo took back."""
    sandbox: str | None
    """The id of the one that was merged."""
    before: str | None
    """The snapshot of the files just before it, if it was tracked."""
    after: str | None
    running: bool
    """It has not ended, so its changes are those so far."""
    overlaps: list[str]
    """The ids of the steps that were under way meanwhile."""
    uncovered: list[str]
    """The mounts, in which changes are not recorded."""
    contacted: list[str]
    """The hosts that the sandbox connected to meanwhile."""
    refused: list[str]
    gap: str | None
    """Why its changes could not be recorded. They show in a later step."""


def log_entry(reply: Reply) -> LogEntry:
    kind, paths = LogKind(reply["kind"]), reply.get("paths")
    return LogEntry(
        id=reply["id"],
        kind=kind,
        time=_time(reply["at_ms"]),
        changes=changes(reply["changes"]),
        change_count=reply["change_count"],
        command=command_info(reply["command"]) if kind is LogKind.COMMAND else None,
        call=reply.get("call"),
        paths=None if paths is None else [_path(path) for path in paths],
        snapshot=reply["id"] if kind is LogKind.SNAPSHOT else reply.get("snapshot"),
        undid=reply.get("step"),
        sandbox=reply.get("sandbox"),
        before=reply["before"],
        after=reply["after"],
        running=reply["running"],
        overlaps=reply["overlaps"],
        uncovered=uncovered(reply),
        contacted=reply["contacted"],
        refused=reply["refused"],
        gap=reply["gap"] and reply["gap"]["message"],
    )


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
