"""The reference workspace: what an agent's project looks like once its packages are installed."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from bench import MIB, WORK
from bench.prepare import require_programs
from bench.processes import run

NPM_PACKAGES = ["react@18", "react-dom@18", "react-scripts@5", "typescript@4"]
PYTHON_PACKAGES = ["numpy", "pandas"]


def workspace(*, quick: bool) -> Path:
    """Builds it the first time. The quick one has a few files and no packages."""
    folder = WORK / ("workspace-quick" if quick else "workspace")
    built = folder.with_suffix(".built")
    if not (built.exists() and folder.exists()):
        require_programs(["git"] if quick else ["git", "npm"])
        print(f"Building {folder}", file=sys.stderr)
        built.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        _make_repository(folder / "repository", files=40 if quick else 1500)
        write_random(folder / "data.bin", mib=1 if quick else 256)
        if not quick:
            _install_packages(folder)
        built.touch()
    return folder


def workspace_tar(into: Path, *, quick: bool) -> Path:
    archive = into / "workspace.tar"
    run("tar", "-cf", archive, "-C", workspace(quick=quick), ".")
    return archive


def write_random(path: Path, *, mib: int) -> None:
    generator = random.Random(1)
    with path.open("wb") as file:
        for _ in range(mib):
            file.write(generator.randbytes(MIB))


def _make_repository(folder: Path, *, files: int) -> None:
    generator = random.Random(2)
    words = [generator.randbytes(generator.randint(1, 6)).hex() for _ in range(2000)]
    for number in range(files):
        path = folder / f"package_{number % 12}" / f"part_{number % 120}" / f"module_{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = range(int(generator.lognormvariate(4.5, 1)))
        path.write_text("".join(f"# {' '.join(generator.choices(words, k=7))}\n" for _ in lines))
    git = ["git", "-c", "user.name=Bench", "-c", "user.email=bench@example.org"]
    environment = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")}
    environment.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_SYSTEM=os.devnull)
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the modules"], ["gc", "-q"]):
        subprocess.run([*git, *step], cwd=folder, env=environment, check=True, stdout=sys.stderr)


def _install_packages(folder: Path) -> None:
    web, venv = folder / "web", folder / "venv"
    web.mkdir()
    (web / "package.json").write_text('{"private": true}\n')
    npm = ["npm", "install", "--ignore-scripts", "--legacy-peer-deps", "--no-audit", "--no-fund"]
    for command in (
        [*npm, "--loglevel=error", *NPM_PACKAGES],
        [sys.executable, "-m", "venv", str(venv)],
        [str(venv / "bin" / "python"), "-m", "pip", "install", "--quiet", *PYTHON_PACKAGES],
    ):
        subprocess.run(command, cwd=web, check=True, stdout=sys.stderr)
