"""The session that callers hold."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from agents.run_config import SandboxArchiveLimits
from agents.sandbox.entries import BaseEntry
from agents.sandbox.errors import OpName
from agents.sandbox.materialization import MaterializationResult, MaterializedFile
from agents.sandbox.session import SandboxSession
from agents.sandbox.types import ExecResult

from sandbank._async import AsyncSandbox
from sandbank.openai_agents._session import SandbankSandboxSession


class SandbankSession(SandboxSession):
    """The SDK's instrumented session. It also passes on the calls that the SDK's own does not."""

    _inner: SandbankSandboxSession

    @property
    def sandbox(self) -> AsyncSandbox:
        """The sandbox itself, for all that the SDK has no call for."""
        return self._inner.sandbox

    async def extract(
        self,
        path: Path | str,
        data: io.IOBase,
        *,
        compression_scheme: Literal["tar", "zip"] | None = None,
        archive_limits: SandboxArchiveLimits | None = None,
    ) -> None:
        await self._annotate(
            op="write",
            start_data={"path": str(path), "user": None},
            run=lambda: self._inner.extract(
                path, data, compression_scheme=compression_scheme, archive_limits=archive_limits
            ),
        )

    async def provision_manifest_accounts(self) -> None:
        await self._inner.provision_manifest_accounts()

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        return await self._inner._apply_manifest(
            only_ephemeral=only_ephemeral, provision_accounts=provision_accounts
        )

    async def _apply_entry_batch(
        self, entries: Sequence[tuple[Path, BaseEntry]], *, base_dir: Path
    ) -> list[MaterializedFile]:
        return await self._inner._apply_entry_batch(entries, base_dir=base_dir)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        return await self._inner._exec_checked_nonzero(*command)

    def _trace_span_data(self, *, op: OpName) -> dict[str, object]:
        return {**super()._trace_span_data(op=op), "sandbox.backend": self.state.type}
