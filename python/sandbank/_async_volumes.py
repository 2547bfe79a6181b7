"""A volume, with calls that are awaited."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec

from sandbank._async import AsyncFiles, _static
from sandbank._volumes import Volume
from sandbank._workers import awaited, offload

P = ParamSpec("P")


def _gives_volume(
    function: Callable[P, Volume], *, undo: Callable[[Volume], object] | None = None
) -> Callable[P, Coroutine[Any, Any, AsyncVolume]]:
    @functools.wraps(function)
    async def twin(*args: P.args, **options: P.kwargs) -> AsyncVolume:
        return AsyncVolume(await offload(functools.partial(function, *args, **options), undo=undo))

    return twin


class AsyncVolume:
    """The calls of `Volume`, awaited."""

    id: str
    name: str
    files: AsyncFiles

    def __init__(self, volume: Volume) -> None:
        self._blocking, self.id, self.name = volume, volume.id, volume.name
        self.files = AsyncFiles(volume.files)

    def __repr__(self) -> str:
        return f"<AsyncVolume {self.name}>"

    create = staticmethod(_gives_volume(Volume.create, undo=Volume.delete))
    connect = staticmethod(_gives_volume(Volume.connect))
    list = staticmethod(_static(Volume.list))
    info = awaited(Volume.info)
    delete = awaited(Volume.delete)
