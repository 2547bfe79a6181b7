"""What all parts of a session share: the sandbox, and the manifest's paths as Sandbank's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.types import User

from sandbank._async import AsyncSandbox
from sandbank._options import AccessOptions
from sandbank.openai_agents._state import SandbankSandboxSessionState


class SessionBase(BaseSandboxSession):
    state: SandbankSandboxSessionState
    sandbox: AsyncSandbox

    @property
    def _root(self) -> Path:
        return self._workspace_root_path()

    def _user_name(self, user: str | User | None) -> str:
        return user.name if isinstance(user, User) else user or self.state.options.user

    def _access(self, user: str | User | None = None) -> AccessOptions:
        """The server confines each call to these roots as it makes it, so no check can go stale."""
        read_only = {self._root: False}
        for grant in self.state.manifest.extra_path_grants:
            # As in the SDK, the workspace ignores grants, and the first of two equal ones stands.
            if not Path(grant.path).is_relative_to(self._root):
                read_only.setdefault(Path(grant.path), grant.read_only)
        return {
            "user": self._user_name(user),
            "roots": [path for path in read_only if not read_only[path]],
            "read_only_roots": [path for path in read_only if read_only[path]],
        }

    def _own_access(self) -> AccessOptions:
        """For the session's own work, which no user's permissions may hinder."""
        return {**self._access(), "privileged": True}

    async def _foreign_folders(self) -> set[Path]:
        """Where buckets and host folders show, or will."""
        manifest = self.state.manifest
        granted = (grant.path for grant in manifest.extra_path_grants if grant.host_path)
        mounted = (mount.path for mount in await self.sandbox.mounts())
        return {*map(Path, [*granted, *mounted]), *(path for _, path in manifest.mount_targets())}

    async def _foreign_relpaths(self) -> set[Path]:
        folders = await self._foreign_folders()
        return {path.relative_to(self._root) for path in folders if path.is_relative_to(self._root)}

    async def _unsaved_relpaths(self) -> set[Path]:
        return self._persist_workspace_skip_relpaths() | await self._foreign_relpaths()


def exclude_rules(relpaths: Iterable[Path], top: str = "") -> list[str]:
    """Gitignore rules that match just these paths below `top`."""

    def literal(found: re.Match[str]) -> str:
        # A rule is one trimmed line, so it can match other white space only as any bytes.
        is_escapable = found[0] == " " or not found[0].isspace()
        return f"\\{found[0]}" if is_escapable else "?" * len(found[0].encode())

    def rule(path: Path) -> str:
        escaped = re.sub(r"[\\*?\[\]\s]", literal, "/".join([top, *path.parts]))
        return escaped if path.parts else f"{escaped}/*"

    return sorted(map(rule, relpaths))
