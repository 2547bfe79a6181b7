"""The calls on a sandbox's files."""

from __future__ import annotations

import builtins
import io
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from sandbank import _native, _streams
from sandbank._folders import FolderCalls
from sandbank._handles import FileReader, FileWriter, TextFileWriter
from sandbank._options import (
    DEFAULT_TIMEOUT,
    AccessOptions,
    TransferOptions,
    encode_path,
    file_request,
    several,
    transfer_options,
    transfer_request,
)
from sandbank._streams import Content
from sandbank._types import AnyPath, FileInfo, TransferReport, _path, file_info, transfer_report
from sandbank._watch import Watch
from sandbank.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from typing_extensions import Buffer, Unpack

Overwrite: TypeAlias = Literal["in_place", "replace", "never"]


class OpenOptions(TransferOptions, total=False):
    encoding: str | None
    """For text modes. The default is UTF-8, whatever the locale."""
    errors: str | None
    newline: str | None
    if_version: str | None
    size: int | None
    """For writers, like all below: the exact number of bytes that will be written."""
    permissions: int | None
    """What `write` calls `mode`."""
    overwrite: Overwrite | None
    checksum: str | None
    sync: bool | None


class Files(FolderCalls):
    """Relative paths start at its cwd. A call that fails changes nothing, or sets `partial`."""

    def __init__(self, sandbox: _native.Sandbox) -> None:
        super().__init__(sandbox.files)
        self._sandbox = sandbox

    def write(
        self,
        path: AnyPath,
        data: Content,
        *,
        encoding: str | None = "utf-8",
        errors: str = "strict",
        mode: int | None = None,
        overwrite: Overwrite = "in_place",
        append: bool = False,
        if_version: str | None = None,
        size: int | None = None,
        checksum: str | None = None,
        sync: bool = False,
        **options: Unpack[TransferOptions],
    ) -> FileInfo:
        """Writes text, bytes, a binary file or an iterable of bytes, making the folders above.

        `checksum` is `sha256:HEX` or `blake3:HEX` of the bytes sent. With `sync`, it returns only
        once the file would outlive a power cut.
        """
        request, pace = transfer_request(path, options, mode=mode, overwrite=overwrite)
        request.update(
            append=append, if_version=if_version, size=size, checksum=checksum, sync=sync
        )
        has_mark = append and isinstance(data, str) and encoding and "".encode(encoding)
        start_of_file = not has_mark or self._size(request) == 0
        content = _streams.content(data, encoding, errors, start_of_file=start_of_file)
        return file_info(self._sandbox.write(request, content, pace))

    def _size(self, request: Mapping[str, object]) -> int:
        where = {name: request.get(name) for name in ("path", *AccessOptions.__optional_keys__)}
        try:
            return int(self._files.stat({**where, "follow_symlinks": True})["size"])
        except NotFound:
            return 0

    def batch(
        self,
        files: Mapping[Any, str | Buffer] | Iterable[tuple[AnyPath, str | Buffer]],
        *,
        encoding: str = "utf-8",
        mode: int | None = None,
        overwrite: Overwrite = "in_place",
        append: bool = False,
        sync: bool = False,
        **options: Unpack[TransferOptions],
    ) -> builtins.list[FileInfo]:
        """Writes many small files, given as paths and contents, in order and in one request.

        It stops at the first failure, whose `completed` says how many were written.
        """
        shared, pace = transfer_options(options)
        shared.update(mode=mode, overwrite=overwrite, append=append, sync=sync)
        batch = _native.Batch()
        # A byte order mark belongs only at the start of a file.
        mark, begun = "".encode(encoding) if append else b"", set[bytes]()
        for path, data in files.items() if isinstance(files, Mapping) else files:
            name, content = encode_path(path), _streams.whole_content(data, encoding)
            request = {"path": name, **shared}
            if mark and isinstance(data, str) and (name in begun or self._size(request)):
                content = content.removeprefix(mark)
            if mark and content:
                begun.add(name)
            batch.add(request, content)
        return [file_info(reply) for reply in self._sandbox.write_batch(batch, pace)]

    def make_dir(
        self,
        path: AnyPath,
        *,
        mode: int | None = None,
        parents: bool = True,
        exist_ok: bool = True,
        **options: Unpack[AccessOptions],
    ) -> FileInfo:
        """Makes a folder."""
        request = file_request(path, options, mode=mode, parents=parents, exist_ok=exist_ok)
        return file_info(self._sandbox.call("make_dir", request))

    def rename(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        overwrite: bool = True,
        **options: Unpack[AccessOptions],
    ) -> FileInfo:
        """Moves a file or a folder in one step. The folder above `target` must exist."""
        request = file_request(source, options, target=encode_path(target), overwrite=overwrite)
        return file_info(self._sandbox.call("rename", request))

    def remove(
        self,
        path: AnyPath,
        *,
        recursive: bool = False,
        missing_ok: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        **options: Unpack[AccessOptions],
    ) -> None:
        """Removes a file, a link or a folder. Links are never followed."""
        request = file_request(path, options, recursive=recursive, missing_ok=missing_ok)
        self._sandbox.call("remove", request, (timeout, None, None))

    def chmod(self, path: AnyPath, mode: int, **options: Unpack[AccessOptions]) -> FileInfo:
        """Sets permission bits, following a link."""
        return file_info(self._sandbox.call("chmod", file_request(path, options, mode=mode)))

    def chown(
        self,
        path: AnyPath,
        *,
        owner: str | None = None,
        group: str | None = None,
        **options: Unpack[AccessOptions],
    ) -> FileInfo:
        """Sets the owner, the group or both, following a link."""
        request = file_request(path, options, owner=owner, group=group)
        return file_info(self._sandbox.call("chown", request))

    def real_path(
        self, path: AnyPath, *, to_change: bool = False, **options: Unpack[AccessOptions]
    ) -> str:
        """The path with every link followed. With `to_change`, a read-only root refuses it."""
        request = file_request(path, options, to_change=to_change)
        return _path(self._sandbox.call("real_path", request))

    def symlink(self, path: AnyPath, target: AnyPath, **options: Unpack[AccessOptions]) -> FileInfo:
        """Makes a link at `path` that points to `target`, in the order of `Path.symlink_to`."""
        request = file_request(path, options, target=encode_path(target))
        return file_info(self._sandbox.call("symlink", request))

    def upload(
        self,
        local_path: AnyPath,
        remote_path: AnyPath,
        *,
        exclude: Iterable[str] = (),
        mode: int | None = None,
        overwrite: Overwrite = "in_place",
        append: bool = False,
        if_version: str | None = None,
        checksum: str | None = None,
        sync: bool = False,
        **options: Unpack[TransferOptions],
    ) -> TransferReport:
        """Makes `remote_path` a copy of a local file or folder, merging into a folder that exists.

        `exclude` is for a folder, and has gitignore rules. The options of `write` are for a file.
        """
        request, pace = transfer_request(remote_path, options, exclude=several("exclude", exclude))
        request.update(mode=mode, overwrite=overwrite, append=append)
        request.update(if_version=if_version, checksum=checksum, sync=sync)
        return transfer_report(self._sandbox.upload(request, os.fsdecode(local_path), pace))

    def watch(
        self,
        path: AnyPath = ".",
        *,
        recursive: bool = True,
        cursor: str | None = None,
        **options: Unpack[AccessOptions],
    ) -> Watch:
        """Watches a folder or a file. Every change after this returns is reported."""
        request = file_request(path, options, recursive=recursive, cursor=cursor)
        return Watch(self._sandbox.watch(request))

    @overload
    def open(
        self, path: AnyPath, mode: Literal["r", "rt"] = "r", **options: Unpack[OpenOptions]
    ) -> io.TextIOWrapper: ...
    @overload
    def open(
        self, path: AnyPath, mode: Literal["rb"], **options: Unpack[OpenOptions]
    ) -> FileReader: ...
    @overload
    def open(
        self, path: AnyPath, mode: TextWriteMode, **options: Unpack[OpenOptions]
    ) -> TextFileWriter: ...
    @overload
    def open(
        self, path: AnyPath, mode: BinaryWriteMode, **options: Unpack[OpenOptions]
    ) -> FileWriter: ...
    @overload
    def open(self, path: AnyPath, mode: str, **options: Unpack[OpenOptions]) -> Any: ...
    def open(self, path: AnyPath, mode: str = "r", **options: Any) -> Any:
        """Opens a file with r, w, a or x, and b or t. A writer commits when it is closed."""
        action = mode.replace("b" if "b" in mode else "t", "", 1)
        if action not in ("r", "w", "a", "x"):
            raise InvalidArgument(f"mode must be r, w, a or x, with b or t, not {mode!r}")
        text = _take(options, "encoding", "errors", "newline")
        if "b" in mode and text:
            raise InvalidArgument(f"binary mode takes no {min(text)}")
        text.setdefault("encoding", "utf-8")
        binary = self._open_binary(path, action, options)
        if "b" in mode:
            return binary
        try:
            if isinstance(binary, FileWriter):
                wrapper: io.TextIOWrapper = TextFileWriter(binary, **text)
            else:
                wrapper = io.TextIOWrapper(binary, **text)
        except BaseException as error:
            binary.__exit__(type(error), error, None)
            raise
        vars(wrapper)["mode"] = mode
        return wrapper

    def _open_binary(self, path: AnyPath, action: str, options: Any) -> FileReader | FileWriter:
        writing = _take(options, "size", "permissions", "overwrite", "checksum", "sync")
        version = _take(options, "if_version")
        request, pace = transfer_request(path, options, **version)
        name = os.fsdecode(path)
        if action == "r":
            if writing:
                raise InvalidArgument(f"{min(writing)} is for writing, not for mode 'r'")
            return FileReader(self._sandbox.open_reader(request, pace), name, pace)
        if action == "x" and writing.setdefault("overwrite", "never") != "never":
            raise InvalidArgument("mode 'x' never overwrites")
        request.update(mode=writing.pop("permissions", None), append=action == "a", **writing)
        start = self._size(request) if action == "a" else 0
        return FileWriter(self._sandbox.open_writer(request, pace), name, action + "b", start, pace)


TextWriteMode: TypeAlias = Literal["w", "wt", "a", "at", "x", "xt"]
BinaryWriteMode: TypeAlias = Literal["wb", "ab", "xb"]


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Removes the named options, and returns those that are set."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}
