"""The reference workspace into a sandbox with the `sandbank` command: the first time, and again.

Nothing is removed until the end: ext4 is slow to reuse the inodes of files that were just deleted.
"""

import os
import subprocess
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.context import Bench, Group, expect
from bench.measure import Row, Side, below
from bench.processes import run
from bench.server import serve
from bench.workspace import workspace

EDITED = "repository/package_0/part_0/module_0.py"


class Client:
    """A new server, and a user who has sent it nothing."""

    def __init__(self, bench: Bench, folder: Path) -> None:
        server = bench.cleanup.enter_context(serve(bench.new_folder()))
        inherited = {name: text for name, text in os.environ.items() if "XDG_" not in name}
        own = {"SANDBANK_URL": server.url, "SANDBANK_API_KEY": server.api_key}
        self.env = inherited | own | {"HOME": str(bench.new_folder())}
        self.folder, self.peak_mib = folder, 0.0

    def call(self, *arguments: str) -> bytes:
        command = [os.path.join(sysconfig.get_path("scripts"), "sandbank"), *arguments]
        pipe, none = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.env,
            stdin=none,
            stdout=pipe,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout is not None
            said = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        expect(f"after {said[-150:]!r}, the status", status, 0)
        self.peak_mib = max(self.peak_mib, usage.ru_maxrss / 1024)
        return said

    def check(self, *command: str) -> None:
        said = self.call(*command, "--", "cat", EDITED)
        expect("whether the copy has the file", (self.folder / EDITED).read_bytes() in said, True)


def measure(bench: Bench) -> Iterator[Row]:
    # Outside this repository, which `work` would else take for the checkout.
    folder = bench.new_folder() / "workspace"
    run("cp", "-a", workspace(quick=bench.quick), folder)
    clients: list[Client] = []

    def new_client() -> None:
        clients.append(Client(bench, folder))
        # A server's first sandbox also builds its image.
        clients[-1].call("run", "--", "true")
        os.sync()

    copy = ("run", "--copy", ".")
    yield bench.compare(
        "run --copy, the first time",
        Side(lambda: clients[-1].call(*copy, "--", "true"), new_client),
        Side(lambda: run("cp", "-a", folder, bench.new_folder()), os.sync),
        peer_name="cp -a",
        rounds=3,
        max_ratio=1.5,
    )
    os.sync()
    find = Side(partial(run, "find", folder, "-fprintf", os.devnull, "%s %T@"))
    for name, command in [("run --copy again", copy), ("re-enter with work", ("work",))]:
        again = Side(partial(lambda words: clients[-1].call(*words, "--", "true"), command))
        yield bench.compare(name, again, find, peer_name="find", rounds=9, max_ratio=2)
        if clients:
            with (folder / EDITED).open("a") as file:
                file.write(f"# {name}\n")
            clients[-1].check(*command)
    if clients:
        peak = max(client.peak_mib for client in clients)
        yield below("copies: the client's peak memory", peak, limit=150, unit="MiB")


GROUP = Group(
    "copy the reference workspace into a sandbox, and again, against cp and find",
    ("cp", "find"),
    measure,
)
