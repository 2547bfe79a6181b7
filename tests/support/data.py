"""Test content, and short ways to look inside a sandbox."""

import io
import random
import tarfile
import threading

from support.waiting import PATIENCE

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sh(box, script, **options):
    """Runs a script that must succeed, and returns its output."""
    result = box.run(f"set -e\n{script}", **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def names(box, path="."):
    return [info.name for info in box.files.list(path)]


def is_running(box, program):
    return program in box.run("cat /proc/[0-9]*/comm").stdout.split()


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def tar_of(*members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for info, content in members:
            tar.addfile(info, io.BytesIO(content))
    return archive.getvalue()


class GatedStream:
    """A binary stream that blocks, once `after` bytes have passed, until it is opened."""

    def __init__(self, content=b"", *, after=0):
        self.content, self.after = io.BytesIO(content), after
        self.reached, self.opened = threading.Event(), threading.Event()
        self.busy = False
        self.calls = 0

    def _pass(self, action, argument):
        self.busy, self.calls = True, self.calls + 1
        if self.content.tell() >= self.after:
            self.reached.set()
            assert self.opened.wait(PATIENCE)
        result = action(argument)
        self.busy = False
        return result

    def read(self, size):
        return self._pass(self.content.read, min(size, 1 << 16))

    def write(self, data):
        return self._pass(self.content.write, data)


def contents(box, folder="."):
    """Maps each file below a folder to its bytes, and each folder to None."""
    archive = io.BytesIO()
    box.files.export_tar(folder, archive)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        found = {one.name: one.isfile() and tar.extractfile(one).read() for one in tar}
    return {name: None if data is False else data for name, data in found.items() if name != "."}
