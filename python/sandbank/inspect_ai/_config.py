"""What a sample's sandbox is made from."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, model_validator

from sandbank._network import Network
from sandbank._services import Service

# Inspect loads a task in the task's folder, and runs it in another.
_Path = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(path)))]


class SandbankConfig(BaseModel, frozen=True, extra="forbid"):
    """Options of `Sandbox.create`, and a Dockerfile to build. Inspect writes them to its log."""

    image: str | None = None
    dockerfile: _Path | None = None
    context: _Path | None = None
    """The folder to build in. The default is the Dockerfile's."""
    args: dict[str, str] = {}
    """The values of the Dockerfile's `ARG`s."""
    target: str | None = None
    """The stage to build."""
    manifest: _Path | None = None
    network: Network | bool | None = None
    """The default is no network, unless there is a manifest, which then decides."""
    env: dict[str, str] = {}
    user: str | None = None
    cwd: str | None = None
    sudo: bool | None = None
    services: dict[str, Service | str | None] = {}
    memory: int | str | None = None
    cpus: float | None = None
    processes: int | None = None
    disk: int | str | None = None
    nested: bool = False
    track: bool | None = None
    timeout: float | None = None

    @model_validator(mode="after")
    def _check(self) -> SandbankConfig:
        if self.image and self.dockerfile:
            raise ValueError("give image or dockerfile, not both")
        if not self.dockerfile and (self.context or self.args or self.target):
            raise ValueError("context, args and target need a dockerfile")
        return self

    def __hash__(self) -> int:
        # Inspect keeps configs in sets, and a dict has no hash.
        return hash((self.image, self.dockerfile, self.manifest))


@dataclass(frozen=True)
class Container:
    """How Docker would start the image. None leaves a part to the image."""

    entrypoint: list[str] | None = None
    command: list[str] | None = None
    ready: str | None = None
    ready_timeout: float | None = None


@dataclass(frozen=True)
class Plan:
    config: SandbankConfig
    container: Container | None = None
    """Given if the task was written for Docker, and so expects its defaults."""
