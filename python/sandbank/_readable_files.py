"""The calls that read files, of a sandbox or of a snapshot."""

from __future__ import annotations

import builtins
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, overload

from sandbank import _native, _streams
from sandbank._options import (
    AccessOptions,
    TransferOptions,
    file_request,
    several,
    transfer_request,
)
from sandbank._types import AnyPath, FileInfo, TransferReport, file_info, transfer_report

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ReadableFiles:
    """Relative paths start at the sandbox's cwd. A snapshot's files take no `user` and no roots."""

    def __init__(self, files: _native.Files) -> None:
        self._files = files

    @overload
    def read(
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
    def read(
        self,
        path: AnyPath,
        *,
        encoding: None,
        offset: int = 0,
        length: int | None = None,
        if_version: str | None = None,
        **options: Unpack[TransferOptions],
    ) -> bytes: ...
    def read(
        self,
        path: AnyPath,
        *,
        encoding: str | None = "utf-8",
        errors: str = "strict",
        offset: int = 0,
        length: int | None = None,
        if_version: str | None = None,
        **options: Unpack[TransferOptions],
    ) -> str | bytes:
        """Reads a file, or `length` bytes from `offset`. `encoding=None` gives bytes."""
        request, pace = transfer_request(
            path, options, offset=offset, length=length, if_version=if_version
        )
        data = self._files.read(request, pace)
        return data if encoding is None else _streams.decode(data, encoding, errors)

    def stat(
        self, path: AnyPath, *, follow_symlinks: bool = False, **options: Unpack[AccessOptions]
    ) -> FileInfo:
        """Describes what is at the path: a link itself, unless `follow_symlinks` is set."""
        request = file_request(path, options, follow_symlinks=follow_symlinks)
        return file_info(self._files.stat(request))

    def exists(
        self, path: AnyPath, *, follow_symlinks: bool = False, **options: Unpack[AccessOptions]
    ) -> bool:
        """Whether anything is at the path. If the user may not know, `PermissionDenied`."""
        request = file_request(path, options, follow_symlinks=follow_symlinks)
        return self._files.exists(request)

    def list(
        self, path: AnyPath = ".", *, depth: int = 1, **options: Unpack[AccessOptions]
    ) -> builtins.list[FileInfo]:
        """Lists `depth` levels of a folder: sorted by name, each folder before its content."""
        replies = self._files.list(file_request(path, options, depth=depth))
        return [file_info(reply) for reply in replies]

    def download(
        self,
        remote_path: AnyPath,
        local_path: AnyPath,
        *,
        exclude: Iterable[str] = (),
        if_version: str | None = None,
        **options: Unpack[TransferOptions],
    ) -> TransferReport:
        """Makes `local_path` a copy of a file or a folder. It appears only when it is whole."""
        request, pace = transfer_request(
            remote_path, options, exclude=several("exclude", exclude), if_version=if_version
        )
        return transfer_report(self._files.download(request, os.fsdecode(local_path), pace))
