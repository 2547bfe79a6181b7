"""A server's images: pulled, imported and built."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from sandbank import _streams
from sandbank._connection import ServerOptions, client
from sandbank._network import Network, network_request
from sandbank._options import DEFAULT_TIMEOUT, PaceOptions, Progress, pace_options
from sandbank._settings import size
from sandbank._streams import Readable
from sandbank._types import AnyPath, Reply, _optional_path, _time

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ImageInfo:
    id: str
    """The digest of its config, which is the same however it came. If built, its snapshot."""
    names: list[str]
    platform: str
    size: int
    """Bytes, unpacked."""
    added: datetime
    env: dict[str, str] = field(default_factory=dict)
    """This and the next four are its ENV, USER, WORKDIR, ENTRYPOINT and CMD."""
    user: str | None = None
    cwd: str | None = None
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)


def _image_info(reply: Reply) -> ImageInfo:
    settings = reply.get("settings", {})
    return ImageInfo(
        id=reply["id"],
        names=reply["names"],
        platform=reply["platform"],
        size=reply["size"],
        added=_time(reply["added_at_ms"]),
        env=settings.get("env", {}),
        user=settings.get("user"),
        cwd=_optional_path(settings.get("cwd")),
        entrypoint=settings.get("entrypoint", []),
        cmd=settings.get("cmd", []),
    )


class Images:
    """The images of a server, on which sandboxes can stand."""

    def __init__(self, **server: Unpack[ServerOptions]) -> None:
        self._client = client(server)

    def list(self) -> builtins.list[ImageInfo]:
        """Describes those that were pulled or imported, and this key's builds."""
        return [_image_info(reply) for reply in self._client.images()]

    def build(
        self,
        context_folder: AnyPath,
        name: str,
        dockerfile: AnyPath | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        *,
        secrets: Mapping[str, str] | None = None,
        no_cache: bool = False,
        network: Network | bool | None = None,
        memory: int | str | None = None,
        cpus: float | None = None,
        processes: int | None = None,
        disk: int | str | None = None,
        on_output: Callable[[str], object] | None = None,
    ) -> ImageInfo:
        """Builds a Dockerfile into a template, so that `Sandbox.create(name)` starts from it.

        `dockerfile` is a path, looked for in the folder first, or else text of several lines.
        `secrets` are for `RUN --mount=type=secret`, by id. `network` and the limits hold for the
        build alone. `on_output` gets the log as it comes. A step that fails raises `BuildFailed`.
        """
        folder, path, text = os.fsdecode(context_folder), None, None
        if isinstance(dockerfile, str) and "\n" in dockerfile:
            text = dockerfile
        elif dockerfile is not None:
            path = os.fsdecode(dockerfile)
            if os.path.exists(inside := os.path.join(folder, path)):
                path = inside
        limits = {"memory": size(memory), "cpus": cpus, "processes": processes, "disk": size(disk)}
        request = {
            "name": name,
            "dockerfile": text,
            "args": dict(args or {}),
            "target": target,
            "secrets": dict(secrets or {}),
            "no_cache": no_cache,
            "network": None if network is None else network_request(network),
            "limits": limits,
        }
        return _image_info(self._client.build_image(request, folder, path, on_output))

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

    def _pull_if_missing(self, name: str) -> ImageInfo | None:
        """Finds what a create would. None for `host` and for a template."""
        request = {"name": name, "if_missing": True}
        reply = self._client.pull_image(request, (DEFAULT_TIMEOUT, None, None))
        return _image_info(reply) if reply else None

    def import_archive(
        self, source: AnyPath | Readable, *, name: str | None = None, **options: Unpack[PaceOptions]
    ) -> builtins.list[ImageInfo]:
        """Adds the images in an OCI layout, as a folder or a tar, or in a tar from `docker save`.

        A tar of a root filesystem becomes one image.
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
