"""Saving the workspace to the session's snapshot, and bringing it back."""

from __future__ import annotations

import asyncio
import contextlib

from agents.sandbox.errors import SnapshotPersistError, SnapshotRestoreError
from agents.sandbox.snapshot import LocalSnapshot

from sandbank import errors
from sandbank._workers import offload
from sandbank.openai_agents._archives import ArchiveCalls, close
from sandbank.openai_agents._base import exclude_rules
from sandbank.openai_agents._entries import EntryCalls
from sandbank.openai_agents._snapshot import SandbankSnapshot

# The fingerprint of a workspace in the store is its snapshot's id.
_STORED = "sandbank_snapshot_v1"
# In case the client dies before it removes a snapshot that it took only to compare.
_COMPARISON_SECONDS = 3600


class SavingCalls(ArchiveCalls, EntryCalls):
    _made_from: str | None = None
    """The snapshot that the sandbox was made from, until it is first used."""

    async def _save(self) -> None:
        snapshot = self.state.snapshot
        if isinstance(snapshot, SandbankSnapshot):
            with snapshot._failing_as(SnapshotPersistError):
                exclude = await self._store_exclusions()
            saved = await snapshot._take(self.sandbox, exclude)
            record = {"fingerprint": saved.id, "version": _STORED}
        else:
            record = await self._save_as_tar()
        self.state.snapshot_fingerprint = record.get("fingerprint")
        self.state.snapshot_fingerprint_version = record.get("version")

    async def _save_as_tar(self) -> dict[str, str]:
        snapshot, record = self.state.snapshot, {}
        # With no fingerprint, the next resume only restores where it need not.
        with contextlib.suppress(errors.SandbankError, ValueError):
            record = await self._compute_and_cache_snapshot_fingerprint()
        archive = await self.persist_workspace()
        try:
            if type(snapshot) is LocalSnapshot:
                # It copies the whole archive without once yielding to its loop.
                await offload(lambda: asyncio.run(snapshot.persist(archive)))
            else:
                await snapshot.persist(archive, dependencies=self.dependencies)
        finally:
            await close(archive)
        return record

    async def _real_root(self) -> str:
        """The store knows paths, and follows no links."""
        return await self.sandbox.files.real_path(self._root, **self._own_access())

    async def _store_exclusions(self) -> list[str]:
        return exclude_rules(await self._unsaved_relpaths(), await self._real_root())

    async def _live_workspace_matches_snapshot_on_resume(self) -> bool:
        snapshot, store = self.state.snapshot, self.sandbox.store
        if not isinstance(snapshot, SandbankSnapshot):
            return await super()._live_workspace_matches_snapshot_on_resume()
        saved, exclude = await snapshot._require(), await self._store_exclusions()
        # A diff with "now" would put the ephemeral paths into the store.
        now = await self.sandbox.snapshot(exclude=exclude, retention=_COMPARISON_SECONDS)
        try:
            return not await store.diff(saved, now, root=self._root)
        finally:
            await store.delete(now)

    async def _restore_snapshot_into_workspace_on_resume(self) -> None:
        """Unlike the SDK's own, this clears nothing before the snapshot has been read whole."""
        snapshot = self.state.snapshot
        if not isinstance(snapshot, SandbankSnapshot):
            archive = await snapshot.restore(dependencies=self.dependencies)
            try:
                return await self._import(archive, replace=True)
            finally:
                await close(archive)
        saved = await snapshot._require()
        if saved.id == self._made_from:
            return
        with snapshot._failing_as(SnapshotRestoreError):
            # A restore first stores all that is there. The manifest makes these again.
            for path in self._persist_workspace_skip_relpaths():
                if path.parts:
                    await self._discard(self._root / path)
            await self.sandbox.restore(saved, [await self._real_root()], stop_processes=True)
