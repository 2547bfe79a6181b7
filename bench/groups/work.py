"""Programs at work on the reference workspace, in a sandbox and on the host.

Both sides run the same script with the same programs and variables. No copy is removed until the
end, for the reason that `folders` gives.
"""

import itertools
import os
import shlex
from collections.abc import Callable, Iterator
from functools import partial

from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.processes import run
from bench.workspace import workspace_tar

SHELL = ["env", "-i", "PATH=/usr/bin:/bin", "sh", "-ec"]
# One takes only milliseconds, so that the start of the command would be most of what is timed.
STATUSES = 50

Shell = Callable[[str], str]


def measure(bench: Bench) -> Iterator[Row]:
    folder = bench.new_folder()
    archive = workspace_tar(folder, quick=bench.quick)
    if not bench.peers_only:
        bench.box.files.upload(archive, archive.name)

    def on_host(script: str) -> str:
        return run(*SHELL, f"cd {shlex.quote(str(folder))}; {script}").decode()

    def in_sandbox(script: str) -> str:
        result = bench.box.run([*SHELL, script])
        expect(f"the end of `{script}`", (result.exit_code, result.stderr), (0, ""))
        return result.stdout

    def compare(name: str, side: Callable[[Shell], Side], rounds: int) -> Row:
        sides = side(in_sandbox), side(on_host)
        return bench.compare(name, *sides, peer_name="the host", rounds=rounds, max_ratio=1.15)

    def unpack(shell: Shell) -> Side:
        script = "mkdir copy-{0}; tar -xpf {1} --no-same-owner -C copy-{0}"
        scripts = (script.format(number, archive.name) for number in itertools.count())
        return Side(lambda: shell(next(scripts)), os.sync)

    def status(shell: Shell) -> Side:
        script = f"cd copy-0/repository; for _ in $(seq {STATUSES}); do git status --short; done"
        return Side(lambda: expect("git's status", shell(script), ""))

    # The repository's modules are mostly comments. pip's are real, and suit any Python.
    code = "copy-1/repository" + ("" if bench.quick else " copy-1/venv/lib/*/site-packages/pip")

    def compile_all(shell: Shell) -> Side:
        def check() -> None:
            counts = [
                shell(f"find {code} -name '*.{kind}' -printf x").count("x")
                for kind in ("pyc", "py")
            ]
            expect("the number of compiled files", *counts)

        clean = partial(shell, f"find {code} -name '*.pyc' -delete; sync")
        return Side(partial(shell, f"python3 -m compileall -q {code}"), clean, check)

    yield compare("unpack the workspace", unpack, rounds=5)
    yield compare(f"git status, {STATUSES} times", status, rounds=9)
    yield compare("python -m compileall", compile_all, rounds=7)


GROUP = Group(
    "tar, git and Python in a sandbox, against the host", ("git", "python3", "tar"), measure
)
