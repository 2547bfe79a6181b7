"""Finding the server, and sharing connections to it."""

from __future__ import annotations

import functools
import os
from typing import TypedDict

from sandbank import _native
from sandbank._types import AnyPath

_SETTINGS = (
    "SANDBANK_URL",
    "SANDBANK_API_KEY",
    "SANDBANK_CA_FILE",
    "SANDBANK_DATA_DIR",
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
        (os.getpid(), *map(os.environ.get, _SETTINGS)),
    )


@functools.lru_cache(maxsize=16)
def _shared_client(
    url: str | None, api_key: str | None, ca_file: str | None, _environment: object
) -> _native.Client:
    is_private = not url and not os.environ.get("SANDBANK_URL", "").strip()
    return _native.Client(url, api_key, ca_file, find_program() if is_private else None)


@functools.cache
def find_program() -> str | None:
    """The `sandbank` program that was installed with this package, whatever PATH says."""
    import importlib.metadata
    import sysconfig

    try:
        installed = importlib.metadata.files("sandbank") or []
    except importlib.metadata.PackageNotFoundError:
        installed = []
    candidates = [str(file.locate()) for file in installed if file.name == "sandbank"]
    # `pip install --target` moves the program without correcting the record.
    candidates.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin", "sandbank"))
    candidates.append(os.path.join(sysconfig.get_path("scripts"), "sandbank"))
    return next((os.path.abspath(path) for path in candidates if os.path.isfile(path)), None)
