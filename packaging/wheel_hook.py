"""Puts the `sandbank` program and the Python extension into one wheel.

maturin packs one or the other. Here one run of cargo builds both, so all that they share is
compiled once.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXTENSION = "sandbank/_native.pyd" if sys.platform == "win32" else "sandbank/_native.abi3.so"


def build_with_cargo(root: str) -> tuple[Path, Path]:
    """Returns the paths of the program and of the extension."""
    cargo = shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo" / "bin")
    if cargo is None:
        sys.exit("Building Sandbank needs Rust and a C compiler. Get Rust at https://rustup.rs")
    profile = os.environ.get("SANDBANK_BUILD_PROFILE", "release")
    command = [cargo, "build", "--locked", "--message-format=json-render-diagnostics"]
    command += ["--profile", profile, "-p", "sandbank-cli", "-p", "sandbank-python"]
    build = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=False)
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
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform}"
        build_data["shared_scripts"][str(program)] = program.name
        if version == "editable":
            in_source = Path(self.root, "python", EXTENSION)
            # Writing over a library that a process has loaded would crash that process.
            in_source.unlink(missing_ok=True)
            shutil.copy(extension, in_source)
        else:
            build_data["force_include"][str(extension)] = EXTENSION
