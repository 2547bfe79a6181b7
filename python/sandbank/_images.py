"""A server's OCI images."""

from __future__ import annotations

import builtins
import os
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from sandbank import _streams
from sandbank._connection import ServerOptions, client
from sandbank._options import DEFAULT_TIMEOUT, PaceOptions, Progress, pace_options
from sandbank._streams import Readable
from sandbank._types import AnyPath, Reply, _time

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ImageInfo:
    id: str
    """The digest of its config, which is the same however it came."""
    names: list[str]
    platform: str
    size: int
    """Bytes, unpacked."""
    added: datetime


def _image_info(reply: Reply) -> ImageInfo:
    added = _time(reply["added_at_ms"])
    return ImageInfo(reply["id"], reply["names"], reply["platform"], reply["size"], added)


class Images:
    """The images of a server, on which sandboxes can stand."""

    def __init__(self, **server: Unpack[ServerOptions]) -> None:
        self._client = client(server)

    def list(self) -> builtins.list[ImageInfo]:
        """Describes those that were pulled or imported."""
        return [_image_info(reply) for reply in self._client.images()]

    def pull(
        self,
        name: str,
        *,
        username: str | None = None,
        password: str | None = None,
        progress: Progress | None = None,
    ) -> ImageInfo:
        """Has the server fetch an image from its registry. The credentials are not kept.

        `progress` is called with the compressed bytes done, and the total of the layers so far.
        """
        request = {"name": name, "username": username, "password": password}
        return _image_info(self._client.pull_image(request, (DEFAULT_TIMEOUT, None, progress)))

    def import_archive(
        self, source: AnyPath | Readable, *, name: str | None = None, **options: Unpack[PaceOptions]
    ) -> builtins.list[ImageInfo]:
        """Adds the images in an OCI layout, as a folder or a tar, or in a tar from `docker save`.

        `name` takes the place of the names in the archive, which must then hold one image.
        """
        request, pace = {"name": name}, pace_options(options)
        if isinstance(source, (str, bytes, os.PathLike)):
            replies = self._client.import_images_at(request, os.fsdecode(source), pace)
        else:
            replies = self._client.import_images(request, _streams.pull_from_file(source), pace)
        return [_image_info(reply) for reply in replies]

    def remove(self, name: str, *, force: bool = False) -> None:
        """Removes an image, by name or id. `force` does so although snapshots stand on it."""
        self._client.remove_image({"name": name, "force": force})
