"""Connections out of a sandbox. Every server here runs inside `support.internet`."""

import base64
import contextlib
import hashlib
import io
import json
import os
import shlex
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from sandbank import Network, Sandbox, errors
from support import wait_until
from support.data import sh
from support.e2b import E2b
from support.internet import HOST, OTHER_PUBLIC, PRIVATE, PUBLIC
from support.outbound import PRELUDE, python, reaches, refusals, trust

CONFIG = f'[network]\nopen = ["{PRIVATE}:7"]'


@pytest.fixture(scope="module")
def server(lasting_internet, start_lasting_server):
    server = lasting_internet.start_sandbank(start_lasting_server, config=CONFIG)
    yield server
    server.stop()


def publish(internet, path, content):
    (internet.www / path).parent.mkdir(parents=True, exist_ok=True)
    (internet.www / path).write_bytes(content)


def test_pip_install(box, internet):
    wheel, name = io.BytesIO(), "pebble-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("pebble.py", "print('from the index')")
        about = "pebble-1.0.dist-info"
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: pebble\nVersion: 1.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{about}/RECORD", "")
    publish(internet, name, wheel.getvalue())
    publish(internet, "simple/pebble/index.html", f'<a href="/{name}">{name}</a>'.encode())
    trust(box, internet)
    assert "proxy" not in sh(box, "env").lower()
    options = (
        "--cert /tmp/cert.pem --disable-pip-version-check --index-url https://pypi.test/simple"
    )
    sh(box, f"python3 -m pip install {options} --target . pebble")
    assert sh(box, "python3 -m pebble") == "from the index\n"


def test_npm_install(box, internet):
    about, packed = {"name": "pebble", "version": "1.0.0"}, io.BytesIO()
    files = {"package.json": json.dumps(about), "index.js": "console.log('from the registry')"}
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    digest = base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
    dist = {"tarball": "https://npm.test/pebble.tgz", "integrity": f"sha512-{digest}"}
    listing = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about | {"dist": dist}}}
    publish(internet, "pebble.tgz", packed.getvalue())
    publish(internet, "pebble", json.dumps(about | listing).encode())
    trust(box, internet)
    options = "--cafile /tmp/cert.pem --no-audit --no-update-notifier --registry https://npm.test"
    sh(box, f"npm install {options} pebble")
    assert sh(box, "node -e 'require(\"pebble\")'") == "from the registry\n"


def test_git_clone(box, internet, tmp_path):
    script = f"""
        git init -q . && echo cloned >file && git add file
        git -c user.name=a -c user.email=a@git.test commit -qm first
        git clone -q --bare . {internet.www}/repo.git
        git -C {internet.www}/repo.git update-server-info
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    trust(box, internet)
    sh(box, "git -c http.sslCAInfo=/tmp/cert.pem clone https://git.test/repo.git")
    assert sh(box, "cat repo/file") == "cloned\n"


def test_bytes_half_closes_and_resets_are_carried(box):
    code = """
from concurrent.futures import ThreadPoolExecutor
def both_ways(size):
    data, connection = os.urandom(size), create_connection(("site.test", 7))
    with ThreadPoolExecutor() as pool:
        back = pool.submit(connection.makefile("rb").read)
        connection.sendall(data)
        connection.shutdown(SHUT_WR)
        return back.result() == data
with ThreadPoolExecutor(40) as pool:
    assert all(pool.map(both_ways, [20 << 20, 0, *(n * 997 for n in range(200))]))

connection = create_connection(("site.test", 8))
connection.sendall(b"question")
connection.shutdown(SHUT_WR)
assert connection.makefile().read() == hashlib.sha256(b"question").hexdigest()

connection = create_connection(("site.test", 9))
connection.sendall(b"x")
print(connection.recv(99), outcome(lambda: connection.recv(99)))
print(outcome(lambda: create_connection(("site.test", 10)).recv(1)))
"""
    assert python(box, code) == "b'last words' ConnectionResetError\nConnectionResetError"


@pytest.mark.parametrize("resolvers", ["", f'resolvers = ["{PUBLIC}:10", "{PUBLIC}"]'])
def test_look_ups(internet, start_server, resolvers):
    box = internet.start_sandbank(start_server, config=f"[network]\n{resolvers}").create()
    addresses = "print({found[4][0] for found in getaddrinfo('SITE.test', 80)})"
    assert python(box, addresses) == str({PUBLIC})
    assert sh(box, "RES_OPTIONS=use-vc getent hosts other.test").split()[0] == OTHER_PUBLIC
    assert "not known" in box.run(["python3", "-c", PRELUDE + "gethostbyname('no.test')"]).stderr
    # Node's own resolver. These records are too long for a datagram.
    ask = """const dns = require("dns").promises; Promise.all([
        dns.resolve4("site.test"), dns.resolveTxt("site.test").then(all => all.join("").length),
        dns.resolve6("site.test").catch(error => error.code),
    ]).then(all => console.log(all.join()))"""
    assert sh(box, f"node -e {shlex.quote(ask)}") == f"{PUBLIC},800,ENODATA\n"


def test_a_malformed_query_gets_an_error(box):
    code = """
