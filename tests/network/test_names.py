"""Rules that name a host mean that host, whatever else shares its address."""

import pytest

from sandbank import Network
from support import wait_until
from support.internet import OTHER_PUBLIC, PUBLIC
from support.outbound import PRELUDE, curl, python, reaches, refusals, trust

ALLOW = Network(allow=["site.test"])
ORIGINS = ["https://{}:8443", "http://{}:8080"]
# Sends each piece once the last has been answered, and prints how each reply starts.
TALK = """
def talk(*pieces, port=8080):
    connection = create_connection(("site.test", port))
    for piece in pieces:
        connection.sendall(piece)
        print(outcome(lambda: connection.recv(9999)[:12].decode()))
def get(host, headers=""):
    return f"GET / HTTP/1.1\\r\\nHost: {host}\\r\\n{headers}\\r\\n".encode()
"""
OK, RESET = "HTTP/1.1 200", "ConnectionResetError"


@pytest.fixture(scope="module")
def server(lasting_internet, start_lasting_server):
    server = lasting_internet.start_sandbank(start_lasting_server)
    yield server
    server.stop()


@pytest.fixture
def create(server, internet):
    boxes = []

    def create(network):
        boxes.append(server.create(network=network))
        trust(boxes[-1], internet)
        return boxes[-1]

    yield create
    for box in boxes:
        box.delete()


def fetches(box, origin, host, address=None):
    pinned = ["--connect-to", f"::{address}:"] if address else []
    return curl(box, "--cacert", "/tmp/cert.pem", *pinned, origin.format(host)) is not None


def seen(internet):
    return [(request["host"].split(":")[0], request["address"]) for request in internet.requests()]


@pytest.mark.parametrize("origin", ORIGINS)
def test_an_allowed_name_does_not_open_its_neighbours(create, internet, origin):
    box = create(ALLOW)
    assert fetches(box, origin, "site.test")
    assert not fetches(box, origin, "pypi.test", PUBLIC)
    assert curl(box, "--insecure", origin.format(PUBLIC)) is None
    assert seen(internet) == [("site.test", PUBLIC)]
    port = origin.rpartition(":")[2]
    assert "allow list" in refusals(box)[f"pypi.test:{port}"].reason
    assert "names no host" in refusals(box)[f"{PUBLIC}:{port}"].reason
    assert internet.asked() == {"site.test"}


@pytest.mark.parametrize("origin", ORIGINS)
def test_an_allowed_name_leads_only_to_its_own_address(create, internet, origin):
    assert fetches(create(ALLOW), origin, "site.test", OTHER_PUBLIC)
    # Where the address is open anyway, a program may choose it.
    assert fetches(create(Network()), origin, "site.test", OTHER_PUBLIC)
    assert seen(internet) == [("site.test", PUBLIC), ("site.test", OTHER_PUBLIC)]


@pytest.mark.parametrize("origin", ORIGINS)
def test_a_denied_name_is_not_reached_by_its_address(create, internet, origin):
    box = create(Network(deny=["other.test", "pypi.test", "*.cdn.test"]))
    assert not fetches(box, origin, "other.test", OTHER_PUBLIC)
    assert not fetches(box, origin, "a.cdn.test", PUBLIC)
    assert curl(box, "--insecure", origin.format(OTHER_PUBLIC)) is None
    assert not reaches(box, OTHER_PUBLIC)
    # This one shares its address with two that are denied.
    assert fetches(box, origin, "site.test", OTHER_PUBLIC) and fetches(box, origin, "site.test")
    assert seen(internet) == [("site.test", PUBLIC)] * 2


def test_each_request_on_a_connection_is_judged(create, internet):
    code = """
post = b"POST / HTTP/1.1\\r\\nHost: site.test\\r\\n"
inner = get("pypi.test")
sized = post + b"Content-Length: 300000\\r\\n\\r\\n" + inner.rjust(300000)
chunked = post + b"Transfer-Encoding: chunked\\r\\n\\r\\n"
chunked += b"%X;a=b\\r\\n%s\\r\\n0\\r\\nLast: 1\\r\\n\\r\\n" % (len(inner), inner)
talk(sized, chunked, get("NPM.test."), inner)
talk(get("site.test", "Upgrade: h2c\\r\\nConnection: Upgrade\\r\\n"), b"PRI * HTTP/2.0\\r\\n\\r\\n")
"""
    box = create(Network(allow=["site.test", "npm.test"]))
    assert python(box, TALK + code).splitlines() == [OK, OK, OK, RESET, OK, RESET]
    requests = internet.requests()
    assert [it["host"] for it in requests] == ["site.test", "site.test", "NPM.test.", "site.test"]
    assert len(requests[0]["body"]) == 300000 and "pypi.test" in requests[1]["body"]


