"""Blocking calls, awaited.

Each call runs on a worker thread under a cancel token. A cancelled task trips the token and then
waits for the worker, however often it is cancelled again. Whatever the worker needs from the event
loop (a callback, an async stream) is done by the waiting task itself, so nothing outlives the call.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Coroutine
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, TypeVar

from sandbank import _native
from sandbank.errors import Cancelled, SandbankError

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 30
_CALLBACKS = ("progress", "on_output", "on_stdout", "on_stderr", "on_result")
_PLAIN = (str, bytes, int, float, list, dict, tuple, type(None))

# Not ThreadPoolExecutor: that has a cap, under which long commands would starve other calls, and
# it keeps its threads until exit and joins them then.
_idle: list[queue.SimpleQueue[_Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _submit(job: _Job) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="sandbank", daemon=True).start()
    inbox.put(job)


def _work(inbox: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            # If the inbox is no longer listed, a job is on its way.
            with contextlib.suppress(ValueError):
                _idle.remove(inbox)
                return
        else:
            job.work()
            _idle.append(inbox)
            job.wake()
            del job


class _Job:
    def __init__(self, call: Callable[[], Any], *, stoppable: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._call, self._context = call, contextvars.copy_context()
        self._token, self._stoppable = _native.Token(), stoppable
        self._news = asyncio.Event()
        self._errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.outcome: Future[Any] = Future()
        self.cancellation: asyncio.CancelledError | None = None

    def work(self) -> None:
        _local.job = self
        try:
            self.outcome.set_result(self._context.run(self._token.run, self._call))
        except BaseException as error:
            self.outcome.set_exception(error)
        finally:
            _local.job = None

    def wake(self) -> None:
        # The loop may have been closed without waiting for its tasks.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._news.set)

    def ask(self, function: Callable[..., Any], *args: object) -> Any:
        """From another thread: has the waiting task call `function`, and await what it gives."""
        answer: Future[Any] = Future()
        self._errands.append((functools.partial(function, *args), answer))
        self.wake()
        return answer.result()

    async def finish(self) -> None:
        _submit(self)
        try:
            while not self.outcome.done():
                try:
                    await self._news.wait()
                    self._news.clear()
                    while self._errands:
                        await self._run_errand(*self._errands.popleft())
                except asyncio.CancelledError as cancellation:
                    self.cancellation = self.cancellation or cancellation
                    self._stop()
                    if self._errands:
                        self._news.set()
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        if self._stoppable:
            self._token.cancel()

    async def _run_errand(self, errand: Callable[[], Any], answer: Future[Any]) -> None:
        try:
            if self.cancellation is None:
                value = errand()
                answer.set_result(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            answer.set_exception(error)
        finally:
            if not answer.done():
                answer.set_exception(Cancelled("the task was cancelled"))


_local = threading.local()


async def offload(
    call: Callable[[], T], *, undo: Callable[[T], object] | None = None, stoppable: bool = True
) -> T:
    """Awaits a blocking call. If it succeeds for a task that was cancelled, `undo` gets its result.

    Clean-up must not be `stoppable`: it then runs to its end before the cancellation goes on.
    """
    job = _Job(call, stoppable=stoppable)
    await job.finish()
    if job.cancellation is None:
        result: T = job.outcome.result()
        return result
    if undo is not None and job.outcome.exception() is None:
        with contextlib.suppress(SandbankError, asyncio.CancelledError):
            await offload(functools.partial(undo, job.outcome.result()), stoppable=False)
    # The cause says whether the call had changed anything.
    raise job.cancellation from job.outcome.exception()


def _on_loop(callback: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: object) -> Any:
        # A handle keeps its callback, which then serves the job of each later call.
        job = getattr(_local, "job", None)
        return None if job is None else job.ask(callback, *args)

    return call


def _blocking_stream(value: Any, job: _Job) -> Any:
    """Gives an async stream or iterable a blocking face. Anything else stays as it is."""
    methods = {name: getattr(value, name, None) for name in ("read", "write")}
    if any(map(inspect.iscoroutinefunction, methods.values())):
        present = {name: method for name, method in methods.items() if method is not None}
        return SimpleNamespace(
            **{name: functools.partial(job.ask, present[name]) for name in present}
        )
    if hasattr(value, "drain") and methods["write"] is not None:
        # asyncio.StreamWriter, which must not be touched from another thread.
        return SimpleNamespace(
            write=lambda data: (job.ask(value.write, data), job.ask(value.drain))
        )
    if isinstance(value, AsyncIterable):
        end = object()
        return iter(functools.partial(job.ask, anext, job.ask(aiter, value), end), end)
    return value


def bridged(function: Callable[..., T], /, *args: Any, **options: Any) -> Callable[[], T]:
    """The call for `offload`, with its callbacks and async streams led back to the event loop."""

    def adapt(value: Any) -> Any:
        return value if isinstance(value, _PLAIN) else _blocking_stream(value, _local.job)

    def call() -> T:
        keywords = {
            name: _on_loop(value) if name in _CALLBACKS and value is not None else adapt(value)
            for name, value in options.items()
        }
        return function(*map(adapt, args), **keywords)

    return call


def awaited(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async twin of a method, for a class that keeps the blocking object in `_blocking`."""

    @functools.wraps(method)
    async def twin(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        return await offload(bridged(method, self._blocking, *args, **options))

    return twin
