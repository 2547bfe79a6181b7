"""The options that many calls share, and how they become part of a request."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

from sandbank._types import AnyPath
from sandbank.errors import InvalidArgument, InvalidPath

DEFAULT_TIMEOUT = 60.0

Progress: TypeAlias = Callable[[int, int | None], object]
Pace: TypeAlias = tuple[float | None, int | None, Progress | None]


class AccessOptions(TypedDict, total=False):
    """What every file call takes."""

    user: str | None
    """Whose access the kernel checks. The default is the sandbox's user."""
    roots: Iterable[AnyPath] | None
    """If any root is named, the path must be under one once links are followed."""
    read_only_roots: Iterable[AnyPath] | None
    """Roots under which nothing may be changed."""
    privileged: bool
    """Pass permission checks as root does. What the call makes still belongs to `user`."""


class PaceOptions(TypedDict, total=False):
    """What every transfer takes."""

    timeout: float | None
    """Seconds without progress. The default is 60, and None waits forever."""
    chunk_size: int | None
    progress: Progress | None
    """Called with the bytes done, and the total or None."""


class TransferOptions(AccessOptions, PaceOptions, total=False):
    """What every transfer of files takes."""


_ACCESS = AccessOptions.__optional_keys__
_TRANSFER = TransferOptions.__optional_keys__


def encode_path(path: AnyPath) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeEncodeError as error:
        raise InvalidPath(f"{path!r} cannot be a file name: {error.reason}") from None


def several(name: str, values: Iterable[Any] | None) -> list[Any]:
    """Refuses a lone string, each letter of which would count as a value."""
    if isinstance(values, (str, bytes, os.PathLike)):
        raise TypeError(f"{name} takes a list; write {name}=[{values!r}]")
    return [] if values is None else list(values)


def _refuse_unknown(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def _access(options: Mapping[str, Any], known: frozenset[str]) -> dict[str, object]:
    if not options:
        return {}
    _refuse_unknown(options, known)
    fields = {"user": options.get("user"), "privileged": options.get("privileged") or None}
    for name in ("roots", "read_only_roots"):
        fields[name] = [encode_path(root) for root in several(name, options.get(name))]
    return dict(fields)


def file_request(path: AnyPath, options: AccessOptions, **fields: object) -> dict[str, object]:
    return {"path": encode_path(path), **_access(options, _ACCESS), **fields}


def _pace(options: PaceOptions) -> Pace:
    chunk_size = options.get("chunk_size")
    if chunk_size is not None and chunk_size < 1:
        raise InvalidArgument(f"chunk_size must be at least 1, not {chunk_size}")
    return options.get("timeout", DEFAULT_TIMEOUT), chunk_size, options.get("progress")


def pace_options(options: PaceOptions) -> Pace:
    _refuse_unknown(options, PaceOptions.__optional_keys__)
    return _pace(options)


def transfer_options(options: TransferOptions) -> tuple[dict[str, object], Pace]:
    """Splits the options into fields for the request, and those that the client acts on."""
    return _access(options, _TRANSFER), _pace(options)


def transfer_request(
    path: AnyPath, options: TransferOptions, **fields: object
) -> tuple[dict[str, object], Pace]:
    access, pace = transfer_options(options)
    return {"path": encode_path(path), **access, **fields}, pace
