"""E2B's SDKs, pointed at a test server by `sandbank env`.

`conftest.py` has the fixtures: `e2b` for the shared server, and `sbx` for a sandbox on it.
"""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

from support.paths import TARGET
from support.server import PROGRAM, Reply, clean_environment
from support.waiting import PATIENCE

TOOLS = TARGET / "tools/e2b"


def is_foreign(name):
    """Whether a variable could lead an SDK to some other server."""
    return name.startswith("E2B_") or name.lower().endswith("_proxy")


def evaluated(env, *options):
    """The E2B and Vercel variables that a shell has after `eval "$(sandbank env)"`."""
    script = 'lines=$("$0" env "$@") && eval "$lines" && env -0'
    env = {name: value for name, value in env.items() if not is_foreign(name)}
    done = subprocess.run(
        ["sh", "-c", script, PROGRAM, *options], env=env, capture_output=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    pairs = (line.split("=", 1) for line in done.stdout.decode().split("\0") if line)
    return {name: value for name, value in pairs if "E2B_" in name or "VERCEL_" in name}


def listed(paginator):
    found = []
    while paginator.has_next:
        found += paginator.next_items()
    return found


class E2b:
    """`variables` default to those that `sandbank env` gives for `server`."""

    def __init__(self, server, variables=None):
        self.server = server
        self.variables = variables or evaluated(server.env)

    @contextlib.contextmanager
    def in_this_process(self):
        kept = {name: value for name, value in os.environ.items() if not is_foreign(name)}
        with mock.patch.dict(os.environ, kept | self.variables, clear=True):
            yield self

    def python(self, script, **options):
        """Runs a script, which is text or a path, with the SDK that the tests have."""
        return self._run([sys.executable, "-"], script, **options)

    def old_python(self, script, env=None, **options):
        """The same with release 2.45."""
        return self.python(script, env={"PYTHONPATH": TOOLS / "python", **(env or {})}, **options)

    def javascript(self, script, cwd=TOOLS, **options):
        """Runs a module, which can import from "e2b"."""
        return self._run(["node", "--input-type=module"], script, cwd=cwd, **options)

    def _run(self, command, script, env=None, **popen):
        """Gives what the script printed. It must succeed."""
        kept = {name: value for name, value in clean_environment().items() if not is_foreign(name)}
        done = subprocess.run(
            command,
            input=script.read_text() if isinstance(script, Path) else script,
            env=kept | self.variables | (env or {}),
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
            **popen,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def request(self, method, path, body=None, headers=None):
        """A plain request to the server, with no key."""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            if self.server.url.startswith("unix://"):
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(self.server.url.removeprefix("unix://"))
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def api(self, method, path, body=None, headers=None):
        """A call of the control plane, with the key and with `body` as JSON."""
        headers = {"X-API-Key": self.variables["E2B_API_KEY"], **(headers or {})}
        return self.request(method, path, None if body is None else json.dumps(body), headers)
