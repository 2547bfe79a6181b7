"""Finds the peers, and installs a release build of the checkout."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import distributions
from typing import NoReturn

from bench import REPOSITORY, WORK, BenchError

DEBIAN_PACKAGES = {
    "busybox": "busybox-static",
    "bwrap": "bubblewrap",
    "find": "findutils",
    "fusermount3": "fuse3",
    "mkfs.xfs": "xfsprogs",
    "nginx": "nginx-light",
    "node": "nodejs",
    "nsenter": "util-linux",
    "unshare": "util-linux",
}
CONDA_PACKAGES = {
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "minio": "minio-server",
    "rclone": "rclone",
}
TOOLS = WORK / "tools"
PINS = REPOSITORY / "tests" / "requirements.txt"


def find_program(name: str) -> str | None:
    # Debian keeps nginx off an ordinary user's PATH.
    return shutil.which(name) or shutil.which(name, path=f"{TOOLS}/bin:/usr/sbin")


def require_programs(names: Iterable[str]) -> None:
    missing = sorted(name for name in names if find_program(name) is None)
    advice = [f"cannot find {', '.join(missing)}"]
    if debian := {
        DEBIAN_PACKAGES.get(name, name) for name in missing if name not in CONDA_PACKAGES
    }:
        advice.append(f"on Debian or Ubuntu: apt-get install {' '.join(sorted(debian))}")
    if CONDA_PACKAGES.keys() & missing:
        packages = " ".join(CONDA_PACKAGES.values())
        advice.append(f"micromamba create -p {TOOLS} -c conda-forge {packages}")
    if missing:
        raise BenchError("; ".join(advice))


def require_packages(names: Iterable[str]) -> None:
    if missing := " ".join(sorted(name for name in names if not any(distributions(name=name)))):
        raise BenchError(f"cannot import {missing}; pip install -c {PINS} {missing}")


def restart_in_own_venv(packages: Iterable[str]) -> NoReturn:
    venv = WORK / "venv"
    python = str(venv / "bin" / "python")
    print(f"Building the checkout and installing it in {venv}", file=sys.stderr)
    if not (venv / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True, stdout=sys.stderr)
    install = [python, "-m", "pip", "install", "--quiet", "--force-reinstall", str(REPOSITORY)]
    subprocess.run(install, check=True, stdout=sys.stderr)
    if names := sorted(packages):
        install = [python, "-m", "pip", "install", "--quiet", "-c", str(PINS), *names]
        subprocess.run(install, check=True, stdout=sys.stderr)
    os.execv(python, [python, "-m", "bench", "--installed", *sys.argv[1:]])
