"""A person at their own machine: a home that only they may enter, a checkout, and no server."""

import contextlib
import os
import pty
import select
import subprocess
import tempfile
from pathlib import Path

from support.cli import Cli
from support.disk import remove_files
from support.server import PROGRAM
from support.users import UID, command_as
from support.waiting import PATIENCE

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin"


class Desk:
    """`user` is "root", "subordinate" or "single". `env` is all of their environment."""

    def __init__(self, top, user):
        self.top, self.user = top, user
        self.home = top / "ann"
        self.home.mkdir(0o700)
        self.project = self.home / "src" / "project"
        self.data_dir = self.home / ".local/share/sandbank"
        self.env = {"HOME": str(self.home), "PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
        self.program = command_as(user, self.home, PROGRAM)
        self.write(".gitconfig", '[user]\nname = Ann \\"Å\\" Lee\nemail = ann@example.com\n')
        self.write("src/project/lib/a.txt", "one\n")
        self.sh("git init -q -b main && git add . && git commit -qm first")

    def write(self, path, text, mode=0o644):
        """Makes a file of theirs. A relative path starts at their home."""
        path = self.home / path
        missing = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        path.chmod(mode)
        for made in [*missing, path] if self.user != "root" else []:
            os.chown(made, UID, UID)
        return path

    def script(self, path, text):
        return self.write(path, f"#!/bin/sh\n{text}\n", 0o755)

    def put_on_path(self, *folders):
        self.env["PATH"] = ":".join([*(str(self.home / it) for it in folders), self.env["PATH"]])

    def sh(self, script, cwd=None):
        """Runs on the host, as them."""
        ids = {} if self.user == "root" else {"user": UID, "group": UID, "extra_groups": []}
        done = subprocess.run(
            ["sh", "-ec", script],
            cwd=cwd or self.project,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
            **ids,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def cli(self, *arguments, cwd=None, **options):
        return Cli(self.env, cwd or self.project, self.program)(*arguments, **options)

    def work(self, script, *options, **more):
        """Runs in the sandbox. Gives its output, and all that went to standard error."""
        done = self.cli("work", *options, "--", "sh", "-ec", script, **more)
        return done.stdout.decode().strip(), done.stderr.decode()

    def inside(self, script, *options, **more):
        return self.work(script, *options, **more)[0]

    def on_terminal(self, *arguments, typed):
        """Gives the exit status, and all that the terminal showed."""
        ours, theirs = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        with Cli(self.env, self.project, self.program).start(*arguments, **streams) as process:
            os.close(theirs)
            os.write(ours, typed.encode())
            shown = b""
            # A terminal that nobody holds any more gives EIO.
            with contextlib.suppress(OSError):
                while select.select([ours], [], [], PATIENCE)[0]:
                    shown += os.read(ours, 4096)
            os.close(ours)
            return process.wait(PATIENCE), shown.decode()


@contextlib.contextmanager
def desk_of(user):
    top = Path(tempfile.mkdtemp(prefix="sandbank-desk-"))
    top.chmod(0o755)
    desk = Desk(top, user)
    try:
        yield desk
    finally:
        desk.env.pop("SANDBANK_URL", None)
        desk.cli("shutdown", cwd=top)
        for layer in desk.data_dir.glob("images/host-*/fs"):
            remove_files(layer)
        subprocess.run(["rm", "-rf", "--one-file-system", top], check=True)
