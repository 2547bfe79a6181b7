"""What the server does to HTTP on its way to and from a secret's host."""

import base64
import os
from urllib.parse import quote

import pytest

from sandbank import Secret
from support import wait_until
from support.data import sh
from support.internet import BEYOND_PROXY, OTHER_PUBLIC, PROXY, PUBLIC
from support.outbound import PRELUDE, curl, python, refusals, trust

VALUE = "sk-live/" + "0123456789" * 3
SITE = "https://site.test:8443"
SECRETS = {"KEY": Secret(VALUE, hosts=["site.test", BEYOND_PROXY, "untrusted.test"])}
# It verifies as Python 3.13 does.
CLIENT = """
import http.client, ssl
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
KEY = os.environ["KEY"]
def connect():
    return http.client.HTTPSConnection("site.test", 8443, context=context)
def get(site, path="/", **headers):
    site.request("GET", path, headers={"Authorization": KEY, **headers})
    return site.getresponse()
"""
each_version = pytest.mark.parametrize("version", ["1.1", "2"])


def config(internet):
    return f'[network]\nca_file = "{internet.certificate}"\n'


@pytest.fixture(scope="module")
def server(lasting_internet, start_lasting_server):
    server = lasting_internet.start_sandbank(start_lasting_server, config=config(lasting_internet))
    yield server
    server.stop()


@pytest.fixture
def box(server, internet):
    with server.create(secrets=SECRETS) as box:
        yield box


@pytest.fixture
def key(box):
    return box.info().secrets["KEY"].placeholder


def sent(internet):
    return [request["headers"].get("authorization") for request in internet.requests()]


@each_version
def test_the_value_goes_into_headers_and_comes_out_of_the_reply(box, internet, key, version):
    headers = [f"Authorization: {key}", f"X-Twice: {key},{key}", "TE: trailers"]
    options = [f"--http{version}", "--include", "--data", key, *(f"-H{it}" for it in headers)]
    reply = curl(box, *options, f"{SITE}/everywhere?{key}")
    [request] = internet.requests()
    assert request["version"].startswith(version) and reply.startswith(f"HTTP/{version} 200")
    assert sent(internet) == [VALUE] and request["headers"]["x-twice"] == f"{VALUE},{VALUE}"
    assert request["body"] == key and request["url"] == f"/everywhere?{key}"
    assert VALUE not in reply and quote(VALUE, safe="") not in reply
    assert all(it in reply.lower() for it in [f"x-echo: {key}", f"{key} {key}\n", f"x-last: {key}"])


def test_basic_credentials_are_encoded_anew_and_scrubbed_later_too(box, internet, key):
    def basic(password):
        return "Basic " + base64.b64encode(f"me:{password}".encode()).decode()

    assert curl(box, "--user", f"me:{key}", SITE, f"{SITE}/remember") == basic(key)
    assert sent(internet) == [basic(VALUE)] * 2
    assert curl(box, f"{SITE}/recall") == basic(key)


@pytest.mark.parametrize("coding", ["identity", "gzip", "deflate", "br"])
@each_version
def test_a_stream_is_held_only_where_a_value_may_begin(box, key, version, coding):
    # The site sends the rest only when told, and has then sent all but the value's end.
    url = f"{SITE}/stream?coding={coding}"
    command = box.start(f"curl -sN --http{version} -H 'Authorization: {key}' -o out '{url}'")
    wait_until(lambda: box.files.exists("out") and sh(box, "cat out") == "first ")
    curl(box, f"{SITE}/go-on")
    assert command.wait().exit_code == 0 and sh(box, "cat out") == f"first {key} last"


@each_version
def test_a_reply_that_is_cut_or_cannot_be_searched_fails(box, key, version):
    assert curl(box, f"--http{version}", f"{SITE}/cut") is None
    reply = curl(box, f"--http{version}", "-i", f"-HAuthorization: {key}", f"{SITE}/?coding=lzw")
    assert reply.startswith(f"HTTP/{version} 502") and VALUE not in reply


def test_connections_beyond_the_limit_for_http2_speak_http1(box):
    code = """
def offer(*protocols):
    context.set_alpn_protocols(protocols)
    return context.wrap_socket(create_connection(("site.test", 8443)), server_hostname="site.test")
kept = [offer("h2", "http/1.1") for _ in range(65)]
assert [it.selected_alpn_protocol() for it in kept] == ["h2"] * 64 + ["http/1.1"]
assert isinstance(outcome(lambda: offer("h2")), str)
"""
    python(box, CLIENT + code)
    assert any("too many HTTP/2" in refusal.reason for refusal in box.network().refusals)
    wait_until(lambda: curl(box, "--write-out", "%{http_version}", SITE) == "2")


def test_large_bodies_arrive_whole(box, internet):
    content = os.urandom(4 << 20).hex()
    (internet.www / "large").write_text(content)
    # This site speaks HTTP/1.0, and hangs up without TLS's goodbye.
    sh(box, "curl -sSf -o large -o hello https://site.test/large https://site.test/hello")
    for version in ["1.1", "2"]:
        assert curl(box, f"--http{version}", "--data-binary", "@large", SITE) == ""
    assert [request["body"] == content for request in internet.requests()] == [True, True]
    assert f"length: {len(content)}" in curl(box, "--head", "https://site.test/large").lower()


