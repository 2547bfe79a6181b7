"""Requests that are malformed, too large or too slow, on a server whose memory is capped."""

import collections
import contextlib
import ctypes
import gzip
import io
import resource
import socket
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank import Store, Volume, errors
from support import PATIENCE, wait_until
from support.data import MIB, member, sh, tar_of
from support.disk import format_image, mounted
from support.host import status_of

pytestmark = pytest.mark.timeout(0)

CLONE_NEWNET = 0x40000000


def cap_memory(server, clients=0):
    """The cap counts address space, such as threads' stacks, whether it is used or not."""
    most = status_of(server.pid, "VmData") * 1024 + (768 + 2 * clients) * MIB
    resource.prlimit(server.pid, resource.RLIMIT_DATA, (most, most))
    return server


def without_a_network(work):
    """Runs `work`, and all that it starts, where there is nothing but loopback."""

    def isolated():
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(isolated).result()


def test_schemathesis_gets_no_500(start_server, size, tmp_path, request):
    import hypothesis
    import requests
    import schemathesis

    statuses = collections.Counter()

    def explore(server, session, operation):
        box = server.create()
        box.files.write("f", "text")
        volume = Volume.create(box.id, **server.access)
        real = {"sandbox": box.id, "volume": volume.id, "snapshot": box.snapshot().id}
        real["command"] = box.run("true") and box.commands()[0].id
        cases = hypothesis.strategies.one_of(
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        )

        @hypothesis.seed(request.config.getoption("--seed"))
        @hypothesis.settings(
            max_examples=size(2, 100),
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(cases)
        def ask(case):
            # Ids that name nothing would end most requests at the door.
            parts = case.path_parameters or {}
            case.path_parameters = {name: real.get(name, value) for name, value in parts.items()}
            sent = case.as_transport_kwargs(base_url=server.url)
            sent["headers"]["Authorization"] = f"Bearer {server.key}"
            with (
                contextlib.suppress(requests.exceptions.InvalidHeader, UnicodeError),
                session.request(**sent, stream=True, timeout=PATIENCE) as reply,
            ):
                statuses[reply.status_code] += 1
                assert reply.status_code != 500, (sent, reply.text)

        with contextlib.suppress(hypothesis.errors.Unsatisfiable):
            ask()
        for made in ["sandboxes", "volumes"]:
            for one in server.call("GET", f"/api/v1/{made}").json():
                server.call("DELETE", f"/api/v1/{made}/{one['id']}")

    def explore_all():
        # Made-up images and endpoints lead nowhere here, and made-up disks fill only this one.
        config = "spare_sandboxes = 0\n[buckets]\nallowed_endpoints = []"
        server = cap_memory(start_server(config=config, data_dir=disk / "data"))
        schema = schemathesis.openapi.from_dict(server.call("GET", "/api/v1/openapi.json").json())
        with requests.Session() as session:
            session.trust_env = False
            for operation in schema.get_all_operations():
                explore(server, session, operation.ok())
        assert server.stop() == 0

    with mounted(format_image(tmp_path / "disk", 256)) as disk:
        without_a_network(explore_all)
    print(dict(statuses))
    assert statuses[200] > 20 and statuses[400] > 20


def test_input_past_each_limit_is_refused(start_server):
    server = cap_memory(start_server(config="max_sandboxes = 2"))
    box = server.create()
    server.create()
    header = tarfile.TarInfo("zeros")
    header.size = 1 << 41
    bomb = gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(bytes(MIB)) * 2000
    wordy = tarfile.TarInfo("pax")
    wordy.type, wordy.size = tarfile.XHDTYPE, 2 << 30
    wordy = gzip.compress(wordy.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(b"9" * MIB) * 2048

    def unpack(archive, **options):
        return lambda: box.files.import_tar("in", io.BytesIO(archive), **options)

    with contextlib.ExitStack() as watches:
        for number in range(64):
            box.files.make_dir(f"/tmp/{number}")
            watches.enter_context(box.files.watch(f"/tmp/{number}"))
        for attempt in [
            server.create,
            lambda: box.files.watch("."),
            unpack(bomb),
            unpack(wordy),
            unpack(tar_of(member("a"), member("b")), max_members=1),
            unpack(tar_of(member("d/" * 40_000 + "f"))),
            lambda: Store(**server.access).import_tar(io.BytesIO(bomb)),
        ]:
            with pytest.raises(errors.LimitExceeded):
                attempt()
    for path in ["d/" * 2100, "n" * 256]:
        with pytest.raises(errors.InvalidPath):
            box.files.write(path, "")
    assert server.call("POST", "/api/v1/sandboxes", b" " * (64 * MIB)).status == 413
    assert server.call("POST", "/api/v1/sandboxes", b"[" * MIB).status == 400
    with contextlib.suppress(ConnectionError):
        assert server.call("GET", "/health", headers={"Long": "x" * MIB}).status == 431
    assert server.call("GET", "/health?" + "x" * 70_000).status == 414
    assert box.files.list(".") == []


def test_a_tree_2000_deep_goes_through_every_call(start_server):
    server = cap_memory(start_server())
    box, bottom = server.create(), "d/" * 2000 + "f"
    empty = box.snapshot()
    box.files.write(bottom, "deep")
    assert len(box.files.list(".", depth=3000)) == len(box.diff(empty)) == 2001
    box.files.export_tar("d", archive := io.BytesIO())
    with box.fork() as fork:
        assert fork.files.read(bottom) == "deep"
        fork.files.remove("d", recursive=True)
        fork.files.import_tar("d", io.BytesIO(archive.getvalue()))
        assert fork.files.read(bottom) == "deep"
    box.restore(empty)
    assert box.files.list(".") == []


@contextlib.contextmanager
def stalled(server, beginnings):
    """Connections that send so much, and then neither send nor read."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.socket()) for _ in beginnings]
        for connection, text in zip(connections, beginnings, strict=True):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(PATIENCE)
            connection.connect(("127.0.0.1", server.port))
            connection.sendall(text.encode())
        yield connections


def test_stalled_clients_starve_nobody(start_server, size):
    count = size(20, 150)
    server = cap_memory(start_server(), clients=4 * count)
    ann = server.tenant("ann")
    slow = ann.create()
    sh(slow, "head -c 64M /dev/urandom >big")
    files, snapshot = f"/api/v1/sandboxes/{slow.id}/files", slow.snapshot().id
    head = f" HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ann.key}\r\n"
    beginnings = [
        "GET /health HTTP/1.1\r\nHo",
        f"GET {files}/content?path=big{head}\r\n",
        f"GET /api/v1/snapshots/{snapshot}/files/content?path=big{head}\r\n",
        f"PUT {files}/content?path=big{head}Content-Length: 99999999\r\n\r\n{'x' * 99999}",
    ]
    before = status_of(server.pid, "RssAnon")
    with stalled(server, beginnings * count), server.create() as box:
        wait_until(lambda: server.staged_files() == count, "the uploads to begin")
        box.files.write("f", "served")
        assert Store(**server.access).files(box.snapshot()).read("f") == "served"
        assert sh(slow, "stat -c %s big") == f"{64 * MIB}\n"
        print(f"{4 * count} clients hold {(status_of(server.pid, 'RssAnon') - before) >> 10} MiB")
    wait_until(lambda: not server.staged_files(), "the uploads to be dropped")


def test_strangers_make_way_at_the_limit_of_connections(start_server):
    server = start_server(config="max_connections = 8")
    with stalled(server, ["GET /hea"] * 30):
        assert server.call("GET", "/api/v1/sandboxes").status == 200
    keyed = f"GET /api/v1/volumes HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.key}\r\n\r\n"
    with contextlib.ExitStack() as held:
        for _ in range(9):
            [last] = held.enter_context(stalled(server, [keyed]))
            if b" 503 " in (reply := last.recv(1000)):
                break
        assert b"max_connections" in reply
    wait_until(lambda: server.call("GET", "/health").status == 200)
