"""What a sandbox is made with, and what is saved to find or remake it. Neither holds a key."""

from typing import Literal

from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from pydantic import ConfigDict, Field

from sandbank._network import Network

STATE_VERSION = 1


class SandbankSandboxClientOptions(BaseSandboxClientOptions):
    """All but the last two are as for `Sandbox.create`."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["sandbank"] = "sandbank"
    image: str | None = None
    network: Network | bool | None = None
    memory: int | str | None = None
    cpus: float | None = None
    processes: int | None = None
    disk: int | str | None = None
    timeout: float | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    user: str = "user"
    """Who owns the manifest's files, and acts where a call names no user. Unless it is given,
    the image's USER takes its place."""
    exposed_ports: tuple[int, ...] = ()


class SandbankSandboxSessionState(SandboxSessionState):
    type: Literal["sandbank"] = "sandbank"
    version: int = STATE_VERSION
    sandbox_id: str | None = None
    options: SandbankSandboxClientOptions = Field(default_factory=SandbankSandboxClientOptions)
    unsaved: bool = False
    """The last snapshot failed, so the sandbox has the only copy of the latest work."""
