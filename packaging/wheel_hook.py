"""Puts the `sandbank` program and the Python extension into one wheel.

maturin packs one or the other. Here one run of cargo builds both, so all that they share is
compiled once. With SANDBANK_CLIENT_ONLY=1, the program has no server.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXTENSION = "sandbank/_native.abi3.so"
OLDEST_MACOS = "11.0"


def platform_tag() -> str:
    # On macOS, Python's own tag can name two processors, and cargo builds for one.
    native = f"macosx-{OLDEST_MACOS}-{platform.machine()}"
    tag = native if sys.platform == "darwin" else sysconfig.get_platform()
    return tag.replace("-", "_").replace(".", "_")


def build_with_cargo(root: str) -> tuple[Path, Path]:
    """Returns the paths of the program and of the extension."""
    cargo = shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo" / "bin")
    if cargo is None:
        sys.exit("Building Sandbank needs Rust and a C compiler. Get Rust at https://rustup.rs")
    profile = os.environ.get("SANDBANK_BUILD_PROFILE", "release")
    command = [cargo, "build", "--locked", "--message-format=json-render-diagnostics"]
    command += ["--profile", profile, "-p", "sandbank-cli", "-p", "sandbank-python"]
    if os.environ.get("SANDBANK_CLIENT_ONLY", "") not in ("", "0"):
        command.append("--no-default-features")
    env = dict(os.environ)
    if sys.platform == "darwin":
        env["MACOSX_DEPLOYMENT_TARGET"] = OLDEST_MACOS
    build = subprocess.run(command, cwd=root, env=env, stdout=subprocess.PIPE, check=False)
    if build.returncode != 0:
        sys.exit("cargo could not build Sandbank; its messages are above")
    messages = map(json.loads, build.stdout.splitlines())
    built = {
        (message["target"]["name"], *message["target"]["kind"]): Path(message["filenames"][0])
        for message in messages
        if message["reason"] == "compiler-artifact"
    }
    return built["sandbank", "bin"], built["sandbank_python", "cdylib"]


class WheelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        program, extension = build_with_cargo(self.root)
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform_tag()}"
        build_data["shared_scripts"][str(program)] = program.name
        if version == "editable":
            in_source = Path(self.root, "python", EXTENSION)
            # Writing over a library that a process has loaded would crash that process.
            in_source.unlink(missing_ok=True)
            shutil.copy(extension, in_source)
        else:
            build_data["force_include"][str(extension)] = EXTENSION
