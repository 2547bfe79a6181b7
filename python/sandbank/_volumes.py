"""Volumes: named folders that outlive sandboxes."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from sandbank import _native
from sandbank._connection import ServerOptions, client
from sandbank._files import Files
from sandbank._options import encode_path
from sandbank._settings import size
from sandbank._types import AnyVolume, Reply, VolumeMount, _time

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, slots=True, kw_only=True)
class VolumeInfo:
    id: str
    name: str
    metadata: dict[str, str]
    size_limit: int | None
    copy_of: str | None
    """The id of the volume that it was copied from."""
    created: datetime
    sandboxes: list[str]
    """The ids of the sandboxes that mount it, stopped ones too."""


def _volume_info(reply: Reply) -> VolumeInfo:
    same = ("id", "name", "metadata", "size_limit", "copy_of", "sandboxes")
    return VolumeInfo(created=_time(reply["created_at_ms"]), **{key: reply[key] for key in same})


def _reference(volume: AnyVolume) -> str:
    if isinstance(volume, str):
        return volume
    if not hasattr(volume, "id"):
        raise TypeError(f"expected a volume, or its id or name, not {type(volume).__name__}")
    return volume.id


def mount_requests(
    volumes: Mapping[str, AnyVolume | VolumeMount] | None,
) -> list[dict[str, object]]:
    def request(path: str, volume: AnyVolume | VolumeMount) -> dict[str, object]:
        mount = volume if isinstance(volume, VolumeMount) else VolumeMount(volume)
        fields = {"read_only": mount.read_only, "frozen": mount.frozen}
        return {"volume": _reference(mount.volume), "path": encode_path(path), **fields}

    return [request(path, volume) for path, volume in dict(volumes or {}).items()]


class Volume:
    """Get one from `create` or `connect`. It stays until it is deleted."""

    id: str
    name: str
    files: Files
    """Its files, with no sandbox. Paths start at its top, and no link leads out of it."""

    def __init__(self, server: _native.Client, reply: Reply) -> None:
        self._client, self.id, self.name = server, reply["id"], reply["name"]
        self.files = Files(server.volume_files(self.id))

    def __repr__(self) -> str:
        return f"<Volume {self.name}>"

    @staticmethod
    def create(
        name: str,
        *,
        metadata: Mapping[str, str] | None = None,
        size_limit: int | str | None = None,
        copy_of: AnyVolume | None = None,
        **server: Unpack[ServerOptions],
    ) -> Volume:
        """Makes a volume: an empty one, or one with the files that `copy_of` has now.

        `size_limit` is bytes, or text like "10 GiB". The default is that of `copy_of`, or none.
        """
        request = {
            "name": name,
            "metadata": dict(metadata or {}),
            "size_limit": size(size_limit),
            "copy_of": None if copy_of is None else _reference(copy_of),
        }
        chosen = client(server)
        return Volume(chosen, chosen.create_volume(request))

    @staticmethod
    def connect(id_or_name: str, **server: Unpack[ServerOptions]) -> Volume:
        """Finds a volume that exists."""
        chosen = client(server)
        return Volume(chosen, chosen.volume(id_or_name))

    @staticmethod
    def list(**server: Unpack[ServerOptions]) -> builtins.list[VolumeInfo]:
        """Describes all of the server's volumes."""
        return [_volume_info(reply) for reply in client(server).volumes()]

    def info(self) -> VolumeInfo:
        """Describes the volume as it is now."""
        return _volume_info(self._client.volume(self.id))

    def delete(self, *, force: bool = False) -> None:
        """Removes it and its files. `force` does so while running or paused sandboxes mount it."""
        self._client.delete_volume(self.id, {"force": force})
