"""The provider's entry point."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING

from agents.sandbox._mount_security import redact_mount_error_data
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import (
    BaseSandboxClient,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from sandbank._connection import ServerOptions
from sandbank._options import _refuse_unknown
from sandbank._secrets import Secret
from sandbank.openai_agents._mounts import MountFields
from sandbank.openai_agents._session import SandbankSandboxSession
from sandbank.openai_agents._snapshot import SandbankSnapshot
from sandbank.openai_agents._state import (
    STATE_VERSION,
    SandbankSandboxClientOptions,
    SandbankSandboxSessionState,
)
from sandbank.openai_agents._wrapper import SandbankSession

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SandbankSandboxClient(BaseSandboxClient[SandbankSandboxClientOptions | None]):
    """Runs each session in a Sandbank sandbox. It finds its server as `Sandbox.create` does.

    `mount_fields` adds fields of Sandbank's mounts, such as keys or a `profile`, to the manifest's
    mounts. It is keyed by their paths. `secrets` are as for `Sandbox.create`. Neither is ever part
    of a saved state.
    """

    backend_id = "sandbank"
    supports_default_options = True

    def __init__(
        self,
        *,
        mount_fields: MountFields | None = None,
        secrets: Mapping[str, Secret] | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **server: Unpack[ServerOptions],
    ) -> None:
        _refuse_unknown(server, ServerOptions.__optional_keys__)
        self._server, self._mount_fields = server, dict(mount_fields or {})
        self._secrets = dict(secrets or {})
        self._instrumentation, self._dependencies = instrumentation, dependencies

    @redact_mount_error_data
    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandbankSandboxClientOptions | None = None,
    ) -> SandbankSession:
        manifest = self._validate_manifest_for_create(Manifest() if manifest is None else manifest)
        options = SandbankSandboxClientOptions() if options is None else options
        if not isinstance(options, SandbankSandboxClientOptions):
            raise TypeError(f"expected SandbankSandboxClientOptions, not {type(options).__name__}")
        session_id = uuid.uuid4()
        state = SandbankSandboxSessionState(
            session_id=session_id,
            manifest=manifest,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            options=options,
            exposed_ports=options.exposed_ports,
        )
        return await self._open(state)

    @redact_mount_error_data
    async def resume(self, state: SandboxSessionState) -> SandbankSession:
        if not isinstance(state, SandbankSandboxSessionState):
            raise TypeError(f"expected a SandbankSandboxSessionState, not {type(state).__name__}")
        state.assert_path_grants_rebound()
        return await self._open(state)

    async def _open(self, state: SandbankSandboxSessionState) -> SandbankSession:
        inner = SandbankSandboxSession(state, self._server, self._mount_fields, self._secrets)
        # First, since it runs the application's sinks, which may fail.
        session = SandbankSession(
            inner, instrumentation=self._instrumentation, dependencies=self._resolve_dependencies()
        )
        await inner._connect()
        return session

    @redact_mount_error_data
    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Deletes the sandbox, unless it may have the only copy of some work."""
        if not isinstance(session._inner, SandbankSandboxSession):
            raise TypeError("that session is not one of Sandbank's")
        await session._inner._delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        version = payload.get("version")
        if isinstance(version, int) and version > STATE_VERSION:
            raise ValueError(
                f"the session's state has version {version}, and this release reads only version "
                f"{STATE_VERSION}; upgrade Sandbank"
            )
        state = self._deserialize_session_state_payload(payload, SandbankSandboxSessionState)
        if isinstance(state.snapshot, SandbankSnapshot):
            state.snapshot = state.snapshot._on(self._server, state.snapshot.root)
        return state
