"""Streams of bytes that are made on a worker thread, a piece at a time."""

from __future__ import annotations

import hashlib
import importlib
import itertools
import os
import tarfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from agents.sandbox.entries import LocalDir
from agents.sandbox.errors import LocalDirReadError, LocalFileReadError
from agents.sandbox.materialization import MaterializedFile
from agents.sandbox.workspace_paths import SandboxPathGrant

from sandbank import errors
from sandbank._streams import PIECE, Readable, pull_from_file

# The compressions that the SDK reads and the server does not.
_MODULES = {b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}


class Joined:
    """Reads from `pieces`, and may give more than was asked for."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)

    def read(self, size: int, /) -> bytes:
        taken, length = [], 0
        for piece in self._pieces:
            taken.append(piece)
            length += len(piece)
            if length >= size:
                break
        return b"".join(taken)


def archive_pieces(source: Readable, scheme: str) -> Iterator[bytes]:
    """The archive, in a form that the server reads."""
    pull = pull_from_file(source)
    rest = iter(lambda: pull(PIECE), b"")
    start = Joined(rest).read(tarfile.BLOCKSIZE)
    whole = itertools.chain([start], rest)
    # A plain tar starts with a file's name, which may look like any signature.
    signature = b"" if start[257:262] == b"ustar" else start
    if signature.startswith((b"PK\3\4", b"PK\5\6")) != (scheme == "zip"):
        raise errors.Corrupt(f"the archive is not a {scheme} file")
    module = next((name for mark, name in _MODULES.items() if signature.startswith(mark)), None)
    if module is None:
        yield from whole
        return
    try:
        with importlib.import_module(module).open(Joined(whole)) as plain:
            yield from iter(lambda: plain.read(PIECE), b"")
    except Exception as error:
        raise errors.Corrupt(f"cannot decompress the archive: {error}") from error


@dataclass
class LocalFolder:
    """Files on this machine, opened by the SDK's own checks of links and grants."""

    entry: LocalDir
    base_dir: Path
    grants: tuple[SandboxPathGrant, ...]
    copied: list[MaterializedFile] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._top = self.entry._resolve_local_dir_src_root(self.base_dir, source_grants=self.grants)

    def names(self) -> list[Path]:
        try:
            return self.entry._list_local_dir_files(
                base_dir=self.base_dir, src_root=self._top, source_grants=self.grants
            )
        except OSError as error:
            raise LocalDirReadError(src=self._top, cause=error) from error

    def open(self, name: Path) -> BinaryIO:
        descriptor = self.entry._open_local_dir_file_for_copy(
            base_dir=self.base_dir, src_root=self._top, rel_child=name, source_grants=self.grants
        )
        return os.fdopen(descriptor, "rb")

    def content(self, name: Path, file: BinaryIO, size: int, dest: Path) -> Iterator[bytes]:
        digest = hashlib.sha256()
        try:
            while size:
                if not (piece := file.read(min(size, PIECE))):
                    raise OSError("it shrank while it was being read")
                digest.update(piece)
                size -= len(piece)
                yield piece
        except OSError as error:
            raise LocalFileReadError(src=self._top / name, cause=error) from error
        self.copied.append(MaterializedFile(path=dest, sha256=digest.hexdigest()))

    def tar(self, names: list[Path], dest: Path) -> Generator[bytes, None, None]:
        for name in names:
            with self.open(name) as file:
                status, member = os.fstat(file.fileno()), tarfile.TarInfo(name.as_posix())
                member.size, member.mtime = status.st_size, int(status.st_mtime)
                member.mode = 0o755 if status.st_mode & 0o100 else 0o644
                yield member.tobuf(tarfile.PAX_FORMAT)
                yield from self.content(name, file, member.size, dest / name)
            yield bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)
