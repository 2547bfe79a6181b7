"""A sandbox, with calls that are awaited. Each is the blocking call, on a worker thread."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from sandbank._async_handles import AsyncFile, AsyncOutputStream, AsyncWatch
from sandbank._code import Contexts
from sandbank._commands import Command
from sandbank._connection import ServerOptions
from sandbank._files import BinaryWriteMode, Files, OpenOptions, TextWriteMode
from sandbank._history_types import LOG_PAGE, AnySnapshot, LogEntry
from sandbank._images import Images
from sandbank._options import AccessOptions, TransferOptions
from sandbank._readable_files import ReadableFiles
from sandbank._sandbox import Sandbox
from sandbank._store import Store
from sandbank._types import AnyPath
from sandbank._workers import awaited, bridged, offload

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")


class AsyncReadableFiles:
    """The calls of `ReadableFiles`, awaited."""

    def __init__(self, files: ReadableFiles) -> None:
        self._blocking = files

    if TYPE_CHECKING:
        # `awaited` cannot carry overloads over.
        @overload
        async def read(
            self,
            path: AnyPath,
            *,
            encoding: str = "utf-8",
            errors: str = "strict",
            offset: int = 0,
            length: int | None = None,
            if_version: str | None = None,
            **options: Unpack[TransferOptions],
        ) -> str: ...
        @overload
        async def read(
            self,
            path: AnyPath,
            *,
            encoding: None,
            offset: int = 0,
            length: int | None = None,
            if_version: str | None = None,
            **options: Unpack[TransferOptions],
        ) -> bytes: ...
        async def read(self, path: AnyPath, **options: Any) -> str | bytes: ...

    else:
        read = awaited(ReadableFiles.read)

    stat = awaited(ReadableFiles.stat)
    exists = awaited(ReadableFiles.exists)
    list = awaited(ReadableFiles.list)
    download = awaited(ReadableFiles.download)


class AsyncFiles(AsyncReadableFiles):
    """The calls of `Files`, awaited. `open` and `watch` are used with `async with` instead."""

    _blocking: Files

    write = awaited(Files.write)
    batch = awaited(Files.batch)
    make_dir = awaited(Files.make_dir)
    rename = awaited(Files.rename)
    remove = awaited(Files.remove)
    chmod = awaited(Files.chmod)
    chown = awaited(Files.chown)
    real_path = awaited(Files.real_path)
    symlink = awaited(Files.symlink)
    upload = awaited(Files.upload)
    export_tar = awaited(Files.export_tar)
    import_tar = awaited(Files.import_tar)
    fingerprint = awaited(Files.fingerprint)

    @overload
    def open(
        self,
        path: AnyPath,
        mode: Literal["r", "rt"] | TextWriteMode = "r",
        **options: Unpack[OpenOptions],
    ) -> AsyncFile[str]: ...
    @overload
    def open(
        self, path: AnyPath, mode: Literal["rb"] | BinaryWriteMode, **options: Unpack[OpenOptions]
    ) -> AsyncFile[bytes]: ...
    @overload
    def open(self, path: AnyPath, mode: str, **options: Unpack[OpenOptions]) -> AsyncFile[Any]: ...
    def open(self, path: AnyPath, mode: str = "r", **options: Any) -> AsyncFile[Any]:
        """Opens a file with r, w, a or x, and b or t. A writer commits when it is closed."""
        return AsyncFile(bridged(self._blocking.open, path, mode, **options))

    def watch(
        self,
        path: AnyPath = ".",
        *,
        recursive: bool = True,
        cursor: str | None = None,
        **options: Unpack[AccessOptions],
    ) -> AsyncWatch:
        """Watches a folder or a file, from `async with` or from the first wait for an event."""
        watch = self._blocking.watch
        return AsyncWatch(lambda: watch(path, recursive=recursive, cursor=cursor, **options))


class AsyncCommand:
    """The calls of `Command`, awaited. `output` is used with `async for` instead."""

    id: str
    pid: int

    def __init__(self, command: Command) -> None:
        self._blocking, self.id, self.pid = command, command.id, command.pid

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id}>"

    info = awaited(Command.info)
    wait = awaited(Command.wait)
    send = awaited(Command.send)
    close_stdin = awaited(Command.close_stdin)
    resize = awaited(Command.resize)
    signal = awaited(Command.signal)
    kill = awaited(Command.kill)

    def output(self, *, offset: int = 0) -> AsyncOutputStream:
        """Replays the output from byte `offset`, then follows it."""
        return AsyncOutputStream(lambda: self._blocking.output(offset=offset), offset)


class AsyncContexts:
    """The calls of `Contexts`, awaited."""

    def __init__(self, contexts: Contexts) -> None:
        self._blocking = contexts

    create = awaited(Contexts.create)
    list = awaited(Contexts.list)
    interrupt = awaited(Contexts.interrupt)
    restart = awaited(Contexts.restart)
    remove = awaited(Contexts.remove)


class AsyncStore:
    """The calls of `Store`, awaited, except for `files`, which asks the server nothing."""

    def __init__(self, **server: Unpack[ServerOptions]) -> None:
        self._blocking = Store(**server)

    @classmethod
    def _of(cls, store: Store) -> AsyncStore:
        twin = cls.__new__(cls)
        twin._blocking = store
        return twin

    get = awaited(Store.get)
    list = awaited(Store.list)
    name = awaited(Store.name)
    delete = awaited(Store.delete)
    diff = awaited(Store.diff)
    patch = awaited(Store.patch)
    export_tar = awaited(Store.export_tar)
    import_tar = awaited(Store.import_tar)
    gc = awaited(Store.gc)
    prune = awaited(Store.prune)
    purge = awaited(Store.purge)
    df = awaited(Store.df)
    verify = awaited(Store.verify)

    def files(self, snapshot: AnySnapshot) -> AsyncReadableFiles:
        """The snapshot's files, with those of its image."""
        return AsyncReadableFiles(self._blocking.files(snapshot))