server = socket(AF_INET, SOCK_DGRAM)
server.connect(("127.0.0.11", 53))
head = b"id\\1\\0\\0\\1" + bytes(6)
server.send(b"short")
for question in [b"", b"\\xc0\\x0c\\0\\1\\0\\1", b"\\x09site.test\\0\\0\\1\\0\\1"]:
    server.send(head + question)
    print(server.recv(512)[3] & 15)
"""
    assert python(box, code).split() == ["1", "1", "3"]
    assert reaches(box, "site.test")


def test_what_is_not_carried_fails_at_once(box):
    code = f"""
print(outcome(lambda: create_connection(("2001:db8::1", 7))))
other = socket(AF_INET, SOCK_DGRAM)
other.connect(("{PUBLIC}", 53))
print(outcome(lambda: other.send(b"x")))
"""
    assert python(box, code).split() == ["OSError", "PermissionError"]
    assert reaches(box, f"::ffff:{PUBLIC}")


def test_programs_have_every_usual_port_and_keep_their_way_out(box):
    code = """
held = [create_server(("", port)) for port in [53, 80, 3000, 8080]] + [socket(type=SOCK_DGRAM)]
held[-1].bind(("", 53))
assert echoes(create_connection(("site.test", 7)))
create_connection(("192.0.0.8", 80)), held[1].accept()
print(outcome(lambda: create_server(("127.0.0.11", 61953), reuse_port=True)))
print(outcome(lambda: create_connection(("127.0.0.11", 61953)).recv(1)))
"""
    assert python(box, code).split() == ["OSError", "ConnectionResetError"]


def test_the_host_and_private_ranges_are_closed_unless_opened(box, server, internet):
    assert reaches(box, PRIVATE, 7) and reaches(box, "private.test", 7)
    assert not reaches(box, PRIVATE, 8) and not reaches(box, f"::ffff:{PRIVATE}", 8)
    assert not reaches(box, HOST)
    internet.host.sh("ip address add 11.0.0.99/24 dev near")
    assert not reaches(box, "11.0.0.99")
    found = refusals(box)
    assert list(found) == [f"{PRIVATE}:8", f"{HOST}:7", "11.0.0.99:7"]
    assert found[f"{PRIVATE}:8"].count == 2
    assert "private" in found[f"{PRIVATE}:8"].reason
    assert "host's own" in found["11.0.0.99:7"].reason
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert {line.get("to") for line in lines if line.get("sandbox") == box.id} >= set(found)


def test_an_allow_list_of_names(server, internet):
    with server.create(network=Network(allow=["site.test", "*.cdn.test"])) as box:
        assert not reaches(box, PUBLIC)
        assert reaches(box, "site.test") and reaches(box, "a.cdn.test")
        assert not reaches(box, "other.test") and not reaches(box, OTHER_PUBLIC)
        assert not reaches(box, "secret.site.test")
        assert internet.asked() == {"site.test", "a.cdn.test"}
        assert "allow list" in refusals(box)["other.test"].reason
    with server.create(network=Network(allow=["site.test"])) as other:
        assert not reaches(other, PUBLIC)


def test_an_allowed_name_that_moves_to_a_closed_address_is_refused(server, internet):
    with server.create(network=Network(allow=["site.test"])) as box:
        assert reaches(box, "site.test")
        internet.point({"site.test": HOST})
        assert not reaches(box, "site.test")
        assert "site.test" in refusals(box)[f"{HOST}:7"].reason


def test_lists_of_ranges(server):
    with server.create(network=Network(allow=["11.0.0.0/24"], deny=[OTHER_PUBLIC])) as box:
        reached = [reaches(box, address) for address in [PUBLIC, OTHER_PUBLIC, HOST, PRIVATE]]
        assert reached == [True, False, False, False]


def test_new_rules_cut_the_connections_that_they_refuse(box, internet):
    code = """
