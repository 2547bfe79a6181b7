"""From each form of Inspect's sandbox config to the sandboxes that a sample gets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandbank.errors import InvalidArgument, NotFound
from sandbank.inspect_ai import _compose
from sandbank.inspect_ai._config import Container, Plan, SandbankConfig


def plans_of(
    config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]
) -> dict[str, Plan]:
    """By name, with the default first."""
    if isinstance(config, ComposeConfig):
        document = config.model_dump(by_alias=True, exclude_none=True)
        return _compose.read_document(document, Path.cwd(), os.environ)
    if isinstance(config, str):
        if not os.path.isfile(config):
            raise NotFound(f"there is no Dockerfile, compose file or manifest at {config}")
        if _is_compose_file(config):
            return _compose.read_file(Path(config), metadata)
        config = SandbankConfig.model_validate(
            {"dockerfile" if is_dockerfile(config) else "manifest": config}
        )
    if not isinstance(config, SandbankConfig | None):
        raise InvalidArgument(f"expected a SandbankConfig, not {type(config).__name__}")
    config = config or SandbankConfig()
    # Inspect gives this command to a Dockerfile's container.
    container = Container(command=["tail", "-f", "/dev/null"]) if config.dockerfile else None
    return {"default": Plan(config, container)}


def needs_metadata(config: SandboxEnvironmentConfigType | None) -> bool:
    if not (isinstance(config, str) and _is_compose_file(config) and os.path.isfile(config)):
        return False
    return _compose.METADATA.encode() in Path(config).read_bytes()


def _is_compose_file(file: str) -> bool:
    return "compose" in os.path.basename(file) and file.endswith((".yaml", ".yml"))
