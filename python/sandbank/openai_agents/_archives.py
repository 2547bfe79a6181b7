"""Archives into the workspace, and the workspace as an archive."""

from __future__ import annotations

import contextlib
import hashlib
import io
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, cast

from agents.run_config import SandboxArchiveLimits
from agents.sandbox.errors import InvalidCompressionSchemeError
from agents.sandbox.session.archive_ops import _copy_archive

from sandbank import errors
from sandbank._types import TransferReport
from sandbank._workers import offload
from sandbank.openai_agents._base import SessionBase, exclude_rules
from sandbank.openai_agents._errors import log, reading, writing
from sandbank.openai_agents._files import payload
from sandbank.openai_agents._sources import Joined, archive_pieces

FINGERPRINT_VERSION = "sandbank_content_v1"
_NO_LIMITS = SandboxArchiveLimits(None, None, None)


async def close(stream: io.IOBase) -> None:
    """Giving up a large temporary file takes long enough to stall the loop."""
    await offload(stream.close, stoppable=False)


def _log_skipped(report: TransferReport) -> None:
    if skipped := [one for one in report.skipped if one.reason != "excluded"]:
        listed = ", ".join(f"{one.path!r} ({one.reason})" for one in skipped[:10])
        log.warning("Left out of the workspace's archive, %d in all: %s", len(skipped), listed)


class ArchiveCalls(SessionBase):
    async def persist_workspace(self) -> io.IOBase:
        with reading(self._root, may_be_missing=False):
            exclude = exclude_rules(await self._unsaved_relpaths())
            try:
                return await self._export(exclude)
            except errors.VersionConflict:
                # Something in the background rewrote a file as it was read, and would again.
                async with self._paused():
                    return await self._export(exclude)

    async def _export(self, exclude: list[str]) -> io.IOBase:
        spool = tempfile.TemporaryFile()  # noqa: SIM115 - The caller closes it.
        try:
            report = await self.sandbox.files.export_tar(
                self._root, spool, exclude=exclude, portable=True, **self._own_access()
            )
            spool.seek(0)
        except BaseException:
            await close(cast(io.IOBase, spool))
            raise
        _log_skipped(report)
        return cast(io.IOBase, spool)

    @contextlib.asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        try:
            await self.sandbox.pause()
            yield
        finally:
            await offload(self.sandbox._blocking.resume, stoppable=False)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        await self._import(data, replace=False)

    async def _import(self, data: io.IOBase, *, replace: bool) -> None:
        """Nothing changes unless all of the archive is good, and a bucket never does."""
        with writing(self._root):
            report = await self.sandbox.files.import_tar(
                self._root,
                Joined(archive_pieces(payload(self._root, data), "tar")),
                exclude=exclude_rules(await self._foreign_relpaths()) if replace else (),
                replace=replace,
                keep_owners=True,
                rules="portable",
                **self._own_access(),
            )
        _log_skipped(report)

    async def extract(
        self,
        path: Path | str,
        data: io.IOBase,
        *,
        compression_scheme: Literal["tar", "zip"] | None = None,
        archive_limits: SandboxArchiveLimits | None = None,
    ) -> None:
        limits = archive_limits or self._archive_limits or _NO_LIMITS
        limits.validate()
        scheme = compression_scheme or Path(path).suffix.removeprefix(".") or None
        if scheme is None or scheme not in ("tar", "zip"):
            raise InvalidCompressionSchemeError(path=Path(path), scheme=scheme)
        target = await self._validate_path_access(path, for_write=True)
        source = cast(io.IOBase, payload(target, data))
        with writing(target):
            # It is sent twice: the SDK keeps the archive beside what it holds.
            spool = cast(io.IOBase, tempfile.TemporaryFile())  # noqa: SIM115
            try:
                await offload(
                    lambda: _copy_archive(source, spool, path=target, archive_limits=limits)
                )
                spool.seek(0)
                await self.write(target, spool)
                spool.seek(0)
                await self.sandbox.files.import_tar(
                    target.parent,
                    Joined(archive_pieces(payload(target, spool), scheme)),
                    max_members=limits.max_members,
                    max_bytes=limits.max_extracted_bytes,
                    rules="plain",
                    **self._access(),
                )
            finally:
                await close(spool)

    async def _compute_and_cache_snapshot_fingerprint(
        self, *, version: str | None = None
    ) -> dict[str, str]:
        skipped = self._workspace_fingerprint_skip_relpaths() | await self._foreign_relpaths()
        content = await self.sandbox.files.fingerprint(
            self._root, exclude=exclude_rules(skipped), **self._own_access()
        )
        digest = hashlib.sha256(f"{content} {self._resume_manifest_digest()}".encode())
        return {"fingerprint": digest.hexdigest(), "version": FINGERPRINT_VERSION}

    async def _delete_cached_snapshot_fingerprint_best_effort(self) -> None:
        """None is cached in the sandbox."""
