"""The values that calls take and give."""

from __future__ import annotations

import enum
import os
import sys
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from sandbank import _native

if TYPE_CHECKING:
    from sandbank._history_types import Change, Snapshot

AnyPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Reply: TypeAlias = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_NAMES_ARE_UTF8 = sys.getfilesystemencoding() == "utf-8"


def _path(wire: str) -> str:
    if _NAMES_ARE_UTF8 and "\0" not in wire:
        return wire
    return os.fsdecode(_native.path_from_wire(wire))


def _optional_path(wire: str | None) -> str | None:
    return None if wire is None else _path(wire)


def _time(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


class _Kind(str, enum.Enum):
    """Prints and compares as its value, like the `StrEnum` that Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class FileKind(_Kind):
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"
    FIFO = "fifo"
    SOCKET = "socket"
    DEVICE = "device"


class EventKind(_Kind):
    CREATED = "created"
    MODIFIED = "modified"
    REMOVED = "removed"
    RENAMED = "renamed"
    METADATA = "metadata"
    OVERFLOW = "overflow"


class ChangeKind(_Kind):
    ADDED = "added"
    MODIFIED = "modified"
    REMOVED = "removed"


class NoiseKind(_Kind):
    GIT = "git"
    CACHE = "cache"
    TEMPORARY = "temporary"
    LOG = "log"
    IGNORED = "ignored"


class LogKind(_Kind):
    COMMAND = "command"
    SNAPSHOT = "snapshot"
    RESTORE = "restore"
    FILE = "file"
    UNDO = "undo"
    MERGE = "merge"
    UNEXPLAINED = "unexplained"
    """Changes that no other step explains, such as a background process's."""


class SandboxState(_Kind):
    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"


class OnTimeout(_Kind):
    DELETE = "delete"
    PAUSE = "pause"
    STOP = "stop"


class OutputKind(_Kind):
    STDOUT = "stdout"
    STDERR = "stderr"


@dataclass(frozen=True, slots=True, kw_only=True)
class FileInfo:
    name: str
    path: str
    kind: FileKind
    size: int
    mode: int
    """The permission bits, with setuid, setgid and sticky."""
    owner: str
    group: str
    uid: int
    gid: int
    modified: datetime
    modified_ns: int
    symlink_target: str | None
    version: str
    """Changes whenever the content or the metadata does. Compare it only for equality."""
    identity: str | None = field(default=None, compare=False, repr=False)
    """The same for two paths that name one file at this moment. None in a snapshot."""


def file_info(reply: Reply) -> FileInfo:
    return FileInfo(
        name=_path(reply["name"]),
        path=_path(reply["path"]),
        kind=FileKind(reply["kind"]),
        size=reply["size"],
        mode=reply["mode"],
        owner=reply["owner"],
        group=reply["group"],
        uid=reply["uid"],
        gid=reply["gid"],
        modified=_EPOCH + timedelta(microseconds=reply["modified_ns"] // 1000),
        modified_ns=reply["modified_ns"],
        symlink_target=_optional_path(reply["symlink_target"]),
        version=reply["version"],
        identity=reply.get("identity"),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class FileEvent:
    kind: EventKind
    path: str
    old_path: str | None
    """Where a renamed file came from."""
    is_directory: bool
    cursor: str
    """Pass this to a new watch to receive what came after this event."""


def file_event(reply: Reply) -> FileEvent:
    return FileEvent(
        kind=EventKind(reply["kind"]),
        path=_path(reply["path"]),
        old_path=_optional_path(reply["old_path"]),
        is_directory=reply["is_directory"],
        cursor=reply["cursor"],
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Skipped:
    path: str
    reason: str


def skipped(reply: Reply) -> list[Skipped]:
    return [Skipped(path=_path(one["path"]), reason=one["reason"]) for one in reply["skipped"]]


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferReport:
    entries: int
    """Files, folders and links, not counting the top folder."""
    bytes: int
    skipped: list[Skipped]
    """The first 10,000 things left out, with paths relative to the top folder."""
    skipped_count: int


def transfer_report(reply: Reply) -> TransferReport:
    return TransferReport(
        entries=reply["entries"],
        bytes=reply["bytes"],
        skipped=skipped(reply),
        skipped_count=reply["skipped_count"],
    )


@dataclass(frozen=True, slots=True)
class Grant:
    """A folder of the server's machine, shown in a sandbox. The server's config must allow it."""

    host_path: AnyPath
    path: AnyPath
    read_only: bool = field(default=True, kw_only=True)


class _Identified(Protocol):
    @property
    def id(self) -> str: ...


AnyVolume: TypeAlias = _Identified | str
"""A `Volume`, an `AsyncVolume` or a `VolumeInfo`, or a volume's id or name."""


@dataclass(frozen=True, slots=True)
class VolumeMount:
    """How a sandbox sees a volume. In a `SandboxInfo`, `volume` is its name."""

    volume: AnyVolume
    read_only: bool = field(default=False, kw_only=True)
    frozen: bool = field(default=False, kw_only=True)
    """A read-only copy, made when the sandbox starts or resumes after a stop."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SecretInfo:
    hosts: list[str]
    placeholder: str
    """What its variable holds inside the sandbox."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxInfo:
    id: str
    state: SandboxState
    image: str
    metadata: dict[str, str]
    grants: list[Grant]
    volumes: dict[str, VolumeMount] = field(default_factory=dict)
    secrets: dict[str, SecretInfo] = field(default_factory=dict)
    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    created: datetime
    expires: datetime | None
    snapshot: str | None
    """The id of the snapshot that it started from."""
    warnings: list[str]
    name: str | None = None
    on_timeout: OnTimeout = OnTimeout.DELETE
    auto_resume: bool = False
    retention: float | None = None
    nested: bool = False
    durable: bool = True
    track: bool = False
    user: str = "user"
    cwd: str = "/workspace"
    sudo: bool = True
    node: str | None = None
    """In a cluster: the node that has it."""
    forked_from: str | None = None
    """For a fork: the id of the sandbox that it was forked from."""


def sandbox_info(reply: Reply) -> SandboxInfo:
    limits, expires = reply["limits"], reply["expires_at_ms"]
    lifetime = reply["lifetime"]
    return SandboxInfo(
        id=reply["id"],
        state=SandboxState(reply["state"]),
        image=reply["image"],
        metadata=reply["metadata"],
        grants=[
            Grant(_path(grant["host_path"]), _path(grant["path"]), read_only=grant["read_only"])
            for grant in reply["grants"]
        ],
        volumes={
            _path(one["path"]): VolumeMount(
                one["volume"], read_only=one["read_only"], frozen=one["frozen"]
            )
            for one in reply["volumes"]
        },
        secrets={
            name: SecretInfo(hosts=one["hosts"], placeholder=one["placeholder"])
            for name, one in reply.get("secrets", {}).items()
        },
        memory=limits["memory"],
        cpus=limits["cpus"],
        processes=limits["processes"],
        disk=limits["disk"],
        created=_time(reply["created_at_ms"]),
        expires=None if expires is None else _time(expires),
        snapshot=reply["snapshot"],
        forked_from=reply.get("forked_from"),
        warnings=reply["warnings"],
        durable=reply.get("durable", False),
        track=reply.get("track", False),
        nested=reply.get("nested", False),
        user=reply["user"],
        cwd=_path(reply["cwd"]),
        sudo=reply["sudo"],
        node=reply.get("node"),
        name=reply["name"],
        on_timeout=OnTimeout(lifetime["on_timeout"]),
        auto_resume=lifetime["auto_resume"],
        retention=lifetime["retention"],
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandInfo:
    id: str
    pid: int
    """As seen inside the sandbox."""
    command: str | list[str]
    user: str
    cwd: str
    pty: bool
    started: datetime
    exit_code: int | None
    """None while it runs."""
    interrupted: bool = False
    """It was killed because its sandbox or the server stopped."""
    language: str | None = None
    """For a step of `run_code`, whose code is the `command`."""


def command_info(reply: Reply) -> CommandInfo:
    script = reply["script"]
    return CommandInfo(
        id=reply["id"],
        pid=reply["pid"],
        command=[_path(word) for word in reply["argv"]] if script is None else _path(script),
        user=reply["user"],
        cwd=_path(reply["cwd"]),
        pty=reply["pty"],
        started=_time(reply["started_at_ms"]),
        exit_code=None if reply["exit"] is None else reply["exit"]["code"],
        interrupted=(reply["exit"] or {}).get("interrupted", False),
        language=reply.get("language"),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandResult:
    exit_code: int
    """128 plus the signal's number, if a signal ended the command."""
    stdout: str
    """Read as UTF-8, with U+FFFD for bytes that are not."""
    stderr: str
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    signal: int | None
    out_of_memory: bool
    dropped: int
    """How many bytes of output are missing here."""
    changes: list[Change] | None = None
    """If it was tracked, like the two snapshots below: what differs between them."""
    before: Snapshot | None = None
    after: Snapshot | None = None
    step: str = field(default="", compare=False)
    """The id of its entry in the log."""
    uncovered: list[str] = field(default_factory=list)
    """If it was tracked: the mounts, in which changes are not recorded."""
    gap: str | None = None
    """In a tracked sandbox: why its changes could not be recorded."""
    interrupted: bool = False
    """A restart of the server ended it."""

    @property
    def truncated(self) -> bool:
        return self.dropped > 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """A piece of a command's output."""

    kind: OutputKind
    data: bytes
    text: str
    """`data` as UTF-8. A character that is split between two pieces comes with the second."""
