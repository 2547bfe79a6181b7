"""The `sandbank` command, as a user runs it."""

import contextlib
import json
import subprocess

from support.server import PROGRAM
from support.waiting import PATIENCE


class Cli:
    def __init__(self, env, cwd, program=(PROGRAM,)):
        self.program = program
        self.env = env
        self.cwd = cwd

    def __call__(self, *arguments, status=0, input=b""):
        """Runs to the end, and checks the exit status."""
        done = subprocess.run(
            [*self.program, *arguments],
            env=self.env,
            cwd=self.cwd,
            input=input,
            capture_output=True,
            timeout=PATIENCE,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return done

    def text(self, *arguments, **options):
        return self(*arguments, **options).stdout.decode().strip()

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    @contextlib.contextmanager
    def start(self, *arguments, **popen):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*self.program, *arguments]
        with subprocess.Popen(command, env=self.env, cwd=self.cwd, **pipes | popen) as process:
            try:
                yield process
            finally:
                process.kill()
