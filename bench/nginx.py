"""nginx on loopback, as the fastest plain way to move a file over HTTP."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import BenchError
from bench.prepare import find_program
from bench.processes import START_SECONDS, stopping

CONFIG = """
{user}
daemon off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    sendfile on;
    client_max_body_size 0;
    client_body_buffer_size 1m;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port};
        root files;
        # Other users of this machine can reach the port, but cannot guess the folder.
        location /{secret}/ {{ dav_methods PUT; }}
    }}
}}
"""


@contextmanager
def nginx(folder: Path) -> Iterator[tuple[str, Path]]:
    """Gives a URL that takes PUT and GET, and the folder behind it."""
    secret = os.urandom(16).hex()
    files = folder / "files" / secret
    files.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    user = "user root;" if os.geteuid() == 0 else ""
    (folder / "nginx.conf").write_text(CONFIG.format(user=user, port=port, secret=secret))
    program = find_program("nginx") or "nginx"
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    with stopping(process):
        deadline = time.monotonic() + START_SECONDS
        # It writes this file once it is listening.
        while not (folder / "nginx.pid").exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchError("nginx did not start")
            time.sleep(0.01)
        yield f"http://127.0.0.1:{port}/{secret}", files
