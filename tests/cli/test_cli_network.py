"""The network from the command line. What is dialled is a loopback server of the test's own."""

import contextlib
import http.client
import random
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from sandbank import Network, Sandbox, errors
from support.cli import Cli
from support.server import clean_environment
from support.waiting import PATIENCE

# Port 7000 echoes, and says "end" once its input has ended. Port 7001 speaks first, ends its own
# side, and then counts what it is sent.
SERVERS = """
import socket, threading
def echo(peer):
    while data := peer.recv(65536):
        peer.sendall(data)
    peer.sendall(b"end")
    peer.close()
def greet(peer):
    peer.sendall(b"hello")
    peer.shutdown(socket.SHUT_WR)
    print(len(peer.makefile("rb").read()), flush=True)
def serve(listener, talk):
    while True:
        threading.Thread(target=talk, args=(listener.accept()[0],)).start()
for port, talk in (7000, echo), (7001, greet):
    listener = socket.create_server(("127.0.0.1", port))
    threading.Thread(target=serve, args=(listener, talk)).start()
print("ready", flush=True)
threading.Event().wait()
"""


@pytest.fixture
def cli(server, tmp_path):
    return Cli(server.env, tmp_path)


def rules(cli, *arguments):
    info = cli.json("network", *arguments)
    return info["enabled"], info["allow"], info["deny"]


def created_rules(cli, *options):
    id = cli.text("create", *options)
    try:
        return rules(cli, id)
    finally:
        cli("rm", id)


def test_options_set_the_rules(cli):
    assert created_rules(cli) == (True, None, [])
    assert created_rules(cli, "--no-network") == (False, None, [])
    options = ["--allow", "*.a.test", "--allow", "b.test", "--deny", "c.a.test"]
    assert created_rules(cli, *options) == (True, ["*.a.test", "b.test"], ["c.a.test"])
    cli("create", "--no-network", "--allow", "a.test", status=2)
    assert b"no name" in cli("create", "--allow", "no name", status=1).stderr


@pytest.mark.parametrize(
    ("network", "options", "wanted"),
    [
        ("off", [], (False, None, [])),
        ("{Allow: []}", [], (True, [], [])),
        (
            "{allow: a.test, deny: b.test}",
            ["--deny", "c.test"],
            (True, ["a.test"], ["b.test", "c.test"]),
        ),
        ("{allow: a.test, deny: b.test}", ["--allow", "c.test"], (True, ["c.test"], ["b.test"])),
        ("false", ["--deny", "c.test"], (False, None, ["c.test"])),
        ("true", ["--no-network"], (False, None, [])),
    ],
)
def test_options_change_a_manifests_rules_one_by_one(cli, network, options, wanted):
    (cli.cwd / "box.yaml").write_text(f"network: {network}")
    assert created_rules(cli, "--manifest", "box.yaml", *options) == wanted


@pytest.mark.parametrize(
    ("network", "cause"),
    [("{allow: }", b"write []"), ("{alow: a.test}", b"`allow`?"), ("[a.test]", b"expected true")],
)
def test_a_slip_in_a_manifest_opens_nothing(cli, network, cause):
    (cli.cwd / "box.yaml").write_text(f"network: {network}")
    assert cause in cli("create", "--manifest", "box.yaml", status=1).stderr


def test_rules_change_one_by_one(cli, box):
    assert rules(cli, box.id, "--deny", "a.test") == (True, None, ["a.test"])
    assert rules(cli, box.id, "--allow", "b.test", "--off") == (False, ["b.test"], ["a.test"])
    assert rules(cli, box.id, "--remove", "b.test") == (False, [], ["a.test"])
    assert cli.text("network", box.id).split() == [
        "network",
        "off",
        "allow",
        "(nothing)",
        "deny",
        "a.test",
        "contacted",
        "(nothing)",
    ]
    assert b"neither list" in cli("network", box.id, "--on", "--remove", "x", status=1).stderr
    assert not box.network().enabled
    assert rules(cli, box.id, "--clear", "--on") == (True, None, [])


def test_refusals_are_told(cli, box):
    # An empty allow list, or another name's, refuses the look-up before anybody is asked.
    look_up = ["getent", "hosts", "refused.test"]
    told = cli("run", "--allow", "other.test", "--", *look_up, status=2).stderr
    assert b"the network refused refused.test" in told
    assert cli("run", "--", "true").stderr == b""
    box.set_network(Network(allow=[]))
    box.run(look_up)
    assert "refused.test" in cli.text("network", box.id).partition("REFUSED")[2]
    assert "refused.test" in [refusal.target for refusal in box.network().refusals]


