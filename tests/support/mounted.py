"""Fixtures and helpers for the tests that work inside a mount."""

import pytest

from support.data import sh
from support.s3 import Gate, Prefix

DATA = "/mnt/data"


@pytest.fixture
def stored(minio):
    return Prefix(minio)


@pytest.fixture
def gate(minio):
    gate = Gate(minio)
    yield gate
    gate.close()


def inside(box, script):
    return sh(box, f"cd {DATA}\n{script}", timeout=100)


def python(box, program):
    return inside(box, f"python3 - <<'END'\n{program}\nEND")


def remount(box, mount):
    box.unmount(DATA)
    box.mount(DATA, mount)
