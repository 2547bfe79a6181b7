"""The async twins of open files, watches and command output. Each opens at its first use."""

from __future__ import annotations

import asyncio
import io
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, AnyStr, Generic, TypeVar

from sandbank._commands import OutputStream
from sandbank._types import FileEvent, FileInfo, Output
from sandbank._watch import Watch
from sandbank._workers import offload
from sandbank.errors import Cancelled

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
Handle = TypeVar("Handle")

_LINES_AHEAD = 64 * 1024


def _discard(handle: Any) -> None:
    getattr(handle, "abort", handle.close)()


class _Opened(Generic[Handle]):
    def __init__(self, opener: Callable[[], Handle]) -> None:
        self._opener = opener
        self._handle: Handle | None = None
        self._turn = asyncio.Lock()
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    async def _open(self) -> Handle:
        """The caller holds `_turn`."""
        if self._handle is None and not self._closed:
            self._handle = await offload(self._opener, undo=_discard)
            if self._closed:
                await self._drop()
        if self._handle is None or self._closed:
            raise ValueError("I/O operation on closed file")
        return self._handle

    async def _drop(self) -> None:
        self._closed = True
        if (handle := self._handle) is not None:
            await offload(lambda: _discard(handle), stoppable=False)

    async def __aenter__(self) -> Self:
        async with self._turn:
            await self._open()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


class AsyncFile(_Opened[Any], Generic[AnyStr]):
    """A file for `async with`. A call that is cancelled closes it, and commits nothing."""

    def __init__(self, opener: Callable[[], Any]) -> None:
        super().__init__(opener)
        # Lines that `async for` has read ahead, as a trip to a worker for each would be slow.
        self._ahead: deque[AnyStr] = deque()
        self._lost = False

    @property
    def info(self) -> FileInfo | None:
        """The file as it was committed, once a writer's `close` has returned."""
        return getattr(self._handle, "info", None)

    async def _use(self, action: Callable[[Any], T]) -> T:
        async with self._turn:
            file = await self._open()
            try:
                return await offload(lambda: action(file))
            except asyncio.CancelledError:
                # How much was read or written is unknown, so going on could skip or lose data.
                self._lost = hasattr(file, "abort") and self.info is None
                await self._drop()
                raise

    def _take_ahead(self, size: int) -> AnyStr:
        line = self._ahead.popleft()
        if 0 <= size < len(line):
            self._ahead.appendleft(line[size:])
            return line[:size]
        return line

    async def read(self, size: int | None = -1) -> AnyStr:
        def read(file: Any) -> AnyStr:
            left = -1 if size is None else size
            parts: list[AnyStr] = []
            while self._ahead and left != 0:
                parts.append(self._take_ahead(left))
                left -= len(parts[-1]) if left > 0 else 0
            parts.append(file.read(left))
            return parts[0][:0].join(parts)

        return await self._use(read)

    async def readline(self, size: int = -1) -> AnyStr:
        return await self._use(
            lambda file: self._take_ahead(size) if self._ahead else file.readline(size)
        )

    async def readlines(self) -> list[AnyStr]:
        return [line async for line in self]

    def _unread(self, file: Any) -> None:
        if self._ahead and isinstance(file, io.TextIOBase):
            raise OSError("telling position disabled by 'async for'")
        if self._ahead:
            file.seek(-sum(map(len, self._ahead)), io.SEEK_CUR)
            self._ahead.clear()

    async def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        def seek(file: Any) -> int:
            self._unread(file) if whence == io.SEEK_CUR else self._ahead.clear()
            return int(file.seek(offset, whence))

        return await self._use(seek)

    async def tell(self) -> int:
        def tell(file: Any) -> int:
            self._unread(file)
            return int(file.tell())

        return await self._use(tell)

    async def write(self, data: AnyStr) -> int:
        return int(await self._use(lambda file: file.write(data)))

    async def writelines(self, lines: Iterable[AnyStr]) -> None:
        await self._use(lambda file: file.writelines(lines))

    async def flush(self) -> None:
        await self._use(lambda file: file.flush())

    async def close(self) -> None:
        """Commits a writer."""
        if not self._closed:
            try:
                await self._use(lambda file: file.close())
            finally:
                self._closed = True
        elif self._lost:
            self._lost = False
            raise Cancelled("a write was cancelled, so nothing is committed")

    async def abort(self) -> None:
        """Closes without committing."""
        await self._drop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AnyStr:
        if not self._ahead or self._closed:
            await self._use(lambda file: self._ahead.extend(file.readlines(_LINES_AHEAD)))
        if not self._ahead:
            raise StopAsyncIteration
        return self._ahead.popleft()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await (self.close() if kind is None else self.abort())


class _Feed(_Opened[Handle], Generic[Handle, T]):
    """Items that arrive over time. A wait that is cancelled loses none."""

    def __init__(self, opener: Callable[[], Handle]) -> None:
        super().__init__(opener)
        self._undelivered: deque[T | None] = deque()

    async def _next(self, fetch: Callable[[Handle], T | None]) -> T | None:
        async with self._turn:
            if self._closed:
                return None
            handle = await self._open()
            if not self._undelivered:
                await offload(lambda: self._undelivered.append(fetch(handle)))
            return self._undelivered.popleft()

    async def close(self) -> None:
        await self._drop()

    def __aiter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncWatch(_Feed[Watch, FileEvent]):
    """Events for `async for`. `async with` arms the watch first, and closes it after."""

    _cursor: str | None = None

    @property
    def cursor(self) -> str:
        """Pass this to a new watch to receive all that this one has not yet given."""
        if self._handle is None:
            raise RuntimeError("the watch is not armed yet; enter it with `async with`")
        return self._cursor or self._handle._watch.first_cursor

    async def next(self, *, timeout: float | None = None) -> FileEvent | None:
        """The next event, or None once the watch has ended. `Timeout` leaves it usable."""
        event = await self._next(lambda watch: watch.next(timeout=timeout))
        if event is not None:
            self._cursor = event.cursor
        return event

    async def __anext__(self) -> FileEvent:
        event = await self.next()
        if event is None:
            raise StopAsyncIteration
        return event


class AsyncOutputStream(_Feed[OutputStream, Output]):
    """A command's output for `async for`, which ends when the command has."""

    offset: int
    """Pass this to `output` to go on from here."""
    dropped: int = 0
    """How many bytes were passed over because the server no longer had them."""

    def __init__(self, opener: Callable[[], OutputStream], offset: int) -> None:
        super().__init__(opener)
        self.offset = offset

    async def __anext__(self) -> Output:
        output = await self._next(OutputStream._next)
        if self._handle is not None and not self._closed:
            self.offset, self.dropped = self._handle.offset, self._handle.dropped
        if output is None:
            raise StopAsyncIteration
        return output
