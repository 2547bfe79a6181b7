"""Small programs that connect out of a sandbox, to `support.internet`."""

import shlex

from support.data import sh

PRELUDE = """
import hashlib, os, struct, sys, time
from socket import *
setdefaulttimeout(20)
def echoes(connection):
    connection.sendall(b"x")
    return connection.recv(1) == b"x"
def outcome(work):
    try:
        return work()
    except OSError as error:
        return type(error).__name__
"""


def python(box, code):
    return sh(box, f"python3 -c {shlex.quote(PRELUDE + code)}").strip()


def reaches(box, host, port=7):
    """Whether the echo server answers. A refusal must be an error, never a hang or a clean end."""
    said = python(box, f"print(outcome(lambda: echoes(create_connection(({host!r}, {port})))))")
    assert said in {"True", "gaierror", "OSError", "ConnectionResetError", "BrokenPipeError"}
    return said == "True"


def refusals(box):
    return {refusal.target: refusal for refusal in box.network().refusals}


def trust(box, internet):
    box.files.write("/tmp/cert.pem", internet.certificate.read_bytes())


def curl(box, *arguments):
    """What curl prints, or None if it fails."""
    result = box.run(["curl", "--silent", "--max-time", "20", *arguments])
    assert result.exit_code != 28, "curl timed out"
    return None if result.exit_code else result.stdout
