"""A ten-step Dockerfile on a local base: from nothing, and after a change to its last COPY."""

import os
import subprocess
import sysconfig
import tarfile
from collections.abc import Iterator
from pathlib import Path

from bench import BenchError
from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.processes import run

DOCKERFILE = """\
FROM localhost/base:1
ENV MODE=bench
RUN mkdir -p /opt/data && for n in $(seq 500); do seq $n >/opt/data/$n; done
WORKDIR /app
COPY requirements.txt .
RUN sort requirements.txt >installed && head -c 8000000 /dev/urandom >/opt/blob
COPY src src
RUN cat src/* | sha256sum >sum
RUN tar -cf /opt/src.tar src
COPY main.sh .
CMD ["sh", "main.sh"]
"""


def make_base(folder: Path) -> Path:
    """Busybox, as a tar of a root filesystem."""
    programs = folder / "root/bin"
    programs.mkdir(parents=True)
    run("cp", "/bin/busybox", programs)
    for tool in set(run("/bin/busybox", "--list").decode().split()) - {"busybox"}:
        (programs / tool).symlink_to("busybox")
    with tarfile.open(folder / "base.tar", "w") as tar:
        tar.add(programs, "bin")
    return folder / "base.tar"


def make_context(folder: Path) -> Path:
    (folder / "src").mkdir()
    for number in range(200):
        (folder / f"src/module_{number}.py").write_text(os.urandom(2048).hex())
    (folder / "requirements.txt").write_text("two\none\n")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    return folder


class Builder:
    """A command line, with a context of its own."""

    def __init__(self, bench: Bench, program: list[str], env: dict[str, str]) -> None:
        self.program, self.env = program, os.environ | env
        self.context, self.edits = make_context(bench.new_folder()), 0

    def call(self, *arguments: str | Path) -> str:
        command = [*self.program, *map(str, arguments)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BenchError(f"{' '.join(command)} failed: {done.stderr[-500:]}")
        return done.stdout.strip()

    def edit(self) -> None:
        self.edits += 1
        (self.context / "main.sh").write_text(f"echo {self.edits}\n")
        os.sync()


class Buildah(Builder):
    def __init__(self, bench: Bench, base: Path) -> None:
        places = ["--root", str(bench.new_folder()), "--runroot", str(bench.new_folder())]
        super().__init__(bench, ["buildah", *places, "--storage-driver", "overlay"], {})
        bench.cleanup.callback(self.call, "rm", "--all")
        container = self.call("from", "scratch")
        self.call("add", container, base, "/")
        self.call("commit", "--rm", container, "localhost/base:1")

    def clear(self) -> None:
        self.call("rm", "--all")
        for line in self.call("images", "--format", "{{.ID}} {{.Name}}").splitlines():
            if not line.endswith("localhost/base"):
                self.call("rmi", "--force", line.split()[0])
        self.edit()

    def build(self) -> None:
        quickest = ["--isolation", "chroot", "--pull-never"]
        self.call("build", "--layers", *quickest, "-t", "app", self.context)

    def check(self) -> None:
        said = self.call("run", "--isolation", "chroot", self.call("from", "app"), "sh", "main.sh")
        expect("what buildah's image says", said, str(self.edits))


class Sandbank(Builder):
    def __init__(self, bench: Bench, base: Path) -> None:
        env = {"SANDBANK_URL": bench.server.url, "SANDBANK_API_KEY": bench.server.api_key}
        env["XDG_CACHE_HOME"] = str(bench.new_folder())
        super().__init__(bench, [os.path.join(sysconfig.get_path("scripts"), "sandbank")], env)
        self.call("image", "import", base, "--name", "localhost/base:1")

    def clear(self) -> None:
        if self.edits:
            self.call("image", "rm", "app")
        self.call("prune")
        self.edit()

    def build(self) -> None:
        self.call("image", "build", "-t", "app", self.context)

    def check(self) -> None:
        said = self.call("run", "--no-track", "--image", "app", "--", "sh", "main.sh")
        expect("what the image says", said, str(self.edits))


def measure(bench: Bench) -> Iterator[Row]:
    base = make_base(bench.new_folder())
    peer = Buildah(bench, base)
    ours = peer if bench.peers_only else Sandbank(bench, base)
    cold = [Side(one.build, one.clear, one.check) for one in (ours, peer)]
    yield bench.compare("a cold build", *cold, peer_name="buildah", rounds=5, max_ratio=0.8)
    again = [Side(one.build, one.edit, one.check) for one in (ours, peer)]
    name = "a rebuild after changing the last COPY"
    yield bench.compare(name, *again, peer_name="buildah", rounds=9, max_ratio=0.2)


GROUP = Group(
    "build a ten-step Dockerfile, and again after a change, against buildah",
    ("buildah", "busybox"),
    measure,
)