def test_websocket_messages_are_scrubbed_across_frames(box, internet):
    code = """
site = context.wrap_socket(create_connection(("site.test", 8443)), server_hostname="site.test")
head = ["GET / HTTP/1.1", "Host: site.test", "Connection: Upgrade", "Upgrade: websocket"]
head += [f"Authorization: {KEY}", "Sec-WebSocket-Extensions: permessage-deflate", "", ""]
site.sendall("\\r\\n".join(head).encode())
stream = site.makefile("rb")
assert b"Connection: Upgrade\\r\\n" in list(iter(stream.readline, b"\\r\\n"))
def messages():
    message = b""
    while head := stream.read(2):
        extra = {126: 2, 127: 8}.get(head[1])
        payload = stream.read(int.from_bytes(stream.read(extra), "big") if extra else head[1])
        if head[0] & 8:
            yield payload.decode()
            continue
        message += payload
        if head[0] & 0x80:
            yield message.decode().strip()
            message = b""
messages = messages()
assert [next(messages) for _ in range(4)] == [KEY] * 4
site.sendall(b"\\x81\\x85\\0\\0\\0\\0hello")
assert list(messages) == ["hello", ""]
"""
    python(box, CLIENT + code)
    assert sent(internet) == [VALUE]
    assert "sec-websocket-extensions" not in internet.requests()[0]["headers"]


@each_version
def test_the_value_goes_nowhere_else(box, internet, key, version):
    trust(box, internet)
    options = [f"--http{version}", f"-HAuthorization: {key}"]
    assert "Host differs" in curl(box, *options, "-HHost: pypi.test", SITE)
    assert curl(box, *options, "http://site.test:8080") == key
    # Another site shows its own certificate, even when it is asked for this host.
    elsewhere = "https://pypi.test:8443"
    assert curl(box, *options, "--cacert", "/tmp/cert.pem", "-HHost: site.test", elsewhere) == key
    redirect = f"{SITE}/redirect?to={elsewhere}"
    assert curl(box, *options, "--insecure", "--location-trusted", redirect) == key
    assert curl(box, *options, "--connect-to", f"::{OTHER_PUBLIC}:", SITE) == key
    assert sent(internet) == [key, key, VALUE, key, VALUE]
    assert {request["address"] for request in internet.requests()} == {PUBLIC}


def test_a_site_that_cannot_prove_its_name_gets_nothing(box, internet, start_server):
    internet.point({"untrusted.test": PUBLIC})
    assert curl(box, "--insecure", "https://untrusted.test:8443") is None
    assert "not valid for name" in refusals(box)["untrusted.test:8443"].reason
    without_ca_file = internet.start_sandbank(start_server).create(secrets=SECRETS)
    assert curl(without_ca_file, "--insecure", SITE) is None
    assert "UnknownIssuer" in refusals(without_ca_file)["site.test:8443"].reason
    assert not internet.requests()


def test_a_change_holds_for_the_next_request_on_an_open_connection(box, internet, key):
    code = """
site = connect()
site.connect()
site.auto_open = False
for step, path in enumerate(["/remember", "/recall", "/recall"]):
    while not os.path.exists(f"go{step}"):
        time.sleep(0.01)
    print(get(site, path).read().decode())
"""
    command = box.start(["python3", "-c", PRELUDE + CLIENT + code])
    for step, secret in enumerate([SECRETS["KEY"], Secret("sk-second", hosts=["site.test"]), None]):
        box.update(secrets={"KEY": secret})
        box.files.write(f"go{step}", "")
        wait_until(lambda step=step: len(internet.requests()) > step)
    assert command.wait().stdout.split() == [key, key]
    assert sent(internet) == [VALUE, "sk-second", key]


def test_a_new_secret_resets_a_relayed_connection_to_its_host(server, internet):
    code = """
import ssl
context = ssl.create_default_context(cafile="/tmp/cert.pem")
site = context.wrap_socket(create_connection(("site.test", 8443)), server_hostname="site.test")
open("connected", "w")
print(outcome(lambda: site.recv(1)))
"""
    with server.create() as box:
        trust(box, internet)
        command = box.start(["python3", "-c", PRELUDE + code])
        wait_until(lambda: box.files.exists("connected"))
        box.update(secrets=SECRETS)
        assert command.wait().stdout in {"ConnectionResetError\n", "b''\n"}


def test_another_protocol_in_tls_may_speak_first(box):
    code = """
site = context.wrap_socket(create_connection(("site.test", 993)), server_hostname="site.test")
print(site.recv(99).decode())
"""
    assert python(box, CLIENT + code) == "* OK"


def test_an_injected_connection_goes_through_the_outbound_proxy(internet, start_server):
    server = internet.start_sandbank(start_server, config=f'{config(internet)}proxy = "{PROXY}"')
    box = server.create(secrets=SECRETS)
    sh(box, f'curl -sSf -H "Authorization: $KEY" https://{BEYOND_PROXY}:8443')
    assert sent(internet) == [VALUE] and internet.proxied() == [f"CONNECT {BEYOND_PROXY}:8443"]
