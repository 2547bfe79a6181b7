"""Running commands, and gathering what they print."""

from __future__ import annotations

import codecs
import dataclasses
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from sandbank import _native, _streams
from sandbank._history_types import changes, snapshot_info, uncovered
from sandbank._options import encode_path
from sandbank._types import (
    AnyPath,
    CommandInfo,
    CommandResult,
    Output,
    OutputKind,
    Reply,
    command_info,
)
from sandbank.errors import InvalidArgument, SandbankError, Timeout, _from_reply

if TYPE_CHECKING:
    from typing_extensions import Buffer

DEFAULT_MAX_OUTPUT = 256 << 20

CommandLine: TypeAlias = str | bytes | Sequence[AnyPath]
OnText: TypeAlias = Callable[[str], object]

_TextDecoder = codecs.getincrementaldecoder("utf-8")


class CommandOptions(TypedDict, total=False):
    """What `run` and `start` both take."""

    cwd: AnyPath | None
    env: Mapping[str, str] | None
    """Added to the sandbox's environment."""
    user: str | None
    timeout: float | None
    """Seconds after which the command and all its children are killed."""
    pty: bool | tuple[int, int]
    """Run on a terminal: 80 by 24, or of these columns and rows. All output is then stdout."""
    track: bool
    """Take a snapshot before and after, and give the changes in the result. A tracked sandbox
    always does."""


def command_request(command: CommandLine, options: CommandOptions) -> dict[str, object]:
    if unknown := options.keys() - CommandOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    request: dict[str, object] = {**options, "env": dict(options.get("env") or {}), "pty": None}
    if isinstance(command, (str, bytes)):
        request["script"] = os.fsencode(command)
    else:
        request["argv"] = [os.fsencode(word) for word in command]
    if (cwd := options.get("cwd")) is not None:
        request["cwd"] = encode_path(cwd)
    if pty := options.get("pty"):
        columns, rows = (80, 24) if pty is True else pty
        request["pty"] = {"columns": columns, "rows": rows}
    return request


class _Capture:
    """Keeps the first `limit` bytes of one stream, and shows all of it to a callback."""

    def __init__(self, limit: int | None, on_text: OnText | None) -> None:
        self.kept = io.BytesIO()
        self.dropped = 0
        self._limit, self._on_text, self._decoder = limit, on_text, _TextDecoder("replace")

    def add(self, data: bytes, *, final: bool = False) -> None:
        room = None if self._limit is None else self._limit - self.kept.tell()
        self.dropped += len(data) - self.kept.write(data[:room])
        if self._on_text is not None and (text := self._decoder.decode(data, final)):
            _streams.refuse_coroutine(self._on_text(text))


class Tracker:
    """Learns what a tracked command changed, once it has ended.

    Unless the caller `asked` for that, not learning it is no reason to raise.
    """

    def __init__(self, sandbox: _native.Sandbox, id: str, *, asked: bool) -> None:
        self._client, self._command, self._asked = sandbox.client, sandbox.command(id), asked

    def complete(self, result: CommandResult) -> CommandResult:
        try:
            info = self._command.info()
            if tracking := info["tracking"]:
                before = snapshot_info(tracking["before"])
                result = dataclasses.replace(result, before=before, uncovered=uncovered(tracking))
            if gap := info.get("gap"):
                return dataclasses.replace(result, gap=gap["message"])
            if tracking["error"] is not None:
                raise _from_reply(tracking["error"])
            after = snapshot_info(tracking["after"])
            result = dataclasses.replace(result, after=after)
            sides = {"from": before.id, "to": after.id}
            replies = [] if before == after else self._client.diff(sides)
        except SandbankError as error:
            if not self._asked:
                return dataclasses.replace(result, gap=str(error))
            # The command has run, whatever became of the snapshot.
            error.result, error.partial = result, True
            raise
        return dataclasses.replace(result, changes=changes(replies))


class Collector:
    """Turns a command's output and exit into its result."""

    def __init__(
        self, limit: int | None, on_stdout: OnText | None = None, on_stderr: OnText | None = None
    ) -> None:
        if limit is not None and limit < 0:
            raise InvalidArgument(f"max_output must not be negative, but is {limit}")
        self._stdout, self._stderr = _Capture(limit, on_stdout), _Capture(limit, on_stderr)

    def add(self, kind: str, data: bytes, dropped: int) -> None:
        capture = self._stdout if kind == "stdout" else self._stderr
        capture.dropped += dropped
        capture.add(data)

    def finish(self, id: str, exit: Reply, tracker: Tracker | None) -> CommandResult:
        self._stdout.add(b"", final=True)
        self._stderr.add(b"", final=True)
        stdout, stderr = self._stdout.kept.getvalue(), self._stderr.kept.getvalue()
        result = CommandResult(
            step=id,
            exit_code=exit["code"],
            stdout=_streams.decode(stdout, "utf-8", "replace"),
            stderr=_streams.decode(stderr, "utf-8", "replace"),
            stdout_bytes=stdout,
            stderr_bytes=stderr,
            signal=exit["signal"],
            out_of_memory=exit["out_of_memory"],
            interrupted=exit.get("interrupted", False),
            dropped=self._stdout.dropped + self._stderr.dropped,
        )
        if tracker is not None:
            result = tracker.complete(result)
        if exit["timed_out"]:
            error = Timeout("the command was killed at its timeout")
            error.result = result
            raise error
        return result


