"""Files in a sandbox as `io` objects.

A writer commits in `close` and nowhere else. An exception in its `with` block, a failed write, or
being collected while open all discard what was written.
"""

from __future__ import annotations

import io
import warnings
from types import TracebackType
from typing import TYPE_CHECKING, Any

from sandbank import _native
from sandbank._options import Pace
from sandbank._streams import PIECE, byte_view, pieces
from sandbank._types import FileInfo, file_info
from sandbank.errors import Cancelled

if TYPE_CHECKING:
    from typing_extensions import Buffer

_READ_BUFFER = 64 * 1024


class _RawReader(io.RawIOBase):
    mode = "rb"

    def __init__(self, reader: _native.Reader, name: str, pace: Pace) -> None:
        self._reader, self.name, self._pace = reader, name, pace

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self._reader.read(len(view), self._pace)
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        whole = io.BytesIO()
        while data := self._reader.read(PIECE, self._pace):
            whole.write(data)
        return whole.getvalue()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._reader.seek(offset, whence)

    def close(self) -> None:
        self._reader.close()
        super().close()


class FileReader(io.BufferedReader):
    version: str
    """The version of the file that was opened."""

    def __init__(self, reader: _native.Reader, name: str, pace: Pace) -> None:
        super().__init__(_RawReader(reader, name, pace), min(pace[1] or _READ_BUFFER, PIECE))
        self.version = reader.version


class FileWriter(io.BufferedIOBase):
    info: FileInfo | None = None
    """The file as it was committed, once `close` has returned."""

    def __init__(
        self, writer: _native.Writer, name: str, mode: str, start: int, pace: Pace
    ) -> None:
        self._writer: _native.Writer | None = writer
        self.name, self.mode, self._position, self._pace = name, mode, start, pace
        self._failed = False
        self._claims_to_seek = False

    @property
    def closed(self) -> bool:
        return self._writer is None

    def _open(self) -> _native.Writer:
        if self._writer is None:
            raise ValueError("I/O operation on closed file")
        if self._failed:
            raise Cancelled(f"an earlier write to {self.name!r} failed, so nothing is committed")
        return self._writer

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._claims_to_seek

    def tell(self) -> int:
        self._open()
        return self._position

    def write(self, data: Buffer) -> int:
        writer, view = self._open(), byte_view(data)
        try:
            for piece in (data,) if isinstance(data, bytes) else pieces(view):
                writer.write(piece, self._pace)
        except BaseException:
            self._failed = True
            raise
        self._position += len(view)
        return len(view)

    def flush(self) -> None:
        """Sends what is buffered. The file still changes only at `close`."""
        writer = self._open()
        try:
            writer.flush(self._pace)
        except BaseException:
            self._failed = True
            raise

    def close(self) -> None:
        """Commits the file."""
        if not self.closed:
            try:
                self.info = file_info(self._open().commit(self._pace))
            finally:
                self.abort()

    def abort(self) -> None:
        """Closes without committing."""
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.abort()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close() if kind is None else self.abort()

    def __del__(self) -> None:
        if not self.closed:
            self._writer = None
            message = f"{self.name!r} was never closed, so nothing was written to it"
            warnings.warn(message, ResourceWarning, stacklevel=2)


class TextFileWriter(io.TextIOWrapper):
    def __init__(self, writer: FileWriter, **text_options: Any) -> None:
        self._file = writer
        # TextIOWrapper asks once. Only after a yes does it offer `tell`, and put a byte order
        # mark at position 0 and nowhere else.
        writer._claims_to_seek = True
        try:
            super().__init__(writer, **text_options)
        finally:
            writer._claims_to_seek = False

    @property
    def info(self) -> FileInfo | None:
        """The file as it was committed, once `close` has returned."""
        return self._file.info

    def close(self) -> None:
        """Commits the file."""
        if not self.closed:
            # The inherited method would go on to commit after a failed flush.
            with self._file:
                self.flush()

    def abort(self) -> None:
        """Closes without committing."""
        self._file.abort()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close() if kind is None else self.abort()

    def __del__(self) -> None:
        """Unlike the inherited method, does not close."""
