"""Finds the peers, and installs a release build of the checkout."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from typing import NoReturn

from bench import REPOSITORY, WORK, BenchError

DEBIAN_PACKAGES = {
    "bwrap": "bubblewrap",
    "find": "findutils",
    "nginx": "nginx-light",
    "nsenter": "util-linux",
    "unshare": "util-linux",
}


def find_program(name: str) -> str | None:
    # Debian keeps nginx off an ordinary user's PATH.
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


def require_programs(names: Iterable[str]) -> None:
    missing = sorted(name for name in names if find_program(name) is None)
    if missing:
        packages = " ".join(sorted({DEBIAN_PACKAGES.get(name, name) for name in missing}))
        raise BenchError(
            f"cannot find {', '.join(missing)}; on Debian or Ubuntu: apt-get install {packages}"
        )


def restart_in_own_venv() -> NoReturn:
    venv = WORK / "venv"
    python = str(venv / "bin" / "python")
    print(f"Building the checkout and installing it in {venv}", file=sys.stderr)
    if not (venv / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True, stdout=sys.stderr)
    install = [python, "-m", "pip", "install", "--quiet", "--force-reinstall", str(REPOSITORY)]
    subprocess.run(install, check=True, stdout=sys.stderr)
    os.execv(python, [python, "-m", "bench", "--installed", *sys.argv[1:]])
