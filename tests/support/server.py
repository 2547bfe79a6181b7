"""A real `sandbank serve`, on a free loopback port."""

import contextlib
import copy
import http.client
import json
import os
import re
import secrets
import select
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

from sandbank import Sandbox
from support.users import command_as
from support.waiting import PATIENCE

PROGRAM = Path(sysconfig.get_path("scripts"), "sandbank")


def clean_environment(**variables):
    """This process's environment, with `variables` as the only Sandbank settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SANDBANK_")}
    return kept | {name: str(value) for name, value in variables.items()}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server:
    """Has `url`, `key`, `pid`, `user`, `data_dir`, `log` (a path) and `process`.

    `config` is TOML text. `env` is added to the server's environment, and `popen` goes to Popen.
    `user` is "root", or "subordinate" or "single" for an ordinary user whose home is `folder`.
    `first` is a script that root runs in a new mount namespace, which the server then has.
    """

    def __init__(
        self,
        folder,
        *,
        config=None,
        data_dir=None,
        key=None,
        port=0,
        env=None,
        user="root",
        first=None,
        **popen,
    ):
        self.user = user
        self.data_dir = Path(data_dir or folder / "data")
        self.key = key or secrets.token_hex(16)
        self.log = folder / "server.log"
        command = command_as(user, folder, PROGRAM)
        if first:
            command = ["unshare", "--mount", "sh", "-ec", f'{first}\nexec "$@"', "sh", *command]
        command += ["serve", "--listen", f"127.0.0.1:{port}", "--data-dir", self.data_dir]
        if config is not None:
            (folder / "config.toml").write_text(config)
            command += ["--config", folder / "config.toml"]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env=clean_environment(**{"SANDBANK_API_KEY": self.key, **(env or {})}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                **popen,
            )
        self.pid = self.process.pid
        ready, _, _ = select.select([self.process.stdout], [], [], PATIENCE)
        line = self.process.stdout.readline().decode() if ready else ""
        if not line.startswith("listening on http"):
            self.kill()
            raise RuntimeError(f"the server did not start: {line}{self.log.read_text()}")
        self.url = line.split()[2]
        self.port = int(self.url.rpartition(":")[2])

    @property
    def access(self):
        """The keywords for `Sandbox.create`, `connect` and `list`."""
        return {"url": self.url, "api_key": self.key}

    @property
    def env(self):
        """A whole environment, in which a client finds this server."""
        return clean_environment(SANDBANK_URL=self.url, SANDBANK_API_KEY=self.key)

    def create(self, image=None, **options):
        return Sandbox.create(image, **self.access, **options)

    def call(self, method, path, body=None, headers=None):
        """A plain request, with the key unless `headers` are given. `body` is bytes, or JSON."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"}
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def with_key(self, key):
        """The same server, as the holder of another key uses it."""
        other = copy.copy(self)
        other.key = key
        return other

    def tenant(self, name, **quota):
        assert self.call("PUT", f"/api/v1/tenants/{name}", quota).status == 200
        return self.with_key(self.call("POST", "/api/v1/keys", {"tenant": name}).json()["key"])

    def staged_files(self):
        """How many unnamed files the server holds open: one for each write under way."""
        count = 0
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += bool(re.search(r"/#\d+ \(deleted\)$", os.readlink(descriptor)))
        return count

    def stop(self):
        """Stops it gracefully, and returns its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
