"""Programs that a sandbox keeps running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime

from sandbank._options import encode_path
from sandbank._types import AnyPath, Reply, _Kind, _optional_path, _time


@dataclass(frozen=True, slots=True)
class Service:
    """A program that starts with its sandbox, and again whenever it has ended."""

    command: str | Sequence[str] | None = None
    """Text for bash, or a program and its arguments. None is the image's ENTRYPOINT and CMD."""
    ready: str | int | None = None
    """A command that exits with 0, or a port that accepts connections, once it is ready."""
    _: KW_ONLY
    ready_timeout: float | None = None
    """How many seconds it may take to get ready. The default is 60."""
    user: str | None = None
    cwd: AnyPath | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)


def service_requests(services: Mapping[str, Service | str | None]) -> dict[str, object]:
    if not isinstance(services, Mapping):
        raise TypeError(f"services must be a dict by name, or False, not {services!r}")
    return {name: service_request(service) for name, service in services.items()}


def service_request(service: Service | str | None) -> dict[str, object] | None:
    if service is None:
        return None
    if isinstance(service, str):
        service = Service(service)
    if not isinstance(service, Service):
        raise TypeError(f"expected a Service or its command, not {type(service).__name__}")
    command, ready = service.command, service.ready
    if command is not None and not command:
        raise ValueError("a service's command is empty")
    return {
        "command": command if isinstance(command, str) else None,
        "argv": [] if isinstance(command, str) else list(command or ()),
        "ready": int(ready) if isinstance(ready, str) and ready.strip().isdecimal() else ready,
        "ready_timeout": service.ready_timeout,
        "user": service.user,
        "cwd": None if service.cwd is None else encode_path(service.cwd),
        "env": dict(service.env or {}),
    }


def service(reply: Reply) -> Service:
    return Service(
        reply.get("command") or reply.get("argv"),
        reply.get("ready"),
        ready_timeout=reply.get("ready_timeout"),
        user=reply.get("user"),
        cwd=_optional_path(reply.get("cwd")),
        env=reply.get("env"),
    )


class ServiceState(_Kind):
    STARTING = "starting"
    READY = "ready"
    RESTARTING = "restarting"
    FINISHED = "finished"
    STOPPED = "stopped"


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceInfo:
    name: str
    command: str
    state: ServiceState
    pid: int | None
    """Of its first process, as seen inside the sandbox."""
    started: datetime | None
    restarts: int
    """How often it was started again since the sandbox last started."""
    exit_code: int | None
    """How it last ended."""
    error: str | None
    """Why it has not got ready."""
    output: str = field(repr=False)
    """The last 64 KiB of its standard output and error together."""


def service_infos(replies: Sequence[Reply]) -> dict[str, ServiceInfo]:
    return {
        reply["name"]: ServiceInfo(
            name=reply["name"],
            command=reply["command"],
            state=ServiceState(reply["state"]),
            pid=reply["pid"],
            started=_time(reply["started_at_ms"]) if reply["started_at_ms"] else None,
            restarts=reply["restarts"],
            exit_code=reply["exit"]["code"] if reply["exit"] else None,
            error=reply["error"],
            output=reply["output"],
        )
        for reply in replies
    }
