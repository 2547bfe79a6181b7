"""A sandbox, with calls that block."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from sandbank import _commands, _native
from sandbank._commands import DEFAULT_MAX_OUTPUT, Command, CommandLine, CommandOptions, OnText
from sandbank._connection import ServerOptions, client
from sandbank._files import Files
from sandbank._options import encode_path
from sandbank._streams import Content
from sandbank._types import (
    CommandInfo,
    CommandResult,
    Grant,
    SandboxInfo,
    command_info,
    sandbox_info,
)
from sandbank.errors import SandboxGone

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _size(size: int | str | None) -> int | None:
    return _native.parse_size(size) if isinstance(size, str) else size


class Sandbox:
    """Get one from `create` or `connect`. Leaving its `with` block deletes it.

    Any number of threads may share it.
    """

    id: str
    files: Files

    def __init__(self, sandbox: _native.Sandbox) -> None:
        self._sandbox, self.id, self.files = sandbox, sandbox.id, Files(sandbox)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    @staticmethod
    def create(
        image: str = "host",
        *,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        grants: Iterable[Grant] | None = None,
        timeout: float | None = None,
        memory: int | str | None = None,
        cpus: float | None = None,
        processes: int | None = None,
        disk: int | str | None = None,
        **server: Unpack[ServerOptions],
    ) -> Sandbox:
        """Makes a sandbox, to be deleted after `timeout` seconds if that is given.

        `memory` and `disk` are bytes, or text like "2 GiB". Absent limits are the server's.
        """
        limits = {
            "memory": _size(memory),
            "cpus": cpus,
            "processes": processes,
            "disk": _size(disk),
        }
        request = {
            "image": image,
            "env": dict(env or {}),
            "metadata": dict(metadata or {}),
            "grants": [
                {
                    "host_path": encode_path(grant.host_path),
                    "path": encode_path(grant.path),
                    "read_only": grant.read_only,
                }
                for grant in grants or ()
            ],
            "limits": limits,
            "timeout": timeout,
        }
        return Sandbox(client(server).create(request))

    @staticmethod
    def connect(id: str, **server: Unpack[ServerOptions]) -> Sandbox:
        """Finds a sandbox that exists."""
        return Sandbox(client(server).connect(id))

    @staticmethod
    def list(**server: Unpack[ServerOptions]) -> builtins.list[SandboxInfo]:
        """Describes all of the server's sandboxes."""
        return [sandbox_info(reply) for reply in client(server).list()]

    def info(self) -> SandboxInfo:
        """Describes the sandbox as it is now."""
        return sandbox_info(self._sandbox.call("info", {}))

    def set_timeout(self, timeout: float | None) -> SandboxInfo:
        """Has the sandbox deleted this many seconds from now. None keeps it."""
        return sandbox_info(self._sandbox.set_timeout(timeout))

    def delete(self) -> None:
        """Ends the sandbox's processes and removes its files."""
        self._sandbox.call("delete", {})

    def run(
        self,
        command: CommandLine,
        *,
        stdin: Content | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        max_output: int | None = DEFAULT_MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Runs text with bash, or a list as a program and its arguments, and waits for the end.

        A non-zero exit raises nothing. At `timeout` this raises `Timeout`, with `result` set. The
        result keeps the first `max_output` bytes of each stream; the callbacks see everything.
        """
        request = _commands.command_request(command, options)
        collector = _commands.Collector(max_output, on_stdout, on_stderr)
        return collector.finish(_commands.run(self._sandbox, request, stdin, collector))

    def start(
        self, command: CommandLine, *, stdin: bool = False, **options: Unpack[CommandOptions]
    ) -> Command:
        """Starts a command in the background. `stdin=True` or `pty` keeps its input open."""
        request = _commands.command_request(command, options)
        request["stdin"] = stdin or request["pty"] is not None
        reply = self._sandbox.start(request)
        return Command(self._sandbox.command(reply["id"]), reply)

    def commands(self) -> builtins.list[CommandInfo]:
        """Describes the commands that are running, and those that ended lately."""
        return [command_info(reply) for reply in self._sandbox.call("commands", {})]

    def attach(self, id: str) -> Command:
        """Finds a command that was started earlier, by any client."""
        command = self._sandbox.command(id)
        return Command(command, command.info())

    def _discard(self) -> None:
        with contextlib.suppress(SandboxGone):
            self.delete()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self._discard()