def test_a_slow_or_odd_request_is_judged_too(create, internet):
    code = """
for host in ["pypi.test", "site.test"]:
    connection = create_connection(("site.test", 8080))
    connection.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
    time.sleep(0.6)
    for byte in get(host):
        connection.send(bytes([byte]))
        time.sleep(0.002)
    print(outcome(lambda: connection.recv(12).decode()))
talk(b"\\r\\nGET / HTTP/1.1\\nhost:pypi.test\\n\\n")
talk(b"GET http://pypi.test/ HTTP/1.1\\r\\nHost: site.test\\r\\n\\r\\n")
talk(get("site.test", "Host: pypi.test\\r\\n"))
talk(b"\\x80\\x2e\\x01\\x03\\x03", port=443)
"""
    assert python(create(ALLOW), TALK + code).splitlines() == [RESET, OK, *[RESET] * 4]
    assert seen(internet) == [("site.test", PUBLIC)]


def test_new_rules_hold_for_later_requests_on_an_open_connection(create, internet):
    code = """
def pieces():
    yield get("pypi.test")
    yield get("site.test")
    open("connected", "w")
    while not os.path.exists('changed'):
        time.sleep(0.01)
    yield get("site.test")
    yield get("pypi.test")
connection = create_connection(("site.test", 8080))
for piece in pieces():
    connection.sendall(piece)
    print(outcome(lambda: connection.recv(9999)[:12].decode()))
"""
    box = create(Network())
    command = box.start(["python3", "-c", PRELUDE + TALK + code])
    wait_until(lambda: box.files.exists("connected"))
    box.set_network(ALLOW)
    box.files.write("changed", "")
    assert command.wait().stdout.splitlines() == [OK, OK, OK, RESET]


def test_other_protocols_go_by_the_look_up_whoever_speaks_first(create):
    code = """
connection = create_connection(("site.test", 22))
assert connection.recv(99) == b"welcome\\n" and echoes(connection)
for greeting in [b"SSH-2.0-OpenSSH\\r\\n", b"\\0\\0\\0\\x08\\x04\\xd2\\x16\\x2f", b"GET key\\r\\n"]:
    connection = create_connection(("site.test", 7))
    connection.sendall(greeting)
    assert connection.recv(99) == greeting
connection = create_connection(("site.test", 8080))
connection.sendall(get("site.test", "Upgrade: websocket\\r\\nConnection: Upgrade\\r\\n"))
connection.recv(1)
connection.sendall(b"\\x81\\x85\\0\\0\\0\\0hello")
assert connection.makefile("rb").read().endswith(b"hello\\x88\\0")
"""
    box = create(ALLOW)
    python(box, TALK + code)
    silent = f"print(outcome(lambda: create_connection(('{OTHER_PUBLIC}', 22)).recv(1)))"
    assert python(box, silent) == RESET


def test_a_malformed_or_endless_greeting_is_refused(create):
    code = """
def refused(start, more=b""):
    connection = create_connection(("site.test", 11))
    connection.sendall(start)
    for _ in range(1000 if more else 0):
        connection.sendall(more)
    connection.recv(1)
hello = b"\\x16\\x03\\x01\\x00\\x04\\x01\\x00\\xff\\xf0"
for greeting in [
    [b"\\x16\\x03\\x01\\x00\\x05hello"],
    [hello, b"\\x16\\x03\\x01\\x10\\x00" + bytes(4096)],
    [b"GET / HTTP/1.1\\r\\nLong: ", b"a" * 4096],
    [hello],
]:
    assert outcome(lambda: refused(*greeting)) in ["ConnectionResetError", "BrokenPipeError"]
"""
    box = create(ALLOW)
    python(box, code)
    reasons = " ".join(refusal.reason for refusal in box.network().refusals)
    assert all(word in reasons for word in ["malformed", "too long", "too slow"])
