"""One small file, against what sandboxes without a file API do: start a shell inside."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.processes import family, run, stopping

CONTENT = bytes(range(256)) * 4
NAMESPACES = ["--user", "--mount", "--pid", "--net", "--ipc", "--uts"]


@contextmanager
def shell_transport() -> Iterator[list[str]]:
    """Gives the start of a command that runs in namespaces which are kept alive meanwhile."""
    unshare = ["unshare", *NAMESPACES, "--map-root-user", "--kill-child"]
    holder = subprocess.Popen(
        [*unshare, "sh", "-c", "echo ready; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    # unshare ignores SIGTERM while it waits for its child.
    with stopping(holder, signal.SIGKILL):
        assert holder.stdout is not None
        expect("the first line from unshare", holder.stdout.readline(), b"ready\n")
        yield [
            "nsenter",
            f"--target={family(holder.pid)[1]}",
            *NAMESPACES,
            "--preserve-credentials",
        ]


def measure(bench: Bench) -> Iterator[Row]:
    path = bench.scratch / "small"
    with shell_transport() as enter:
        yield bench.compare(
            "write 1 KiB",
            Side(lambda: bench.box.files.write("small", CONTENT)),
            Side(lambda: run(*enter, "sh", "-c", 'cat > "$0"', path, stdin=CONTENT)),
            peer_name="shell transport",
            rounds=300,
            max_ratio=0.05,
        )
        yield bench.compare(
            "read 1 KiB",
            Side(lambda: expect("the file", bench.box.files.read("small", encoding=None), CONTENT)),
            Side(lambda: expect("the file", run(*enter, "cat", path), CONTENT)),
            peer_name="shell transport",
            rounds=300,
            max_ratio=0.05,
        )


GROUP = Group("write and read 1 KiB, against nsenter and cat", ("nsenter", "unshare"), measure)
