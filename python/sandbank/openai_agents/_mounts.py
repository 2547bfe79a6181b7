"""The SDK's mounts as Sandbank's. The server attaches them, whatever strategy they name."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from agents.sandbox import entries
from agents.sandbox.errors import MountConfigError
from pydantic import BaseModel

from sandbank import _mounts as ours
from sandbank.openai_agents._errors import log

MountFields: TypeAlias = Mapping[str, Mapping[str, Any]]

_KINDS: dict[str, type[ours.Mount]] = {
    "s3_mount": ours.S3Mount,
    "r2_mount": ours.R2Mount,
    "gcs_mount": ours.GCSMount,
    "azure_blob_mount": ours.AzureBlobMount,
    "box_mount": ours.BoxMount,
}
_ENDPOINTS = ("endpoint_url", "endpoint", "custom_domain")


def translate(entry: entries.Mount, path: Path, root: Path, known: MountFields) -> ours.Mount:
    """`known` has the client's fields for mounts, by their paths."""
    given = next((fields for at, fields in known.items() if root / at == path), {})
    try:
        if root.is_relative_to(path):
            raise ValueError("it would cover the workspace; mount it below or beside that")
        return _mount(entry, given)
    except ValueError as error:
        message = f"cannot mount {path}: {error}"
    # The SDK blanks the error when the manifest holds keys.
    log.warning("%s", message)
    raise MountConfigError(message=message, context={"mount_type": entry.type})


def _mount(entry: entries.Mount, given: Mapping[str, Any]) -> ours.Mount:
    if (kind := _KINDS.get(entry.type)) is None:
        raise ValueError(f"Sandbank has no {type(entry).__name__}")
    names = {field.name for field in dataclasses.fields(kind)}
    secrets = {field.name for field in dataclasses.fields(kind) if not field.repr}
    if unknown := given.keys() - names:
        raise ValueError(f"mount_fields has {min(unknown)}, which a {kind.__name__} does not take")
    fields = _pattern_fields(getattr(entry.mount_strategy, "pattern", None))
    fields |= {name: value for name in names if (value := getattr(entry, name, None)) is not None}
    if "profile" in given or secrets & given.keys():
        fields = {name: value for name, value in fields.items() if name not in secrets}
        # A saved state must not be able to send the client's keys elsewhere. The server guards a
        # profile in the same way.
        for name in _ENDPOINTS:
            if name in fields and name not in given and "profile" not in given:
                raise ValueError(f"mount_fields has its keys, so it must have its {name} too")
    signs_in_as_app = not fields.keys().isdisjoint(["config_credentials", "box_config_file"])
    if fields.get("box_sub_type") == "user" and not signs_in_as_app:
        # Only the SDK's default, which a profile would refuse.
        del fields["box_sub_type"]
    return kind(**{**fields, **given})


def _pattern_fields(pattern: BaseModel | None) -> dict[str, Any]:
    if pattern is None:
        raise ValueError("its mount_strategy must be an InContainerMountStrategy")
    usual, fields = type(pattern)(), dict[str, Any]()
    for name, value in pattern:
        # A remote's name is only a label, and every user of the sandbox sees a mount.
        is_moot = name == "remote_name" or (name == "extra_args" and value == ["--allow-other"])
        if is_moot or value == getattr(usual, name):
            continue
        if name == "options":
            fields |= {key: text for key, text in dataclasses.asdict(value).items() if text}
        elif name == "cache_size_mb":
            fields["cache_size"] = value << 20 or None
        else:
            raise ValueError(f"no such tool runs, so {type(pattern).__name__} takes no {name}")
    return fields
