"""A kind of snapshot that stays in the server's store."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, cast

from agents.sandbox import errors as sdk
from agents.sandbox.session import Dependencies
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec
from pydantic import Field, PrivateAttr

from sandbank import errors
from sandbank._async import AsyncSandbox, AsyncStore
from sandbank._connection import ServerOptions
from sandbank._history_types import Snapshot
from sandbank._store import Store
from sandbank._streams import Readable
from sandbank._workers import offload
from sandbank.openai_agents._errors import details, log

_WORKSPACE = "/workspace"


class SandbankSnapshot(SnapshotBase):
    """The newest of the store's snapshots named `openai-agents:ID`. A save removes the last one.

    A Sandbank session saves all of its sandbox there, storing only what has changed. `persist` and
    `restore` move the workspace as a tar, for other providers.
    """

    type: Literal["sandbank"] = "sandbank"
    retention: float | None = Field(default=None, gt=0)
    """Seconds after a Sandbank session's last save at which the server removes it."""
    root: str = _WORKSPACE
    """The manifest's. The client sets it."""
    _server: ServerOptions = PrivateAttr(default_factory=lambda: ServerOptions())

    @property
    def name(self) -> str:
        return f"openai-agents:{self.id}"

    async def persist(self, data: io.IOBase, *, dependencies: Dependencies | None = None) -> None:
        with self._failing_as(sdk.SnapshotPersistError):
            if self.root != _WORKSPACE:
                raise errors.Unsupported(f"a tar can become only {_WORKSPACE}, not {self.root}")
            last = await self._find()
            await (await self._store()).import_tar(cast(Readable, data), name=self.name)
        await self._retire(last)

    async def restore(self, *, dependencies: Dependencies | None = None) -> io.IOBase:
        saved = await self._require()
        with self._failing_as(sdk.SnapshotRestoreError), contextlib.ExitStack() as on_failure:
            spool = on_failure.enter_context(tempfile.TemporaryFile())
            await (await self._store()).export_tar(saved, spool, path=self.root)
            spool.seek(0)
            on_failure.pop_all()
        return cast(io.IOBase, spool)

    async def restorable(self, *, dependencies: Dependencies | None = None) -> bool:
        with self._failing_as(sdk.SnapshotRestoreError):
            return await self._find() is not None

    async def delete(self) -> None:
        """Removes it from the store, if it is there."""
        with self._failing_as(sdk.SnapshotPersistError):
            while (saved := await self._find()) is not None:
                await (await self._store()).delete(saved)

    def _on(self, server: ServerOptions, root: str) -> "SandbankSnapshot":
        bound = self.model_copy(update={"root": root})
        bound._server = server
        return bound

    async def _store(self) -> AsyncStore:
        # This may start a private server.
        return AsyncStore._of(await offload(lambda: Store(**self._server)))

    async def _find(self) -> Snapshot | None:
        try:
            return await (await self._store()).get(self.name)
        except errors.NotFound:
            return None

    async def _require(self) -> Snapshot:
        with self._failing_as(sdk.SnapshotRestoreError):
            saved = await self._find()
        if saved is None:
            context = {"reason": "it is not in the server's store; it may have expired"}
            raise sdk.SnapshotNotRestorableError(
                snapshot_id=self.id, path=Path(self.name), context=context
            )
        return saved

    async def _take(self, sandbox: AsyncSandbox, exclude: list[str]) -> Snapshot:
        with self._failing_as(sdk.SnapshotPersistError):
            last = await self._find()
            saved = await sandbox.snapshot(self.name, exclude, retention=self.retention)
        await self._retire(last)
        return saved

    async def _retire(self, last: Snapshot | None) -> None:
        try:
            if last is not None:
                await (await self._store()).delete(last)
        except errors.SandbankError as error:
            log.warning("An outdated snapshot was not removed: %s", error)

    @contextlib.contextmanager
    def _failing_as(self, kind: "_Failure") -> Iterator[None]:
        try:
            yield
        except (errors.SandbankError, OSError) as error:
            log.warning("The snapshot %s failed: %s", self.name, error)
            path, context = Path(self.name), details(error)
            raise kind(snapshot_id=self.id, path=path, context=context, cause=error) from error


_Failure = type[sdk.SnapshotPersistError] | type[sdk.SnapshotRestoreError]


class SandbankSnapshotSpec(SnapshotSpec):
    """Gives each session a `SandbankSnapshot` of its own."""

    type: Literal["sandbank"] = "sandbank"
    retention: float | None = Field(default=30 * 24 * 3600, gt=0)
    """Every run leaves one behind, so they expire unless this is None."""

    def build(self, snapshot_id: str) -> SandbankSnapshot:
        return SandbankSnapshot(id=snapshot_id, retention=self.retention)
