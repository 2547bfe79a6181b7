"""MinIO on loopback, and nginx before it to make it seem far away, or like Amazon S3."""

import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from bench.nginx import CURL, running_nginx
from bench.prepare import find_program
from bench.processes import free_port, run, stopping, wait_until

# Each request waits on a timer, and then streams at full speed.
PROXY = """
upstream minio {{ server {upstream}; keepalive 256; keepalive_requests 1000000; }}
server {{
    listen 127.0.0.1:{port};
    keepalive_requests 1000000;
    location = /.delay {{ internal; echo_sleep {seconds}; echo; }}
    location / {{
        {delay}
        {identity}
        proxy_pass http://minio;
        proxy_http_version 1.1;
        proxy_set_header Host $http_host;
        proxy_set_header Connection "";
        proxy_request_buffering off;
        proxy_buffering off;
        proxy_buffer_size 1m;
        proxy_buffers 4 1m;
    }}
}}
"""
ECHO_MODULE = "load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;"


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str
    secret: str

    def curl(self, target: str, *options: str | Path) -> bytes:
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{self.key}:{self.secret}"]
        signing += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        return run(*CURL, *signing, *options, f"{self.url}/{target}")

    def make_bucket(self, bucket: str) -> None:
        self.curl(bucket, "--request", "PUT")

    def remove_bucket(self, bucket: str) -> None:
        self.curl(bucket, "--request", "DELETE", "--header", "x-minio-force-delete: true")

    def stored_bytes(self, bucket: str) -> int:
        total, token = 0, ""
        while True:
            page = ElementTree.fromstring(self.curl(f"{bucket}?{token}list-type=2"))
            total += sum(int(size.text or 0) for size in page.iterfind("{*}Contents/{*}Size"))
            if not (more := page.findtext("{*}NextContinuationToken")):
                return total
            token = f"continuation-token={quote(more, safe='')}&"


@contextmanager
def minio(folder: Path) -> Iterator[Endpoint]:
    port = free_port()
    endpoint = Endpoint(f"http://127.0.0.1:{port}", "bench", secrets.token_hex(16))
    settings = {
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": endpoint.key,
        "MINIO_ROOT_PASSWORD": endpoint.secret,
        "HOME": str(folder),
    }
    command = [find_program("minio") or "minio", "server", "--quiet", "--certs-dir", "certs"]
    command += ["--address", f"127.0.0.1:{port}", str(folder / "data")]
    process = subprocess.Popen(command, env=settings, cwd=folder, stdout=subprocess.DEVNULL)

    def is_ready() -> bool:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return False
        health = [*CURL, f"{endpoint.url}/minio/health/cluster"]
        return subprocess.run(health, capture_output=True).returncode == 0

    with stopping(process):
        wait_until(is_ready, process, "MinIO")
        yield endpoint


@contextmanager
def proxied(
    folder: Path, endpoint: Endpoint, *, delay_ms: int, hide_minio: bool
) -> Iterator[Endpoint]:
    """With `hide_minio`, no client can tell that it may ask for MinIO's richer listings."""
    port = free_port()
    site = PROXY.format(
        upstream=endpoint.url.removeprefix("http://"),
        port=port,
        seconds=delay_ms / 1000,
        delay="auth_request /.delay;" if delay_ms else "",
        identity="" if hide_minio else "proxy_pass_header Server;",
    )
    with running_nginx(folder, site, modules=ECHO_MODULE):
        yield replace(endpoint, url=f"http://127.0.0.1:{port}")
