"""Code that keeps its state between calls."""

from __future__ import annotations

import base64
import builtins
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sandbank import _native, _streams
from sandbank._commands import OnText
from sandbank._history_types import Change, changes
from sandbank._options import encode_path
from sandbank._types import AnyPath, Reply, _path
from sandbank.errors import InvalidArgument, SandbankError, Timeout


@dataclass(frozen=True, slots=True, kw_only=True)
class CodeResult:
    """One value, in each of the forms that the kernel gave. The others are None."""

    is_main_result: bool = False
    """It is the value of the last expression, and not something that was displayed."""
    text: str | None = None
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    javascript: str | None = field(default=None, repr=False)
    json: Any = field(default=None, repr=False)
    data: dict[str, list[Any]] | None = field(default=None, repr=False)
    """A DataFrame's columns."""
    chart: dict[str, Any] | None = field(default=None, repr=False)
    """A Matplotlib figure's type, title, axes and points."""
    extra: dict[str, Any] = field(default_factory=dict, repr=False)
    """Any other forms, by media type."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CodeError:
    """What the code raised."""

    name: str
    value: str
    traceback: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.value}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Execution:
    step: str
    """Its id in the log."""
    text: str | None
    """The value of the last expression, as the language prints it."""
    stdout: str
    stderr: str
    error: CodeError | None
    results: list[CodeResult]
    """What it displayed, and then the value of its last expression."""
    count: int | None
    """The kernel's number for this run, from 1."""
    dropped: int = 0
    """How many characters of output and results were past `max_output`."""
    changes: list[Change] | None = None
    """What it did to the files, if it was tracked."""
    gap: str | None = None
    """If it was tracked: why its changes are not known."""

    @property
    def id(self) -> str:
        return self.step


@dataclass(frozen=True, slots=True, kw_only=True)
class CodeContext:
    """One kernel, with variables of its own."""

    id: str
    language: str
    cwd: str
    user: str


def _context(reply: Reply) -> CodeContext:
    cwd = _path(reply["cwd"])
    return CodeContext(id=reply["id"], language=reply["language"], cwd=cwd, user=reply["user"])


def context_id(context: CodeContext | str) -> str:
    return context.id if isinstance(context, CodeContext) else context


def _result(forms: dict[str, Any]) -> CodeResult:
    for name in forms.keys() & {"png", "jpeg", "pdf"}:
        forms[name] = base64.b64decode(forms[name])
    return CodeResult(**{name: forms[name] for name in forms.keys() & CodeResult.__annotations__})


def _tracked(step: Reply, client: _native.Client) -> dict[str, Any]:
    """The code has run, so not learning its changes is no reason to raise."""
    tracking = step["tracking"] or {}
    if gap := step.get("gap") or tracking.get("error"):
        return {"gap": gap["message"]}
    if not tracking:
        return {}
    before, after = tracking["before"]["id"], tracking["after"]["id"]
    try:
        replies = [] if before == after else client.diff({"from": before, "to": after})
    except SandbankError as error:
        return {"gap": str(error)}
    return {"changes": changes(replies)}


class Gatherer:
    """Turns a run's events into its `Execution`."""

    def __init__(
        self,
        limit: int | None,
        on_stdout: OnText | None,
        on_stderr: OnText | None,
        on_result: Callable[[CodeResult], object] | None,
    ) -> None:
        if limit is not None and limit < 0:
            raise InvalidArgument(f"max_output must not be negative, but is {limit}")
        self._callbacks: dict[str, Callable[[Any], object] | None]
        self._callbacks = {"stdout": on_stdout, "stderr": on_stderr, "result": on_result}
        self._room = dict.fromkeys(self._callbacks, float("inf") if limit is None else limit)
        self._texts = {"stdout": io.StringIO(), "stderr": io.StringIO()}
        self._results: list[CodeResult] = []
        self._error: CodeError | None = None
        self._dropped = 0

    def add(self, line: str) -> None:
        [(kind, value)] = json.loads(line).items()
        if kind == "exception":
            self._error = CodeError(**{name: value[name] for name in CodeError.__annotations__})
            return
        if kind == "result":
            value, size = _result(value), len(line)
            kept = size if size <= self._room[kind] else 0
            self._results += [value] if kept else []
        else:
            size = len(value)
            kept = self._texts[kind].write(value[: int(min(size, self._room[kind]))])
        self._room[kind] -= kept
        self._dropped += size - kept
        if callback := self._callbacks[kind]:
            _streams.refuse_coroutine(callback(value))

    def finish(self, outcome: Reply, client: _native.Client) -> Execution:
        execution = Execution(
            step=outcome["command"]["id"],
            text=next((one.text for one in reversed(self._results) if one.is_main_result), None),
            stdout=self._texts["stdout"].getvalue(),
            stderr=self._texts["stderr"].getvalue(),
            error=self._error,
            results=self._results,
            count=outcome["count"],
            dropped=self._dropped,
            **_tracked(outcome["command"], client),
        )
        if outcome["command"]["exit"]["timed_out"]:
            is_lost = self._error is not None and self._error.name == "KernelDied"
            more = f"; {self._error.value}" if self._error and is_lost else ""
            error = Timeout(f"the code was interrupted at its timeout{more}")
            error.execution = execution
            raise error
        return execution


class Contexts:
    """A sandbox's kernels. A language's default context has that language as its id."""

    def __init__(self, sandbox: _native.Sandbox) -> None:
        self._sandbox = sandbox

    def create(
        self, language: str = "python", *, cwd: AnyPath | None = None, user: str | None = None
    ) -> CodeContext:
        """Starts another kernel, for `run_code(context=)`."""
        folder = None if cwd is None else encode_path(cwd)
        request = {"language": language, "cwd": folder, "user": user}
        return _context(self._sandbox.call("create_context", request))

    def list(self) -> builtins.list[CodeContext]:
        """Oldest first. A default context is there from its first run."""
        return [_context(reply) for reply in self._sandbox.call("contexts", {})]

    def interrupt(self, context: CodeContext | str = "python") -> None:
        """Interrupts the code that runs in it, if any does, and waits until that has stopped."""
        self._sandbox.on_context("interrupt", context_id(context))

    def restart(self, context: CodeContext | str = "python") -> None:
        """Ends its kernel, so that its next run starts with no variables."""
        self._sandbox.on_context("restart", context_id(context))

    def remove(self, context: CodeContext | str) -> None:
        """Ends its kernel, and removes it."""
        self._sandbox.on_context("remove", context_id(context))
