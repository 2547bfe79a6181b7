"""The files that scripts/release makes, used where there is no Rust."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pip
import pytest

from support import CHECKOUT
from support.client_only import check_client_only
from support.emulator import PATIENCE, booted

pytestmark = [pytest.mark.packaging, pytest.mark.long, pytest.mark.timeout(2 * PATIENCE)]


def release(folder, *options):
    subprocess.run([CHECKOUT / "scripts/release", *options, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    return release(tmp_path_factory.mktemp("release") / "dist")


@pytest.fixture(scope="module")
def machine(tmp_path_factory, dist):
    extras = [dist, Path(pip.__file__).parent]
    with booted(tmp_path_factory.mktemp("machine"), "stable", extras) as machine:
        machine.run("! command -v cargo rustc cc sandbank")
        yield machine


def test_a_release_has_four_files_of_one_version(dist):
    (wheel,) = dist.glob("*.whl")
    _, version, python, abi, platform = wheel.stem.split("-")
    assert (python, abi) == ("cp310", "abi3") and platform.startswith("manylinux_")
    endings = [".tar.gz", ".tgz", "-linux-x86_64.tar.gz"]
    names = {wheel.name, *(f"sandbank-{version}{ending}" for ending in endings)}
    assert {file.name for file in dist.iterdir()} == names


def test_the_wheel_runs_the_main_job(machine):
    install = "/payload/pip install --no-index --disable-pip-version-check /payload/dist/*.whl"
    machine.over_ssh("ann", f"python3 -m venv --without-pip ~/venv; ~/venv/bin/python {install}")
    machine.main_job("ann", "PATH=~/venv/bin:$PATH", "")


def test_the_archive_runs_a_command(machine):
    machine.run("tar -xf /payload/dist/*-linux-*.tar.gz -C /opt")
    output = machine.over_ssh("root", "/opt/sandbank-*/sandbank run --copy . -- ls")
    assert "README.md" in output


def test_a_client_only_release(server, tmp_path):
    dist = release(tmp_path / "dist", "--client-only")
    (wheel,), (archive,) = dist.glob("*manylinux*.whl"), dist.glob("sandbank-client-*.tar.gz")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--no-index", wheel], check=True)
    check_client_only(venv, server, tmp_path)
    with tarfile.open(archive) as tar:
        program = tar.extractfile(f"{archive.name.removesuffix('.tar.gz')}/sandbank")
        assert program.read() == (venv / "bin/sandbank").read_bytes()
