"""A server that sends its sandboxes' traffic through a company's proxy."""

import pytest

from sandbank import Network
from support.internet import BEYOND_PROXY, HOST, OTHER_PUBLIC, PRIVATE, PROXY, PUBLIC
from support.outbound import curl, python, reaches, refusals, trust


@pytest.fixture(scope="module")
def server(lasting_internet, start_lasting_server):
    config = f'[network]\nproxy = "{PROXY}"'
    server = lasting_internet.start_sandbank(start_lasting_server, config=config)
    yield server
    server.stop()


def hello(box, internet, origin):
    trust(box, internet)
    return curl(box, "--cacert", "/tmp/cert.pem", f"{origin}/hello") == "hello"


def requests(internet):
    """Without the tunnels that were opened because a busy machine's program was slow to speak."""
    return list(dict.fromkeys(it for it in internet.proxied() if not it.endswith(":80")))


@pytest.mark.parametrize("host", ["site.test", BEYOND_PROXY])
def test_every_protocol_goes_through_it_by_name(server, internet, host):
    with server.create(network=Network(allow=[host])) as box:
        assert hello(box, internet, f"https://{host}") and hello(box, internet, f"http://{host}")
        assert python(box, f"print(create_connection(('{host}', 22)).recv(7))") == "b'welcome'"
        assert not hello(box, internet, "https://other.test")
    expected = [f"CONNECT {host}:443", f"GET http://{host}/hello", f"CONNECT {host}:22"]
    assert requests(internet) == expected


def test_the_closed_ranges_still_hold(box, internet):
    for host in [PRIVATE, HOST, "private.test", "wiki", "wiki.internal"]:
        assert not reaches(box, host) and not hello(box, internet, f"http://{host}")
    assert not internet.proxied()
    # The proxy is told the address that was judged, whatever the request says.
    assert curl(box, "--header", f"Host: {PRIVATE}", f"http://{PUBLIC}/hello") == "hello"
    code = f"""
connection = create_connection(("site.test", 80))
connection.sendall(b"GET /hello HTTP/1.1\\r\\nHost: site.test\\r\\n\\r\\n")
connection.recv(999)
connection.sendall(b"CONNECT {PRIVATE}:7 HTTP/1.1\\r\\n\\r\\n")
print(outcome(lambda: connection.recv(999)))
"""
    assert python(box, code) == "ConnectionResetError"
    assert requests(internet) == [f"GET http://{PUBLIC}/hello", "GET http://site.test/hello"]


def test_the_environment_names_the_proxy_unless_the_config_does(internet, start_server):
    env = {"HTTPS_PROXY": PROXY, "no_proxy": f"localhost, .cdn.test,{OTHER_PUBLIC}/32"}
    box = internet.start_sandbank(start_server, env=env).create()
    assert all(reaches(box, host) for host in [PUBLIC, "site.test", "a.cdn.test", "other.test"])
    assert internet.proxied() == [f"CONNECT {PUBLIC}:7", "CONNECT site.test:7"]
    internet.point()
    box = internet.start_sandbank(start_server, env=env, config='[network]\nproxy = ""').create()
    assert reaches(box, "site.test") and not internet.proxied()


@pytest.mark.parametrize(
    ("url", "cause"),
    [(f"http://me:hunter2@{PRIVATE}:3128", "407"), (f"socks5://me:hunter2@{PRIVATE}", "http://")],
)
def test_a_proxy_that_fails_is_named_and_not_bypassed(internet, start_server, url, cause):
    server = internet.start_sandbank(start_server, env={"HTTPS_PROXY": url})
    box = server.create()
    assert not hello(box, internet, "https://site.test")
    reason = refusals(box)["site.test:443"].reason
    assert cause in reason and "hunter2" not in reason + server.log.read_text()
