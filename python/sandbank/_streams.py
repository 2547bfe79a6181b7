"""The caller's data and streams, as the functions that the native half pulls from and pushes to.

Large values are handled a piece at a time. One long step in C would hold the interpreter's lock,
and so stall an event loop even from another thread.
"""

from __future__ import annotations

import codecs
import io
import os
import stat
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from typing_extensions import Buffer

PIECE = 1 << 20

Pull: TypeAlias = Callable[[int], bytes]


class Readable(Protocol):
    """A binary file. With `AsyncSandbox`, its `read` may be a coroutine."""

    def read(self, size: int, /) -> bytes | Awaitable[bytes]: ...


class Writable(Protocol):
    """A binary file. With `AsyncSandbox`, its `write` may be a coroutine."""

    def write(self, data: bytes, /) -> object: ...


Content: TypeAlias = "str | Buffer | Readable | Iterable[bytes] | AsyncIterable[bytes]"


def refuse_coroutine(value: object) -> None:
    if isinstance(value, Awaitable):
        getattr(value, "close", lambda: None)()
        raise TypeError("Sandbox cannot await a stream or a callback; use AsyncSandbox")


def byte_view(data: Buffer) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def pieces(view: memoryview) -> Iterator[bytes]:
    return (bytes(view[start : start + PIECE]) for start in range(0, len(view), PIECE))


def _as_bytes(piece: Any) -> bytes:
    if isinstance(piece, bytes):
        return piece
    refuse_coroutine(piece)
    if isinstance(piece, str):
        raise TypeError("the stream gave text, not bytes; open it in binary mode")
    if piece is None:
        raise TypeError("the stream gave None, not bytes; it must be a blocking one")
    return bytes(memoryview(piece))


def _pull_from_iterable(items: Iterable[Any]) -> Pull:
    # An empty item would read as the end.
    filled = filter(None, map(_as_bytes, items))
    return lambda _size: next(filled, b"")


def pull_from_file(source: Any, *, eager: bool = False) -> Pull:
    """With `eager`, what has arrived is passed on without waiting for a buffer to fill."""
    if not hasattr(source, "read"):
        raise TypeError(f"expected a binary file, not {type(source).__name__}")
    read = source.read1 if eager and isinstance(source, io.BufferedReader) else source.read
    return lambda size: _as_bytes(read(size))


def rest_of_file(source: Any) -> tuple[int, int, int] | None:
    """The descriptor, start and end of what is left of a file on disk, if that is much.

    Only for what `open` gives: a wrapper or a subclass may read other bytes than its descriptor's.
    """
    raw = source.raw if type(source) is io.BufferedReader else source
    if type(raw) is not io.FileIO or not raw.readable():
        return None
    status = os.fstat(raw.fileno())
    if not stat.S_ISREG(status.st_mode) or status.st_size - (start := source.tell()) <= PIECE:
        return None
    return raw.fileno(), start, status.st_size


def _encoded(text: str, encoding: str, errors: str, start_of_file: bool) -> Iterator[bytes]:
    encoder = codecs.getincrementalencoder(encoding)(errors)
    if not start_of_file:
        encoder.setstate(0)
    for start in range(0, len(text), PIECE):
        yield encoder.encode(text[start : start + PIECE])
    yield encoder.encode("", True)


def content(
    data: Any, encoding: str | None = "utf-8", errors: str = "strict", *, start_of_file: bool = True
) -> bytes | Pull:
    """Text gets a byte order mark, if its encoding has one, only at the start of a file."""
    if isinstance(data, bytes):
        return data
    if isinstance(data, str):
        if encoding is None:
            raise TypeError("text needs an encoding")
        if len(data) <= PIECE and start_of_file:
            return data.encode(encoding, errors)
        return _pull_from_iterable(_encoded(data, encoding, errors, start_of_file))
    try:
        view = byte_view(data)
    except TypeError:
        pass
    else:
        return bytes(view) if len(view) <= PIECE else _pull_from_iterable(pieces(view))
    if hasattr(data, "read"):
        return pull_from_file(data, eager=True)
    if isinstance(data, Iterable):
        return _pull_from_iterable(data)
    raise TypeError(
        f"expected text, bytes, a binary file or an iterable, not {type(data).__name__}"
    )


def whole_content(data: str | Buffer, encoding: str = "utf-8") -> bytes:
    if isinstance(data, str):
        return data.encode(encoding)
    return data if isinstance(data, bytes) else bytes(memoryview(data))


def push_to_file(into: Writable) -> Callable[[bytes], None]:
    if not hasattr(into, "write"):
        raise TypeError(f"expected a binary file, not {type(into).__name__}")

    def push(data: bytes) -> None:
        while data:
            taken = into.write(data)
            refuse_coroutine(taken)
            if taken == 0 or (taken is None and isinstance(into, io.RawIOBase)):
                raise BlockingIOError("the stream took no bytes; it must be a blocking one")
            data = data[taken:] if type(taken) is int else b""

    return push


def decode(data: bytes, encoding: str, errors: str) -> str:
    if len(data) <= PIECE:
        return data.decode(encoding, errors)
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    text = ""
    try:
        for piece in pieces(memoryview(data)):
            # CPython grows the string in place; `join` would copy all of it in one step.
            text += decoder.decode(piece)
        text += decoder.decode(b"", True)
    except UnicodeError:
        # So that the error gives a position in the whole.
        return data.decode(encoding, errors)
    return text
