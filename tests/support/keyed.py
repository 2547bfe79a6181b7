"""A small internet with a site that wants a key."""

import json
import os
import secrets
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandbank import Secret
from support.cluster import Link
from support.data import sh
from support.internet import SETNS, Internet

SITE, OTHER = "https://site.test:9443", "https://other.test:9443"
BEARER = '-H "Authorization: Bearer $API_KEY"'


class LinkBetween(Link):
    """From the loopback of one process's network namespace to a port in another's."""

    def __init__(self, listen_pid, dial_pid, port):
        self.dial_pid = dial_pid
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._join, listen_pid).result()
            thread.submit(super().__init__, port).result()

    def _join(self, pid):
        with Path(f"/proc/{pid}/ns/net").open() as namespace:
            assert SETNS(namespace.fileno(), 0) == 0

    def _accept(self, port):
        self._join(self.dial_pid)
        super()._accept(port)


class KeyedSite:
    """It takes `key`, which `secrets` gives a sandbox for site.test alone."""

    def __init__(self, folder, cleanup):
        self.cleanup = cleanup
        self.internet = internet = Internet(folder, cleanup)
        self.folder, self.www, self.key = folder, internet.www, f"sk-{secrets.token_hex(20)}"
        self.secrets = {"API_KEY": Secret(self.key, hosts=["site.test"])}
        self.authority = internet.certificate.read_text()
        # An ordinary user's server cannot enter `folder`.
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(suffix=".pem"))  # noqa: SIM115
        self.public_authority = Path(copy.name)
        self.public_authority.write_text(self.authority)
        self.public_authority.chmod(0o644)
        (folder / "key").write_text(self.key)
        internet.serve("keyed_site.py", folder, cleanup)

    def start_sandbank(self, start_server, config="", **options):
        """A server that trusts the site. Its `url` and `port` are those of a link to it."""
        config += f'\n[network]\nca_file = "{self.public_authority}"'
        server = self.internet.start_sandbank(start_server, config=config, **options)
        link = LinkBetween(os.getpid(), self.internet.host.holder.pid, server.port)
        self.cleanup.callback(link.close)
        server.url, server.port = f"http://127.0.0.1:{link.port}", link.port
        return server

    def last_headers(self):
        """As the site received them."""
        return json.loads((self.folder / "seen").read_text().splitlines()[-1])

    def receives(self, box, url=SITE):
        """What the site gets when the sandbox sends its variable as a bearer token."""
        sh(box, f"curl -fsSk {BEARER} {url}/echo")
        return self.last_headers()["authorization"].removeprefix("Bearer").strip()


def holders(folder, text):
    """The files below `folder` that hold `text`, apart from the copies of the host's own."""
    command = ["grep", "-rlF", "--exclude-dir=images", "--devices=skip", text, folder]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
