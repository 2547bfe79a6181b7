"""The package as a user gets it: built from a source archive, by way of git, into a new venv."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import CHECKOUT, clean_environment, wait_until
from support.client_only import check_client_only

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]

COMMIT = "git init -q && git add -A && git -c user.name=a -c user.email=a@b commit -qm first"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sdist's files, so that one build shows that both ways work."""
    folder = tmp_path_factory.mktemp("source")
    build = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder]
    subprocess.run(build, cwd=CHECKOUT, check=True)
    (archive,) = folder.iterdir()
    subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    source = folder / archive.name.removesuffix(".tar.gz")
    subprocess.run(COMMIT, shell=True, cwd=source, check=True)
    return source


@pytest.fixture(scope="module")
def install(tmp_path_factory, repository):
    cargo = shutil.which("cargo")
    subprocess.run([cargo, "build", "--locked", "--workspace"], cwd=CHECKOUT, check=True)
    # Backdated, the copy passes for the checkout, so cargo reuses its build if no file is missing.
    # With the whole workspace chosen, the dependencies keep their features and their builds too.
    shim = tmp_path_factory.mktemp("shim") / "cargo"
    shim.write_text(
        f'#!/bin/sh\nfind . -exec touch -h -d @1 {{}} +\nexec "{cargo}" "$@" --workspace\n'
    )
    shim.chmod(0o755)

    def install(**variables):
        venv = tmp_path_factory.mktemp("venv")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        env = clean_environment(
            CARGO_TARGET_DIR=os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target"),
            SANDBANK_BUILD_PROFILE="dev",
            PATH=f"{shim.parent}:{os.environ['PATH']}",
            **variables,
        )
        command = [venv / "bin/pip", "install", "--no-cache-dir", f"git+{repository.as_uri()}"]
        subprocess.run(command, env=env, check=True)
        return venv

    yield install
    # Anything that it did build from the copy would later pass for a build of an edited checkout.
    subprocess.run([cargo, "clean", "--workspace"], cwd=CHECKOUT, check=True)


@pytest.fixture(scope="module")
def venv(install):
    return install()


@pytest.fixture
def bare_environment():
    """No PATH, and a data folder whose private server is gone when the test is."""
    with tempfile.TemporaryDirectory(prefix="sandbank-test-") as folder:
        Path(folder, "config.toml").write_text('idle_exit = "1s"')
        yield {"PATH": "", "SANDBANK_DATA_DIR": folder}
        wait_until(lambda: not is_served(folder), "the private server to end")


def is_served(folder):
    return subprocess.run(["pgrep", "-f", f"serve .*{folder}"], capture_output=True).returncode == 0


def test_the_wheel_has_a_real_program_and_types(venv):
    assert (venv / "bin/sandbank").read_bytes().startswith(b"\x7fELF")
    (site,) = venv.glob("lib/*/site-packages")
    assert (site / "sandbank/py.typed").exists() and (site / "sandbank/_native.pyi").exists()
    assert "Tag: cp310-abi3-" in next(site.glob("sandbank-*.dist-info/WHEEL")).read_text()
    entry_points = next(site.glob("sandbank-*.dist-info/entry_points.txt")).read_text()
    assert "[inspect_ai]\nsandbank = sandbank.inspect_ai" in entry_points


def test_the_package_starts_its_own_server(venv, bare_environment, tmp_path):
    command = [venv / "bin/python", "-I", CHECKOUT / "examples/hello.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=bare_environment, text=True)
    assert output == "hello from user in /workspace\n"


def test_the_command_runs_a_git_checkout(venv, bare_environment, repository, tmp_path):
    script = "git status && python3 -m compileall -q ."
    command = [venv / "bin/sandbank", "run", "--copy", repository, "--", "sh", "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, env=bare_environment, text=True)
    assert "working tree clean" in output


def test_a_client_only_build_uses_a_server_and_says_how_to_get_one(install, server, tmp_path):
    check_client_only(install(SANDBANK_CLIENT_ONLY="1"), server, tmp_path)
