"""HTTPS from a sandbox with a secret, and from one with an allow list, against one with neither."""

from __future__ import annotations

import json
import os
import socket
import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bench.context import Bench, Group, expect
from bench.groups.network import ADDRESS, own_network
from bench.measure import Row, Side, below
from bench.nginx import CURL, running_nginx
from bench.processes import run
from bench.server import serve

if TYPE_CHECKING:
    from sandbank import Sandbox

HOST, VALUE = "api.test", "sk-" + "0123456789abcdef" * 3
SITE = f"""server {{
    listen {ADDRESS}:443 ssl;
    ssl_protocols TLSv1.3;
    ssl_certificate cert.pem;
    ssl_certificate_key key.pem;
    root files;
    if ($http_authorization != "Bearer {VALUE}") {{ return 401; }}
    # With this filter on, nginx sends a reply in chunks.
    location /stream {{ ssi on; ssi_types *; }}
}}"""
# Prints the milliseconds to a reply's first byte: on new connections, and on ones that are open.
FIRST_BYTES = f"""
import http.client, json, os, ssl, sys, time
context = ssl.create_default_context(cafile=sys.argv[2] or None)
def first_byte(site):
    start = time.perf_counter()
    site.request("GET", "/stream", headers={{"Authorization": "Bearer " + os.environ["KEY"]}})
    reply = site.getresponse()
    assert reply.read(1) == b"d" and reply.chunked
    elapsed = time.perf_counter() - start
    reply.read()
    return elapsed * 1000
sites = (http.client.HTTPSConnection("{HOST}", context=context) for _ in range(int(sys.argv[1])))
print(json.dumps([[first_byte(site), first_byte(site)] for site in sites]))
"""
CERTIFICATE = "/tmp/cert.pem"


@contextmanager
def name_server() -> Iterator[None]:
    """Answers every question with `ADDRESS`."""
    record = bytes.fromhex("c00c 0001 0001 00000000 0004") + socket.inet_aton(ADDRESS)

    def answer() -> None:
        while (asked := server.recvfrom(512))[0]:
            query, client = asked
            head = query[:2] + bytes.fromhex("8180 0001 0001 0000 0000")
            server.sendto(head + query[12:] + record, client)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((ADDRESS, 53))
        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield
        finally:
            # It fails on a socket that is not connected, but wakes the reader all the same.
            with suppress(OSError):
                server.shutdown(socket.SHUT_RD)
            thread.join()


def make_site(site: Path, size: int) -> None:
    (site / "files").mkdir()
    (site / "files/stream").write_text("data: hello\n\n")
    with (site / "files/large").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(size >> 20))
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    new += f" -subj /CN={HOST} -addext subjectAltName=DNS:{HOST}"
    run(*new.split(), "-keyout", str(site / "key.pem"), "-out", str(site / "cert.pem"))


def download(box: Sandbox, size: int, *, authority: str = "") -> Side:
    trust = f"--cacert {authority}" if authority else ""
    curl = " ".join(f"'{word}'" for word in [*CURL, "-o", "/dev/null", "-w", "%{size_download}"])
    curl += f' {trust} -H "Authorization: Bearer $KEY" https://{HOST}/large'
    return Side(lambda: expect("the size", box.run(curl).stdout, str(size)))


def first_bytes(box: Sandbox, count: int, *, authority: str = "") -> list[list[float]]:
    result = box.run(["python3", "-c", FIRST_BYTES, str(count), authority])
    expect("the client's complaint", result.stderr, "")
    times: list[list[float]] = json.loads(result.stdout)
    return times


def measure(bench: Bench) -> Iterator[Row]:
    if bench.peers_only:
        return
    from sandbank import Network, Secret

    size, count = (16 << 20, 5) if bench.quick else (1 << 30, 200)
    site = bench.new_folder()
    make_site(site, size)
    enter = bench.cleanup.enter_context
    enter(own_network())
    enter(name_server())
    enter(running_nginx(site, SITE))
    config = f'[network]\nopen = ["{ADDRESS}"]\nresolvers = ["{ADDRESS}"]\nproxy = ""\n'
    server = enter(serve(bench.new_folder(), config=f'{config}ca_file = "{site}/cert.pem"'))
    relayed, judged, injected = (enter(server.create()) for _ in range(3))
    for box in [relayed, judged]:
        box.update(env={"KEY": VALUE})
        box.files.write(CERTIFICATE, (site / "cert.pem").read_bytes())
    judged.set_network(Network(allow=[HOST]))
    injected.update(secrets={"KEY": Secret(VALUE, hosts=[HOST])})

    without, with_secret = [], []
    for _ in range(5):
        without += first_bytes(relayed, count // 5, authority=CERTIFICATE)
        with_secret += first_bytes(injected, count // 5)
    for index, name in enumerate(["a new connection", "an open connection"]):
        ours, peer = (
            statistics.median(pair[index] for pair in it) for it in [with_secret, without]
        )
        yield below(f"delay of the first byte on {name}", ours - peer, limit=2, unit="ms")

    plain = download(relayed, size, authority=CERTIFICATE)
    name = f"download {size >> 20} MiB"
    ours_side = download(injected, size)
    yield bench.compare(
        f"{name} with a secret", ours_side, plain, peer_name="no secret", rounds=5, max_ratio=2
    )
    for work, ours_side, peer_side in [
        (name, download(judged, size, authority=CERTIFICATE), plain),
        (
            f"{count} connections",
            Side(lambda: first_bytes(judged, count, authority=CERTIFICATE)),
            Side(lambda: first_bytes(relayed, count, authority=CERTIFICATE)),
        ),
    ]:
        title = f"{work} under an allow list"
        yield bench.compare(
            title, ours_side, peer_side, peer_name="no rules", rounds=5, max_ratio=1.1
        )


GROUP = Group(
    "HTTPS with a secret or an allow list, against neither",
    ("nginx", "curl", "ip", "openssl"),
    measure,
)
