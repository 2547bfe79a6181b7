"""Reads the part of a compose file that sandboxes can honour, and refuses the rest by name."""

from __future__ import annotations

import io
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from sandbank.errors import InvalidArgument, Unsupported
from sandbank.inspect_ai._config import Container, Plan, SandbankConfig

METADATA = "SAMPLE_METADATA_"

_KEYS = """image build command entrypoint healthcheck environment env_file user working_dir
    network_mode mem_limit cpus pids_limit deploy platform"""
# These keep a container alive or end it, which a sandbox needs no help with.
_MOOT_KEYS = "init tty stdin_open stop_grace_period restart expose"
_VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?)([-?+])((?:[^{}]|\{[^{}]*\})*))?\})")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


class _Loader(yaml.SafeLoader):
    """Keeps numbers and booleans as they are written, so that 3.10 is not 3.1."""


for _kind in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_file(file: Path, metadata: Mapping[str, object]) -> dict[str, Plan]:
    variables = _read_env(file.with_name(".env")) if file.with_name(".env").is_file() else {}
    variables |= os.environ
    for key, value in metadata.items():
        variables[METADATA + key.replace(" ", "_").upper()] = str(value)
    try:
        document = _expand(yaml.load(file.read_bytes(), _Loader), variables)
        return read_document(document, file.parent, variables)
    except Unsupported as error:
        raise Unsupported(f"{file}: {error}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InvalidArgument(f"{file}: {error}") from None


def read_document(document: object, folder: Path, variables: Mapping[str, str]) -> dict[str, Plan]:
    """The default service comes first."""
    services = _table(_table(document, "", "services version name").get("services"), "services")
    plans = {
        name: _plan(service, f"services.{name}", folder, variables)
        for name, service in services.items()
    }
    if len(plans) > 1 and any(plan.config.network for plan in plans.values()):
        raise Unsupported(
            "sandboxes cannot reach each other, so each of several services needs "
            "network_mode: none; or run them in one sandbox, as its services"
        )
    marked = (name for name in plans if str(services[name].get("x-default")).lower() == "true")
    default = next(marked, next(iter(plans)) if len(plans) == 1 else "default")
    if default not in plans:
        raise InvalidArgument("name one service default, or give one x-default: true")
    return {default: plans[default]} | plans


def _table(value: object, place: str, known: str | None = None) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InvalidArgument(f"{place or 'a compose file'} must be a mapping")
    table = {str(key): one for key, one in (value or {}).items()}
    others = [key for key in table if known and key not in known.split()]
    if names := [f"{place}.{key}".lstrip(".") for key in others if not key.startswith("x-")]:
        raise Unsupported(f"Sandbank does not support {', '.join(names)}")
    return table


def _plan(value: object, place: str, folder: Path, variables: Mapping[str, str]) -> Plan:
    service = _table(value, place, f"{_KEYS} {_MOOT_KEYS}")
    if (mode := service.get("network_mode", "bridge")) not in ("none", "bridge"):
        raise Unsupported(f"Sandbank does not support {place}.network_mode: {mode}")
    if platform := service.get("platform"):
        wanted = [*platform.split("/"), ""][1]
        if _MACHINES.get(wanted, wanted) != os.uname().machine:
            raise Unsupported(f"{place}.platform is {platform}, and Sandbank emulates no other")
    deploy = _table(service.get("deploy"), f"{place}.deploy", "resources")
    resources = _table(deploy.get("resources"), f"{place}.deploy.resources", "limits")
    limits = _table(resources.get("limits"), f"{place}.deploy.resources.limits", "cpus memory pids")
    processes = int(limits.get("pids") or service.get("pids_limit") or 0)
    env: dict[str, str] = {}
    files = service.get("env_file") or []
    for file in [files] if isinstance(files, str) else files:
        if not isinstance(file, str):
            raise Unsupported(f"Sandbank supports only paths in {place}.env_file")
        env |= _read_env(folder / file)
    config = SandbankConfig(
        **_source(service, place, folder, variables),
        env=env | _variables(service.get("environment"), f"{place}.environment", variables),
        user=service.get("user"),
        cwd=service.get("working_dir"),
        network=mode != "none",
        memory=_bytes(limits.get("memory") or service.get("mem_limit")),
        cpus=float(limits.get("cpus") or service.get("cpus") or 0) or None,
        processes=processes if processes > 0 else None,
    )
    entrypoint, command = (_words(service.get(key)) for key in ("entrypoint", "command"))
    return Plan(config, Container(entrypoint, command, *_ready(service.get("healthcheck"), place)))


def _source(
    service: dict[str, Any], place: str, folder: Path, variables: Mapping[str, str]
) -> dict[str, Any]:
    given = service.get("build")
    if given is None:
        if not service.get("image"):
            raise InvalidArgument(f"{place} needs image or build")
        return {"image": service["image"]}
    given = {"context": given} if isinstance(given, str) else given
    build = _table(given, f"{place}.build", "context dockerfile args target")
    context = folder / build.get("context", ".")
    return {
        "context": context,
        "dockerfile": context / build.get("dockerfile", "Dockerfile"),
        "args": _variables(build.get("args"), f"{place}.build.args", variables),
        "target": build.get("target"),
    }


def _ready(value: object, place: str) -> tuple[str | None, float | None]:
    place += ".healthcheck"
    check = _table(value, place, "test interval timeout retries start_period start_interval")
    test = check.get("test") or ["NONE"]
    kind, *words = ["CMD-SHELL", test] if isinstance(test, str) else test
    if kind == "NONE":
        return None, None
    if kind not in ("CMD", "CMD-SHELL"):
        raise InvalidArgument(f"{place}.test must start with CMD, CMD-SHELL or NONE")
    one_try = sum(_seconds(check.get(key, "30s")) for key in ("interval", "timeout"))
    limit = _seconds(check.get("start_period", "0s")) + int(check.get("retries", 3)) * one_try
    return shlex.join(words) if kind == "CMD" else " ".join(words), limit or None


def _words(value: str | list[str] | None) -> list[str] | None:
    return shlex.split(value) if isinstance(value, str) else value


def _variables(value: object, place: str, variables: Mapping[str, str]) -> dict[str, str]:
    """A name with no value has that of the environment, if it has one."""
    if isinstance(value, list):
        parts = (str(line).partition("=") for line in value)
        value = {name: text if has_text else None for name, has_text, text in parts}
    pairs = _table(value, place).items()
    found = {name: variables.get(name) if text is None else text for name, text in pairs}
    return {name: text for name, text in found.items() if text is not None}


def _read_env(file: Path) -> dict[str, str]:
    found = dotenv_values(stream=io.StringIO(file.read_text("utf-8-sig")))
    return {name: text for name, text in found.items() if text is not None}


def _bytes(size: str | None) -> int | None:
    """Docker's units are powers of 1024, however they are spelt."""
    if size is None:
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", size.lower())):
        raise InvalidArgument(f"{size!r} is not a size; write it like 512m")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) or None


def _seconds(time: str) -> float:
    part = r"(\d+(?:\.\d+)?)(us|ms|s|m|h)"
    if not re.fullmatch(f"(?:{part})+", time):
        raise InvalidArgument(f"{time!r} is not a time; write it like 1m30s")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, time))


def _expand(value: Any, variables: Mapping[str, str]) -> Any:
    def substitute(found: re.Match[str]) -> str:
        bare, braced, colon, operator, word = found.groups()
        if not (name := bare or braced):
            return "$"
        text = variables.get(name, "")
        is_set = bool(text) if colon else name in variables
        if operator == "?" and not is_set:
            raise InvalidArgument(f"the variable {name} is needed: {word}")
        if operator == "+":
            return _VARIABLE.sub(substitute, word) if is_set else ""
        return _VARIABLE.sub(substitute, word) if operator == "-" and not is_set else text

    if isinstance(value, dict):
        return {key: _expand(one, variables) for key, one in value.items()}
    if isinstance(value, list):
        return [_expand(one, variables) for one in value]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value