async def test_python_refuses_slips(async_box):
    for slip in [None, "off", Network(allow="a.test"), Network(enabled=None)]:
        with pytest.raises(TypeError):
            await async_box.set_network(slip)
    with pytest.raises(errors.InvalidArgument, match="65536"):
        await async_box.url(65536)
    assert not (await async_box.set_network(False)).enabled


def test_a_url_is_private_until_made_public(cli, box, server):
    def status(url):
        url = urlsplit(url)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
            client.request("GET", f"{url.path}?{url.query}", headers={"Host": url.netloc})
            return client.getresponse().status

    box.files.write("a b.txt", "text")
    next(box.start("python3 -u -m http.server 8000 --bind 127.0.0.1").output())
    private = cli.text("url", box.id, "8000", "/a b.txt?x=1")
    bare, token = private.split("&sandbank-token=")
    assert token == cli.json("url", box.id, "8000")["token"] == box.port(8000).token
    assert (status(private), status(bare)) == (200, 401)
    assert cli.text("url", box.id, "8000", "/a b.txt?x=1", "--public") == bare
    assert status(bare) == 200
    assert box.url(8000, "/a b.txt?x=1") == bare
    cli("url", box.id, "8000", "--private")
    assert status(bare) == 401


@contextlib.contextmanager
def forwarded(cli, id, port):
    with cli.start("forward", id, f"0:{port}") as process:
        address = process.stdout.readline().decode().removeprefix("listening on ").split(":")
        assert address[0] == "127.0.0.1"
        yield process, lambda: socket.create_connection((address[0], int(address[1])), PATIENCE)


def read_all(peer):
    with peer.makefile("rb") as stream:
        return stream.read()


def echoes(peer, data):
    with peer, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(read_all, peer)
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return answer.result() == data + b"end"


@pytest.fixture(params=["tcp", "unix", "tls"])
def reached(request, start_server, tmp_path):
    """The command line and a sandbox, by each way to reach a server."""
    config, trusted = None, {}
    if request.param == "tls":
        certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True)
        config = f'[tls]\ncertificate = "{certificate}"\nkey = "{key}"'
        trusted = {"SANDBANK_CA_FILE": certificate}
    server = start_server(config=config)
    url = f"unix://{server.data_dir}/sandbank.sock" if request.param == "unix" else server.url
    env = clean_environment(SANDBANK_URL=url, SANDBANK_API_KEY=server.key, **trusted)
    with Sandbox.create(**server.access, ca_file=trusted.get("SANDBANK_CA_FILE")) as box:
        yield Cli(env, tmp_path), box


def test_forward_carries_many_connections_with_half_closes(reached):
    cli, box = reached
    output = box.start(["python3", "-c", SERVERS]).output()
    next(output)
    generator = random.Random(1)
    sizes = [0, 20_000_000, *(generator.randrange(200_000) for _ in range(30))]
    with forwarded(cli, box.id, 7000) as (process, connect), ThreadPoolExecutor(8) as pool:
        peers = [connect() for _ in sizes]
        assert all(pool.map(echoes, reversed(peers), map(generator.randbytes, sizes)))
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        assert process.stderr.read() == b""
    with forwarded(cli, box.id, 7001) as (_, connect), connect() as peer:
        assert read_all(peer) == b"hello"
        peer.sendall(bytes(300_000))
        peer.shutdown(socket.SHUT_WR)
        assert next(piece.text for piece in output if piece.text.strip()).strip() == "300000"


def test_forward_outlasts_a_closed_port_but_not_the_sandbox(cli, box):
    with forwarded(cli, box.id, 7000) as (process, connect):
        with connect() as peer:
            assert read_all(peer) == b""
        assert b"7000" in process.stderr.readline()
        next(box.start(["python3", "-c", SERVERS]).output())
        assert echoes(connect(), b"now")
        box.delete()
        connect().close()
        assert process.wait(PATIENCE) == 1
    cli("forward", box.id, "0:7000", status=1)


def test_forward_names_a_local_port_that_is_taken(cli, box):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert port.encode() in cli("forward", box.id, port, status=1).stderr
