"""A session's life: finding or making its sandbox, starting, stopping and deleting it.

The SDK's runner stops and deletes a session whatever went wrong before. So a session that did not
start saves nothing, and a sandbox with the only copy of some work outlasts its deletion.
"""

from __future__ import annotations

import contextlib
import enum
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from agents.sandbox.errors import ExposedPortUnavailableError
from agents.sandbox.snapshot import NoopSnapshot
from agents.sandbox.types import ExposedPortEndpoint

from sandbank import errors
from sandbank._async import AsyncSandbox
from sandbank._connection import ServerOptions
from sandbank._secrets import Secret
from sandbank._types import Grant, SandboxInfo, SandboxState
from sandbank.openai_agents import _errors
from sandbank.openai_agents._errors import log
from sandbank.openai_agents._files import FileCalls
from sandbank.openai_agents._mounts import MountFields, translate
from sandbank.openai_agents._pty import PtyCalls
from sandbank.openai_agents._saving import SavingCalls
from sandbank.openai_agents._snapshot import SandbankSnapshot
from sandbank.openai_agents._state import SandbankSandboxSessionState

SESSION_KEY = "openai-agents.session"
# On a sandbox that was kept after a failed save. No state that the caller has may know of that.
_UNSAVED_KEY = "openai-agents.unsaved"
_GRACE_SECONDS = 24 * 3600


class _Phase(enum.Enum):
    UNSTARTED = enum.auto()
    STARTING = enum.auto()
    """It stays so after a start that fails."""
    STARTED = enum.auto()
    DELETED = enum.auto()


