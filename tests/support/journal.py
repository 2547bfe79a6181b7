"""Starts a sandbox's change journal, and tells from the metrics whether it was used."""

import contextlib
import http.client
import re
import time
from collections import Counter

from support.history import as_root


def scans(server):
    """How many scans there have been by each method, and the `names` that they looked up."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {server.key}"})
        text = connection.getresponse().read().decode()
    found = re.findall(r'^sandbank_(?:scans_total\{method="|scanned_)([a-z]+)\S* (\d+)', text, re.M)
    return Counter({name: int(count) for name, count in found})


@contextlib.contextmanager
def scanning(server, *methods, max_names=None):
    """The scans within must use these methods, and no other."""
    before = scans(server)
    yield
    used = scans(server) - before
    names = used.pop("names", 0)
    assert set(used) == set(methods)
    assert max_names is None or names <= max_names


def start_journal(box):
    """Only a large tree gets one, but it stays when the tree shrinks."""
    as_root(box, "mkdir /var/ballast; cd /var/ballast; touch 0; tee {1..500} <0")
    box.snapshot()
    as_root(box, "rm -r /var/ballast")


def settle(box):
    """Takes a snapshot after which only the journal can lead the next to a file.

    A file that changed within a tick of the clock would be read again anyway.
    """
    time.sleep(0.025)
    return box.snapshot()
