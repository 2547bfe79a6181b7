"""Builds the images of a run, makes its sandboxes, and sees that none is left behind."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from inspect_ai.util import display_type

from sandbank._async import AsyncImages, AsyncSandbox
from sandbank._history_types import Snapshot
from sandbank._images import ImageInfo, Images
from sandbank._services import Service
from sandbank._store import Store
from sandbank._workers import offload
from sandbank.errors import InvalidArgument, NotFound, SandboxGone
from sandbank.inspect_ai._config import Container, Plan, SandbankConfig

_TASK = "inspect.task"
_IDLE_COMMANDS = (["tail", "-f", "/dev/null"], ["sleep", "infinity"])


@dataclass(frozen=True)
class _Image:
    """What an image or a template says of how to start it."""

    name: str | None = None
    user: str | None = None
    cwd: str | None = None
    sudo: bool = True
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)


# Inspect does one run at a time, and ends it with `task_cleanup`.
_images: dict[str, _Image] = {}
_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
_undeleted: dict[str, tuple[AsyncSandbox, str]] = {}


async def image_for(config: SandbankConfig, *, afresh: bool = False) -> _Image:
    """Builds or pulls it, once for all samples."""
    source = config.model_dump_json(include={"image", "dockerfile", "context", "args", "target"})
    async with _turns[source]:
        if afresh or source not in _images:
            name = config.image
            if config.dockerfile:
                built = await AsyncImages().build(
                    config.context or config.dockerfile.parent,
                    f"inspect-{hashlib.sha256(source.encode()).hexdigest()[:12]}",
                    dockerfile=config.dockerfile,
                    args=config.args,
                    target=config.target,
                    on_output=_tell,
                )
                name = built.id
            _images[source] = await offload(functools.partial(_look_up, name))
        return _images[source]


def _look_up(name: str | None) -> _Image:
    if name is None or name == "host":
        return _Image(name)
    found: ImageInfo | Snapshot = Images()._pull_if_missing(name) or Store().get(name)
    sudo = isinstance(found, ImageInfo) or found.sudo
    return _Image(name, found.user, found.cwd, sudo, found.entrypoint, found.cmd)


def _tell(text: str) -> None:
    if display_type() != "none":
        print(text, end="", file=sys.stderr, flush=True)


async def create(plans: Mapping[str, Plan], task: str, sample: object) -> dict[str, AsyncSandbox]:
    """Makes all of them, or none."""
    made: dict[str, AsyncSandbox] = {}
    try:
        for name, plan in plans.items():
            notes = {_TASK: task, "inspect.sample": str(sample), "inspect.sandbox": name}
            made[name] = box = await _create(plan, notes)
            _undeleted[box.id] = box, f"{name} of {task}, sample {sample}"
    except BaseException:
        await delete(made.values())
        raise
    return made


async def _create(plan: Plan, notes: Mapping[str, str]) -> AsyncSandbox:
    config, image = plan.config, await image_for(plan.config)
    user, cwd, services = config.user, config.cwd, dict(config.services)
    if plan.container:
        has_root = image.sudo if config.sudo is None else config.sudo
        user = user or (None if image.user or not has_root else "root")
        cwd = cwd or (None if image.cwd else "/")
        if service := _main_process(plan.container, image, user or image.user or "root"):
            services.setdefault("entrypoint", service)
    return await AsyncSandbox.create(
        image.name,
        manifest=config.manifest,
        network=False if config.network is None and not config.manifest else config.network,
        env=config.env,
        user=user,
        cwd=cwd,
        sudo=config.sudo,
        services=services,
        metadata=notes,
        timeout=config.timeout,
        memory=config.memory,
        cpus=config.cpus,
        processes=config.processes,
        disk=config.disk,
        nested=config.nested,
        # A sample does not outlive a crash of the machine anyway.
        durable=None if config.manifest else False,
        track=config.track,
    )


def _main_process(container: Container, image: _Image, user: str) -> Service | None:
    # As in Docker, another entrypoint also drops the image's command.
    start, command = image.entrypoint, image.cmd
    if container.entrypoint is not None:
        start, command = container.entrypoint, []
    argv = ([] if start == [""] else start) + (
        command if container.command is None else container.command
    )
    if not container.ready and (not argv or argv in _IDLE_COMMANDS):
        return None
    if not argv:
        raise InvalidArgument("a healthcheck needs a command, and the image has none")
    return Service(argv, container.ready, ready_timeout=container.ready_timeout, user=user)


async def delete(boxes: Iterable[AsyncSandbox]) -> None:
    """Goes on through a cancellation. One that fails is tried again at the end of the run."""
    chosen = list(boxes)

    def delete_each() -> None:
        with contextlib.ExitStack() as each:
            for box in chosen:
                each.callback(delete_one, box)

    def delete_one(box: AsyncSandbox) -> None:
        with contextlib.suppress(SandboxGone):
            box._blocking.delete()
        _undeleted.pop(box.id, None)

    await offload(delete_each, stoppable=False)


async def end_run(cleanup: bool) -> None:
    left = list(_undeleted.values())
    for state in (_images, _turns, _undeleted):
        state.clear()
    if cleanup:
        await delete(box for box, _ in left)
    elif left:
        print("\nThese sandboxes were kept:")
        for box, what in left:
            print(f"  {box.id}  {what}")
        print(
            "Enter one with: sandbank shell ID\nDelete all with: inspect sandbox cleanup sandbank"
        )


async def delete_kept(id: str | None) -> None:
    kept = [info.id for info in await AsyncSandbox.list() if _TASK in info.metadata]
    if id is not None and id not in kept:
        raise NotFound(f"Inspect has left no sandbox {id}")
    for one in kept if id is None else [id]:
        with contextlib.suppress(SandboxGone):
            await (await AsyncSandbox.connect(one)).delete()
            print(f"deleted {one}")