class SandbankSandboxSession(FileCalls, PtyCalls, SavingCalls):
    """The provider's session. `SandbankSandboxClient` makes it, and wraps it."""

    def __init__(
        self,
        state: SandbankSandboxSessionState,
        server: ServerOptions,
        mount_fields: MountFields,
        secrets: dict[str, Secret],
    ) -> None:
        self.state, self._server, self._mount_fields = state, server, mount_fields
        self._secrets = secrets
        self._phase = _Phase.UNSTARTED
        self._made_sandbox = False  # And no start has succeeded in it.
        self._used_since_saving = False
        self._is_marked_unsaved = False
        if isinstance(state.snapshot, SandbankSnapshot):
            state.snapshot = state.snapshot._on(server, self._root.as_posix())

    def _grants(self) -> list[Grant]:
        return [
            Grant(grant.host_path, grant.path, read_only=grant.read_only)
            for grant in self.state.manifest.extra_path_grants
            if grant.host_path is not None
        ]

    def _check_manifest(self) -> None:
        self.state.manifest.validated_entries()
        if not self._root.name:
            raise _errors.refusal("the manifest's root cannot be /")
        if any(self._root.is_relative_to(str(grant.path)) for grant in self._grants()):
            raise _errors.refusal("a grant with a host_path cannot cover the workspace")
        for mount, path in self.state.manifest.mount_targets():
            translate(mount, path, self._root, self._mount_fields)

    async def _connect(self) -> None:
        self._check_manifest()
        try:
            if (info := await self._find()) is None:
                await self._create()
            elif not self._made_sandbox:
                await self._reattach(info)
        except errors.SandbankError as error:
            raise _errors.start_error(error, self._root) from error
        self._set_start_state_preserved(not self._made_sandbox)

    async def _find(self) -> SandboxInfo | None:
        if self.state.sandbox_id is None:
            return None
        try:
            sandbox = await AsyncSandbox.connect(self.state.sandbox_id, **self._server)
            info = await sandbox.info()
        except errors.SandboxGone:
            return None
        if info.metadata.get(SESSION_KEY) != str(self.state.session_id):
            raise _errors.refusal(f"the sandbox {sandbox.id} is not this session's")
        self.sandbox = sandbox
        return info

    async def _create(self) -> None:
        state, options, saved = self.state, self.state.options, None
        if isinstance(snapshot := state.snapshot, SandbankSnapshot):
            # Once it has been saved, a start from the bare manifest would hide the loss.
            saved = await (snapshot._require() if state.snapshot_fingerprint else snapshot._find())
        if self._used_since_saving:
            log.warning("The sandbox %s is gone, with all since its last save", state.sandbox_id)
        self.sandbox = await AsyncSandbox.create(
            options.image if saved is None else None,
            snapshot=saved,
            network=options.network,
            secrets=self._secrets,
            metadata={**options.metadata, SESSION_KEY: str(state.session_id)},
            grants=self._grants(),
            timeout=options.timeout,
            memory=options.memory,
            cpus=options.cpus,
            processes=options.processes,
            disk=options.disk,
            **self._server,
        )
        state.sandbox_id, state.workspace_root_ready, state.unsaved = self.sandbox.id, False, False
        self._made_sandbox, self._used_since_saving = True, False
        self._made_from = None if saved is None else saved.id
        if options.image is not None and "user" not in options.model_fields_set:
            state.options = options.model_copy(update={"user": (await self.sandbox.info()).user})

    async def _reattach(self, info: SandboxInfo) -> None:
        if set(info.grants) != set(self._grants()):
            raise _errors.refusal(
                f"the sandbox {info.id} has other host_path grants than the manifest; "
                "delete it, and a resume starts from the snapshot"
            )
        self._is_marked_unsaved = _UNSAVED_KEY in info.metadata
        self.state.unsaved |= self._is_marked_unsaved
        if self.state.unsaved or self.state.options.timeout is not None:
            await self.sandbox.set_timeout(self.state.options.timeout)
        if self._secrets or info.secrets:
            await self.sandbox.update(secrets={**dict.fromkeys(info.secrets), **self._secrets})
        await self.sandbox.resume()
        if info.state is SandboxState.STOPPED:
            # Nothing uses them, so the start can attach them afresh, with the keys of today.
            ours = {path for _, path in self.state.manifest.mount_targets()}
            for mount in await self.sandbox.mounts():
                if Path(mount.path) in ours:
                    await self.sandbox.unmount(mount.path)

    async def start(self) -> None:
        self._phase = _Phase.STARTING
        try:
            await super().start()
        except BaseException:
            # A resume must not take a half-made workspace for a preserved one.
            if self._made_sandbox:
                with contextlib.suppress(errors.SandbankError):
                    await self.sandbox.__aexit__()
            raise
        self._phase, self._used_since_saving = _Phase.STARTED, True
        self._made_sandbox, self._made_from = False, None

    async def _ensure_backend_started(self) -> None:
        await self._connect()

    async def _probe_workspace_root_for_preserved_resume(self) -> bool:
        # The state may have been saved before its session started.
        if self._workspace_state_preserved_on_start() and not self._start_workspace_root_ready:
            with contextlib.suppress(errors.NotFound):
                if await self.sandbox.files.list(self._root, privileged=True):
                    self._mark_workspace_root_ready_from_probe()
        return self._can_reuse_preserved_workspace_on_resume()

    async def _prepare_backend_workspace(self) -> None:
        files, user, access = self.sandbox.files, self.state.options.user, self._own_access()
        user = user.partition(":")[0]
        uid = int(user) if user.isdecimal() else await self.sandbox.add_user(user)
        await self.provision_manifest_accounts()
        root = await files.make_dir(self._root, **access)
        is_fresh = self._made_sandbox and self._made_from is None
        if is_fresh and uid not in (0, root.uid) and not root.mode & 0o002:
            await files.chown(self._root, owner=user, **access)
        for path in list(access["roots"] or ())[1:]:
            # Where the user could make it, it may be meant as a file.
            with contextlib.suppress(errors.SandbankError):
                if not await self._may_make(Path(str(path)), uid):
                    await files.make_dir(path, **access)

    async def _may_make(self, path: Path, uid: int) -> bool:
        for folder in path.parents:
            with contextlib.suppress(errors.NotFound):
                above = await self.sandbox.files.stat(folder, follow_symlinks=True, privileged=True)
                return uid in (0, above.uid) or bool(above.mode & 0o002)
        return False

    def should_provision_manifest_accounts_on_resume(self) -> bool:
        """Every start has done so already, since an agent with `run_as` may add a user."""
        return False

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        # A sandbox keeps its files while it is stopped.
        is_newer = self.state.unsaved or self._used_since_saving
        return is_newer or await self._live_workspace_matches_snapshot_on_resume()

    def _wrap_start_error(self, error: Exception) -> Exception:
        if isinstance(error, errors.SandbankError):
            return _errors.start_error(error, self._root)
        return error

    async def running(self) -> bool:
        if self._phase is _Phase.STARTED:
            with contextlib.suppress(errors.SandbankError):
                return (await self.sandbox.info()).state is SandboxState.RUNNING
        return False

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            info = await self.sandbox.port(port)
        except errors.SandbankError as error:
            raise ExposedPortUnavailableError(
                port=port,
                exposed_ports=self.state.exposed_ports,
                reason="backend_unavailable",
                context={"detail": str(error)},
                cause=error,
                retryable=_errors.retryable(error),
            ) from error
        url = urlsplit(info.url)
        tls, query = url.scheme == "https", urlencode({"sandbank-token": info.token})
        return ExposedPortEndpoint(url.hostname or "", url.port or (443 if tls else 80), tls, query)

    async def _persist_snapshot(self) -> None:
        snapshot = self.state.snapshot
        if isinstance(snapshot, NoopSnapshot) or self._phase in (_Phase.STARTING, _Phase.DELETED):
            return
        # It does not have the snapshot's files yet, and must not take their place.
        if self._phase is _Phase.UNSTARTED and await snapshot.restorable(
            dependencies=self.dependencies
        ):
            return
        self.state.unsaved = True
        await self._save()
        if self._is_marked_unsaved:
            await self._mark_unsaved(False)
        self.state.unsaved = self._used_since_saving = False

    async def _mark_unsaved(self, is_unsaved: bool) -> None:
        metadata = dict((await self.sandbox.info()).metadata)
        metadata.pop(_UNSAVED_KEY, None)
        await self.sandbox.update(metadata=metadata | ({_UNSAVED_KEY: "yes"} if is_unsaved else {}))
        self._is_marked_unsaved = is_unsaved

    def _wrap_stop_error(self, error: Exception) -> Exception:
        if isinstance(error, errors.SandbankError):
            return _errors.stop_error(error, self._root)
        return error

    async def _shutdown_backend(self) -> None:
        try:
            await self.sandbox.stop()
        except errors.SandboxGone:
            pass
        except errors.SandbankError as error:
            raise _errors.stop_error(error, self._root) from error

    async def _delete(self) -> None:
        id = self.sandbox.id
        try:
            if self._phase is _Phase.STARTING and not self._made_sandbox:
                log.warning("The sandbox %s is kept, since its session failed to resume", id)
            elif self.state.unsaved:
                await self._mark_unsaved(True)
                await self.sandbox.set_timeout(_GRACE_SECONDS)
                log.warning("The sandbox %s is kept for a day, since its snapshot failed", id)
            else:
                await self.sandbox.delete()
        except errors.SandboxGone:
            pass
        except errors.SandbankError as error:
            raise _errors.stop_error(error, self._root) from error
        self._phase = _Phase.DELETED
