"""Finding the server, and sharing connections to it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TypedDict

from sandbank import _native
from sandbank._types import AnyPath

_SETTINGS = (
    "SANDBANK_URL",
    "SANDBANK_API_KEY",
    "SANDBANK_CA_FILE",
    "SANDBANK_DATA_DIR",
    "SANDBANK_PROGRAM",
    "XDG_DATA_HOME",
    "HOME",
)


class ServerOptions(TypedDict, total=False):
    """Which server to use. With no URL, a private one is started on this machine."""

    url: str | None
    """The default is SANDBANK_URL."""
    api_key: str | None
    """The default is SANDBANK_API_KEY."""
    ca_file: AnyPath | None
    """Certificates to trust for an https URL, in PEM."""


def client(options: ServerOptions) -> _native.Client:
    if unknown := options.keys() - ServerOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    ca_file = options.get("ca_file")
    return _shared_client(
        options.get("url"),
        options.get("api_key"),
        None if ca_file is None else os.fsdecode(ca_file),
        tuple(map(os.environ.get, _SETTINGS)),
    )


@functools.lru_cache(maxsize=16)
def _shared_client(
    url: str | None, api_key: str | None, ca_file: str | None, _environment: object
) -> _native.Client:
    chosen = url or any(os.environ.get(name) for name in ("SANDBANK_URL", "SANDBANK_PROGRAM"))
    return _native.Client(url, api_key, ca_file, None if chosen else _find_program())


def _places_of_program() -> Iterator[str]:
    import sysconfig

    site = os.path.dirname(os.path.dirname(__file__))
    usual = os.path.join(sysconfig.get_path("scripts"), "sandbank")
    if site == sysconfig.get_path("platlib"):
        yield usual
    # Slow to import, so it is asked only about an unusual install.
    import importlib.metadata

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.files("sandbank") or []
        yield from (str(file.locate()) for file in installed if file.name == "sandbank")
    # `pip install --target` moves the program without correcting the record.
    yield os.path.join(site, "bin", "sandbank")
    yield usual


def _find_program() -> str | None:
    """The `sandbank` program that was installed with this package, whatever PATH says."""
    return next(filter(os.path.isfile, _places_of_program()), None)
