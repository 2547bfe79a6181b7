"""nginx on loopback, as the fastest plain way to move a file over HTTP."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.prepare import find_program
from bench.processes import free_port, stopping, wait_until

CURL = ["curl", "--disable", "--silent", "--show-error", "--fail", "--noproxy", "*"]
CONFIG = """
{modules}
{user}
daemon off;
pid nginx.pid;
events {{ worker_connections 1000; }}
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
    {site}
}}
"""
FILES = """
server {{
    listen 127.0.0.1:{port};
    root files;
    # Other users of this machine can reach the port, but cannot guess the folder.
    location /{secret}/ {{ dav_methods PUT; }}
}}
"""


@contextmanager
def running_nginx(folder: Path, site: str, *, modules: str = "") -> Iterator[None]:
    user = "user root;" if os.geteuid() == 0 else ""
    (folder / "nginx.conf").write_text(CONFIG.format(modules=modules, user=user, site=site))
    program = find_program("nginx") or "nginx"
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    with stopping(process):
        # It writes this file once it is listening.
        wait_until((folder / "nginx.pid").exists, process, "nginx")
        yield


@contextmanager
def nginx(folder: Path) -> Iterator[tuple[str, Path]]:
    """Gives a URL that takes PUT and GET, and the folder behind it."""
    secret, port = os.urandom(16).hex(), free_port()
    files = folder / "files" / secret
    files.mkdir(parents=True)
    with running_nginx(folder, FILES.format(port=port, secret=secret)):
        yield f"http://127.0.0.1:{port}/{secret}", files
