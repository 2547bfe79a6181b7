"""One small file, against nginx, and against a shell inside, which needs no file API."""

import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlsplit

from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.nginx import nginx
from bench.processes import family, run, stopping

CONTENT = bytes(range(256)) * 4
CALLS = 100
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


def back_to_back(bench: Bench) -> Iterator[Row]:
    """nginx does not wait for the disk, so neither does this sandbox."""
    files = cache(lambda: bench.server.create(durable=False).files)
    with nginx(bench.new_folder()) as (url, _), closing(HTTPConnection(urlsplit(url).netloc)) as to:
        path = f"{urlsplit(url).path}/small"

        def ask(method: str, body: bytes | None = None) -> bytes:
            to.request(method, path, body)
            reply = to.getresponse()
            expect("whether nginx agreed", reply.status < 300, True)
            return reply.read()

        def row(verb: str, ours: Callable[[], object], peer: Callable[[], object]) -> Row:
            return bench.compare(
                f"{CALLS} {verb} of 1 KiB, back to back",
                Side(lambda: [ours() for _ in range(CALLS)]),
                Side(lambda: [peer() for _ in range(CALLS)]),
                peer_name="nginx",
                rounds=30,
                max_ratio=1.25,
            )

        yield row("writes", lambda: files().write("small", CONTENT), lambda: ask("PUT", CONTENT))
        yield row(
            "reads",
            lambda: expect("the file", files().read("small", encoding=None), CONTENT),
            lambda: expect("the file", ask("GET"), CONTENT),
        )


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
    yield from back_to_back(bench)


GROUP = Group(
    "write and read 1 KiB, against nsenter and cat, and against nginx",
    ("nginx", "nsenter", "unshare"),
    measure,
)