def run(
    sandbox: _native.Sandbox, request: Reply, stdin: Any, collector: Collector
) -> tuple[str, bool, Reply]:
    """Gives the command's id, whether it was tracked, and how it ended."""
    request["stdin"] = stdin is not None
    if isinstance(stdin, io.TextIOWrapper):
        stdin = stdin.buffer
    if type(stdin) in (io.FileIO, io.BufferedReader) and not stdin.seekable():
        # A pipe or a terminal may stay open and silent after the command has ended. Only its
        # descriptor can be waited on in a way that can be given up.
        descriptor = _own_descriptor(stdin)
        if descriptor is not None:
            try:
                return sandbox.run(request, (descriptor, None), collector.add)
            finally:
                os.close(descriptor)
    content = None if stdin is None else _streams.content(stdin)
    return sandbox.run(request, (None, content), collector.add)


def _own_descriptor(file: io.FileIO | io.BufferedReader) -> int | None:
    raw = getattr(file, "raw", file)
    return os.dup(raw.fileno()) if isinstance(raw, io.FileIO) else None


class OutputStream:
    """An iterator of a command's output, which ends when the command has.

    While it is open, a command that prints faster than this is read is made to wait.
    """

    offset: int
    """Pass this to `output` to go on from here."""
    dropped: int
    """How many bytes were passed over because the server no longer had them."""

    def __init__(self, command: _native.Command, offset: int) -> None:
        if offset < 0:
            raise InvalidArgument(f"offset must not be negative, but is {offset}")
        self._stream: _native.OutputStream | None = command.output(offset)
        self._decoders = {kind: _TextDecoder("replace") for kind in OutputKind}
        self.offset, self.dropped = offset, 0

    def _next(self) -> Output | None:
        while self._stream is not None and (piece := self._stream.next()) is not None:
            kind, data, dropped = OutputKind(piece[0]), piece[1], piece[2]
            self.offset += len(data) + dropped
            self.dropped += dropped
            if data:
                return Output(kind=kind, data=data, text=self._decoders[kind].decode(data))
        self._stream = None
        for kind, decoder in self._decoders.items():
            if unfinished := decoder.decode(b"", True):
                return Output(kind=kind, data=b"", text=unfinished)
        return None

    def close(self) -> None:
        """Stops reading. The command goes on."""
        self._stream = None
        self._decoders = {kind: _TextDecoder("replace") for kind in OutputKind}

    def __iter__(self) -> OutputStream:
        return self

    def __next__(self) -> Output:
        output = self._next()
        if output is None:
            raise StopIteration
        return output

    def __enter__(self) -> OutputStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Command:
    """A command that runs in the background, whether or not this handle is kept."""

    id: str
    pid: int
    """As seen inside the sandbox."""

    def __init__(self, sandbox: _native.Sandbox, reply: Reply, *, asked: bool = False) -> None:
        self._command, self.id, self.pid = sandbox.command(reply["id"]), reply["id"], reply["pid"]
        is_tracked = reply["tracking"] or reply.get("gap")
        self._tracker = Tracker(sandbox, self.id, asked=asked) if is_tracked else None

    def __repr__(self) -> str:
        return f"<Command {self.id}>"

    def info(self) -> CommandInfo:
        """Describes the command as it is now."""
        return command_info(self._command.info())

    def wait(self, *, timeout: float | None = None) -> CommandResult:
        """Waits for the end. The result has the output that the server kept: the last 4 MiB.

        After `timeout` seconds this raises `Timeout`, and the command goes on.
        """
        exit = self._command.wait(timeout)
        collector, stream = Collector(None), self._command.output(0)
        while (piece := stream.next()) is not None:
            collector.add(*piece)
        return collector.finish(self.id, exit, self._tracker)

    def output(self, *, offset: int = 0) -> OutputStream:
        """Replays the output from byte `offset`, then follows it."""
        return OutputStream(self._command, offset)

    def send(self, data: str | Buffer) -> None:
        """Writes to standard input. The command must have been started with `stdin` or `pty`."""
        self._command.send(_streams.whole_content(data))

    def close_stdin(self) -> None:
        """Ends standard input."""
        self._command.close_stdin()

    def resize(self, columns: int, rows: int) -> None:
        """Changes the size of the command's terminal."""
        self._command.resize({"columns": columns, "rows": rows})

    def signal(self, signal: int) -> None:
        """Signals the command and all its children."""
        self._command.signal(signal)

    def kill(self) -> None:
        """Kills the command and all its children, and returns when they are gone."""
        self._command.kill()
