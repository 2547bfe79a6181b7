"""Putting a manifest's accounts and entries into the sandbox."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from agents.sandbox._mount_security import validate_mount_activation_credential_boundary
from agents.sandbox.entries import BaseEntry, Dir, File, GitRepo, LocalDir, LocalFile, Mount
from agents.sandbox.errors import LocalDirReadError, LocalFileReadError, MountCommandError
from agents.sandbox.materialization import MaterializationResult, MaterializedFile
from agents.sandbox.session.manifest_application import ManifestApplier
from agents.sandbox.types import ExecResult

from sandbank import errors
from sandbank._workers import offload
from sandbank.openai_agents._base import SessionBase
from sandbank.openai_agents._errors import in_place_of, log, retryable, writing
from sandbank.openai_agents._mounts import MountFields, translate
from sandbank.openai_agents._sources import Joined, LocalFolder


def _mode(entry: BaseEntry) -> int:
    return stat.S_IMODE(entry.permissions.to_mode())


class EntryCalls(SessionBase):
    _mount_fields: MountFields

    async def provision_manifest_accounts(self) -> None:
        manifest = self.state.manifest
        groups_of: dict[str, list[str]] = {user.name: [] for user in manifest.users}
        with in_place_of("useradd", Path("/etc/passwd")):
            for group in manifest.groups:
                await self.sandbox.add_group(group.name)
                for user in group.users:
                    groups_of.setdefault(user.name, []).append(group.name)
            for name, groups in groups_of.items():
                await self.sandbox.add_user(name, groups=groups)

    def _applier(self) -> ManifestApplier:
        return ManifestApplier(
            mkdir=self._make_folder,
            exec_checked_nonzero=self._exec_checked_nonzero,
            apply_entry=self._apply_entry,
            max_entry_concurrency=self._max_manifest_entry_concurrency,
        )

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        if provision_accounts and not only_ephemeral:
            await self.provision_manifest_accounts()
        result = await self._applier().apply_manifest(
            self.state.manifest,
            only_ephemeral=only_ephemeral,
            provision_accounts=False,
            base_dir=self._manifest_base_dir(),
        )
        # No snapshot holds a mount, even one that is not marked as ephemeral.
        for mount, path in self.state.manifest.mount_targets():
            if not mount.ephemeral:
                await self._attach(mount, path)
        return result

    async def _apply_entry_batch(
        self, entries: Sequence[tuple[Path, BaseEntry]], *, base_dir: Path
    ) -> list[MaterializedFile]:
        return await self._applier()._apply_entry_batch(entries, base_dir=base_dir)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        """Every entry, of whatever class, sets its group and mode through these two commands."""
        files, access = self.sandbox.files, self._own_access()
        match [str(word) for word in command]:
            case ["chmod", mode, path] if re.fullmatch("[0-7]{3,4}", mode):
                with in_place_of("chmod", target := self._root / path):
                    await files.chmod(target, int(mode, 8), **access)
            case ["chgrp", group, path]:
                with in_place_of("chgrp", target := self._root / path):
                    await files.chown(target, group=group, **access)
            case _:
                return await super()._exec_checked_nonzero(*command)
        return ExecResult(stdout=b"", stderr=b"", exit_code=0)

    async def _make_folder(self, path: Path) -> None:
        with in_place_of("mkdir", path):
            await self.sandbox.files.make_dir(path, **self._own_access())

    async def _apply_entry(
        self, entry: BaseEntry, dest: Path, base_dir: Path
    ) -> list[MaterializedFile]:
        copied: list[MaterializedFile] = []
        if isinstance(entry, Mount):
            await self._attach(entry, entry._resolve_mount_path(self, dest))
            return copied
        # By exact class, since a subclass may have an `apply` of its own.
        if type(entry) is File:
            with writing(dest):
                access = self._own_access()
                await self.sandbox.files.write(dest, entry.content, mode=_mode(entry), **access)
        elif type(entry) is LocalFile:
            copied = await offload(functools.partial(self._copy_file, entry, dest, base_dir))
        elif type(entry) is LocalDir and entry.src:
            copied = await offload(functools.partial(self._copy_folder, entry, dest, base_dir))
        elif type(entry) is LocalDir:
            await self._make_folder(dest)
        elif type(entry) is Dir:
            await self._make_folder(dest)
            children = [(dest / name, child) for name, child in entry.children.items()]
            copied = await self._apply_entry_batch(children, base_dir=base_dir)
        else:
            if type(entry) is GitRepo:
                await self._prepare_clone(entry, dest)
            return await entry.apply(self, dest, base_dir)
        await entry._apply_metadata(self, dest)
        return copied

    def _copy_file(self, entry: LocalFile, dest: Path, base_dir: Path) -> list[MaterializedFile]:
        grants, name = self.state.manifest.extra_path_grants, Path(entry.src.name)
        try:
            folder = LocalFolder(LocalDir(src=entry.src.parent), base_dir, grants)
            file = folder.open(name)
        except LocalDirReadError as error:
            context = {key: value for key, value in error.context.items() if key != "src"}
            source = base_dir / entry.src
            raise LocalFileReadError(src=source, context=context, cause=error.cause) from error
        with file, writing(dest):
            content = folder.content(name, file, os.fstat(file.fileno()).st_size, dest)
            files = self.sandbox.files._blocking
            files.write(dest, content, mode=_mode(entry), **self._own_access())
        return folder.copied

    def _copy_folder(self, entry: LocalDir, dest: Path, base_dir: Path) -> list[MaterializedFile]:
        folder = LocalFolder(entry, base_dir, self.state.manifest.extra_path_grants)
        with contextlib.closing(folder.tar(folder.names(), dest)) as tar, writing(dest):
            self.sandbox.files._blocking.import_tar(dest, Joined(tar), **self._own_access())
        return folder.copied

    async def _prepare_clone(self, entry: GitRepo, dest: Path) -> None:
        """The SDK copies the clone in as the default user, who cannot overwrite git's objects."""
        entry._validate_subpath()
        await self._make_folder(dest)
        await self._exec_checked_nonzero("chmod", "0700", dest)
        if entry.ephemeral:
            await self._discard(dest / ".git")

    async def _discard(self, path: Path) -> None:
        """Removes an ephemeral path, unless that would reach into a bucket or a host folder."""
        access = self._own_access()
        access["roots"], access["read_only_roots"] = [self._root], await self._foreign_folders()
        spared = (errors.ReadOnly, errors.OutsideRoots, errors.NotADirectory)
        with in_place_of("rm", path), contextlib.suppress(*spared):
            await self.sandbox.files.remove(path, recursive=True, missing_ok=True, **access)

    async def _attach(self, entry: Mount, path: Path) -> None:
        path = Path(posixpath.normpath(path))
        validate_mount_activation_credential_boundary(
            entry,
            entry.mount_strategy,
            manifest=self.state.manifest,
            mount_path=path,
            provider_backend_id=self.state.type,
        )
        mount = translate(entry, path, self._root, self._mount_fields)
        try:
            if all(Path(other.path) != path for other in await self.sandbox.mounts()):
                await self.sandbox.mount(path, mount)
        except errors.SandbankError as error:
            log.warning("%s", error)
            raise MountCommandError(
                command=f"mount {path}", stderr=str(error), cause=error, retryable=retryable(error)
            ) from error