kept, cut = (create_connection((name, 7)) for name in ["site.test", "other.test"])
assert echoes(kept) and echoes(cut)
open("connected", "w")
print(outcome(lambda: cut.recv(1)), echoes(kept))
"""
    command = box.start(["python3", "-c", PRELUDE + code])
    wait_until(lambda: box.files.exists("connected"))
    box.set_network(Network(deny=["other.test"]))
    assert command.wait().stdout == "ConnectionResetError True\n"
    internet.point()
    assert not reaches(box, "other.test") and not reaches(box, OTHER_PUBLIC)
    assert not internet.asked()


def test_the_network_goes_off_and_on(server, internet):
    with server.create(network=False) as box:
        for _ in range(2):
            internet.point()
            assert not reaches(box, "site.test") and not reaches(box, PUBLIC)
            assert not internet.asked()
            box.set_network(Network())
            assert reaches(box, "site.test")
            box.set_network(Network(enabled=False))


def test_an_empty_allow_list_shows_what_is_tried(server):
    with server.create(network=Network(allow=[])) as box:
        assert not reaches(box, "site.test") and not reaches(box, PUBLIC)
        assert list(refusals(box)) == ["site.test", f"{PUBLIC}:7"]


def test_wrong_rules_are_refused_and_change_nothing(server, box):
    with pytest.raises(errors.InvalidArgument, match=r"https://site\.test"):
        server.create(network=Network(allow=["https://site.test"]))
    with pytest.raises(errors.InvalidArgument, match="/33"):
        box.set_network(Network(deny=["site.test", "11.0.0.0/33"]))
    assert not box.network().deny and reaches(box, "site.test")


@pytest.mark.parametrize(
    "setting",
    [
        'open = ["site.test"]',
        'open = ["127.0.0.1"]',
        "resolvers = []",
        'domain = "a.test/path"',
        'proxy = "socks5://a.test"',
        'ca_file = "/etc/passwd"',
    ],
)
def test_a_wrong_setting_stops_the_server(internet, start_server, setting):
    with pytest.raises(RuntimeError, match=f"network.{setting.split()[0]}"):
        internet.start_sandbank(start_server, config=f"[network]\n{setting}")


def test_rules_outlast_a_stop_a_fork_and_a_restart(internet, start_server):
    def check(box):
        assert reaches(box, "site.test") and not reaches(box, OTHER_PUBLIC)

    server = internet.start_sandbank(start_server)
    box = server.create()
    box.set_network(Network(allow=["site.test"]))
    box.stop()
    box.resume()
    check(box)
    check(box.fork())
    server.kill()
    again = internet.start_sandbank(start_server, data_dir=server.data_dir)
    check(Sandbox.connect(box.id, **again.access))


def test_connections_are_limited_and_leave_nothing_behind(internet, start_server):
    server = internet.start_sandbank(start_server, config="spare_sandboxes = 0")

    def held():
        """Its pipes, and its sockets other than Unix ones, which clients keep open."""
        # An accepted Unix socket is listed in its client's namespace.
        tables = [Path(f"/proc/{pid}/net/unix").read_text() for pid in [server.pid, "self"]]
        local = "".join(tables).splitlines()
        local = {f"socket:[{line.split()[6]}]" for line in local}
        links = set()
        for descriptor in Path(f"/proc/{server.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                links.add(os.readlink(descriptor))
        return {link for link in links - local if link.startswith(("socket:", "pipe:", "net:"))}

    before = held()
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
connections = [create_connection(("{PUBLIC}", 11)) for _ in range(2047)]
last = create_connection(("{PUBLIC}", 7))
assert echoes(last)
outcome(lambda: create_connection(("{PUBLIC}", 8)).recv(1))
time.sleep(60)
"""
    with server.create() as box:
        box.start(["python3", "-c", PRELUDE + code])
        [refusal] = wait_until(lambda: box.network().refusals)
        assert refusal.target == f"{PUBLIC}:8" and "2048 connections" in refusal.reason
        assert len(held() - before) > 2048
    wait_until(lambda: held() <= before, "the server to close its descriptors")


def test_in_e2bs_rules_what_is_allowed_wins(server, internet):
    e2b = E2b(server)
    request = {"templateID": "base", "allow_internet_access": False}
    made = e2b.api("POST", "/v2/sandboxes", request).json()
    with Sandbox.connect(made["sandboxID"], **server.access) as box:
        assert not reaches(box, PUBLIC)
        for rules, allowed, denied in [
            ({"allowOut": [PUBLIC], "denyOut": ["11.0.0.0/8"]}, "site.test", OTHER_PUBLIC),
            ({"allowOut": ["other.test"], "denyOut": ["0.0.0.0/0"]}, "other.test", "site.test"),
            ({"allowOut": [PUBLIC], "allow_internet_access": False}, PUBLIC, OTHER_PUBLIC),
        ]:
            assert e2b.api("PUT", f"/sandboxes/{box.id}/network", rules).status == 204
            assert reaches(box, allowed) and not reaches(box, denied), rules
        # An allow list alone closes nothing.
        e2b.api("PUT", f"/sandboxes/{box.id}/network", {"allowOut": [PUBLIC]})
        assert reaches(box, OTHER_PUBLIC)