class AsyncImages:
    """The calls of `Images`, awaited."""

    def __init__(self, **server: Unpack[ServerOptions]) -> None:
        self._blocking = Images(**server)

    list = awaited(Images.list)
    build = awaited(Images.build)
    pull = awaited(Images.pull)
    import_archive = awaited(Images.import_archive)
    remove = awaited(Images.remove)


class PendingSandbox(Coroutine[Any, Any, "AsyncSandbox"]):
    """A coroutine that gives a sandbox, and that `async with` also accepts as it is."""

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._coroutine
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.__aexit__()


def _gives_sandbox(
    function: Callable[P, Sandbox], *, undo: Callable[[Sandbox], object] | None = None
) -> Callable[P, PendingSandbox]:
    async def get(call: Callable[[], Sandbox]) -> AsyncSandbox:
        return AsyncSandbox(await offload(call, undo=undo))

    @functools.wraps(function)
    def twin(*args: P.args, **options: P.kwargs) -> PendingSandbox:
        return PendingSandbox(get(functools.partial(function, *args, **options)))

    return twin


def _gives_fork(
    method: Callable[Concatenate[Sandbox, P], Sandbox],
) -> Callable[Concatenate[AsyncSandbox, P], PendingSandbox]:
    fork = _gives_sandbox(method, undo=Sandbox.delete)

    @functools.wraps(method)
    def twin(self: AsyncSandbox, /, *args: P.args, **options: P.kwargs) -> PendingSandbox:
        return fork(self._blocking, *args, **options)

    return twin


def _gives_command(
    method: Callable[Concatenate[Sandbox, P], Command],
    *,
    undo: Callable[[Command], object] | None = None,
) -> Callable[Concatenate[AsyncSandbox, P], Coroutine[Any, Any, AsyncCommand]]:
    @functools.wraps(method)
    async def twin(self: AsyncSandbox, /, *args: P.args, **options: P.kwargs) -> AsyncCommand:
        call = functools.partial(method, self._blocking, *args, **options)
        return AsyncCommand(await offload(call, undo=undo))

    return twin


def _static(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(function)
    async def twin(*args: P.args, **options: P.kwargs) -> T:
        return await offload(functools.partial(function, *args, **options))

    return twin


class AsyncSandbox:
    """The calls of `Sandbox`, awaited. Leaving its `async with` block deletes it.

    When a cancelled call raises, its work has stopped. Callbacks run on the event loop, and may be
    coroutine functions. Streams may be blocking ones, which are used on a worker, or async ones.
    """

    id: str
    files: AsyncFiles
    contexts: AsyncContexts
    store: AsyncStore

    def __init__(self, sandbox: Sandbox) -> None:
        self._blocking, self.id, self.files = sandbox, sandbox.id, AsyncFiles(sandbox.files)
        self.store, self.contexts = AsyncStore._of(sandbox.store), AsyncContexts(sandbox.contexts)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    create = staticmethod(_gives_sandbox(Sandbox.create, undo=Sandbox.delete))
    connect = staticmethod(_gives_sandbox(Sandbox.connect))
    list = staticmethod(_static(Sandbox.list))
    info = awaited(Sandbox.info)
    update = awaited(Sandbox.update)
    metrics = awaited(Sandbox.metrics)
    set_timeout = awaited(Sandbox.set_timeout)
    delete = awaited(Sandbox.delete)
    purge = awaited(Sandbox.purge)
    run = awaited(Sandbox.run)
    run_code = awaited(Sandbox.run_code)
    start = _gives_command(Sandbox.start, undo=Command.kill)
    commands = awaited(Sandbox.commands)
    attach = _gives_command(Sandbox.attach)
    services = awaited(Sandbox.services)
    restart_service = awaited(Sandbox.restart_service)
    add_user = awaited(Sandbox.add_user)
    add_group = awaited(Sandbox.add_group)
    snapshot = awaited(Sandbox.snapshot)
    diff = awaited(Sandbox.diff)
    patch = awaited(Sandbox.patch)
    restore = awaited(Sandbox.restore)
    undo = awaited(Sandbox.undo)
    merge = awaited(Sandbox.merge)
    fork = _gives_fork(Sandbox.fork)
    log = awaited(Sandbox.log)
    mount = awaited(Sandbox.mount)
    mounts = awaited(Sandbox.mounts)
    flush = awaited(Sandbox.flush)
    unmount = awaited(Sandbox.unmount)
    set_volumes = awaited(Sandbox.set_volumes)
    network = awaited(Sandbox.network)
    set_network = awaited(Sandbox.set_network)
    port = awaited(Sandbox.port)
    url = awaited(Sandbox.url)
    pause = awaited(Sandbox.pause)
    stop = awaited(Sandbox.stop)
    resume = awaited(Sandbox.resume)

    async def steps(
        self, path: AnyPath | None = None, *, max_changes: int | None = None
    ) -> AsyncIterator[LogEntry]:
        """The steps of `log`, newest first, for `async for`. It fetches a page at a time."""
        oldest: LogEntry | None = None
        while True:
            page = await self.log(path, limit=LOG_PAGE, older_than=oldest, max_changes=max_changes)
            for oldest in reversed(page):
                yield oldest
            if len(page) < LOG_PAGE:
                return

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        await offload(self._blocking._discard, stoppable=False)
